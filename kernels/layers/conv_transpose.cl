// Transposed convolution, as a gather: each output sums the inputs whose kernels land on it.
// Weights as in conv.cl; k.top and k.left are the crop. One work-item per output vector.
#include "layers/depth.cl"

kernel void conv_transpose(const global stored *in, Shape from, const global vec *weights, const global vec *bias,
                           const global int *firsts, int span, Sliding k, DepthTaps depth, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    vec sum = bias[p.block];
    for (int line = 0; line < depth.taps * k.rows; line++) {
        const int image = image_spread(depth, p.image, line / k.rows), row = line % k.rows;
        if (image < 0) continue;
        for (int column = 0; column < k.columns; column++) {
            const int y = p.y + k.top - row * k.dilation_y, x = p.x + k.left - column * k.dilation_x;
            if (y % k.stride_y || x % k.stride_x || !inside(from, y / k.stride_y, x / k.stride_x)) continue;
            const size_t pixel = index_of(from, 0, image, y / k.stride_y, x / k.stride_x);
            const global vec *w = weights + (((size_t)p.block * depth.taps * k.rows + line) * k.columns + column) * span;
            for (int c = 0; c < span; c++) sum += load_value(in, value_index(from, firsts[p.block] + c, pixel)) * w[c];
        }
    }
    store(out, id, sum);
}
