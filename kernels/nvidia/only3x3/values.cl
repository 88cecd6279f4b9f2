// A plane of a pixel: eight channels, in registers and in memory.
#include "nvidia/only3x3/signals.cl"

// One row of the job's parameters, for this lane's plane in a group of 32 outputs.
INLINE Lanes parameter(const local float4 *parameters, uint rows, int group, uint row, uint lane) {
    const local float4 *at = parameters + (group * rows + row) * 8 + lane % 4 * 2;
    const Lanes values = {(float8)(at[0], at[1])};
    return values;
}

INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// A pixel of a plane as it is stored, and the larger of two such words.
#if HALF
#define WORDS 4
INLINE void encode(uint *words, float8 plane) {
    const Lanes v = {plane};
    EACH(j, 4) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(words[j]) : "f"(v.lane[2 * j]), "f"(v.lane[2 * j + 1]));
}
// With ReLU, which keeps a NaN. See `add_bias` for infinities.
INLINE void encode_relu(uint *words, float8 plane) {
    const Lanes v = {plane};
    EACH(j, 4) asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(words[j]) : "f"(v.lane[2 * j]), "f"(v.lane[2 * j + 1]));
}
INLINE uint larger_word(uint a, uint b) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
INLINE float2 decode_pair(float word) {
    float low, high;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high) : "r"(as_uint(word)));
    return (float2)(low, high);
}
INLINE float8 load_pixel(ulong address) {
    const float4 words = load_fresh(address);
    return (float8)(decode_pair(words.x), decode_pair(words.y), decode_pair(words.z), decode_pair(words.w));
}
#else
#define WORDS 8
INLINE void encode(uint *words, float8 plane) {
    const Lanes v = {plane};
    EACH(j, 8) words[j] = as_uint(v.lane[j]);
}
#define encode_relu encode  // not used
INLINE uint larger_word(uint a, uint b) { return as_uint(max_or_nan(as_float(a), as_float(b))); }
INLINE float8 load_pixel(ulong address) { return (float8)(load_fresh(address), load_fresh(address + 16)); }
#endif

// With no branch, so that the work on several pixels can overlap.
INLINE void store_pixel_if(bool wanted, ulong address, const uint *words) {
    EACH(j, WORDS / 4)
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5}; }"
                     ::"r"((uint)wanted), "l"(address + 16 * j), "r"(words[4 * j]), "r"(words[4 * j + 1]),
                       "r"(words[4 * j + 2]), "r"(words[4 * j + 3]));
}

// In a staging buffer whose planes have this many pixels.
INLINE void put_in_staging(uint staging, uint pixels, uint plane, uint pixel, const uint *words) {
    store_local(staging + 16 * (plane * (pixels + 2) + pixel), (uint4)(words[0], words[1], words[2], words[3]));
}

INLINE ulong place_in(ulong tensor, uint pixels, uint plane, int pixel) {
    ulong place = tensor + (ulong)plane * pixels * PIXEL_BYTES;
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(place) : "r"(pixel), "n"(PIXEL_BYTES));
    return place;
}
