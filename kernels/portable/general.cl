// Any convolution, transposed or not, as a matrix product whose rows are gathered from the operands.
//
// The host lists the steps of the sum: each is one quad of an operand, at one offset. A transposed convolution is
// an ordinary one for each phase, which is an output's position modulo the stride. Each pass has its own steps,
// from bounds[pass].x to .y, and weights: [slab][step][4][SLAB]. A pass is one phase; or there is one pass, whose
// outputs are those of all phases side by side, which then share their loads.
//
// Where there are too few rows to fill the device, `splits` groups share each sum. They write split-K partials
// to `split_sums`, [split] fp32 tensors, and add_splits.cl ends the work.
#include "portable/epilogue.cl"
#include "portable/operands.cl"
#include "portable/product.cl"

// A row stands for position p of a grid in each sample. It reads round p * stride - pad, and writes to
// p * phases + its phase.
typedef struct { int z, y, x; } Axes;
typedef struct { Axes grid, stride, pad, phases; int passes; } Geometry;

// Steps are (slice offset, row offset, column offset, 8 * quad + operand). Those that only fill a chunk have this one.
#define NO_OPERAND 7

typedef struct { int first_image, z, y, x; } Position;  // the first image is that of the sample

INLINE Position position_of(Geometry g, uint row, int slices) {
    const Shape grid = {VOLUMES ? g.grid.z : 1, 1, g.grid.y, g.grid.x};
    const Place p = place_of(grid, row);
    const Position at = {p.block * slices, p.image, p.y, p.x};
    return at;
}

// The output's pixel for a row and a phase, or -1 if it has none.
INLINE int output_pixel(Geometry g, Shape to, int slices, uint row, uint phase) {
    if (g.phases.z * g.phases.y * g.phases.x == 1) return row;
    const Shape phases = {1, 1, g.phases.y, g.phases.x};
    const Place offset = place_of(phases, phase);
    const Position p = position_of(g, row, slices);
    const int z = p.z * g.phases.z + offset.block, y = p.y * g.phases.y + offset.y, x = p.x * g.phases.x + offset.x;
    return z < slices && inside(to, y, x) ? ((p.first_image + z) * to.height + y) * to.width + x : -1;
}

kernel GROUP_OF(ITEMS) void conv_general(int first_group, OPERAND_ARGUMENTS, const global float4 *restrict weights,
                                         const global int4 *restrict steps, const global int2 *restrict bounds,
                                         int all_steps, Geometry g, int splits, global float4 *restrict split_sums,
                                         EPILOGUE_ARGUMENTS) {
    local Chunk chunks[BUFFERS];
    const local Chunk *chunk = chunks;
    const Depth depth = DEPTH;
    const uint item = own_item(), phases = g.phases.z * g.phases.y * g.phases.x;
    const uint pass_phases = g.passes == 1 ? phases : 1, pass_quads = pass_phases * quads_of(to);
    // Groups count slices of outputs first, then passes, splits and rows.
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
    UNROLL for (int i = 0; i < ROW_LOADS; i++) {
        const Position p = position_of(g, MIN(first_row + loaded_row(item, i), rows - 1), depth.inputs);
        const Position moved = {p.first_image, p.z * g.stride.z - g.pad.z, p.y * g.stride.y - g.pad.y,
                                p.x * g.stride.x - g.pad.x};
        origin[i] = moved;
    }
    RawQuad next_rows[ROW_LOADS];
    bool real[ROW_LOADS];
    float4 next_weights[WEIGHT_LOADS];
    Prologue prologue;
    int4 coming = steps[start + loaded_quad(item)];  // read a chunk ahead: the list ends in a spare one
    Sums sums;
    clear(&sums);
    ROLLED for (uint at = start;; at += CHUNK_QUADS) {
        if (at < stop) {
            const Operand source = OPERAND(coming.w & 7);
            const uint quad = first_quad + (coming.w >> 3);
            UNROLL for (int i = 0; i < ROW_LOADS; i++) {
                const uint z = VOLUMES ? origin[i].z + coming.x : 0;
                const int image = z < (uint)depth.inputs ? (int)(origin[i].first_image + z) : -1;
                const int pixel = pixel_at(source.extent, image, origin[i].y + coming.y, origin[i].x + coming.z);
                real[i] = (pixel >= 0) & (coming.w != NO_OPERAND);
                next_rows[i] = read_quad(plane_of(source, quad), real[i] ? pixel : -1);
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
        const Terms t = terms_at(e, sample, 4 * quad, false);
        const size_t plane = quad_index(pixels_of(to), quad, 0);
        QuadTally tally = NO_QUAD_TALLY;
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
            const uint row = first_row + summed_row(item, i);
            const int pixel = output_pixel(g, to, depth.outputs, row, phase);
            if ((pass_quad >= pass_quads) | (row >= rows) | (pixel < 0)) continue;
            const size_t at = plane + 2 * (size_t)pixel;
            if (splits > 1) split_sums[split * 2 * vectors_of(to) + at] = sums.at[i][q];
            else write_quad(e, t, at, sums.at[i][q], &tally);
        }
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
