// Convolution of each channel with a kernel of its own, of any size, stride and dilation.
// weights: [block][row][column] vectors. A task is a band of rows of one block of one image.
#include "cpu/epilogue.cl"

#define STRIP 8  // neighbours in a row that share each weight they load

// The sums of `count` pixels from (y, x) on. Only a single pixel's taps are checked against the window's sides.
INLINE void sum_taps(const global vec *plane, Region from, const global vec *weights, Sliding k, int y, int x,
                     vec *sums, const long stride, const int count) {
    ROLLED for (int row = 0; row < k.rows; row++, weights += k.columns) {
        const int in_y = y * k.stride_y + row * k.dilation_y - k.top;
        if (in_y < from.window.top || in_y >= from.window.bottom) continue;
        const global vec *in = plane + (long)in_y * from.shape.width;
        long in_x = x * stride - k.left;
        ROLLED for (int column = 0; column < k.columns; column++, in_x += k.dilation_x)
            if (count > 1 || (in_x >= from.window.left && in_x < from.window.right))
                REPEAT(t, STRIP, count) sums[t] += in[in_x + t * stride] * weights[column];
    }
}

WORKER void depthwise(const global vec *in, Region from, const global vec *weights, Sliding k,
                      const global Parameters *parameters, const global vec *residual, Activation activation,
                      int rescale, global vec *out, Region to, int band_rows, volatile global Stretch *stretches) {
    const Epilogue epilogue = {parameters, residual, activation, rescale};
    const int blocks = blocks_of(to.shape), bands = CEIL_DIV(to.window.bottom - to.window.top, band_rows);
    // The output columns whose taps are all inside the source's window.
    const int start = MAX(to.window.left, CEIL_DIV(from.window.left + k.left, k.stride_x));
    const int room = from.window.right + k.left - (k.columns - 1) * k.dilation_x;
    const int stop = MIN(to.window.right, CEIL_DIV(room, k.stride_x));

    Queue queue = open_queue(stretches, to.shape.batch * bands * blocks);
    for (int task; (task = next_task(&queue)) >= 0;) {
        const int block = task % blocks, image = task / blocks / bands;
        const int top = to.window.top + task / blocks % bands * band_rows;
        const global vec *plane = in + index_of(from.shape, block, image, 0, 0);
        const global vec *taps = weights + block * k.rows * k.columns;
        for (int y = top; y < MIN(top + band_rows, to.window.bottom); y++)
            for (int x = to.window.left; x < to.window.right;) {
                vec sums[STRIP];
                UNROLL for (int t = 0; t < STRIP; t++) sums[t] = parameters[block].bias;
                const size_t row = index_of(to.shape, block, image, y, 0);
                if (x >= start && x < stop && stop - start >= STRIP) {
                    x = MIN(x, stop - STRIP);  // the last strip overlaps the one before
                    if (k.stride_x == 1) sum_taps(plane, from, taps, k, y, x, sums, 1, STRIP);
                    else sum_taps(plane, from, taps, k, y, x, sums, k.stride_x, STRIP);
                    UNROLL for (int t = 0; t < STRIP; t++) out[row + x + t] = finish(sums[t], &epilogue, block, row + x + t);
                    x += STRIP;
                } else {
                    sum_taps(plane, from, taps, k, y, x, sums, k.stride_x, 1);
                    out[row + x] = finish(sums[0], &epilogue, block, row + x);
                    x++;
                }
            }
    }
}
