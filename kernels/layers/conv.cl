// Convolution of any kernel size, stride, dilation, padding and grouping.
// weights: [output block][slice][row][column][span] vectors, for input channels firsts[block] to firsts[block] + span.
// One work-item per output block and strip of PIXELS neighbours in a row, which share each weight they load.
#include "layers/depth.cl"

#define PIXELS 4  // CONV_PIXELS on the host

kernel void conv(const global stored *in, Shape from, const global vec *weights, const global vec *bias,
                 const global int *firsts, int span, Sliding k, DepthTaps depth, global stored *out, Shape to) {
    Shape strips = to;
    strips.width = CEIL_DIV(to.width, PIXELS);
    if (get_global_id(0) >= vectors_of(strips)) return;
    const Place p = place_of(strips, get_global_id(0));
    const int first = firsts[p.block];

    vec sums[PIXELS];
    UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = bias[p.block];
    for (int line = 0; line < depth.taps * k.rows; line++) {
        const int image = image_read(depth, p.image, line / k.rows);
        const int y = p.y * k.stride_y + line % k.rows * k.dilation_y - k.top;
        if (image < 0 || y < 0 || y >= from.height) continue;
        for (int column = 0; column < k.columns; column++) {
            // A tap in the padding reads the nearest pixel, and its sum is dropped.
            const global stored *pixel[PIXELS];
            bool real[PIXELS];
            vec tap[PIXELS];
            UNROLL for (int i = 0; i < PIXELS; i++) {
                const int x = (p.x * PIXELS + i) * k.stride_x + column * k.dilation_x - k.left;
                real[i] = inside(from, y, x);
                pixel[i] = in + LANES * index_of(from, 0, image, y, MIN(MAX(x, 0), from.width - 1));
                tap[i] = 0.0f;
            }
            const global vec *w = weights + (((size_t)p.block * depth.taps * k.rows + line) * k.columns + column) * span;
            for (int c = 0; c < span;) {
                const size_t at = value_index(from, first + c, 0);
                if ((first + c) % LANES == 0 && c + LANES <= span) {  // a whole block of inputs
                    UNROLL for (int lane = 0; lane < LANES; lane++)
                        UNROLL for (int i = 0; i < PIXELS; i++) tap[i] += load_value(pixel[i], at + lane) * w[c + lane];
                    c += LANES;
                } else {
                    UNROLL for (int i = 0; i < PIXELS; i++) tap[i] += load_value(pixel[i], at) * w[c];
                    c++;
                }
            }
            UNROLL for (int i = 0; i < PIXELS; i++) if (real[i]) sums[i] += tap[i];
        }
    }
    UNROLL for (int i = 0; i < PIXELS; i++)
        if (p.x * PIXELS + i < to.width) store(out, index_of(to, p.block, p.image, p.y, p.x * PIXELS + i), sums[i]);
}
