// Average pooling. The divisor is the part of the window that lies in `counted`: the image, with or
// without its padding. One work-item per output vector.
#include "common.cl"

kernel void average_pool(const global stored *in, Shape from, Sliding k, Window counted,
                         global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    const int top = p.y * k.stride_y - k.top, left = p.x * k.stride_x - k.left;
    const int rows = MIN(top + k.rows, counted.bottom) - MAX(top, counted.top);
    const int columns = MIN(left + k.columns, counted.right) - MAX(left, counted.left);
    vec sum = 0.0f;
    for (int y = MAX(top, 0); y < MIN(top + k.rows, from.height); y++)
        for (int x = MAX(left, 0); x < MIN(left + k.columns, from.width); x++)
            sum += load(in, index_of(from, p.block, p.image, y, x));
    store(out, id, zero_padding(sum / (float)(rows * columns), p.block, to.channels));
}
