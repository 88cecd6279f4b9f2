// Convolution of each channel with a kernel of its own, of any size, stride and dilation.
// A task is a band of rows of one block of one image.
#include "cpu/depthwise_row.cl"

WORKER void depthwise(const global vec *in, DepthwiseLayer layer, const global vec *weights,
                      const global Parameters *parameters, const global vec *residual, Activation activation,
                      global vec *out, Region to, int band_rows, volatile global Stretch *stretches) {
    const Depthwise d = {layer, in, weights, {parameters, residual, activation, layer.rescale}};
    const int blocks = blocks_of(to.shape), bands = CEIL_DIV(to.window.bottom - to.window.top, band_rows);
    Queue queue = open_queue(stretches);
    for (int task; (task = next_task(&queue, to.shape.batch * bands * blocks)) >= 0;) {
        const int block = task % blocks, image = task / blocks / bands;
        const int top = to.window.top + task / blocks % bands * band_rows;
        for (int y = top; y < MIN(top + band_rows, to.window.bottom); y++) {
            const size_t at = index_of(to.shape, block, image, y, to.window.left);
            depthwise_row(&d, block, image, y, to.window.left, to.window.right, at, out + at);
        }
    }
}
