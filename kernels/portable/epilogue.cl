// How a portable convolution ends: out = activation(sum + bias + prologue(residual)) * scale + shift. It can also
// write the output's 2×2 maxima to `pooled`, or its partial statistics, as in moments.cl, but for the peaks.
// terms: [quad][bias, slope, scale, shift][4], all zero for padding lanes, which so stay zero.
#include "portable/quads.cl"

// The kind of a curved activation, or 0 for those that are only a slope below zero, PReLU among them.
#ifndef CURVE
#define CURVE 0
#endif

// `residual`, `pooled` and `partials` may be null. A sample has so many slices, and so many parts in `partials`.
typedef struct {
    const global float *terms;
    Activation activation;
    const global stored *residual;
    PrologueTables residual_prologue;
    global stored *out, *pooled;
    global float4 *partials;
    int slices, parts;
    Shape to;
} Epilogue;
#define EPILOGUE_ARGUMENTS                                                                                    \
    const global float *restrict terms, Activation activation, const global stored *restrict residual,        \
        const global float *restrict residual_scaling, const global float *restrict residual_terms,           \
        global stored *restrict out, global stored *restrict pooled, global float4 *restrict partials, int slices, \
        int parts, Shape to
#define EPILOGUE \
    {terms, activation, residual, {residual_scaling, residual_terms}, out, pooled, partials, slices, parts, to}

typedef struct { float4 bias, slope, scale, shift; Prologue residual; } Terms;

// For the quad that starts at this channel or, with `alone`, four times for the channel itself.
INLINE Terms terms_at(Epilogue e, uint sample, uint channel, const bool alone) {
    const uint at = channel / 4 * 16 + channel % 4;
    const Terms t = {read_row(e.terms, at, alone), read_row(e.terms + 4, at, alone), read_row(e.terms + 8, at, alone),
                     read_row(e.terms + 12, at, alone),
                     prologue_at(e.residual_prologue, e.to.channels, sample, channel, alone)};
    return t;
}

// The epilogue's arithmetic, on a sum that already holds its residual.
INLINE float4 finish(Activation a, Terms t, float4 sum) {
    const Activation curve = {CURVE, a.alpha, a.beta};
    sum += t.bias;
    return (CURVE ? activate((vec)(sum, sum), curve).lo : leaky_quad(sum, t.slope)) * t.scale + t.shift;
}

// Statistics under way. The sums are of deviations from the first value, which keeps them small.
typedef struct { float count, pivot, sum, squares; } Tally;
typedef struct { Tally lane[4]; } QuadTally;
#define NO_TALLY {0.0f, 0.0f, 0.0f, 0.0f}
#define NO_QUAD_TALLY {{NO_TALLY, NO_TALLY, NO_TALLY, NO_TALLY}}

// Adds so many values that equal `mean`.
INLINE void add_values(Tally *t, float count, float mean) {
    if (t->count == 0.0f) t->pivot = mean;
    const float deviation = mean - t->pivot, weighted = count * deviation;
    t->count += count, t->sum += weighted, t->squares += weighted * deviation;
}

INLINE float4 as_partial(Tally t) {
    const float offset = t.sum / MAX(t.count, 1.0f);
    return (float4)(t.count, t.pivot + offset, t.squares - offset * t.sum, 0.0f);
}

// Leaves a quad's partials in local memory, `stride` apart, for `merged_partials`.
INLINE void share_tally(local float4 *shared, const int stride, const QuadTally *t) {
    UNROLL for (int i = 0; i < 4; i++) shared[i * stride] = as_partial(t->lane[i]);
}

INLINE float4 merged_partials(const local float4 *shared, const int count, const int stride) {
    Tally all = NO_TALLY;
    UNROLL for (int i = 0; i < count; i++) {
        const float4 partial = shared[i * stride];
        add_values(&all, partial.x, partial.y);
        all.squares += partial.z;
    }
    return as_partial(all);
}

INLINE void write_partial(Epilogue e, uint sample, uint channel, uint part, float4 partial) {
    if (channel < e.to.channels) e.partials[((size_t)sample * e.to.channels + channel) * e.parts + part] = partial;
}

// For a group of `items` work-items that take the two quads of a block in turn. The whole group must call this.
// `shared` has four places for each item, and four more.
INLINE void write_block_partials(Epilogue e, const QuadTally *t, local float4 *shared, const int items, uint item,
                                 uint sample, uint block, uint part) {
    if (e.partials) share_tally(shared + item, items + 1, t);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (e.partials && item < LANES)
        write_partial(e, sample, block * LANES + item, part,
                      merged_partials(shared + item % 4 * (items + 1) + item / 4, items / 2, 2));
}

// Finishes a quad of up to 8 pixels in place, and stores and tallies the real ones. All residuals set out before the
// first store.
INLINE void write_quads(Epilogue e, uint sample, uint quad, const int count, const Pixel *pixels, float4 *sums,
                        QuadTally *tally) {
#define EACH(n) UNROLL for (int n = 0; n < 8; n++) if (n < count)
    const Terms t = terms_at(e, sample, 4 * quad, false);
    if (e.residual) {
        RawQuad raw[8];
        EACH(n) raw[n] = read_quad(quad_plane(e.residual, pixels_of(e.to), quad), pixels[n]);
        EACH(n) sums[n] += prepared(widen(raw[n]), t.residual, true);
    }
    global stored *plane = e.out + 4 * quad_index(pixels_of(e.to), quad, 0);
    EACH(n) {
        sums[n] = finish(e.activation, t, sums[n]);
        if (!pixels[n].real) continue;
        store_quad(plane, 2 * (size_t)pixels[n].index, sums[n]);
        UNROLL for (int i = 0; i < 4 * SCALED; i++) add_values(&tally->lane[i], 1.0f, component(sums[n], i));
    }
}

INLINE Shape halved(Shape s) {
    s.height /= 2, s.width /= 2;
    return s;
}
