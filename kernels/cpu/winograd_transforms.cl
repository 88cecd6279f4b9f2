// The one-dimensional transforms of Winograd's F(size, 3), for sizes 2, 4 and 6: `size` outputs from size + 2 products.
//
// The interpolation points are ordered -1, 0, infinity, 1, 2, -2, 1/2, -1/2, and each size takes the first size + 2.
// Weights are transformed as a + p b + p^2 c, with the usual scale factors left to the output transform, so the
// sizes share them: a tile at the image's edge can be smaller than its neighbours, and skip their last products.
// A signal that was upsampled by repeating its values is zero at -1, so it skips the first.
#include "common.cl"

#define MAX_SIZE 6
#define MAX_SPAN (MAX_SIZE + 2)

// Calls a function with its last argument, the size, as a constant.
#define WITH_SIZE(size, function, ...) \
    (size == 6 ? function(__VA_ARGS__, 6) : size == 4 ? function(__VA_ARGS__, 4) : function(__VA_ARGS__, 2))

enum { MINUS_ONE, ZERO, INFINITE, ONE };

// Not for ZERO and INFINITE, where the transformed weight is simply a or c.
INLINE float point_value(int i) {
    if (i <= ONE) return i == ONE ? 1.0f : -1.0f;
    return (i < 6 ? 2.0f : 0.5f) * (i % 2 ? -1.0f : 1.0f);
}

INLINE void transform_input(const vec *d, vec *r, const int size) {
    if (size == 2) {
        r[0] = d[2] - d[1];
        r[1] = d[0] - d[2];
        r[2] = d[3] - d[1];
        r[3] = d[2] + d[1];
    } else if (size == 4) {
        const vec even1 = d[4] - 4.0f * d[2], odd1 = d[3] - 4.0f * d[1];
        const vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
        r[0] = even1 - odd1;
        r[1] = 4.0f * (d[0] - d[2]) + even2;
        r[2] = (d[5] - d[3]) - 4.0f * odd2;
        r[3] = even1 + odd1;
        r[4] = even2 + 2.0f * odd2;
        r[5] = even2 - 2.0f * odd2;
    } else {
        const vec even_high = d[6] - d[4], even_low = d[2] - d[4], odd_high = d[5] - d[3], odd_low = d[1] - d[3];
        const vec even1 = (even_high + even_low) - 2.25f * d[4], odd1 = (odd_high + odd_low) - 2.25f * d[3];
        const vec even2 = even_high + 0.25f * even_low, odd2 = odd_high + 0.25f * odd_low;
        const vec even_half = even_high + 4.0f * even_low, odd_half = odd_high + 4.0f * odd_low;
        r[0] = even1 - odd1;
        r[1] = (d[0] - d[6]) - 5.25f * even_low;
        r[2] = (d[7] - d[1]) - 5.25f * odd_high;
        r[3] = even1 + odd1;
        r[4] = even2 + 2.0f * odd2;
        r[5] = even2 - 2.0f * odd2;
        r[6] = even_half + 0.5f * odd_half;
        r[7] = even_half - 0.5f * odd_half;
    }
}

// The same for a signal that is upsampled from the size / 2 + 2 values in `x`. Its transform at p is 1 + p times a
// value that it shares with -p. Only that value is kept, so there are as many "slots" as values in `x`.
INLINE void transform_upsampled(const vec *x, vec *r, const int size) {
    if (size == 2) {
        r[0] = x[0] - x[1];
        r[1] = x[2] - x[1];
        r[2] = x[1];
    } else if (size == 4) {
        r[3] = x[2] - x[1];
        r[0] = 4.0f * (x[0] - x[1]) + r[3];
        r[1] = (x[3] - x[2]) - 4.0f * r[3];
        r[2] = x[2] - 4.0f * x[1];
    } else {
        const vec high = x[3] - x[2], low = x[1] - x[2];
        r[0] = (x[0] - x[3]) - 5.25f * low;
        r[1] = (x[4] - x[1]) - 5.25f * high;
        r[2] = (high + low) - 2.25f * x[2];
        r[3] = high + 0.25f * low;
        r[4] = high + 4.0f * low;
    }
}

INLINE int slot_of(int point, int upsampled) { return !upsampled ? point : point <= ONE ? point - 1 : point / 2 + 1; }
INLINE float upsampled_factor(int point) { return point < ONE ? 1.0f : 1.0f + point_value(point); }

INLINE void transform_output(const vec *m, vec bias, vec *y, const int size) {
    const float scale1 = size == 2 ? 0.5f : size == 4 ? -1.0f / 6 : -2.0f / 9;
    const vec sum1 = (m[3] + m[0]) * scale1 + bias, difference1 = (m[3] - m[0]) * scale1 + bias;
    if (size == 2) {
        y[0] = sum1 + m[1];
        y[1] = difference1 + m[2];
        return;
    }
    const vec sum2 = m[4] + m[5], difference2 = m[4] - m[5];
    if (size == 4) {
        y[0] = sum2 * (1.0f / 24) + (m[1] * 0.25f + sum1);
        y[1] = difference2 * (1.0f / 12) + difference1;
        y[2] = sum2 * (1.0f / 6) + sum1;
        y[3] = difference2 * (1.0f / 3) + (difference1 + m[2]);
        return;
    }
    const vec sum_half = m[6] + m[7], difference_half = m[6] - m[7];
    y[0] = sum2 * (1.0f / 90) + (sum_half * (32.0f / 45) + (sum1 + m[1]));
    y[1] = difference2 * (1.0f / 45) + (difference_half * (16.0f / 45) + difference1);
    y[2] = sum2 * (2.0f / 45) + (sum_half * (8.0f / 45) + sum1);
    y[3] = difference2 * (4.0f / 45) + (difference_half * (4.0f / 45) + difference1);
    y[4] = sum2 * (8.0f / 45) + (sum_half * (2.0f / 45) + sum1);
    y[5] = difference2 * (16.0f / 45) + (difference_half * (1.0f / 45) + (difference1 + m[2]));
}
