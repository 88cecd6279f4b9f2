// Part of one row of a convolution of each channel with a kernel of its own. weights: [block][row][column] vectors.
#include "cpu/epilogue.cl"

#define STRIP 8  // neighbours in a row that share each weight they load

typedef struct {
    Region source;
    Sliding k;
    int rescale;
    int rectify;  // the source is read through a ReLU; only with a plain 3x3 kernel
} DepthwiseLayer;
typedef struct { DepthwiseLayer l; const global vec *in, *weights; Epilogue epilogue; } Depthwise;

// A plain 3x3 kernel, at source columns start..stop. Each column is loaded once, and feeds the three sums that see it.
INLINE void slide(const global vec *plane, Region from, const global vec *taps, vec bias, int top, long start,
                  long stop, global vec *to, const bool rectify) {
    const global vec *rows[3];
    vec w[3][3], sums[3] = {bias, bias, bias};
    UNROLL for (int y = 0; y < 3; y++) {  // a row of padding is a real one, with no weight
        const int real = MIN(MAX(top + y, from.window.top), from.window.bottom - 1);
        rows[y] = plane + (long)real * from.shape.width;
        UNROLL for (int x = 0; x < 3; x++) w[y][x] = real == top + y ? taps[3 * y + x] : (vec)0.0f;
    }
    ROLLED for (long x = start; x < stop; x++) {
        sums[2] = sums[1], sums[1] = sums[0], sums[0] = bias;
        if (x >= from.window.left && x < from.window.right)
            UNROLL for (int y = 0; y < 3; y++) {
                const vec value = rectify ? sloped(rows[y][x], 0.0f) : rows[y][x];
                UNROLL for (int i = 0; i < 3; i++) sums[i] += w[y][i] * value;
            }
        if (x >= start + 2) to[x - start - 2] = sums[2];
    }
}

// Any kernel, for `count` pixels from column x on. Only a single pixel's taps are checked against the window's sides.
INLINE void sum_taps(const global vec *plane, Region from, const global vec *taps, vec bias, Sliding k, int top, int x,
                     global vec *to, const long stride, const int count) {
    vec sums[STRIP];
    REPEAT(t, STRIP, count) sums[t] = bias;
    ROLLED for (int row = 0, y = top; row < k.rows; row++, y += k.dilation_y, taps += k.columns) {
        if (y < from.window.top || y >= from.window.bottom) continue;
        const global vec *in = plane + (long)y * from.shape.width;
        long at = x * stride - k.left;
        ROLLED for (int column = 0; column < k.columns; column++, at += k.dilation_x)
            if (count > 1 || (at >= from.window.left && at < from.window.right))
                REPEAT(t, STRIP, count) sums[t] += in[at + t * stride] * taps[column];
    }
    REPEAT(t, STRIP, count) to[t] = sums[t];
}

// Writes output columns left..right to `to`. `at` is the place of the first in the output tensor.
OUTLINED void depthwise_row(const Depthwise *d, int block, int image, int y, int left, int right, size_t at,
                            global vec *to) {
    const Region from = d->l.source;
    const Sliding k = d->l.k;
    const Epilogue e = d->epilogue;
    const global vec *plane = d->in + index_of(from.shape, block, image, 0, 0);
    const global vec *taps = d->weights + block * k.rows * k.columns;
    const vec bias = e.parameters[block].bias;
    const int top = y * k.stride_y - k.top;
    if (d->l.rectify) {
        slide(plane, from, taps, bias, top, left - k.left, right - k.left + 2, to, true);
    } else if (k.rows == 3 && k.columns == 3 && k.stride_x * k.dilation_y * k.dilation_x == 1) {
        slide(plane, from, taps, bias, top, left - k.left, right - k.left + 2, to, false);
    } else {
        // The columns whose taps are all inside the source's window.
        const int start = MAX(left, CEIL_DIV(from.window.left + k.left, k.stride_x));
        const int stop = MIN(right, CEIL_DIV(from.window.right + k.left - (k.columns - 1) * k.dilation_x, k.stride_x));
        for (int x = left; x < right;)
            if (x >= start && x < stop && stop - start >= STRIP) {
                x = MIN(x, stop - STRIP);  // the last strip overlaps the one before
                sum_taps(plane, from, taps, bias, k, top, x, to + x - left, k.stride_x, STRIP);
                x += STRIP;
            } else {
                sum_taps(plane, from, taps, bias, k, top, x, to + x - left, k.stride_x, 1);
                x++;
            }
    }
    if (ACTIVATION != LEAKY_RELU || e.activation.alpha != 1.0f || e.residual || e.rescale)
        ROLLED for (int x = 0; x < right - left; x++) to[x] = finish(to[x], &e, block, at + x);
}
