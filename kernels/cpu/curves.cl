// The activations that are more than a slope below zero, on rows that are in the cache.
//
// Every program has the common ones, so that a model needs few programs. The host defines one more, RARE_CURVE, or 0.
#include "activation.cl"
#include "cpu/compiler.cl"

#define CURVES_AT_ONCE 4  // one alone is a long chain, in which each step waits for the last

#define EACH_CURVE(k) UNROLL for (int k = 0; k < CURVES_AT_ONCE; k++)

// x / (1 + 2^t), where t = -x log2(e) is split into a whole number and a fraction. Swish takes a good share of some
// networks' time, and this is half as long as `activate`. The polynomial is within 1e-7 of 2^fraction.
INLINE void swish(vec *x) {
    const float rounder = 12582912.0f + 127;  // 1.5 * 2^23 and an exponent's bias: a sum's last bits are an exponent
    const float terms[] = {0.00967151392f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f};
    vec t[CURVES_AT_ONCE], rounded[CURVES_AT_ONCE], power[CURVES_AT_ONCE];
    EACH_CURVE(k) t[k] = x[k] * -M_LOG2E_F;
    EACH_CURVE(k) t[k] = t[k] < 126.0f ? t[k] : (vec)126.0f, t[k] = t[k] > -126.0f ? t[k] : (vec)-126.0f;
    EACH_CURVE(k) rounded[k] = t[k] + rounder;
    EACH_CURVE(k) t[k] -= rounded[k] - rounder, power[k] = 0.0013264725f;
    UNROLL for (int i = 0; i < 5; i++) EACH_CURVE(k) power[k] = power[k] * t[k] + terms[i];
    EACH_CURVE(k) x[k] /= power[k] * WIDE(as_float)(WIDE(as_int)(rounded[k]) << 23) + 1.0f;
}

INLINE void curve_all(global vec *values, long count, Activation a, const int kind) {
    a.kind = kind;
    ROLLED for (; count > 0; count -= CURVES_AT_ONCE, values += CURVES_AT_ONCE) {
        vec x[CURVES_AT_ONCE];
        if (count >= CURVES_AT_ONCE) EACH_CURVE(k) x[k] = values[k];
        else EACH_CURVE(k) x[k] = values[MIN(k, count - 1)];
        if (kind == SWISH) swish(x);
        else EACH_CURVE(k) x[k] = activate(x[k], a);
        EACH_CURVE(k) if (k < count) values[k] = x[k];
    }
}

OUTLINED void curve_row(global vec *values, long count, const Activation *activation) {
    const Activation a = *activation;
    if (a.kind == SWISH) curve_all(values, count, a, SWISH);
    else if (a.kind == CLIP) curve_all(values, count, a, CLIP);
    else if (a.kind == HARD_SWISH) curve_all(values, count, a, HARD_SWISH);
    else if (RARE_CURVE) curve_all(values, count, a, RARE_CURVE);
}
