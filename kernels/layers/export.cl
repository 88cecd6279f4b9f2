// From a window of the network's output to the caller's result: [batch][row][column][channel] floats, or a
// mask, with a byte a pixel or, for one channel, a bit a pixel, lowest first. One work-item per
// pixel, in groups of 8 to 64. The result follows a header, whose first word is set if any value is not finite.
#include "common.cl"

#define HEADER 64  // RESULT_HEADER on the host

enum { NO_MASK, MASK_BYTES, MASK_BITS };

// Returns the pixel's class.
INLINE int export_pixel(const global stored *in, Shape from, Window window, Shape to, size_t id, int sigmoid,
                        int mask, float threshold, global uchar *result) {
    const Place p = place_of(to, id);
    const size_t pixel = index_of(from, 0, p.image, window.top + p.y, window.left + p.x);
    float best = -INFINITY, check = 0.0f;
    int best_class = 0;
    for (int block = 0; block < blocks_of(from); block++) {
        const Lanes values = {load(in, block * pixels_of(from) + pixel)};
        UNROLL for (int i = 0; i < LANES; i++) {
            const int c = block * LANES + i;
            if (c >= from.channels) continue;
            const float value = sigmoid ? 1.0f / (1.0f + exp(-values.lane[i])) : values.lane[i];
            check += values.lane[i] * 0.0f;
            if (value > best) best = value, best_class = c;
            if (!mask) ((global float *)(result + HEADER))[id * from.channels + c] = value;
        }
    }
    if (check != 0.0f) atomic_or((volatile global int *)result, 1);
    return from.channels == 1 ? best > threshold : best_class;
}

kernel void export_result(const global stored *in, Shape from, Window window, int sigmoid, int mask,
                          float threshold, global uchar *result) {
    local uchar classes[64];
    const Shape to = {from.batch, 1, window.bottom - window.top, window.right - window.left};
    const size_t id = get_global_id(0), own = own_item();
    const bool real = id < pixels_of(to);
    classes[own] = real ? export_pixel(in, from, window, to, id, sigmoid, mask, threshold, result) : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (real && mask == MASK_BYTES) result[HEADER + id] = classes[own];
    if (real && mask == MASK_BITS && own % 8 == 0) {
        uint bits = 0;
        UNROLL for (int i = 0; i < 8; i++) bits |= classes[own + i] << i;
        result[HEADER + id / 8] = bits;
    }
}
