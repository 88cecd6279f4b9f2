// Copies a tensor into this layout from another, for which the host defines FROM_LANES and FROM_HALF.
// One work-item per output vector.
#include "common.cl"

kernel void convert(const global float *in, Shape s, global stored *out) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(s)) return;
    const int block = block_of(s, id);
    const size_t pixel = id - block * pixels_of(s);
    Lanes copy = {(vec)0.0f};
    UNROLL for (int i = 0; i < LANES; i++) {
        const uint c = block * LANES + i;
        const size_t at = (c / FROM_LANES * pixels_of(s) + pixel) * FROM_LANES + c % FROM_LANES;
        if (c < s.channels) copy.lane[i] = FROM_HALF ? vload_half(at, (const global half *)in) : in[at];
    }
    store(out, id, copy.all);
}
