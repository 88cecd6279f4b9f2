// Batch norm with running statistics. parameters: [block][gamma, beta, mean, variance] vectors.
// One work-item per vector.
#include "common.cl"

kernel void batch_norm(const global stored *in, const global vec *parameters, float epsilon,
                       global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const int block = block_of(to, id);
    parameters += 4 * block;
    const vec gamma = parameters[0], beta = parameters[1], mean = parameters[2], variance = parameters[3];
    const vec normal = (load(in, id) - mean) / sqrt(variance + epsilon);
    store(out, id, zero_padding(normal * gamma + beta, block, to.channels));
}
