// How the plain kernels share out their work. The host defines GROUP, the work-items in a group. On a GPU
// neighbouring items take neighbouring vectors. On a processor GROUP is 1, and an item loops over a run of them.
#include "common.cl"

#define PLAIN kernel FULL_WIDTH GROUP_OF(GROUP)

// EACH_PLACE runs a statement for this item's places in a tensor: a row of them, or one.
#if GROUP == 1
#define ITEM 0u
#define SYNC()
#define EACH_PLACE(p, shape) for (Place p = place_of(shape, get_global_id(0) * shape.width); p.x < shape.width; p.x++)
#else
#define ITEM own_item()
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#define EACH_PLACE(p, shape) \
    for (Place p = place_of(shape, get_global_id(0)); p.block < blocks_of(shape); p.block = blocks_of(shape))
#endif

typedef struct { int inputs, outputs; } Slices;  // in a volume; an image has one

INLINE size_t index_at(Shape s, Place p) { return index_of(s, p.block, p.image, p.y, p.x); }

INLINE float lanes_summed(vec v) {
    Lanes sums = {v};
    UNROLL for (int step = LANES / 2; step; step /= 2)
        UNROLL for (int i = 0; i < step; i++) sums.lane[i] += sums.lane[i + step];
    return sums.lane[0];
}

// True in the lanes that hold a channel.
INLINE WIDE(int) real_lanes(int block, int channels) {
    Lanes channel;
    UNROLL for (int i = 0; i < LANES; i++) channel.lane[i] = i;
    return channel.all < (float)(channels - block * LANES);
}
