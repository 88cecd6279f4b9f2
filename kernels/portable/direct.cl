// Direct 3×3 convolution, for layers with too few inputs to repay Winograd's transforms, or no room for its weights.
// A work-group computes GROUP_HEIGHT × GROUP_WIDTH pixels of one slab of outputs, and a work-item 8 pixels of
// ITEM_QUADS quads. The group stages a quad of inputs at a time in local memory, while the next is on its way.
// weights: [slab][input][tap][SLAB]. The inputs are in the order of Progress, in so many whole quads.
#include "portable/epilogue.cl"
#include "portable/operands.cl"

// Rows of pixels of a work-group.
#ifndef GROUP_HEIGHT
#define GROUP_HEIGHT 8
#endif
// Columns of pixels of a work-group.
#ifndef GROUP_WIDTH
#define GROUP_WIDTH 16
#endif
// Quads of outputs that a work-item sums: 1 or 2.
#ifndef ITEM_QUADS
#define ITEM_QUADS 1
#endif
// Columns of a work-item's pixels: 2 or 4.
#ifndef ITEM_WIDTH
#define ITEM_WIDTH 4
#endif

#define ITEM_HEIGHT (8 / ITEM_WIDTH)
#if GROUP_HEIGHT % ITEM_HEIGHT || GROUP_WIDTH % ITEM_WIDTH
#error "A work-group must be whole work-items"
#endif
#define ITEMS_ACROSS (SLAB / 4 / ITEM_QUADS)
#define ITEMS (GROUP_HEIGHT * GROUP_WIDTH / 8 * ITEMS_ACROSS)
#define HALO_WIDTH (GROUP_WIDTH + 2)
#define HALO ((GROUP_HEIGHT + 2) * HALO_WIDTH)
#define CHUNK_WEIGHTS (9 * SLAB)  // in float4
#define PIXEL_LOADS CEIL_DIV(HALO, ITEMS)
#define WEIGHT_LOADS CEIL_DIV(CHUNK_WEIGHTS, ITEMS)

// Adds one input channel. Each pixel that is read serves up to six taps.
INLINE void add_input(float4 sums[8][ITEM_QUADS], const local float2 *pixels, const local float4 *weights) {
    float x[ITEM_HEIGHT + 2][ITEM_WIDTH + 2];
    UNROLL for (int row = 0; row < ITEM_HEIGHT + 2; row++)
        UNROLL for (int i = 0; i < ITEM_WIDTH + 2; i += 2) {
            const float2 pair = pixels[(row * HALO_WIDTH + i) / 2];
            x[row][i] = pair.x, x[row][i + 1] = pair.y;
        }
    UNROLL for (int tap = 0; tap < 9; tap++)
        UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
            const float4 w = weights[tap * (SLAB / 4) + q * ITEMS_ACROSS];
            UNROLL for (int i = 0; i < 8; i++) sums[i][q] += w * x[i / ITEM_WIDTH + tap / 3][i % ITEM_WIDTH + tap % 3];
        }
}

