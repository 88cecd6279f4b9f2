// The dense method of direct.cl: register tiles of neighbouring pixels. A panel is VECTORS blocks, or else one.
// With SLOW_L3 it may be twice VECTORS, in a tile of half the height, which loads less for each product.
// A step is DENSE_CHANNELS channels, or one if the sources are planar.
#include "cpu/direct_work.cl"
#include "cpu/tile.cl"

#define DENSE_CHANNELS 4
#define BROAD_VECTORS (2 * VECTORS)
#define MOST_DENSE_VECTORS (SLOW_L3 ? BROAD_VECTORS : VECTORS)
#define EACH_DENSE_SUM(t, v) REPEAT(t, ROWS, height) REPEAT(v, MOST_DENSE_VECTORS, vectors)

// The next weights are prefetched while all of a phase's tiles use these, at an even pace.
typedef struct { vec bias[MOST_DENSE_VECTORS], slope[MOST_DENSE_VECTORS]; const global char *coming; long pace; } Terms;

// `count` pixels of a row, at most the tile's height, which go to `at` and on.
INLINE void multiply_tile(const Work *w, Terms *terms, const global float *pixels, long at, int count, const int vectors,
                          const int height) {
    const global vec *weights = (const global vec *)w->weights;
    const global int *offset = w->offsets, *stop = offset + w->steps;
    vec sums[ROWS][MOST_DENSE_VECTORS];
    EACH_DENSE_SUM(t, v) sums[t][v] = terms->bias[v];
    if (w->planar) {
        ROLLED for (; offset < stop; offset++, weights += vectors)
            EACH_DENSE_SUM(t, v) sums[t][v] += pixels[*offset + (long)t] * weights[v];
    } else {
        const global char *coming = terms->coming;
        ROLLED for (; offset < stop; offset++, weights += DENSE_CHANNELS * vectors) {
            const global float *in = pixels + *offset;
            UNROLL for (int k = 0; k < DENSE_CHANNELS; k += PREFETCH_EVERY) PREFETCH(coming), coming += terms->pace;
            UNROLL for (int k = 0; k < DENSE_CHANNELS; k++)
                EACH_DENSE_SUM(t, v) sums[t][v] += in[t * LANES + k] * weights[k * vectors + v];
        }
        terms->coming = coming;
    }
    global vec *to = (global vec *)w->target->values + at;
    REPEAT(t, ROWS, height) {
        if (t >= count) break;
        REPEAT(v, MOST_DENSE_VECTORS, vectors) to[v * w->plane] = leaky(sums[t][v], terms->slope[v]);
        to += w->stride;
    }
}

OUTLINED void multiply_dense(const Work *work) {
    const Work w = *work;
    const long step_bytes = DENSE_CHANNELS * w.blocks * sizeof(vec), step = w.planar ? 1 : LANES;
    Terms terms;
    ROLLED for (int v = 0; v < w.blocks; v++)
        terms.bias[v] = parameter(w.target, BIAS, w.block + v), terms.slope[v] = early_slope(w.target, w.block + v);
    terms.coming = (const global char *)w.weights + w.steps * step_bytes;
    const bool broad = SLOW_L3 && w.blocks == BROAD_VECTORS;
    const int tiles = w.rows * CEIL_DIV(w.columns, broad ? ROWS / 2 : ROWS);
    w.fetches->calls = w.phases * tiles;
    terms.pace = CEIL_DIV((int)step_bytes * PREFETCH_EVERY / DENSE_CHANNELS, tiles);
    ROLLED for (long row = 0; row < w.rows; row++)
        ROLLED for (int column = 0, height; column < w.columns; column += height) {
            const global float *pixels = w.in + row * w.in_pitch + column * step;
            const long at = w.at + row * w.pitch + column * w.stride;
            const int left = w.columns - column;
            keep_pace(w.fetches);
            height = w.blocks == VECTORS ? next_height(left) : ROWS;
            if (broad) height = left <= FEWEST_ROWS || left == 2 * FEWEST_ROWS ? FEWEST_ROWS : ROWS / 2;
            if (broad && height == FEWEST_ROWS) multiply_tile(&w, &terms, pixels, at, left, BROAD_VECTORS, FEWEST_ROWS);
            else if (broad) multiply_tile(&w, &terms, pixels, at, left, BROAD_VECTORS, ROWS / 2);
            else if (w.blocks == VECTORS) WITH_HEIGHT(height, multiply_tile, &w, &terms, pixels, at, left, VECTORS);
            else multiply_tile(&w, &terms, pixels, at, left, 1, ROWS);
        }
}
