// The logistic function. One work-item per vector.
#include "activation.cl"

kernel void sigmoid(const global stored *in, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id < vectors_of(to)) store(out, id, zero_padding(logistic(load(in, id)), block_of(to, id), to.channels));
}
