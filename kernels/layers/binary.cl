// Two tensors, value by value; an axis of length 1 is repeated. One work-item per output vector.
#include "common.cl"

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM };

INLINE vec broadcast(const global stored *in, Shape s, Place p) {
    const size_t at = index_of(s, s.channels > 1 ? p.block : 0, p.image, s.height > 1 ? p.y : 0, s.width > 1 ? p.x : 0);
    return s.channels > 1 ? load(in, at) : (vec)load_value(in, at * LANES);
}

kernel void binary(const global stored *first, Shape first_shape, const global stored *second, Shape second_shape,
                   int kind, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    const vec a = broadcast(first, first_shape, p), b = broadcast(second, second_shape, p);
    vec result;
    switch (kind) {
    case ADD: result = a + b; break;
    case SUBTRACT: result = a - b; break;
    case MULTIPLY: result = a * b; break;
    case DIVIDE: result = a / b; break;
    case MAXIMUM: result = larger(a, b); break;
    default: result = -larger(-a, -b);
    }
    store(out, id, zero_padding(result, p.block, to.channels));
}
