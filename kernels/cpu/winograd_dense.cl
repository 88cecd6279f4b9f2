// One point's products over all of a chunk's channels, from finished weights or from raw ones.
#include "cpu/winograd_batch.cl"

#define PREFETCH_EVERY 4  // channels

// Each register tile moves the pointers on to the next one's.
typedef struct {
    const global vec *inputs;
    global vec *products;
    long pitch;  // of the inputs, from block to block
    int blocks;
    bool fresh;  // there are no products yet to add to
    const global char *coming_inputs, *coming_weights;  // to prefetch
    long step;                                          // bytes from one prefetch of weights to the next
} Work;

// Where a register tile's weights come from. Raw ones arrive as rows (a, b, c), transformed down the kernel but not
// yet along it. The first register tile finishes them as a + p b + p^2 c, and keeps them for the others: writing
// them all out beforehand would cost as much as the products of a small image.
enum { FINISHED, PICKED, UNIT_POINT, ANY_POINT };

INLINE vec weight_at(const global vec *weights, int index, float p, const int form) {
    if (form == FINISHED) return weights[index];
    const global vec *row = weights + 3 * index;
    if (form == PICKED) return row[0];
    return (form == UNIT_POINT ? row[0] + row[2] : row[0] + (p * p) * row[2]) + p * row[1];
}

INLINE void multiply(Work *w, const global vec *weights, global vec *kept, float p, const int form, const int height) {
    vec sums[ROWS][VECTORS];
    if (w->fresh) {
        EACH_SUM(t, v, height) sums[t][v] = 0.0f;
    } else {
        EACH_SUM(t, v, height) sums[t][v] = w->products[t * VECTORS + v];
    }
    const global vec *inputs = w->inputs;
    int blocks = w->blocks;
    ROLLED do {
        UNROLL for (int k = 0; k < LANES; k++) {
            vec u[VECTORS];
            if (k % PREFETCH_EVERY == 0) PREFETCH(w->coming_weights), w->coming_weights += w->step;
            if (k * CACHE_LINE < height * sizeof(vec)) PREFETCH(w->coming_inputs + k * CACHE_LINE);
            UNROLL for (int v = 0; v < VECTORS; v++) u[v] = weight_at(weights, k * VECTORS + v, p, form);
            EACH_SUM(t, v, height) sums[t][v] += ((const global float *)inputs)[t * LANES + k] * u[v];
            if (form != FINISHED) UNROLL for (int v = 0; v < VECTORS; v++) kept[k * VECTORS + v] = u[v];
        }
        inputs += w->pitch, w->coming_inputs += height * sizeof(vec);
        kept += LANES * VECTORS, weights += (form == FINISHED ? 1 : 3) * LANES * VECTORS;
    } while (--blocks);
    EACH_SUM(t, v, height) w->products[t * VECTORS + v] = sums[t][v];
    w->inputs += height, w->products += height * VECTORS;
}

// The first register tile of point j of a row of raw weights. A low one leaves registers for the weights.
INLINE void multiply_raw(Work *w, const global vec *rows, int j, global vec *kept) {
    if (j == ZERO || j == INFINITE) multiply(w, rows + 2 * (j == INFINITE), kept, 0.0f, PICKED, FEWEST_ROWS);
    else if (j <= ONE) multiply(w, rows, kept, point_value(j), UNIT_POINT, FEWEST_ROWS);
    else multiply(w, rows, kept, point_value(j), ANY_POINT, FEWEST_ROWS);
}

// Transforms raw kernels, [3][count] vectors, down their columns: the rows for p, and then those for -p.
OUTLINED void transform_weights(const global vec *raw, long count, float p, global vec *to) {
    ROLLED for (long k = 0; k < count; k += 3)
        UNROLL for (int x = 0; x < 3; x++) {
            const vec even = raw[k + x] + (p * p) * raw[2 * count + k + x], middle = raw[count + k + x];
            to[k + x] = even + p * middle;
            to[count + k + x] = even - p * middle;
        }
}

// The rows for point i. Points are asked for in order, from `first` on.
INLINE const global vec *weight_rows(const global vec *raw, long count, int i, int first, global vec *room) {
    if (i == ZERO || i == INFINITE) return raw + 2 * (i == INFINITE) * count;
    const bool opens_pair = i > ONE ? i % 2 == 0 : i == MINUS_ONE || first > MINUS_ONE;
    if (opens_pair) transform_weights(raw, count, point_value(MAX(i, ONE)), room);
    return point_value(i) > 0.0f ? room : room + count;
}
