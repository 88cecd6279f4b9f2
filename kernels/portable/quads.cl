// What all portable kernels share. Tensors have 8 lanes. A quad is half of such a block: four channels of one pixel.
// The slices of volumes lie in the batch, and a sample is one image or one volume.
#include "activation.cl"

#if LANES != 8
#error "The portable kernels need blocks of 8 channels"
#endif

// Whether there may be prologues, or statistics to give. Programs without them need fewer registers.
#ifndef SCALED
#define SCALED 0
#endif

#define SLAB 32  // weights are packed in slabs of this many outputs

INLINE float component(float4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
INLINE float4 leaky_quad(float4 x, float4 slope) { return leaky((vec)(x, x), (vec)(slope, slope)).lo; }
INLINE float4 larger_quad(float4 a, float4 b) { return larger((vec)(a, a), (vec)(b, b)).lo; }
INLINE int quads_of(Shape s) { return 2 * blocks_of(s); }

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

// A pixel of a tensor, counted through the batch. One that is not real is padding, or lies past an edge.
typedef struct { uint index; bool real; } Pixel;

// A quad of pixel 0, and from there that of any pixel, with zero for one that is not real.
INLINE const global char *quad_plane(const global stored *data, uint pixels, uint quad) {
    return (const global char *)data + (size_t)(quad / 2) * pixels * (2 * sizeof(RawQuad)) + quad % 2 * sizeof(RawQuad);
}

INLINE RawQuad read_quad(const global char *plane, Pixel pixel) {
    RawQuad raw = 0;
    if (pixel.real) raw = *(const global RawQuad *)(plane + (size_t)pixel.index * (2 * sizeof(RawQuad)));
    return raw;
}

// A prologue is leaky(x * scale + shift, slope). Its `scaling` is [sample][scale, shift][channel] and its `terms`
// are [scale, shift, slope][channel], with rows padded to 16. Either may be null; with a scaling, only the terms'
// slopes count.
typedef struct { const global float *scaling, *terms; } PrologueTables;
typedef struct { float4 scale, shift, slope; } Prologue;

// For the quad that starts at this channel or, with `alone`, four times for the channel itself.
INLINE float4 read_row(const global float *row, uint channel, const bool alone) {
    return alone ? (float4)row[channel] : *(const global float4 *)(row + channel);
}

INLINE Prologue prologue_at(PrologueTables tables, int channels, uint sample, uint channel, const bool alone) {
    Prologue p = {(float4)1.0f, (float4)0.0f, (float4)1.0f};
    if (!SCALED) return p;
    const uint row = CEIL_DIV((uint)channels, 16) * 16;
    const global float *factors = tables.scaling ? tables.scaling + 2 * sample * row : tables.terms;
    if (factors) p.scale = read_row(factors, channel, alone), p.shift = read_row(factors, row + channel, alone);
    if (tables.terms) p.slope = read_row(tables.terms, 2 * row + channel, alone);
    return p;
}

// Padding, which is not `real`, stays zero.
INLINE float4 prepared(float4 x, Prologue p, bool real) {
    return SCALED && real ? leaky_quad(x * p.scale + p.shift, p.slope) : x;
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
