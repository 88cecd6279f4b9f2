// A plane of one pixel, as it is stored and as eight floats.
#include "nvidia/general/ptx.cl"

typedef struct { uint4 words[PIXEL_BYTES / 16]; } Pixel;

INLINE float8 decoded(Pixel p) {
#if HALF
    const uint4 v = p.words[0];
    return (float8)(from_halves(v.x), from_halves(v.y), from_halves(v.z), from_halves(v.w));
#else
    return (float8)(as_float4(p.words[0]), as_float4(p.words[1]));
#endif
}

INLINE Pixel encoded(float8 v) {
#if HALF
    const Pixel p = {{(uint4)(to_halves(v.s0, v.s1), to_halves(v.s2, v.s3), to_halves(v.s4, v.s5), to_halves(v.s6, v.s7))}};
#else
    const Pixel p = {{as_uint4(v.lo), as_uint4(v.hi)}};
#endif
    return p;
}
