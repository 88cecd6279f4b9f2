// A chunk's products over those of its channels that are not zero. Leaving out a zero changes no sum.
#include "cpu/winograd_points.cl"

#define ROUND 4  // channels
// The operands of the inner loop all stay in registers, and there is room for only the fewer of the two kinds.
#if GROUP > WIDE_VECTORS
#define EACH_WIDE_SUM(t, v) UNROLL for (int t = 0; t < GROUP; t++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++)
#else
#define EACH_WIDE_SUM(t, v) UNROLL for (int v = 0; v < WIDE_VECTORS; v++) UNROLL for (int t = 0; t < GROUP; t++)
#endif

INLINE void add_channel(vec (*sums)[WIDE_VECTORS], const global vec *inputs, const global vec *weights,
                        const global Live *live, long i) {
    const uint place = live->places[i];
    const global float *in = (const global float *)inputs + (place & 0xffff);
    const global vec *u = (const global vec *)((const global float *)weights + (place >> 16));
    EACH_WIDE_SUM(t, v) sums[t][v] += in[t * LANES] * u[v];
}

// Prefetches are spread among the products, since a burst of them stalls the processor. They fetch lines of
// weights and of a tensor's row. The inputs are read in order, so the processor fetches them by itself.
INLINE void multiply_group(const global vec *inputs, const global vec *weights, const global Live *live,
                           const global vec *before, global vec *products, const global char **coming, Fetches *fetches) {
    vec sums[GROUP][WIDE_VECTORS];
    EACH_WIDE_SUM(t, v) sums[t][v] = 0.0f;
    const global char *coming_row = fetches->next->start;
    const long count = live->count, whole = count & -ROUND, bytes = CACHE_LINE / PREFETCH_EVERY;
    ROLLED for (long i = 0; i < whole; i += ROUND)
        UNROLL for (int k = 0; k < ROUND; k++) {
            if (k % PREFETCH_EVERY == 0) PREFETCH(*coming + (i + k) * bytes);
            if (k % PREFETCH_EVERY == PREFETCH_EVERY / 2) PREFETCH(coming_row + (i + k - PREFETCH_EVERY / 2) * bytes);
            add_channel(sums, inputs, weights, live, i + k);
        }
    ROLLED for (long i = whole; i < count; i++) add_channel(sums, inputs, weights, live, i);
    *coming += whole * bytes;
    advance(fetches, whole * bytes);
    EACH_WIDE_SUM(t, v) products[t * WIDE_VECTORS + v] = sums[t][v] + before[t * WIDE_VECTORS + v];
}

OUTLINED void multiply_live(const Chunk *c, const global Live *lists, const global vec *zeros, Fetches *fetches) {
    const global vec *weights = c->weights;
    const Point *stop = c->points + (c->span - c->first) * (c->span - c->first);
    ROLLED for (const Point *point = c->points; point < stop; point++, weights += c->plane) {
        const global vec *inputs = c->inputs + point->inputs + point->start * c->blocks;
        const global Live *live = lists + (uint)point->start / GROUP;
        const global char *coming = ahead_of(weights, c->plane);
        global vec *products = c->products + point->products;
        ROLLED for (int left = point->tiles; left > 0; left -= GROUP, live++) {
            multiply_group(inputs, weights, live, c->fresh ? zeros : products, products, &coming, fetches);
            inputs += GROUP * c->blocks, products += GROUP * WIDE_VECTORS;
        }
    }
}
