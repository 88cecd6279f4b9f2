// From the caller's pixels, [batch][height][width][channels], to the network's input: scaled, and
// reflected where it is larger. scaling: [block][scale, shift] vectors. One work-item per output vector.
// It also clears the flag that export.cl may set.
#include "common.cl"

enum { UINT8, UINT16, FLOAT32 };

kernel void import_pixels(const global uchar *pixels, int type, int height, int width, int top, int left,
                          const global vec *scaling, global int *not_finite, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    if (id == 0) *not_finite = 0;
    const Place p = place_of(to, id);
    const int y = mirror(p.y - top, height, 0), x = mirror(p.x - left, width, 0);
    const size_t at = (((size_t)p.image * height + y) * width + x) * to.channels + p.block * LANES;
    Lanes value = {(vec)0.0f};
    UNROLL for (int i = 0; i < LANES; i++)
        if (p.block * LANES + i < to.channels)
            value.lane[i] = type == UINT8    ? pixels[at + i]
                            : type == UINT16 ? ((const global ushort *)pixels)[at + i]
                                             : ((const global float *)pixels)[at + i];
    store(out, id, value.all * scaling[2 * p.block] + scaling[2 * p.block + 1]);
}
