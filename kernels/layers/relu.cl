// ReLU, and PReLU with a slope for each channel. One work-item per vector.
#include "activation.cl"

kernel void relu(const global stored *in, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id < vectors_of(to)) store(out, id, leaky(load(in, id), 0.0f));
}

kernel void prelu(const global stored *in, const global vec *slopes, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id < vectors_of(to)) store(out, id, leaky(load(in, id), slopes[block_of(to, id)]));
}
