// The first and last of the three launches of a staged Winograd convolution; winograd_product.cl is between.
// They work on `tiles` tiles of the grid from `first_tile` on, which bounds the scratch memory.
// points and products: [slot][block][tile][8] floats, in the order of Progress. Each operand and the outputs
// are padded to whole slabs.
// One work-item per tile and channel; the launch's second axis counts blocks.
#include "portable/winograd.cl"

INLINE int padded_blocks(Extent e) { return CEIL_DIV(e.channels, SLAB) * (SLAB / LANES); }

kernel void winograd_spread(OPERAND_ARGUMENTS, int batch, Grid grid, int first_tile, int tiles,
                            global float *restrict points) {
    const int id = get_global_id(0);
    if (id >= tiles * LANES) return;
    const Depth depth = DEPTH;
    int operand = 0, block = get_global_id(1);
    UNROLL for (int n = 0; n < OPERANDS - 1; n++) {
        const int blocks = depth.taps * padded_blocks(OPERAND(n).extent);
        if (operand == n && block >= blocks) operand++, block -= blocks;
    }
    const Operand source = OPERAND(operand);
    const int tap = VOLUMES ? block / padded_blocks(source.extent) : 0;
    block -= tap * padded_blocks(source.extent);
    const bool exists = block * LANES < source.extent.channels;
    const global stored *plane = source.data + (size_t)block * source.extent.pixels * LANES + id % LANES;
    const Place p = cell_of(grid, batch, first_tile + id / LANES, TILE, TILE);
    const int image = image_at(depth, p.image, tap), channel = exists ? block * LANES + id % LANES : 0;
    const uint sample = (uint)p.image / depth.outputs;
    const Prologue prologue = prologue_at(source.prologue, source.extent.channels, sample, channel, true);

    float tile[POINTS];
    bool real[POINTS];
    UNROLL for (int i = 0; i < POINTS; i++) {
        const Pixel pixel = pixel_at(source.extent, image, p.y - 1 + i / SPAN, p.x - 1 + i % SPAN);
        tile[i] = 0.0f, real[i] = exists & pixel.real;
        if (real[i]) tile[i] = load_value(plane, (size_t)pixel.index * LANES);
    }
    UNROLL for (int i = 0; i < POINTS; i++) tile[i] = prepared((float4)tile[i], prologue, real[i]).x;
    spread_tile(tile);
    const uint stride = get_global_size(1) * tiles * LANES, at = get_global_id(1) * tiles * LANES + id;
    UNROLL for (int i = 0; i < POINTS; i++) {
        const int slot = slot_of(i / SPAN, i % SPAN);
        if (slot < LIVE_POINTS || !source.extent.upsampled) points[slot * stride + at] = tile[i];
    }
}

kernel void winograd_collect(const global float *restrict products, Grid grid, int first_tile, int tiles,
                             EPILOGUE_ARGUMENTS) {
    const int id = get_global_id(0), block = get_global_id(1);
    if (id >= tiles * LANES) return;
    const uint stride = CEIL_DIV(to.channels, SLAB) * SLAB * tiles, at = block * tiles * LANES + id;
    const Epilogue e = EPILOGUE;
    const int channel = block * LANES + id % LANES;
    Place p = cell_of(grid, to.batch, first_tile + id / LANES, TILE, TILE);
    const uint sample = (uint)p.image / slices;
    const Terms t = terms_at(e, sample, channel, true);
    float4 residuals[TILE];
    UNROLL for (int row = 0; row < TILE; row += 2) {
        const Place pair = {0, p.image, p.y + row, p.x};
        read_residual(e, channel, pair, residuals + row);
    }
    float m[POINTS];
    float4 columns[SPAN];
    UNROLL for (int i = 0; i < POINTS; i++) m[i] = products[slot_of(i / SPAN, i % SPAN) * stride + at];
    UNROLL for (int x = 0; x < SPAN; x++) columns[x] = collect(m + x, SPAN);

    Tally tally = NO_TALLY;
    UNROLL for (int row = 0; row < TILE; row += 2, p.y += 2) {
        float4 rows[2] = {collect_row(columns, row), collect_row(columns, row + 1)};
        write_rows(e, t, channel, p, rows, residuals + row, &tally);
    }
    if (SCALED && partials)
        write_partial(e, sample, channel, (uint)(first_tile + id / LANES) % parts, as_partial(tally));
}
