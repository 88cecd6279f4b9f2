// Padding, and cropping where `top` or `left` is negative. One work-item per output vector.
#include "common.cl"

enum { CONSTANT, REFLECT, SYMMETRIC, EDGE };

INLINE int source_of(int at, int size, int mode) {
    return mode == CONSTANT ? at : mode == EDGE ? MIN(MAX(at, 0), size - 1) : mirror(at, size, mode == SYMMETRIC);
}

kernel void pad(const global stored *in, Shape from, int top, int left, int mode, float value,
                global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    const int y = source_of(p.y - top, from.height, mode), x = source_of(p.x - left, from.width, mode);
    if (inside(from, y, x)) store(out, id, load(in, index_of(from, p.block, p.image, y, x)));
    else store(out, id, zero_padding(value, p.block, to.channels));
}
