// Shared by every kernel. The host defines LANES, and HALF for fp16 storage.
//
// A tensor is [channel / LANES][batch][row][column] of vectors: LANES channels of one pixel. Lanes past
// the last channel hold zero. Arithmetic is always fp32.
//
// On the PoCL wheel built-ins such as fma, min and vload8 are real calls, several times slower than
// `a * b + c`, MIN and a pointer cast. Comparisons are written so that a NaN passes through.
#pragma OPENCL FP_CONTRACT ON
#if defined(__clang__) && defined(__x86_64__)
#pragma clang diagnostic ignored "-Wpsabi"  // float16 without AVX-512
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define GROUP_OF(items) __attribute__((reqd_work_group_size(items, 1, 1)))
// Clang splits 512-bit vectors in two unless it is told not to.
#if LANES == 16 && defined(__clang__) && defined(__x86_64__)
#define FULL_WIDTH __attribute__((min_vector_width(512)))
#else
#define FULL_WIDTH
#endif
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#if LANES == 1
#define WIDE(name) name
#else
#define WIDE(name) JOIN(name, LANES)
#endif
typedef WIDE(float) vec;
typedef union { vec all; float lane[LANES]; } Lanes;

// `load` and `store` count vectors; `load_value` and `store_value` count single values.
#if HALF
#define stored half
#if LANES < 4
INLINE vec load(const global half *p, size_t at) { return WIDE(vload_half)(at, p); }
INLINE void store(global half *p, size_t at, vec v) { WIDE(vstore_half)(v, at, p); }
#else
// vload_half and vstore_half promise no alignment, so on global memory a GPU would move each value by itself.
#if LANES == 4
typedef uint2 Halves;
#elif LANES == 8
typedef uint4 Halves;
#else
typedef uint8 Halves;
#endif
INLINE vec load(const global half *p, size_t at) {
    const Halves raw = ((const global Halves *)p)[at];
    return WIDE(vload_half)(0, (const half *)&raw);
}
INLINE void store(global half *p, size_t at, vec v) {
    Halves raw;
    WIDE(vstore_half)(v, 0, (half *)&raw);
    ((global Halves *)p)[at] = raw;
}
#endif
INLINE float load_value(const global half *p, size_t at) { return vload_half(at, p); }
INLINE void store_value(global half *p, size_t at, float v) { vstore_half(v, at, p); }
#else
#define stored float
INLINE vec load(const global float *p, size_t at) { return ((const global vec *)p)[at]; }
INLINE void store(global float *p, size_t at, vec v) { ((global vec *)p)[at] = v; }
INLINE float load_value(const global float *p, size_t at) { return p[at]; }
INLINE void store_value(global float *p, size_t at, float v) { p[at] = v; }
#endif

typedef struct { int batch, channels, height, width; } Shape;
typedef struct { int top, left, bottom, right; } Window;
// A sliding window: its size, its step, the distance between its taps, and the padding before the image.
typedef struct { int rows, columns, stride_y, stride_x, dilation_y, dilation_x, top, left; } Sliding;
typedef struct { int block, image, y, x; } Place;

INLINE int blocks_of(Shape s) { return CEIL_DIV(s.channels, LANES); }
INLINE size_t pixels_of(Shape s) { return (size_t)s.batch * s.height * s.width; }
INLINE size_t vectors_of(Shape s) { return blocks_of(s) * pixels_of(s); }
INLINE bool inside(Shape s, int y, int x) { return (uint)y < (uint)s.height && (uint)x < (uint)s.width; }

INLINE size_t index_of(Shape s, int block, int image, int y, int x) {
    return (((size_t)block * s.batch + image) * s.height + y) * s.width + x;
}

// Where one channel of a pixel is, in values; `pixel` counts through the whole batch.
INLINE size_t value_index(Shape s, uint channel, size_t pixel) {
    return (channel / LANES * pixels_of(s) + pixel) * LANES + channel % LANES;
}

// The inverse of index_of.
INLINE Place place_of(Shape s, uint index) {
    const uint row = index / (uint)s.width, plane = row / (uint)s.height, block = plane / (uint)s.batch;
    const Place p = {block, plane - block * s.batch, row - plane * s.height, index - row * s.width};
    return p;
}

INLINE int block_of(Shape s, uint index) { return index / (uint)pixels_of(s); }

// get_local_id(0), for kernels with barriers. Where the compiler reuses that call's own result after a barrier,
// PoCL 5 gives every work-item the last one's id.
INLINE uint own_item(void) {
#ifdef POCL_DEVICE_ADDRESS_BITS
    volatile
#endif
    uint item = get_local_id(0);
    return item;
}

// v, with zero in the lanes past the last channel.
INLINE vec zero_padding(vec v, int block, int channels) {
    if ((block + 1) * LANES <= channels) return v;
    Lanes kept = {v};
    UNROLL for (int i = 0; i < LANES; i++) if (block * LANES + i >= channels) kept.lane[i] = 0.0f;
    return kept.all;
}

// The larger of the two, or NaN if either is.
INLINE vec larger(vec a, vec b) { return (a > b) | (a != a) ? a : b; }

// Mirrors a position into 0..size. With `repeat_edge` the edge pixel appears twice.
INLINE int mirror(int at, int size, int repeat_edge) {
    if ((uint)at < (uint)size) return at;
    const int period = MAX(2 * (size - 1 + repeat_edge), 1), phase = (at % period + period) % period;
    return phase < size ? phase : period - repeat_edge - phase;
}
