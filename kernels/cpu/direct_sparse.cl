// The sparse method of direct.cl, for sources in which a ReLU has left many zeros: a few neighbouring pixels at a time,
// over only those channels that are not zero in them all. Leaving out a zero changes no sum. Fewer pixels skip more,
// but load more weights for each product.
//
// A step is SPARSE_CHANNELS channels, whose weights stay in the first-level cache while all the pixels take their turn.
// Those channels of a pixel lie side by side in the sheets, and a mask has a bit for each.
#include "cpu/direct_work.cl"

#define NEIGHBOURS (SLOW_L3 ? 3 : 2)  // pixels in a group; the host leaves room for three

// As on the host. A panel has either of these widths.
#define SPARSE_CHANNELS 64
#define MOST_VECTORS 6
#define FEWEST_VECTORS 4
#define EACH_GROUP_SUM(t, v) REPEAT(v, MOST_VECTORS, vectors) UNROLL for (int t = 0; t < NEIGHBOURS; t++)

typedef ulong Mask;

// Of 32 channels. A NaN is not zero.
INLINE uint half_mask(const global vec *values) {
    union { WIDE(int) all; int lane[LANES]; } bits;
    WIDE(int) found = 0;
    UNROLL for (int i = 0; i < 32 / LANES; i++) {
        UNROLL for (int k = 0; k < LANES; k++) bits.lane[k] = 1u << (i * LANES + k);
        found |= (values[i] != 0.0f) & bits.all;
    }
    return FOLD_LANES(found, |);
}

OUTLINED void find_masks(const global vec *sheets, long vectors, global Mask *masks) {
    ROLLED for (const global vec *stop = sheets + vectors; sheets < stop; sheets += SPARSE_CHANNELS / LANES)
        *masks++ = half_mask(sheets) | (Mask)half_mask(sheets + 32 / LANES) << 32;
}

INLINE void multiply_group(const global float *in, Mask mask, const global vec *weights, const global vec *before,
                           global vec *after, const int vectors) {
    vec sums[NEIGHBOURS][MOST_VECTORS];
    EACH_GROUP_SUM(t, v) sums[t][v] = before[t * vectors + v];
    ROLLED for (; mask; mask &= mask - 1) {
        const long channel = LOWEST_BIT(mask);
        const global float *values = in + channel;
        const global vec *row = weights + channel * vectors;
        EACH_GROUP_SUM(t, v) sums[t][v] += values[t * SPARSE_CHANNELS] * row[v];
    }
    EACH_GROUP_SUM(t, v) after[t * vectors + v] = sums[t][v];
}

// The room holds a group's biases, and then the sums, pixel by pixel. The last group of a row may have pixels that do
// not exist. The next step's weights are prefetched meanwhile.
INLINE void multiply_steps(const Work *w, const global Mask *masks, const int vectors) {
    const int step_vectors = SPARSE_CHANNELS * vectors, burst = LANES / 2;
    const int groups = w->rows * CEIL_DIV(w->columns, NEIGHBOURS);
    const long apart = MIN(CEIL_DIV(step_vectors * (int)sizeof(vec), groups * burst), CACHE_LINE);
    const global vec *weights = (const global vec *)w->weights;
    w->fetches->calls = w->phases * groups * w->steps;
    EACH_GROUP_SUM(t, v)
        w->room[t * vectors + v] = ((const global vec *)w->target->parameters)[w->block + MIN(v, w->blocks - 1)];
    ROLLED for (long step = 0; step < w->steps; step++, weights += step_vectors) {
        const global char *coming = (const global char *)(weights + step_vectors);
        global vec *sums = w->room + NEIGHBOURS * vectors;
        ROLLED for (long row = 0; row < w->rows; row++) {
            const ulong first = w->offsets[step] + row * w->in_pitch;
            const global Mask *mask = masks + first / SPARSE_CHANNELS;
            const global float *in = w->in + first;
            ROLLED for (long left = w->columns; left > 0; left -= NEIGHBOURS, mask += NEIGHBOURS,
                        in += NEIGHBOURS * SPARSE_CHANNELS, sums += NEIGHBOURS * vectors) {
                UNROLL for (int i = 0; i < burst; i++) PREFETCH(coming + i * CACHE_LINE);
                coming += burst * apart;
                keep_pace(w->fetches);
                Mask live = mask[0];
                UNROLL for (int t = 1; t < NEIGHBOURS; t++) live |= mask[left > t ? t : 0];
                multiply_group(in, live, weights, step ? sums : w->room, sums, vectors);
            }
        }
    }
}

OUTLINED void multiply_sparse(const Work *work, const global Mask *masks) {
    const Work w = *work;
    const long vectors = w.blocks > FEWEST_VECTORS ? MOST_VECTORS : FEWEST_VECTORS;
    const long across = CEIL_DIV(w.columns, NEIGHBOURS);
    if (vectors == MOST_VECTORS) multiply_steps(&w, masks, MOST_VECTORS);
    else multiply_steps(&w, masks, FEWEST_VECTORS);
    ROLLED for (long v = 0; v < w.blocks; v++) {
        const vec slope = early_slope(w.target, w.block + v);
        ROLLED for (long row = 0; row < w.rows; row++) {
            const global vec *sums = w.room + NEIGHBOURS * (row * across + 1) * vectors + v;
            global vec *to = (global vec *)w.target->values + w.at + v * w.plane + row * w.pitch;
            ROLLED for (long x = 0; x < w.columns; x++) to[x * w.stride] = leaky(sums[x * vectors], slope);
        }
    }
}
