// One point's products over those channels of a chunk that are not zero. Leaving out a zero changes no sum.
#include "cpu/winograd_dense.cl"

#define ROUND 4  // channels between prefetches
#define EACH_WIDE_SUM(t, v) UNROLL for (int v = 0; v < WIDE_VECTORS; v++) UNROLL for (int t = 0; t < GROUP; t++)

INLINE void add_channel(vec (*sums)[WIDE_VECTORS], const global vec *inputs, const global vec *weights,
                        const global Live *live, long i) {
    const global float *in = (const global float *)inputs + live->inputs[i];
    const global vec *u = (const global vec *)((const global float *)weights + live->weights[i]);
    EACH_WIDE_SUM(t, v) sums[t][v] += in[t * LANES] * u[v];
}

// Prefetches are spread among the products, since a burst of them stalls the processor. A round fetches a line of
// inputs, one of a tensor's row, and one and a half of weights: about what a batch's groups use up together.
OUTLINED void multiply_live(const Work *w, const global vec *weights, const global Live *live, int groups,
                            const global vec *zeros, Fetches *fetches) {
    const global char *coming_inputs = w->coming_inputs, *coming_weights = w->coming_weights;
    const global vec *inputs = w->inputs;
    global vec *products = w->products;
    const bool fresh = w->fresh;
    ROLLED for (; groups; groups--, live++, inputs += GROUP, products += GROUP * WIDE_VECTORS) {
        const global vec *before = fresh ? zeros : products;
        vec sums[GROUP][WIDE_VECTORS];
        EACH_WIDE_SUM(t, v) sums[t][v] = before[t * WIDE_VECTORS + v];
        const global char *coming_row = fetches->next->start;
        const long count = live->count, whole = count & -ROUND, bytes = CACHE_LINE / ROUND;
        ROLLED for (long i = 0; i < whole; i += ROUND)
            UNROLL for (int k = 0; k < ROUND; k++) {
                if (k == 0) PREFETCH(coming_weights);
                if (k == 1) PREFETCH(coming_inputs + i * bytes);
                if (k == 2) PREFETCH(coming_weights + CACHE_LINE), coming_weights += 3 * CACHE_LINE / 2;
                if (k == 3) PREFETCH(coming_row + i * bytes);
                add_channel(sums, inputs, weights, live, i + k);
            }
        ROLLED for (long i = whole; i < count; i++) add_channel(sums, inputs, weights, live, i);
        coming_inputs += whole * bytes;
        advance(fetches, whole * bytes);
        EACH_WIDE_SUM(t, v) products[t * WIDE_VECTORS + v] = sums[t][v];
    }
}
