// Stores a tile while the next is being multiplied.
//
// A consumer's own stores hold it up for as long as they take to leave the multiprocessor, and they hardly move
// while the tensor cores read local memory. So the epilogue puts a tile in a staging buffer in local memory, and
// the copy engine stores it. That wants long runs of bytes, so such a tensor lies in strips as wide as a tile, one
// after another. Only the loaders of the same launch read it.
#include "nvidia/only3x3/signals.cl"

// One work-item. `first` and `pixels` are of the tensor, `count` of the tile; all are of a plane.
INLINE void store_planes(const local uint4 *staging, ulong tensor, int first, uint pixels, uint count, uint plane,
                         uint planes) {
#if STAGING
    ulong to = tensor + 16 * ((ulong)plane * pixels + first);
    ROLLED for (uint n = 0; n < planes; n++, to += 16 * (ulong)pixels, staging += count + 2)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                     ::"l"(to), "r"(ADDRESS(staging)), "r"(16 * count) : "memory");
#endif
}

// One work-item stores all the tiles of a job, and waits until they are there. `staged` counts the tiles so far.
INLINE void store_staged(local Shared *shared, const local Job *job, const local Layer *layer, uint *staged) {
#if STAGING
    const Grid grid = layer->grid;
    const uint count = layer->outputs == 32 ? 512 : 256, plane = job->first_output / 8;
    const uint planes = min(layer->outputs / 8u, grid.planes - plane);
    const ulong out = layer->address[OUTPUT], pooled = layer->address[POOLED];
    int first = (job->left >> 31 - clz(grid.tile_width)) * grid.strip + job->top * grid.tile_width;
    ROLLED for (uint tile = job->tiles; tile; tile--, first += grid.strip) {
        await_or_trap(ADDRESS(shared->staging_full), (*staged)++ % 2);
        fence_for_tensor_cores();
        if (pooled)
            store_planes(shared->staging + STAGING_POOLED, pooled, first / 4, grid.pixels / 4, count / 4,
                         plane, planes);
        store_planes(shared->staging, out, first, grid.pixels, count, plane, planes);
        asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
        ARRIVE(shared->staging_empty, 0);
    }
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
#endif
}
