// x * scale + shift for each channel. parameters: [block][scale, shift] vectors. One work-item per vector.
#include "common.cl"

kernel void affine(const global stored *in, const global vec *parameters, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    parameters += 2 * block_of(to, id);
    store(out, id, load(in, id) * parameters[0] + parameters[1]);
}
