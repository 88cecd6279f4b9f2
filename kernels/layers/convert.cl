// Copies a tensor from another layout into this one. One work-item per output vector.
#include "common.cl"

kernel void convert(const global float *in, int from_lanes, int from_half, Shape s, global stored *out) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(s)) return;
    const int block = block_of(s, id);
    const size_t pixel = id - block * pixels_of(s);
    Lanes copy = {(vec)0.0f};
    for (int i = 0, c = block * LANES; i < LANES && c < s.channels; i++, c++) {
        const size_t at = (c / from_lanes * pixels_of(s) + pixel) * from_lanes + c % from_lanes;
        copy.lane[i] = from_half ? vload_half(at, (const global half *)in) : in[at];
    }
    store(out, id, copy.all);
}
