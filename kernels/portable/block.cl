// What the portable convolutions share: how they read their sources, and the epilogue that ends them.
// Tensors have 8 lanes. A quad is half of such a block: four channels of one pixel.
#include "activation.cl"

#if LANES != 8
#error "The portable kernels need blocks of 8 channels"
#endif

// The kind of a curved activation, or 0 for those that are only a slope below zero: none, ReLU and leaky ReLU.
#ifndef CURVE
#define CURVE 0
#endif

#define SLAB 32  // weights are packed in slabs of this many outputs

INLINE float component(float4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// A quad as it is stored. Kernels widen it only when they use it, so that they do not wait for the load.
#if HALF
typedef uint2 RawQuad;
INLINE float4 widen(RawQuad raw) { return vloada_half4(0, (const half *)&raw); }
INLINE void store_quad(global half *p, size_t at, float4 v) { vstorea_half4(v, at, p); }
#else
typedef float4 RawQuad;
INLINE float4 widen(RawQuad raw) { return raw; }
INLINE void store_quad(global float *p, size_t at, float4 v) { ((global float4 *)p)[at] = v; }
#endif

// Where a quad of a pixel is, in quads, in a tensor of `pixels` pixels.
INLINE size_t quad_index(size_t pixels, uint quad, size_t pixel) { return (quad / 2 * pixels + pixel) * 2 + quad % 2; }

// The quad of a pixel, given that of pixel 0. Pixel -1 is padding.
INLINE RawQuad read_quad(const global RawQuad *plane, int pixel) {
    RawQuad raw = 0;
    if (pixel >= 0) raw = plane[2 * (size_t)pixel];
    return raw;
}

// One of the two tensors that a convolution reads as if they were joined; the second may have no channels.
// `upsampled` is 1 if each pixel stands for 2×2. Outside its window a tensor may hold garbage.
typedef struct { int channels, upsampled, pixels, height, width; Window window; } Source;
#define SOURCE_ARGUMENTS \
    const global stored *restrict first_data, Source first, const global stored *restrict second_data, Source second

// Field by field, which keeps the result in registers.
INLINE Source either(bool take_a, Source a, Source b) {
#define PICK(field) (take_a ? a.field : b.field)
    const Source s = {PICK(channels), PICK(upsampled), PICK(pixels), PICK(height), PICK(width),
                      {PICK(window.top), PICK(window.left), PICK(window.bottom), PICK(window.right)}};
    return s;
}

// The source's pixel for a position of the convolution's input, or -1 for padding.
INLINE int pixel_at(Source s, int image, int y, int x) {
    y >>= s.upsampled, x >>= s.upsampled;
    const bool real = (y >= s.window.top) & (y < s.window.bottom) & (x >= s.window.left) & (x < s.window.right);
    return real ? (image * s.height + y) * s.width + x : -1;
}

// The part of the output that a launch computes: in each image, rows × columns cells from this corner on.
typedef struct { int top, left, rows, columns; } Grid;

// The corner of a cell of this size. Cells are counted through the batch, and then on through `block`.
INLINE Place cell_of(Grid grid, int batch, uint cell, int height, int width) {
    const Shape cells = {batch, 1, grid.rows, grid.columns};
    Place p = place_of(cells, cell);
    p.y = grid.top + p.y * height, p.x = grid.left + p.x * width;
    return p;
}

// out = activation(sum + bias + residual) * scale + shift, and `pooled` is its 2×2 maximum. `residual` and
// `pooled` may be null. terms: [quad][bias, scale, shift][4], all zero for padding lanes, which so stay zero.
typedef struct {
    const global float4 *terms;
    Activation activation;
    const global stored *residual;
    global stored *out, *pooled;
    Shape to;
} Epilogue;
#define EPILOGUE_ARGUMENTS                                                                         \
    const global float4 *restrict terms, Activation activation, const global stored *restrict residual, \
        global stored *restrict out, global stored *restrict pooled, Shape to
#define EPILOGUE {terms, activation, residual, out, pooled, to}

typedef struct { float4 bias, scale, shift; } Terms;

INLINE Terms terms_of_quad(Epilogue e, int quad) {
    const Terms t = {e.terms[3 * quad], e.terms[3 * quad + 1], e.terms[3 * quad + 2]};
    return t;
}

INLINE Terms terms_of_channel(Epilogue e, int channel) {
    const global float *at = (const global float *)(e.terms + channel / 4 * 3) + channel % 4;
    const Terms t = {(float4)at[0], (float4)at[4], (float4)at[8]};
    return t;
}

// The epilogue's arithmetic, on a sum that already holds its residual.
INLINE float4 finish(Activation a, Terms t, float4 sum) {
    const vec x = (vec)(sum + t.bias, (float4)0.0f);
    const Activation curve = {CURVE, a.alpha, a.beta};
    return (CURVE ? activate(x, curve) : leaky(x, a.alpha)).lo * t.scale + t.shift;
}

// Finishes and stores the quad at this index, and returns it.
INLINE float4 write_quad(Epilogue e, Terms t, size_t at, float4 sum) {
    if (e.residual) sum += widen(((const global RawQuad *)e.residual)[at]);
    sum = finish(e.activation, t, sum);
    store_quad(e.out, at, sum);
    return sum;
}

INLINE float4 larger_quad(float4 a, float4 b) { return larger((vec)(a, a), (vec)(b, b)).lo; }
INLINE int quads_of(Shape s) { return 2 * blocks_of(s); }

INLINE Shape halved(Shape s) {
    s.height /= 2, s.width /= 2;
    return s;
}
