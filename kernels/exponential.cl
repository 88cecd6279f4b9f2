// The exponential of values up to zero, inline. On the PoCL wheel `exp` is a call, and several times slower.
#include "common.cl"

// exp(x) = power * (1 + rest) for x <= 0, to fp32's precision.
INLINE vec exp_parts(vec x, vec *rest) {
    x = x < -87.0f ? (vec)-87.0f : x;
    const vec shifted = x * M_LOG2E_F + 12582912.0f;  // 1.5 * 2^23: the sum's last bits are the nearest integer
    const vec whole = shifted - 12582912.0f, r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
    const vec high = 1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040));
    *rest = r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * high)));
    union { vec value; WIDE(uint) bits; } power = {shifted};
    power.bits = (power.bits + 127) << 23;
    return power.value;
}

// exp(x) for x <= 0. A GPU has an instruction for it.
INLINE vec decay(vec x) {
#if defined(__x86_64__) || defined(__aarch64__)
    vec rest;
    const vec power = exp_parts(x, &rest);
    return power * rest + power;
#else
    return exp(x);
#endif
}

// exp(x) - 1 for x <= 0, which stays precise near zero.
INLINE vec decay_less_one(vec x) {
    vec rest;
    const vec power = exp_parts(x, &rest);
    return power * rest + (power - 1.0f);
}
