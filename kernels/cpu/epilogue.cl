// What follows every convolution: bias, residual, activation, scale and shift.
// The host defines ACTIVATION. LEAKY_RELU, with a slope from 0 to 1, also stands for ReLU and for none.
#include "activation.cl"
#include "cpu/tasks.cl"

// For each block of outputs. The scale is zero in padding lanes.
typedef struct { vec bias, scale, shift; } Parameters;
// A tensor, and the part of it to read or write.
typedef struct { Shape shape; Window window; } Region;

// exp(x) = power * (1 + rest) for x <= 0, to fp32's precision. The built-in is a call, and several times slower.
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

INLINE vec quick_logistic(vec x) {
    vec rest;
    const vec power = exp_parts(x < 0.0f ? x : -x, &rest), small = power * rest + power;
    return (x < 0.0f ? small : (vec)1.0f) / (1.0f + small) + taint(x);
}

// As `activate`, and like it never turns a NaN or an infinity into a number.
INLINE vec quick_activate(vec x, Activation a) {
    if (ACTIVATION == LEAKY_RELU) {
        const vec sloped = x * a.alpha;
        return x > sloped ? x : sloped;
    }
    if (ACTIVATION == ELU) {
        vec rest;
        const vec power = exp_parts(x, &rest);
        return a.beta * (x < 0.0f ? a.alpha * (power * rest + (power - 1.0f)) + taint(x) : x);
    }
    if (ACTIVATION == SIGMOID) return quick_logistic(x);
    if (ACTIVATION == SWISH) return x * quick_logistic(x);
    a.kind = ACTIVATION;
    return activate(x, a);
}

typedef struct {
    const global Parameters *parameters;
    const global vec *residual;  // or null
    Activation activation;
    int rescale;  // whether scale and shift do anything
} Epilogue;

// One vector of outputs, from its sum with the bias. `at` is its place in the output tensor.
INLINE vec finish(vec x, const Epilogue *e, int block, size_t at) {
    if (e->residual) x += e->residual[at];
    x = quick_activate(x, e->activation);
    return e->rescale ? x * e->parameters[block].scale + e->parameters[block].shift : x;
}
