// Adds a window of the network's result to the sums, times its weights. It reads `size` voxels from `corner`,
// backwards on an axis whose `step` is -1. Of several mirrored views, all but the last only gather in
// `mirrored`, which has the sums' vectors. Work-items: (column and vector of the sums, row, slice).
kernel void blend(const global uchar *result, int header, int4 result_size, int4 corner, int4 step, int4 size,
                  global vec *mirrored, int view, int views, const global float *weights, int4 weight_steps,
                  int4 within, global stored *sums, int4 sums_size, int4 at) {
    const uint item = get_global_id(0), x = item / VECTORS, vector = item % VECTORS;
    if (x >= size.s2) return;
    const int4 p = (int4)(get_global_id(2), get_global_id(1), x, 0), from = corner + step * p, to = at + p;
    const global float *values = (const global float *)(result + header) +
                                 (size_t)voxel_at(result_size, from.s0, from.s1, from.s2) * CLASSES;
    Lanes value;
    UNROLL for (uint lane = 0; lane < LANES; lane++) {
        const uint channel = vector * LANES + lane;
        value.lane[lane] = channel < CLASSES ? values[channel] : 1.0f;
    }
    const uint own = voxel_at(size, p.s0, p.s1, x) * VECTORS + vector;
    if (view > 1) value.all += mirrored[own];
    if (view < views) {
        mirrored[own] = value.all;
        return;
    }
    const uint sum = voxel_at(sums_size, to.s0 % sums_size.s0, to.s1, to.s2) * VECTORS + vector;
    store(sums, sum, load(sums, sum) + value.all * (weights[dot4(within + p, weight_steps)] / views));
}
