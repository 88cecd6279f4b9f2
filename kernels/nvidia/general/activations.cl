// The activations that are more than a slope, on eight values. The common ones are unrolled.
#include "nvidia/general/ptx.cl"

// NVIDIA's compiler would copy it byte by byte.
INLINE Activation activation_at(const local Activation *a) { return (Activation){a->kind, a->alpha, a->beta}; }

INLINE float quick_logistic(float x) { return quick_reciprocal(1.0f + quick_exp2(-M_LOG2E_F * x)); }

// Special functions are the limit, and fp16 can do with one.
INLINE float quick_swish(float x) { return HALF ? 0.5f * x * rough_tanh(0.5f * x) + 0.5f * x : x * quick_logistic(x); }

INLINE float8 activated(float8 values, Activation a) {
    Plane x = {values};
    if (a.kind == SWISH) EACH(i, 8) x.at[i] = quick_swish(x.at[i]);
    else if (a.kind == SIGMOID) EACH(i, 8) x.at[i] = quick_logistic(x.at[i]) + taint(x.at[i]);
#define UNROLLED(KIND) else if (a.kind == KIND) EACH(i, 8) x.at[i] = activate(x.at[i], (Activation){KIND, a.alpha, a.beta})
    UNROLLED(CLIP);
    UNROLLED(HARD_SWISH);
    UNROLLED(ELU);
    UNROLLED(GELU);
    else  // the values take turns, so that the long code of the rest is there once
        ROLLED for (int i = 0; i < 8; i++) x.all = (float8)(x.all.s1234, x.all.s567, activate(x.all.s0, a));
    return x.all;
}
