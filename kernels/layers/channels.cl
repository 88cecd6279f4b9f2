// Picks channels by index. One work-item per output vector.
#include "common.cl"

kernel void channels(const global stored *in, const global int *indices, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const int block = block_of(to, id);
    Lanes picked = {(vec)0.0f};
    for (int i = 0; i < LANES && block * LANES + i < to.channels; i++)
        picked.lane[i] = load_value(in, value_index(to, indices[block * LANES + i], id - block * pixels_of(to)));
    store(out, id, picked.all);
}
