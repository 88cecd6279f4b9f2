// What gates and norms both need of the partials of moments.cl.
#include "cpu/compiler.cl"

// Deviations from the first part's mean lose less to rounding than the means themselves.
INLINE float mean_of(const global float4 *partials, long parts, float *count) {
    const float first = partials->y;
    float values = 0.0f, sum = 0.0f;
    ROLLED for (long i = 0; i < parts; i++) values += partials[i].x, sum += partials[i].x * (partials[i].y - first);
    *count = values;
    return first + sum / values;
}
