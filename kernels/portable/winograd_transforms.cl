// The first and last of the three launches of a staged Winograd convolution; winograd_product.cl is between.
// They work on `tiles` tiles of the grid from `first_tile` on, which bounds the scratch memory.
// points and products: [slot][block][tile][8] floats, with each source and the outputs padded to whole slabs.
// One work-item per tile and channel; the launch's second axis counts blocks.
#include "portable/winograd.cl"

kernel void winograd_spread(SOURCE_ARGUMENTS, int batch, Grid grid, int first_tile, int tiles,
                            global float *restrict points) {
    const int id = get_global_id(0), first_blocks = CEIL_DIV(first.channels, SLAB) * (SLAB / LANES);
    if (id >= tiles * LANES) return;
    const bool in_first = get_global_id(1) < first_blocks;
    const Source s = either(in_first, first, second);
    const int block = get_global_id(1) - (in_first ? 0 : first_blocks);
    const global stored *plane = (in_first ? first_data : second_data) + (size_t)block * s.pixels * LANES + id % LANES;
    const Place p = cell_of(grid, batch, first_tile + id / LANES, TILE, TILE);

    float tile[POINTS];
    UNROLL for (int i = 0; i < POINTS; i++) {
        const int pixel = pixel_at(s, p.image, p.y - 1 + i / SPAN, p.x - 1 + i % SPAN);
        tile[i] = 0.0f;
        if (pixel >= 0 && block * LANES < s.channels) tile[i] = load_value(plane, (size_t)pixel * LANES);
    }
    spread_tile(tile);
    const uint stride = get_global_size(1) * tiles * LANES, at = get_global_id(1) * tiles * LANES + id;
    UNROLL for (int i = 0; i < POINTS; i++) {
        const int slot = slot_of(i / SPAN, i % SPAN);
        if (slot < LIVE_POINTS || !s.upsampled) points[slot * stride + at] = tile[i];
    }
}

kernel void winograd_collect(const global float *restrict products, Grid grid, int first_tile, int tiles,
                             EPILOGUE_ARGUMENTS) {
    const int id = get_global_id(0), block = get_global_id(1);
    if (id >= tiles * LANES) return;
    const uint stride = CEIL_DIV(to.channels, SLAB) * SLAB * tiles, at = block * tiles * LANES + id;
    const Epilogue e = EPILOGUE;
    const int channel = block * LANES + id % LANES;
    const Terms t = terms_of_channel(e, channel);
    float m[POINTS];
    float4 columns[SPAN];
    UNROLL for (int i = 0; i < POINTS; i++) m[i] = products[slot_of(i / SPAN, i % SPAN) * stride + at];
    UNROLL for (int x = 0; x < SPAN; x++) columns[x] = collect(m + x, SPAN);

    Place p = cell_of(grid, to.batch, first_tile + id / LANES, TILE, TILE);
    UNROLL for (int row = 0; row < TILE; row += 2, p.y += 2) {
        float4 rows[2] = {collect_row(columns, row), collect_row(columns, row + 1)};
        write_rows(e, t, channel, p, rows);
    }
}
