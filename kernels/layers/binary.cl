// Two tensors, value by value; an axis of length 1 is repeated. For each place in `to`.
#include "layers/arithmetic.cl"
#include "layers/launch.cl"

INLINE vec broadcast(const global stored *in, Shape s, Place p) {
    const size_t at = index_of(s, s.channels > 1 ? p.block : 0, p.image, s.height > 1 ? p.y : 0, s.width > 1 ? p.x : 0);
    return s.channels > 1 ? load(in, at) : (vec)load_value(in, at * LANES);
}

PLAIN void binary(const global stored *first, Shape first_shape, const global stored *second, Shape second_shape,
                  int kind, global stored *out, Shape to) {
    EACH_PLACE(p, to) {
        const vec result = combined(broadcast(first, first_shape, p), broadcast(second, second_shape, p), kind);
        store(out, index_at(to, p), zero_padding(result, p.block, to.channels));
    }
}
