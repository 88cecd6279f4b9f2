// The middle launch of a staged Winograd convolution: one matrix product for each point.
// points and products as in winograd_transforms.cl; weights: [slot][slab][input][SLAB].
// The launch's axes count groups of outputs, groups of tiles, and slots. From `live_points` on, the first
// `upsampled` inputs are zero: they were never written, and are skipped.
#include "portable/product.cl"

kernel GROUP_OF(ITEMS) void winograd_product(const global float4 *restrict points, int tiles, int inputs,
                                             int upsampled, int live_points, const global float4 *restrict weights,
                                             int slabs, global float4 *restrict products) {
    local Chunk chunks[BUFFERS];
    const local Chunk *chunk = chunks;
    const uint item = own_item(), slot = get_group_id(2);
    const uint first_slab = get_group_id(0) * (GROUP_OUTPUTS / SLAB), first_tile = get_group_id(1) * GROUP_ROWS;
    const uint start = slot < live_points ? 0 : upsampled, slab_stride = inputs * (SLAB / 4);
    weights += (size_t)(slot * slabs + first_slab) * slab_stride + start * (SLAB / 4);
    points += quad_index(tiles, (slot * inputs + start) / 4 + loaded_quad(item), 0);

    uint at[ROW_LOADS];
    float4 next_rows[ROW_LOADS], next_weights[WEIGHT_LOADS];
    UNROLL for (int i = 0; i < ROW_LOADS; i++) at[i] = 2 * MIN(first_tile + loaded_row(item, i), (uint)tiles - 1);
    Sums sums;
    clear(&sums);
    ROLLED for (uint input = start;; input += 4 * CHUNK_QUADS) {
        if (input < inputs) {
            UNROLL for (int i = 0; i < ROW_LOADS; i++) next_rows[i] = points[at[i]];
            load_weights(next_weights, weights, slab_stride, slabs - 1 - first_slab, item);
            points += CHUNK_QUADS * tiles, weights += SLAB_WEIGHTS;
        }
        if (input > start) multiply(&sums, chunk, item);
        if (input >= inputs) break;
        chunk = stage(chunks, input / (4 * CHUNK_QUADS), next_rows, next_weights, item);
    }

    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        const uint quad = first_slab * (SLAB / 4) + summed_quad(item, q);
        global float4 *plane = products + quad_index(tiles, slot * slabs * (SLAB / 4) + quad, first_tile);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++)
            if (quad < slabs * (SLAB / 4) && first_tile + summed_row(item, i) < tiles)
                plane[2 * summed_row(item, i)] = sums.at[i][q];
    }
}
