// One layer of a squeeze-excite gate, from the first row of one table of [sample][2][padded] floats to that of
// another. The second row and the padding become zero. LANES is 1.
// weights: [output][inputs], both padded. One work-group for each sample and padded output.
#include "activation.cl"

kernel GROUP_OF(ITEMS) void dense(const global float4 *restrict in, int inputs, const global float4 *restrict weights,
                                  const global float *restrict bias, Activation activation, int outputs,
                                  global float *restrict out, int padded) {
    local float shared[ITEMS];
    const uint item = own_item(), sample = get_group_id(0) / padded, output = get_group_id(0) % padded;
    in += (size_t)sample * 2 * (inputs / 4), weights += (size_t)output * (inputs / 4);
    float4 sums = 0.0f;
    for (uint at = item; at < inputs / 4; at += ITEMS) sums += in[at] * weights[at];
    shared[item] = (sums.x + sums.y) + (sums.z + sums.w);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item > 0) return;
    float sum = bias[output];
    UNROLL for (int i = 0; i < ITEMS; i++) sum += shared[i];
    out += (size_t)sample * 2 * padded + output;
    out[0] = output < outputs ? activate(sum, activation) : 0.0f, out[padded] = 0.0f;
}
