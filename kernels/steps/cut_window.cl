// Copies a window of the slab to the network's pixels. A table for each axis says where each position comes
// from, which mirrors and pads too; -1 gives zero. One work-item per value.
kernel void cut_window(const global float *slab, int4 slab_size, const global int *slices,
                       const global int *rows, const global int *columns, global float *pixels, int4 size) {
    const uint id = get_global_id(0);
    if (id >= voxel_at(size, size.s0, 0, 0) * size.s3) return;
    const int4 p = position_of(size, id);
    const int z = slices[p.s0], y = rows[p.s1], x = columns[p.s2];
    pixels[id] = (z | y | x) < 0 ? 0.0f : slab[voxel_at(slab_size, z, y, x) * size.s3 + p.s3];
}
