// out = activation(op(sources)) in one pass over memory, where each source has a prologue and the op is nothing,
// a binary op, a pool or a resize. It can give the output's statistics too, without the peaks.
//
// A work-group computes one part of a sample in one block of channels: `steps` vectors for each work-item. On a
// processor a group is one item. A block of the layout may be SHARES times as wide as LANES: neighbouring items
// then share a pixel, which keeps a GPU's loads contiguous and its registers few.
#include "activation.cl"
#include "layers/arithmetic.cl"
#include "moments.cl"

#define COPY 0
#define BINARY 1
#define POOL 2
#define RESIZE 3
#define STRIDE (ITEMS / SHARES)  // pixels from one of a work-item's steps to the next
#define RUN 32                   // values that are summed round one pivot, before they join the moments

// `padded` is the length of a row in `scaling`, [sample][scale, shift], and in `terms`, [scale, shift, slope].
// Either may be null. Without terms there is no activation.
typedef struct { Shape shape; int upsampled, padded; } Extent;
#define SOURCE(name)                                                                                          \
    const global stored *restrict name##_data, Extent name##_extent, const global vec *restrict name##_scaling, \
        const global vec *restrict name##_terms, Activation name##_activation
#define OPEN(name, curve) \
    open_source(name##_data, name##_extent, name##_scaling, name##_terms, name##_activation, curve, vector, sample)

typedef struct {
    const global stored *data;
    Extent extent;
    vec scale, shift, slope;
    Activation activation;
} Source;

// `vector` says which LANES channels the work-item computes.
INLINE Source open_source(const global stored *data, Extent e, const global vec *scaling, const global vec *terms,
                          Activation a, const int curve, uint vector, uint sample) {
    if (OP == BINARY && e.shape.channels == 1) vector = 0;
    const uint row = e.padded / LANES;
    Source s = {data + (vector / SHARES * pixels_of(e.shape) * SHARES + vector % SHARES) * LANES, e,
                (vec)1.0f, (vec)0.0f, (vec)1.0f, {curve, a.alpha, a.beta}};
    if (scaling) s.scale = scaling[2 * sample * row + vector], s.shift = scaling[(2 * sample + 1) * row + vector];
    if (terms) {
        s.scale *= terms[vector], s.shift = s.shift * terms[vector] + terms[row + vector];
        s.slope = terms[2 * row + vector];
    }
    return s;
}

// LINEAR stands for all activations that are only a slope below zero, which so share a program.
INLINE vec sloped_or_curved(vec x, vec slope, Activation a) { return a.kind ? activate(x, a) : leaky(x, slope); }

INLINE vec read_pixel(const Source *s, uint pixel) {
    return sloped_or_curved(load(s->data, (size_t)pixel * SHARES) * s->scale + s->shift, s->slope, s->activation);
}

INLINE vec read(const Source *s, uint image, uint y, uint x) {
    return read_pixel(s, (image * s->extent.shape.height + y) * s->extent.shape.width + x);
}

#if OP == BINARY
#define OP_ARGUMENTS SOURCE(second), int kind,

// An axis of length 1 is repeated.
INLINE vec broadcast(const Source *s, Place p) {
    const Shape from = s->extent.shape;
    const int up = s->extent.upsampled;
    const Lanes v = {read(s, p.image, from.height > 1 ? p.y >> up : 0, from.width > 1 ? p.x >> up : 0)};
    return from.channels > 1 ? v.all : (vec)v.lane[0];
}


#if BROADCASTS
#define COMPUTE(p, at) combined(broadcast(&first, p), broadcast(&second, p), kind)
#else
#define COMPUTE(p, at) combined(read_pixel(&first, at), read_pixel(&second, at), kind)
#endif

#elif OP == POOL
#define OP_ARGUMENTS Sliding k, int maximum, Window counted,

// Padding is skipped. An average divides by the part of the window that lies in `counted`.
INLINE vec pooled(const Source *s, Place p, Sliding k, int maximum, Window counted) {
    const int top = p.y * k.stride_y - k.top, left = p.x * k.stride_x - k.left;
    vec result = maximum ? -INFINITY : 0.0f;
    ROLLED for (int y = MAX(top, 0); y < MIN(top + k.rows, s->extent.shape.height); y++)
        ROLLED for (int x = MAX(left, 0); x < MIN(left + k.columns, s->extent.shape.width); x++) {
            const vec value = read(s, p.image, y, x);
            result = maximum ? larger(result, value) : result + value;
        }
    if (maximum) return result;
    const int rows = MIN(top + k.rows, counted.bottom) - MAX(top, counted.top);
    return result / (float)(rows * (MIN(left + k.columns, counted.right) - MAX(left, counted.left)));
}
#define COMPUTE(p, at) pooled(&first, p, k, maximum, counted)

#elif OP == RESIZE
typedef struct { int first, second; float weight; } Taps;  // the weight is the second's
#define OP_ARGUMENTS const global Taps *restrict rows, const global Taps *restrict columns, int linear,

INLINE vec along_row(const Source *s, int image, int y, Taps x) {
    return read(s, image, y, x.first) * (1.0f - x.weight) + read(s, image, y, x.second) * x.weight;
}

INLINE vec resized(const Source *s, int image, Taps y, Taps x, int linear) {
    if (!linear) return read(s, image, y.first, x.first);
    return along_row(s, image, y.first, x) * (1.0f - y.weight) + along_row(s, image, y.second, x) * y.weight;
}
#define COMPUTE(p, at) resized(&first, p.image, rows[p.y], columns[p.x], linear)

#else
#define OP_ARGUMENTS
#define COMPUTE(p, at) read_pixel(&first, at)
#endif

// Moves on by a number of pixels that `place_of` has taken apart, which spares a division at each step.
INLINE Place advanced(Place p, Place by, Shape to) {
    p.x += by.x, p.y += by.y, p.image += by.image;
    if (p.x >= to.width) p.x -= to.width, p.y++;
    if (p.y >= to.height) p.y -= to.height, p.image++;
    return p;
}

// `slopes` may be null, and `partials` without STATISTICS. Groups count parts first, then samples, then blocks.
kernel FULL_WIDTH GROUP_OF(ITEMS) void map(SOURCE(first), OP_ARGUMENTS const global vec *restrict slopes,
                                           Activation activation, global stored *restrict out, Shape to, int slices,
                                           int steps, global float4 *restrict partials) {
    const uint item = own_item(), pixels = slices * to.height * to.width;
    const Shape work = {1, 1, to.batch / slices, CEIL_DIV(pixels, steps * STRIDE)};
    const Place mine = place_of(work, get_group_id(0));
    const uint sample = mine.y, part = mine.x, vector = mine.block * SHARES + item % SHARES;
    const Source first = OPEN(first, FIRST_CURVE);
#if OP == BINARY
    const Source second = OPEN(second, SECOND_CURVE);
#endif
    const Activation curve = {CURVE, activation.alpha, activation.beta};
    const vec slope = slopes ? slopes[vector] : (vec)1.0f;

    const uint start = sample * pixels + part * steps * STRIDE + item / SHARES;
    const uint stop = sample * pixels + MIN((part + 1) * steps * STRIDE, pixels);
    const Place by = place_of(to, STRIDE);
    Place p = place_of(to, start);
    Moments all = no_moments();
    ROLLED for (uint at = start; at < stop;) {
        const uint run_stop = MIN(at + RUN * STRIDE, stop);
        Moments run = no_moments();
        vec pivot = 0.0f;
        ROLLED for (; at < run_stop; at += STRIDE, p = advanced(p, by, to)) {
            const vec value = zero_padding(sloped_or_curved(COMPUTE(p, at), slope, curve), vector, to.channels);
            store(out, (mine.block * pixels_of(to) + at) * SHARES + item % SHARES, value);
            if (!STATISTICS) continue;
            if (run.count++ == 0.0f) pivot = value;
            const vec deviation = value - pivot;
            run.mean += deviation, run.squares += deviation * deviation;
        }
        if (!STATISTICS) continue;
        const vec offset = run.mean * (1.0f / run.count);
        run.squares -= offset * run.mean, run.mean = pivot + offset;
        all = merged(all, run);
    }

#if STATISTICS
    local Moments shared[ITEMS];
    all = merged_in_group(all, shared, item, SHARES);
    if (item < SHARES) write_moments(partials, all, sample, to.channels, vector, part, work.width);
#endif
}
