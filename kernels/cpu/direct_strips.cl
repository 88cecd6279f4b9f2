// The two methods of direct.cl that multiply whole vectors of the sheets by vectors of weights, a strip at a time.
//
// Depthwise: a panel is one block, a step is one tap, and each lane is a channel of its own.
// Narrow, for a planar output, which would leave a register tile's lanes empty: a panel is one channel. A step is one
// block, and the lanes are added up in the end. If the sources are planar too, the lanes are pixels, and a step is one
// channel, whose weight fills a vector.
#include "cpu/direct_work.cl"

#define STRIP 8  // neighbouring vectors that share each weight they load
#define EACH_IN_STRIP(t) UNROLL for (int t = 0; t < STRIP; t++)

INLINE float8 in_eight_lanes(vec v) {
#if LANES == 16
    return v.lo + v.hi;
#elif LANES == 8
    return v;
#else
    return (float8)(v, (float4)0.0f);
#endif
}

// Adds neighbours within each half, which is one instruction on x86.
INLINE float8 add_pairs(float8 a, float8 b) {
    return (float8)(a.s02, b.s02, a.s46, b.s46) + (float8)(a.s13, b.s13, a.s57, b.s57);
}

// The sum of each vector's lanes.
INLINE float8 totals_of(const vec *sums) {
    float8 pairs[STRIP / 2];
    UNROLL for (int t = 0; t < STRIP / 2; t++)
        pairs[t] = add_pairs(in_eight_lanes(sums[2 * t]), in_eight_lanes(sums[2 * t + 1]));
    const float8 first = add_pairs(pairs[0], pairs[1]), second = add_pairs(pairs[2], pairs[3]);
    return (float8)(first.lo, second.lo) + (float8)(first.hi, second.hi);
}

// Narrow rows gather in the room.
OUTLINED void multiply_strips(const Work *work, bool narrow) {
    const Work w = *work;
    const vec bias = parameter(w.target, BIAS, w.block), slope = early_slope(w.target, w.block);
    const bool adds_lanes = narrow && !w.planar;
    const long vectors = w.planar ? CEIL_DIV(w.columns, LANES) : w.columns, stride = narrow ? 1 : w.stride;
    w.fetches->calls = w.phases * w.rows * CEIL_DIV(vectors, STRIP);
    const vec start = adds_lanes ? (vec)0.0f : bias;
    ROLLED for (long row = 0; row < w.rows; row++) {
        const long at = w.at + row * w.pitch;
        global vec *to = narrow ? w.room : (global vec *)w.target->values + at;
        ROLLED for (long x = 0; x < vectors; x += STRIP) {
            const global float *first = w.in + row * w.in_pitch + x * LANES;
            keep_pace(w.fetches);
            vec sums[STRIP];
            EACH_IN_STRIP(t) sums[t] = start;
            ROLLED for (long step = 0; step < w.steps; step++) {
                const global loose_vec *in = (const global loose_vec *)(first + w.offsets[step]);
                EACH_IN_STRIP(t) sums[t] += in[t] * ((const global vec *)w.weights)[step];
            }
            if (adds_lanes) ((global float8 *)to)[x / STRIP] = totals_of(sums);
            else if (stride == 1 && x + STRIP <= vectors) EACH_IN_STRIP(t) to[x + t] = leaky(sums[t], slope);
            else EACH_IN_STRIP(t) if (x + t < vectors) to[(x + t) * stride] = leaky(sums[t], slope);
        }
        if (adds_lanes) ROLLED for (long i = 0; i < CEIL_DIV(w.columns, LANES); i++) to[i] = leaky(to[i] + bias, slope);
        if (narrow) copy_floats(w.target->values + at, w.stride, (const global float *)to, 1, w.columns);
    }
}
