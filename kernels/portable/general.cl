// The matrix product of steps.cl, through local memory.
//
// Where there are too few rows to fill the device, `splits` groups share each sum. They write split-K partials
// to `split_sums`, [split] fp32 tensors, and add_splits.cl ends the work.
#include "portable/epilogue.cl"
#include "portable/product.cl"
#include "portable/steps.cl"

kernel GROUP_OF(ITEMS) void conv_general(int first_group, OPERAND_ARGUMENTS, STEP_ARGUMENTS, int splits,
                                         global float4 *restrict split_sums, EPILOGUE_ARGUMENTS) {
    local Chunk chunks[BUFFERS];
    const local Chunk *chunk = chunks;
    const Depth depth = DEPTH;
    const uint item = own_item(), phases = phases_of(g);
    const uint pass_phases = g.passes == 1 ? phases : 1, pass_quads = pass_phases * quads_of(to);
    // Groups count outputs first, then passes, splits and rows.
    const Shape work = {splits, 1, g.passes, CEIL_DIV(4 * pass_quads, GROUP_OUTPUTS)};
    const Place mine = place_of(work, first_group + get_group_id(0));
    const uint first_slab = mine.x * (GROUP_OUTPUTS / SLAB), pass = mine.y, split = mine.image;
    // A scaling and statistics belong to one sample, so with those no group's rows reach into the next.
    const uint run = g.grid.z * g.grid.y * g.grid.x * (SCALED ? 1 : to.batch / depth.outputs);
    const uint sample = SCALED ? mine.block / CEIL_DIV(run, GROUP_ROWS) : 0;
    const uint row_group = mine.block - sample * CEIL_DIV(run, GROUP_ROWS);
    const uint first_row = sample * run + row_group * GROUP_ROWS, rows = (sample + 1) * run;
    const uint count = CEIL_DIV((uint)(bounds[pass].y - bounds[pass].x), CHUNK_QUADS), slab_stride = all_steps * SLAB;
    const uint start = bounds[pass].x + count * split / splits * CHUNK_QUADS;
    const uint stop = bounds[pass].x + count * (split + 1) / splits * CHUNK_QUADS;
    const uint first_quad = 2 * first_block(grouping, extent_0, first_slab * SLAB);
    weights += (size_t)first_slab * slab_stride + start * SLAB;

    Position origin[ROW_LOADS];
    UNROLL for (int i = 0; i < ROW_LOADS; i++)
        origin[i] = origin_of(g, depth, MIN(first_row + loaded_row(item, i), rows - 1));
    RawQuad next_rows[ROW_LOADS];
    bool real[ROW_LOADS];
    float4 next_weights[WEIGHT_LOADS];
    Prologue prologue;
    int4 coming = steps[start + loaded_quad(item)];  // read a chunk ahead: the list ends in a spare one
    Sums sums;
    clear(&sums);
    ROLLED for (uint at = start;; at += CHUNK_QUADS) {
        if (at < stop) {
            const Operand source = OPERAND(operand_at(coming));
            const uint quad = first_quad + coming.z;
            UNROLL for (int i = 0; i < ROW_LOADS; i++) {
                const Pixel pixel = input_pixel(source.extent, depth, origin[i], coming);
                next_rows[i] = read_quad(plane_of(source, quad), pixel), real[i] = pixel.real;
            }
            prologue = prologue_at(source.prologue, source.extent.channels, sample, 4 * quad, false);
            load_weights(next_weights, weights, slab_stride, (pass_quads - 1) / (SLAB / 4) - first_slab, item);
            weights += SLAB_WEIGHTS, coming = steps[at + CHUNK_QUADS + loaded_quad(item)];
        }
        if (at > start) multiply(&sums, chunk, item);
        if (at >= stop) break;
        float4 widened[ROW_LOADS];
        UNROLL for (int i = 0; i < ROW_LOADS; i++) widened[i] = prepared(widen(next_rows[i]), prologue, real[i]);
        chunk = stage(chunks, at / CHUNK_QUADS, widened, next_weights, item);
    }

    const Epilogue e = EPILOGUE;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        const uint pass_quad = first_slab * (SLAB / 4) + summed_quad(item, q);
        const uint phase = pass + pass_quad / quads_of(to), quad = pass_quad % quads_of(to);
        Pixel pixels[ITEM_ROWS];
        output_pixels(pixels, g, to, depth.outputs, first_row + summed_row(item, 0), ITEMS_DOWN,
                      pass_quad < pass_quads ? rows : 0, phase);
        float4 own[ITEM_ROWS];
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) own[i] = sums.at[i][q];
        QuadTally tally = NO_QUAD_TALLY;
        if (splits == 1) write_quads(e, sample, quad, ITEM_ROWS, pixels, own, &tally);
        global float4 *plane = split_sums + split * 2 * vectors_of(to) + quad_index(pixels_of(to), quad, 0);
        if (splits > 1)
            UNROLL for (int i = 0; i < ITEM_ROWS; i++) if (pixels[i].real) plane[2 * (size_t)pixels[i].index] = own[i];
#if SCALED
        // The tallies meet where the chunks were. Four items of each quad merge one of its channels each.
        local float4 *shared = (local float4 *)chunks + summed_quad(item, 0);
        const uint down = summed_row(item, 0);
        const bool tallied = partials && splits == 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (tallied) share_tally(shared + down * ITEMS_ACROSS, ITEMS, &tally);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (tallied && down < 4 && pass_quad < pass_quads)
            write_partial(e, sample, 4 * quad + down, row_group * phases + phase,
                          merged_partials(shared + down * ITEMS, ITEMS_DOWN, ITEMS_ACROSS));
#endif
    }
}
