// Any activation of kernels/activation.cl. One work-item per vector.
#include "activation.cl"

kernel void activation(const global stored *in, Activation a, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id < vectors_of(to)) store(out, id, zero_padding(activate(load(in, id), a), block_of(to, id), to.channels));
}
