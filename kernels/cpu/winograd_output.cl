// Step 3 of winograd.cl: from products to pixels, and on to the pool or the head.
#include "cpu/winograd_batch.cl"

// One block of one tile, from its products to `rows` by `columns` pixels at `to`, whose rows are `pitch` apart.
// `at` is the tile's place in the output tensor, whose rows are `width` apart.
INLINE void write_tile(const global vec *products, long stride, const Epilogue *e, int block, size_t at, int width,
                       int rows, int columns, global vec *to, long pitch) {
    vec half_done[TILE][SPAN], m[SPAN], r[TILE];
    UNROLL for (int j = 0; j < SPAN; j++) {
        UNROLL for (int i = 0; i < SPAN; i++) m[i] = products[(i * SPAN + j) * stride];
        transform_output(m, -0.0f, r);
        UNROLL for (int y = 0; y < TILE; y++) half_done[y][j] = r[y];
    }
    const vec bias = e->parameters[block].bias;
    const bool simple = columns == TILE && !e->residual && !e->rescale;
    ROLLED for (int y = 0; y < rows; y++, to += pitch, at += width) {
        transform_output(half_done[y], bias, r);
        if (simple) {
            UNROLL for (int x = 0; x < TILE; x++) to[x] = quick_activate(r[x], e->activation);
        } else {
            REPEAT(x, TILE, columns) to[x] = finish(r[x], e, block, at + x);
        }
    }
}

INLINE void pool_tile(const global vec *from, long width, int rows, int columns, global vec *to) {
    ROLLED for (int y = 0; y < rows; y += 2, from += 2 * width, to += width / 2)
        REPEAT(x, TILE / 2, columns / 2)
            to[x] = larger(larger(from[2 * x], from[2 * x + 1]), larger(from[width + 2 * x], from[width + 2 * x + 1]));
}

// pixels: [tile][block][TILE][TILE] vectors. head: [channel][bias in the first lane, then each block] vectors.
OUTLINED void write_head(const Layer *l, const Batch *batch, const global vec *pixels, const global vec *head,
                       global float *out) {
    const Shape to = l->output.shape;
    const int blocks = blocks_of(to);
    for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        for (int t = 0; t < run->count; t++, pixels += blocks * TILE * TILE) {
            const int left = run->x + t * TILE, columns = l->output.window.right - left;
            ROLLED for (int c = 0; c < l->head_channels; c++)
                ROLLED for (int y = 0; y < MIN(TILE, l->output.window.bottom - run->y); y++) {
                    const global vec *w = head + c * (blocks + 1);
                    vec sums[TILE];
                    UNROLL for (int x = 0; x < TILE; x++) sums[x] = w[0];
                    ROLLED for (int b = 0; b < blocks; b++)
                        UNROLL for (int x = 0; x < TILE; x++) sums[x] += pixels[(b * TILE + y) * TILE + x] * w[b + 1];
                    global float *row = out + index_of(to, c, run->image, run->y + y, left);
                    REPEAT(x, TILE, columns) row[x] = sum_of_lanes(sums[x]);
                }
        }
}

OUTLINED void write_panel(const Layer *l, const Batch *batch, const global vec *products, const Epilogue *e, int panel,
                        global vec *out, global vec *pooled, global vec *pixels) {
    const Shape to = l->output.shape, halved = {to.batch, to.channels, to.height / 2, to.width / 2};
    const int blocks = blocks_of(to), stride = batch->rows * VECTORS + GAP;
    for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        ROLLED for (int t = 0; t < run->count; t++) {
            const int x = run->x + t * TILE, tile = run->tile + t;
            const int rows = MIN(TILE, l->output.window.bottom - run->y), columns = MIN(TILE, l->output.window.right - x);
            ROLLED for (int v = 0, block = panel * VECTORS; v < VECTORS && block < blocks; v++, block++) {
                const size_t at = index_of(to, block, run->image, run->y, x);
                global vec *target = l->head_channels ? pixels + (tile * blocks + block) * TILE * TILE : out + at;
                write_tile(products + tile * VECTORS + v, stride, e, block, at, to.width, rows, columns, target,
                           l->head_channels ? TILE : to.width);
                if (pooled)
                    pool_tile(target, to.width, rows, columns, pooled + index_of(halved, block, run->image, run->y / 2, x / 2));
            }
        }
}
