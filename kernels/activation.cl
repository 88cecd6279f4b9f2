// The activations, for the plain kernel and for the epilogue of tuned convolutions.
// None of them turns a NaN or an infinity into a number, so that an overflow reaches the output.
#include "common.cl"

// In the order of ActivationKind in unetcl/graph/ops/pointwise.py.
enum { LINEAR, RELU, LEAKY_RELU, CLIP, ELU, SWISH, GELU, GELU_TANH, TANH, SIGMOID, HARD_SIGMOID, HARD_SWISH, SOFTPLUS, MISH,
       SQRT, EXP };
typedef struct { int kind; float alpha, beta; } Activation;

// A slope of 0 is ReLU, and 1 is no activation. Minus infinity times zero is NaN.
INLINE vec leaky(vec x, vec slope) { return x < 0.0f ? x * slope : x; }
// Zero, or NaN if x is not finite.
INLINE vec taint(vec x) { return x * 0.0f; }
INLINE vec clipped(vec x, float low, float high) { return (x < low ? (vec)low : x > high ? (vec)high : x) + taint(x); }
INLINE vec logistic(vec x) { return 1.0f / (1.0f + exp(-x)) + taint(x); }
INLINE vec softplus(vec x) { return (x > 0.0f ? x : (vec)0.0f) + log1p(exp(-fabs(x))); }

INLINE vec activate(vec x, Activation a) {
    switch (a.kind) {
    case RELU: return leaky(x, 0.0f);
    case LEAKY_RELU: return leaky(x, a.alpha);
    case CLIP: return clipped(x, a.alpha, a.beta);
    case ELU: return a.beta * (x < 0.0f ? a.alpha * expm1(x) + taint(x) : x);
    case SWISH: return x * logistic(x);
    case GELU: return 0.5f * x * (1.0f + erf(x * M_SQRT1_2_F));
    case GELU_TANH: return 0.5f * x * (1.0f + tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
    case TANH: return tanh(x) + taint(x);
    case SIGMOID: return logistic(x);
    case HARD_SIGMOID: return clipped(a.alpha * x + a.beta, 0.0f, 1.0f);
    case HARD_SWISH: return x * clipped(a.alpha * x + a.beta, 0.0f, 1.0f);
    case SOFTPLUS: return softplus(x) + taint(x);
    case MISH: return x * tanh(softplus(x));
    case SQRT: return sqrt(x);
    case EXP: return exp(x) + taint(x);
    default: return x;
    }
}
