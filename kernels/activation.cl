// The activations, for the plain kernel and for the epilogue of tuned convolutions.
// None of them turns a NaN or an infinity into a number, so that an overflow reaches the output.
#include "exponential.cl"

// In the order of ActivationKind in unetcl/graph/ops/pointwise.py.
enum { LINEAR, RELU, LEAKY_RELU, CLIP, ELU, SWISH, GELU, GELU_TANH, TANH, SIGMOID, HARD_SIGMOID, HARD_SWISH, SOFTPLUS, MISH,
       SQRT, EXP };
typedef struct { int kind; float alpha, beta; } Activation;

// A slope of 0 is ReLU, and 1 is no activation. Minus infinity times zero is NaN.
INLINE vec leaky(vec x, vec slope) { return x < 0.0f ? x * slope : x; }
// Zero, or NaN if x is not finite.
INLINE vec taint(vec x) { return x * 0.0f; }
INLINE vec clipped(vec x, float low, float high) { return (x < low ? (vec)low : x > high ? (vec)high : x) + taint(x); }
INLINE vec below_zero(vec x) { return x < 0.0f ? x : -x; }
INLINE vec softplus(vec x) { return (x > 0.0f ? x : (vec)0.0f) + log1p(decay(below_zero(x))); }

// The logistic function, which takes an infinity to 0 or 1.
INLINE vec squashed(vec x) {
    const vec small = decay(below_zero(x));
    return (x < 0.0f ? small : (vec)1.0f) / (1.0f + small);
}

INLINE vec logistic(vec x) { return squashed(x) + taint(x); }

INLINE vec hyperbolic_tangent(vec x) {
    const vec less = decay_less_one(2.0f * below_zero(x));
    return (x < 0.0f ? less : -less) / (2.0f + less);
}

// The normal distribution's tail is from formula 7.1.26 of Abramowitz and Stegun, and within 1e-7.
INLINE vec exact_gelu(vec x) {
    const vec t = 1.0f / (1.0f - 0.3275911f * M_SQRT1_2_F * below_zero(x));
    const vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const vec tail = 0.5f * t * series * decay(-0.5f * x * x);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

// tanh(softplus(x)), as a ratio of powers of exp(-|x|).
INLINE vec mish_gate(vec x) {
    const vec s = decay(below_zero(x)), upper = x < 0.0f ? s * (s + 2.0f) : 1.0f + 2.0f * s;
    return upper / (upper + (x < 0.0f ? (vec)2.0f : 2.0f * s * s));
}

INLINE vec activate(vec x, Activation a) {
    switch (a.kind) {
    case RELU: return leaky(x, 0.0f);
    case LEAKY_RELU: return leaky(x, a.alpha);
    case CLIP: return clipped(x, a.alpha, a.beta);
    case ELU: return a.beta * (x < 0.0f ? a.alpha * decay_less_one(x) + taint(x) : x);
    case SWISH: return x * squashed(x);
    case GELU: return exact_gelu(x);
    case GELU_TANH: return x * squashed(1.5957691216f * (x + 0.044715f * x * x * x));
    case TANH: return hyperbolic_tangent(x) + taint(x);
    case SIGMOID: return logistic(x);
    case HARD_SIGMOID: return clipped(a.alpha * x + a.beta, 0.0f, 1.0f);
    case HARD_SWISH: return x * clipped(a.alpha * x + a.beta, 0.0f, 1.0f);
    case SOFTPLUS: return softplus(x) + taint(x);
    case MISH: return x * mish_gate(x);
    case SQRT: return sqrt(x);
    case EXP: return exp(x) + taint(x);
    default: return x;
    }
}
