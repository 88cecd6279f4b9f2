// The one-dimensional transforms of Winograd's F(TILE, 3), for TILE = 4 or 6: TILE outputs from SPAN products.
//
// The interpolation points are ordered 0, infinity, 2, -2, (1/2, -1/2,) 1, -1. A signal that was upsampled
// by repeating its values is zero at -1, so it needs all but the last product.
// The weight transform has rows (1, p, p^2); its usual scale factors are in the output transform.
#include "common.cl"

#define SPAN (TILE + 2)
#define POINTS (SPAN * SPAN)

#if TILE == 4
INLINE void transform_input(const vec *d, vec *r) {
    const vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
    const vec even1 = d[4] - 4.0f * d[2], odd1 = d[3] - 4.0f * d[1];
    r[0] = 4.0f * (d[0] - d[2]) + even2;
    r[1] = (d[5] - d[3]) - 4.0f * odd2;
    r[2] = even2 + 2.0f * odd2;
    r[3] = even2 - 2.0f * odd2;
    r[4] = even1 + odd1;
    r[5] = even1 - odd1;
}

INLINE void transform_output(const vec *m, vec bias, vec *y) {
    const vec sum2 = m[2] + m[3], difference2 = m[2] - m[3];
    const vec sum1 = (m[4] + m[5]) * (-1.0f / 6) + bias, difference1 = (m[4] - m[5]) * (-1.0f / 6) + bias;
    y[0] = sum2 * (1.0f / 24) + (m[0] * 0.25f + sum1);
    y[1] = difference2 * (1.0f / 12) + difference1;
    y[2] = sum2 * (1.0f / 6) + sum1;
    y[3] = difference2 * (1.0f / 3) + (difference1 + m[1]);
}
#elif TILE == 6
INLINE void transform_input(const vec *d, vec *r) {
    const vec even2 = d[6] + 0.25f * d[2] - 1.25f * d[4], odd2 = d[5] + 0.25f * d[1] - 1.25f * d[3];
    const vec even_half = d[6] + 4.0f * d[2] - 5.0f * d[4], odd_half = d[5] + 4.0f * d[1] - 5.0f * d[3];
    const vec even1 = d[6] + d[2] - 4.25f * d[4], odd1 = d[5] + d[1] - 4.25f * d[3];
    r[0] = 5.25f * (d[4] - d[2]) + (d[0] - d[6]);
    r[1] = 5.25f * (d[3] - d[5]) + (d[7] - d[1]);
    r[2] = even2 + 2.0f * odd2;
    r[3] = even2 - 2.0f * odd2;
    r[4] = even_half + 0.5f * odd_half;
    r[5] = even_half - 0.5f * odd_half;
    r[6] = even1 + odd1;
    r[7] = even1 - odd1;
}

INLINE void transform_output(const vec *m, vec bias, vec *y) {
    const vec sum2 = m[2] + m[3], difference2 = m[2] - m[3];
    const vec sum_half = m[4] + m[5], difference_half = m[4] - m[5];
    const vec sum1 = (m[6] + m[7]) * (-2.0f / 9) + bias, difference1 = (m[6] - m[7]) * (-2.0f / 9) + bias;
    y[0] = sum2 * (1.0f / 90) + (sum_half * (32.0f / 45) + (sum1 + m[0]));
    y[1] = difference2 * (2.0f / 90) + (difference_half * (16.0f / 45) + difference1);
    y[2] = sum2 * (4.0f / 90) + (sum_half * (8.0f / 45) + sum1);
    y[3] = difference2 * (8.0f / 90) + (difference_half * (4.0f / 45) + difference1);
    y[4] = sum2 * (16.0f / 90) + (sum_half * (2.0f / 45) + sum1);
    y[5] = difference2 * (32.0f / 90) + (difference_half * (1.0f / 45) + (difference1 + m[1]));
}
#else
#error "TILE must be 4 or 6"
#endif

// The value of point i, from 2 on.
INLINE float point_value(int i) { return (i >= SPAN - 2 ? 1.0f : i < 4 ? 2.0f : 0.5f) * (i % 2 ? -1.0f : 1.0f); }
