// Adds a window of the network's result to the sums, times its weights. It reads `size` voxels from `corner`,
// backwards on an axis whose `step` is -1. Of several mirrored views, all but the last only gather in
// `mirrored`. Work-items: (column and channel of the sums, row, slice).
kernel void blend(const global uchar *result, int header, int4 result_size, int4 corner, int4 step, int4 size,
                  global float *mirrored, int view, int views, const global float *weights, int4 weight_steps,
                  int4 within, global stored *sums, int4 sums_size, int4 at) {
    const uint item = get_global_id(0), x = item / (CLASSES + 1), channel = item % (CLASSES + 1);
    if (x >= size.s2) return;
    const int4 p = (int4)(get_global_id(2), get_global_id(1), x, 0), from = corner + step * p, to = at + p;
    float value = 1.0f;
    if (channel < CLASSES) {
        const size_t own = (size_t)voxel_at(size, p.s0, p.s1, x) * CLASSES + channel;
        const size_t read = (size_t)voxel_at(result_size, from.s0, from.s1, from.s2) * CLASSES + channel;
        value = ((const global float *)(result + header))[read];
        if (view > 1) value += mirrored[own];
        if (view < views) mirrored[own] = value;
        value *= 1.0f / views;
    }
    if (view < views) return;
    const uint sum = voxel_at(sums_size, to.s0 % sums_size.s0, to.s1, to.s2) * (CLASSES + 1) + channel;
    store_value(sums, sum, load_value(sums, sum) + value * weights[dot4(within + p, weight_steps)]);
}
