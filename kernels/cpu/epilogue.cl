// What follows every convolution: bias, residual, activation, scale and shift.
// The host defines ACTIVATION. LEAKY_RELU, with a slope from 0 to 1, also stands for ReLU and for none.
#include "activation.cl"
#include "cpu/tasks.cl"

// For each block of outputs. The scale is zero in padding lanes.
typedef struct { vec bias, scale, shift; } Parameters;
// A tensor, and the part of it to read or write.
typedef struct { Shape shape; Window window; } Region;

// `leaky` in two instructions, for a slope from 0 to 1.
INLINE vec sloped(vec x, float slope) { return x > x * slope ? x : x * slope; }

// As `activate`, and like it never turns a NaN or an infinity into a number.
INLINE vec quick_activate(vec x, Activation a) {
    if (ACTIVATION == LEAKY_RELU) return sloped(x, a.alpha);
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
