// The matrix product of steps.cl for layers of few outputs or few inputs, such as heads, where staging would cost
// more than it saves. Each pass is one phase. A work-item computes one block of outputs for ITEM_ROWS rows, straight
// from global memory. Work-groups count blocks first, then passes, then the rows of each sample.
#include "portable/epilogue.cl"

// Rows that a work-item sums.
#ifndef ITEM_ROWS
#define ITEM_ROWS 4
#endif
// Quads of outputs that it sums: 2, or 1 if the layer has no more.
#ifndef ITEM_QUADS
#define ITEM_QUADS 2
#endif

#define ITEMS 64
#define BUNCHES 4  // parts of a group's statistics, so that more work-items share their merging
#include "portable/steps.cl"

kernel GROUP_OF(ITEMS) void conv_narrow(int first_group, OPERAND_ARGUMENTS, STEP_ARGUMENTS, EPILOGUE_ARGUMENTS) {
    const Depth depth = DEPTH;
    const uint item = own_item(), rows = g.grid.z * g.grid.y * g.grid.x;
    const Shape work = {CEIL_DIV(rows, ITEMS * ITEM_ROWS), 1, g.passes, blocks_of(to)};
    const Place mine = place_of(work, first_group + get_group_id(0));
    const uint block = mine.x, pass = mine.y, sample = mine.block, first_row = mine.image * ITEMS * ITEM_ROWS + item;
    const int2 span = bounds[pass];
    weights += ((size_t)(block / (SLAB / LANES)) * all_steps + span.x) * SLAB + block % (SLAB / LANES) * 2;

    Position origin[ITEM_ROWS];
    float4 sums[2][ITEM_ROWS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
        origin[i] = origin_of(g, depth, sample * rows + MIN(first_row + i * ITEMS, rows - 1));
        sums[0][i] = sums[1][i] = 0.0f;
    }
    // The steps of one operand at one offset follow each other, and share their pixels.
    Pixel pixels[ITEM_ROWS];
    ROLLED for (int at = span.x; at < span.y;) {
        const int4 step = steps[at];
        const Operand source = OPERAND(operand_at(step));
        const uint quads = CEIL_DIV((uint)source.extent.channels, 4);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) pixels[i] = input_pixel(source.extent, depth, origin[i], step);
        _Pragma("unroll 2") for (uint quad = 0; quad < quads; quad++, at++, weights += SLAB) {
            float4 x[ITEM_ROWS];
            UNROLL for (int i = 0; i < ITEM_ROWS; i++) x[i] = widen(read_quad(plane_of(source, quad), pixels[i]));
            if (has_prologue(source)) {
                const Prologue prologue = prologue_at(source.prologue, source.extent.channels, sample, 4 * quad, false);
                UNROLL for (int i = 0; i < ITEM_ROWS; i++) x[i] = prepared(x[i], prologue, pixels[i].real);
            }
            UNROLL for (int lane = 0; lane < 4; lane++)
                UNROLL for (int q = 0; q < ITEM_QUADS; q++)
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                        sums[q][i] += weights[lane * (SLAB / 4) + q] * component(x[i], lane);
        }
    }

    output_pixels(pixels, g, to, depth.outputs, sample * rows + first_row, ITEMS, (sample + 1) * rows, pass);
    const Epilogue e = EPILOGUE;
    QuadTally tallies[2] = {NO_QUAD_TALLY, NO_QUAD_TALLY};
    UNROLL for (int q = 0; q < 2; q++) write_quads(e, sample, 2 * block + q, ITEM_ROWS, pixels, sums[q], &tallies[q]);
#if SCALED
    local float4 shared[4 * ITEM_QUADS * (ITEMS + 1)];
    UNROLL for (int q = 0; q < ITEM_QUADS; q++)
        if (partials) share_tally(shared + 4 * q * (ITEMS + 1) + item, ITEMS + 1, &tallies[q]);
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint lane = item % (4 * ITEM_QUADS), bunch = item / (4 * ITEM_QUADS);
    if (partials && bunch < BUNCHES)
        write_partial(e, sample, block * LANES + lane, (mine.image * g.passes + pass) * BUNCHES + bunch,
                      merged_partials(shared + lane * (ITEMS + 1) + bunch, ITEMS / BUNCHES, BUNCHES));
#endif
}
