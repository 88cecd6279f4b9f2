// Step 2 of winograd.cl: for each point, transformed inputs times transformed weights.
#include "cpu/winograd_batch.cl"

#define PREFETCH_EVERY 4  // channels

// One register tile of one point and chunk.
typedef struct {
    const global float *inputs;
    global vec *products;
    int blocks;
    bool fresh;                // there are no products yet to add to
    const global char *ahead;  // coming weights: each prefetch moves it on by `step` bytes
    long step;
} Work;

// Where a register tile's weights come from. Raw ones arrive as rows (a, b, c), transformed down the kernel but not
// yet along it. The first register tile finishes them in its spare cycles, as a + p b + p^2 c, and keeps them for the
// others; writing them all out beforehand would cost as much as the products of a small image.
enum { FINISHED, PICKED, UNIT_POINT, ANY_POINT };

INLINE vec weight_at(const global vec *weights, int index, float p, const int form) {
    if (form == FINISHED) return weights[index];
    const global vec *row = weights + 3 * index;
    if (form == PICKED) return row[0];
    return (form == UNIT_POINT ? row[0] + row[2] : row[0] + (p * p) * row[2]) + p * row[1];
}

INLINE void multiply(Work w, const global vec *weights, global vec *kept, float p, const int form, const int height) {
    vec sums[ROWS][VECTORS];
    if (w.fresh) {
        EACH_SUM(t, v, height) sums[t][v] = 0.0f;
    } else {
        EACH_SUM(t, v, height) sums[t][v] = w.products[t * VECTORS + v];
    }
    ROLLED do {
        UNROLL for (int k = 0; k < LANES; k++) {
            vec u[VECTORS];
            if (k % PREFETCH_EVERY == 0) PREFETCH(w.ahead), w.ahead += w.step;
            UNROLL for (int v = 0; v < VECTORS; v++) u[v] = weight_at(weights, k * VECTORS + v, p, form);
            EACH_SUM(t, v, height) sums[t][v] += w.inputs[t * LANES + k] * u[v];
            if (form != FINISHED) UNROLL for (int v = 0; v < VECTORS; v++) kept[k * VECTORS + v] = u[v];
        }
        w.inputs += height * LANES, kept += LANES * VECTORS, weights += (form == FINISHED ? 1 : 3) * LANES * VECTORS;
    } while (--w.blocks);
    EACH_SUM(t, v, height) w.products[t * VECTORS + v] = sums[t][v];
}

// The first register tile of point j of a row of raw weights.
INLINE void multiply_raw(Work w, const global vec *rows, int j, global vec *kept) {
    if (j < 2) multiply(w, rows + 2 * j, kept, 0.0f, PICKED, FEWEST_ROWS);
    else if (j >= SPAN - 2) multiply(w, rows, kept, point_value(j), UNIT_POINT, FEWEST_ROWS);
    else multiply(w, rows, kept, point_value(j), ANY_POINT, FEWEST_ROWS);
}

// The rows for point i of a chunk's raw kernels, [3][count] vectors. Those for p and -p are made together in `room`.
INLINE const global vec *weight_rows(const global vec *raw, long count, int i, global vec *room) {
    if (i < 2) return raw + 2 * i * count;
    if (i % 2) return room + count;
    const float p = point_value(i);
    ROLLED for (long k = 0; k < count; k += 3)
        UNROLL for (int x = 0; x < 3; x++) {
            const vec even = raw[k + x] + (p * p) * raw[2 * count + k + x], middle = raw[count + k + x];
            room[k + x] = even + p * middle;
            room[count + k + x] = even - p * middle;
        }
    return room;
}

// All of one panel's products. `room` holds seven vectors for each weight vector of a chunk.
OUTLINED void multiply_panel(const Layer *l, const Batch *batch, const global vec *inputs, const global vec *weights,
                             global vec *room, global vec *products, const Fetches *fetches) {
    const int groups = batch->groups, product_stride = batch->rows * VECTORS + GAP, raw = l->raw;
    const Fetch *fetch = fetches->rows, *last_fetch = fetch + fetches->count;
    Work w;
    w.fresh = true;
    if (l->sources[0].upsampled)  // nothing is added to the last row and column of points
        ROLLED for (int i = 0; i < POINTS * product_stride; i++) products[i] = 0.0f;
    ROLLED for (const Source *s = l->sources; s < l->sources + 2; s++) {
        const int side = SPAN - s->upsampled, bytes = PREFETCH_EVERY * VECTORS * sizeof(vec);
        // Spreads the prefetches evenly over the products.
        w.step = raw ? CEIL_DIV(bytes * 9, side * side * groups) : CEIL_DIV(bytes, groups);
        for (int done = 0; done < blocks_of(s->shape); done += s->chunk, w.fresh = false) {
            w.blocks = MIN(s->chunk, blocks_of(s->shape) - done);
            const int count = w.blocks * LANES * VECTORS;
            w.ahead = raw ? (const global char *)(weights + 9 * count) : 0;
            ROLLED for (int i = 0; i < side; i++) {
                const global vec *rows = raw ? weight_rows(weights, 3 * count, i, room + count) : 0;
                ROLLED for (int j = 0; j < side; j++, inputs += GAP) {
                    const global vec *u = raw ? room : weights + (i * side + j) * count;
                    w.products = products + (i * SPAN + j) * product_stride;
                    if (!raw) w.ahead = (const global char *)u + MAX(count * (int)sizeof(vec), 4096);
                    ROLLED for (int group = 0; group < groups; group++) {
                        const int height = batch->heights[group];
                        w.inputs = (const global float *)inputs;
                        if (!raw || group) WITH_HEIGHT(height, multiply, w, u, room, 0.0f, FINISHED);
                        else multiply_raw(w, rows, j, room);
                        inputs += height * w.blocks, w.products += height * VECTORS;
                        w.ahead += w.blocks * (LANES / PREFETCH_EVERY) * w.step;
                        if (fetch < last_fetch) {
                            ROLLED for (const global char *p = fetch->start; p < fetch->stop; p += CACHE_LINE) PREFETCH(p);
                            fetch++;
                        }
                    }
                }
            }
            weights += count * (raw ? 9 : side * side);
        }
    }
}