kernel GROUP_OF(ITEMS) void conv_direct(int first_group, OPERAND_ARGUMENTS, const global float4 *restrict weights,
                                        int quads, Grid grid, EPILOGUE_ARGUMENTS) {
    local float2 pixels[4][HALO / 2];
    local float4 taps[MAX(CHUNK_WEIGHTS, SCALED * 4 * ITEMS * ITEM_QUADS)];  // at the end, the tallies
    const Depth depth = DEPTH;
    const uint item = own_item(), across = item % ITEMS_ACROSS, cell = first_group + get_group_id(0);
    const int left = item / ITEMS_ACROSS % (GROUP_WIDTH / ITEM_WIDTH) * ITEM_WIDTH;
    const int top = item / ITEMS_ACROSS / (GROUP_WIDTH / ITEM_WIDTH) * ITEM_HEIGHT;
    const Place corner = cell_of(grid, to.batch, cell, GROUP_HEIGHT, GROUP_WIDTH);
    const uint sample = (uint)corner.image / depth.outputs;
    weights += (size_t)corner.block * quads * CHUNK_WEIGHTS;

    Progress progress = {0, 0, 0};
    Prologue prologue;
    Pixel at_pixel[PIXEL_LOADS];
    RawQuad next_pixels[PIXEL_LOADS];
    float4 sums[8][ITEM_QUADS], next_weights[WEIGHT_LOADS];
    UNROLL for (int i = 0; i < 8; i++)
        UNROLL for (int q = 0; q < ITEM_QUADS; q++) sums[i][q] = 0.0f;
    int staged = 0;  // inputs in local memory
    ROLLED for (int chunk = 0;; chunk++) {
        const Operand source = OPERAND(progress.operand);
        if (chunk < quads) {
            const int image = image_at(depth, corner.image, progress.tap);
            UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
                const int at = MIN(item + i * ITEMS, HALO - 1);
                const int y = corner.y - 1 + at / HALO_WIDTH, x = corner.x - 1 + at % HALO_WIDTH;
                at_pixel[i] = pixel_at(source.extent, image, y, x);
                next_pixels[i] = read_quad(plane_of(source, progress.piece), at_pixel[i]);
            }
            prologue = prologue_at(source.prologue, source.extent.channels, sample, 4 * progress.piece, false);
            UNROLL for (int i = 0; i < WEIGHT_LOADS; i++)
                next_weights[i] = weights[chunk * CHUNK_WEIGHTS + MIN(item + i * ITEMS, CHUNK_WEIGHTS - 1)];
        }
        ROLLED for (int input = 0; input < staged; input++)
            add_input(sums, pixels[input] + (top * HALO_WIDTH + left) / 2, taps + input * 9 * (SLAB / 4) + across);
        if (chunk == quads) break;
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
            const uint at = item + i * ITEMS;
            const float4 x = prepared(widen(next_pixels[i]), prologue, at_pixel[i].real);
            UNROLL for (int input = 0; input < 4; input++)
                if (at < HALO) ((local float *)pixels[input])[at] = component(x, input);
        }
        UNROLL for (int i = 0; i < WEIGHT_LOADS; i++)
            if (item + i * ITEMS < CHUNK_WEIGHTS) taps[item + i * ITEMS] = next_weights[i];
        staged = MIN(source.extent.channels - 4 * progress.piece, 4);
        advance(&progress, CEIL_DIV(source.extent.channels, 4), depth);
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    const Epilogue e = EPILOGUE;
    const Shape small = halved(to);
    const int y = corner.y + top, x = corner.x + left;
#if SCALED
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        const int quad = corner.block * (SLAB / 4) + q * ITEMS_ACROSS + across;
        if (quad >= quads_of(to)) continue;
        Pixel own[8];
        float4 done[8];
        UNROLL for (int i = 0; i < 8; i++) {
            own[i].index = index_of(to, 0, corner.image, y + i / ITEM_WIDTH, x + i % ITEM_WIDTH);
            own[i].real = inside(to, y + i / ITEM_WIDTH, x + i % ITEM_WIDTH), done[i] = sums[i][q];
        }
        QuadTally tally = NO_QUAD_TALLY;
        write_quads(e, sample, quad, 8, own, done, &tally);
        UNROLL for (int i = 0; i < 8; i++) {
            const int down = i / ITEM_WIDTH, right = i % ITEM_WIDTH;
            if (!pooled || !own[i].real || down % 2 == 0 || right % 2 == 0) continue;
            const float4 above = larger_quad(done[i - ITEM_WIDTH - 1], done[i - ITEM_WIDTH]);
            const float4 best = larger_quad(above, larger_quad(done[i - 1], done[i]));
            const size_t pixel = index_of(small, 0, corner.image, (y + down) / 2, (x + right) / 2);
            store_quad(pooled, quad_index(pixels_of(small), quad, pixel), best);
        }
        if (SCALED && partials)
            share_tally(taps + item / ITEMS_ACROSS * SLAB + q * ITEMS_ACROSS + across, SLAB / 4, &tally);
    }
#if SCALED
    barrier(CLK_LOCAL_MEM_FENCE);
    if (partials && item < SLAB)
        write_partial(e, sample, corner.block * SLAB + item % (SLAB / 4) * 4 + item / (SLAB / 4), cell % parts,
                      merged_partials(taps + item, ITEMS / ITEMS_ACROSS, SLAB));
#endif
}
