// Divides the sums by their weights, resamples them and decides, so that the resampled values of a mask are
// never stored. An axis has `taps` taps; its weights are [tap][output]. One work-item per output voxel.
//
// With no `channels` the result is the activated values. Otherwise it is a byte for each voxel: the last of
// the labels whose channel is above the threshold, or with no labels the largest of the first channels.
enum { AS_THEY_ARE, BY_SIGMOID, BY_SOFTMAX };

// nnU-Net keeps its means in fp16 too, before and after resampling, which decides between near classes.
INLINE vec as_stored(vec value) {
#if HALF
    WIDE(ushort) halves;
    WIDE(vstore_half)(value, 0, (half *)&halves);
    value = WIDE(vload_half)(0, (const half *)&halves);
#endif
    return value;
}

kernel void finish(const global stored *sums, int4 sums_size, int4 taps, const global int *first_z,
                   const global float *weights_z, const global int *first_y, const global float *weights_y,
                   const global int *first_x, const global float *weights_x, int channels, int label_count,
                   const global uchar *labels, float threshold, int activation, global uchar *result,
                   int4 size, global int *not_finite) {
    const uint id = get_global_id(0);
    if (id >= voxel_at(size, size.s0, 0, 0)) return;
    const int4 p = position_of((int4)(size.s012, 1), id);
    union { vec vectors[VECTORS]; float values[VECTORS * LANES]; } mean;
    for (int v = 0; v < VECTORS; v++) mean.vectors[v] = 0.0f;
    for (int i = 0; i < taps.s0; i++) {
        const int z = (first_z[p.s0] + i) % sums_size.s0;
        for (int j = 0; j < taps.s1; j++)
            for (int k = 0; k < taps.s2; k++) {
                const uint sum = voxel_at(sums_size, z, first_y[p.s1] + j, first_x[p.s2] + k) * VECTORS;
                const Lanes last = {load(sums, sum + VECTORS - 1)};
                const float weight = weights_z[i * size.s0 + p.s0] * weights_y[j * size.s1 + p.s1] *
                                     weights_x[k * size.s2 + p.s2];
                for (int v = 0; v < VECTORS; v++) {
                    const vec total = v < VECTORS - 1 ? load(sums, sum + v) : last.all;
                    mean.vectors[v] += weight * as_stored(total / last.lane[CLASSES % LANES]);
                }
            }
    }
    for (int v = 0; v < VECTORS; v++) mean.vectors[v] = as_stored(mean.vectors[v]);
    float *values = mean.values;
    float best = -INFINITY, check = 0.0f;
    int label = 0;
    for (int c = 0; c < CLASSES; c++) {
        check += values[c] * 0.0f;
        if (c < label_count && values[c] > threshold) label = labels[c];
        if (!label_count && (c < channels || !channels) && values[c] > best) best = values[c], label = c;
    }
    if (check != 0.0f) *not_finite = 1;
    if (channels) {
        result[id] = label;
        return;
    }
    for (int v = 0; v < CEIL_DIV(CLASSES, LANES); v++) {
        const vec x = mean.vectors[v];
        if (activation == BY_SIGMOID) mean.vectors[v] = squashed(x);
        if (activation == BY_SOFTMAX) mean.vectors[v] = decay(x < best ? x - best : (vec)0.0f);
    }
    float total = activation == BY_SOFTMAX ? 0.0f : 1.0f;
    if (activation == BY_SOFTMAX) for (int c = 0; c < CLASSES; c++) total += values[c];
    for (int c = 0; c < CLASSES; c++) ((global float *)result)[(size_t)id * CLASSES + c] = values[c] / total;
}
