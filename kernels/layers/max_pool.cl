// Max pooling. One work-item per output vector. Padding never wins: it is skipped, not read as zero.
#include "common.cl"

kernel void max_pool(const global stored *in, Shape from, Sliding k, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    const int top = p.y * k.stride_y - k.top, left = p.x * k.stride_x - k.left;
    vec best = -INFINITY;
    for (int y = top; y < top + k.rows; y++)
        for (int x = left; x < left + k.columns; x++)
            if (inside(from, y, x)) best = larger(best, load(in, index_of(from, p.block, p.image, y, x)));
    store(out, id, zero_padding(best, p.block, to.channels));
}
