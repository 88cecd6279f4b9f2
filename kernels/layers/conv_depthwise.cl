// Convolution of each channel with a kernel of its own. weights: [block][slice][row][column] vectors.
// One work-item per output vector.
#include "layers/depth.cl"

kernel void conv_depthwise(const global stored *in, Shape from, const global vec *weights, const global vec *bias,
                           Sliding k, DepthTaps depth, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    vec sum = bias[p.block];
    weights += p.block * depth.taps * k.rows * k.columns;
    for (int line = 0; line < depth.taps * k.rows; line++) {
        const int image = image_read(depth, p.image, line / k.rows), row = line % k.rows;
        for (int column = 0; column < k.columns; column++, weights++) {
            const int y = p.y * k.stride_y + row * k.dilation_y - k.top;
            const int x = p.x * k.stride_x + column * k.dilation_x - k.left;
            if (image >= 0 && inside(from, y, x)) sum += load(in, index_of(from, p.block, image, y, x)) * *weights;
        }
    }
    store(out, id, sum);
}
