// The steps round the network, as one program. The host defines CLASSES, the channels of the network's
// output, and HALF for sums in fp16.
//
// Every array is [depth][height][width][channel], and an int4 holds a number for each of those axes. The sums
// have one channel more, the sum of the weights, filled up to whole vectors. They are a ring: slice z lies at
// z modulo their depth.
#include "activation.cl"

#define VECTORS CEIL_DIV(CLASSES + 1, LANES)

INLINE uint voxel_at(int4 size, int z, int y, int x) { return ((uint)z * size.s1 + y) * size.s2 + x; }
INLINE uint dot4(int4 a, int4 b) { return a.s0 * b.s0 + a.s1 * b.s1 + a.s2 * b.s2 + a.s3 * b.s3; }

INLINE int4 position_of(int4 size, uint index) {
    const uint voxel = index / (uint)size.s3, row = voxel / (uint)size.s2, z = row / (uint)size.s1;
    return (int4)(z, row - z * size.s1, voxel - row * size.s2, index - voxel * size.s3);
}

#include "steps/resample.cl"
#include "steps/cut_window.cl"
#include "steps/blend.cl"
#include "steps/finish.cl"
