// From a window of the network's output to the caller's result: [batch][row][column][channel] floats, or a
// mask of bytes. One work-item per pixel. The result follows a header, whose first word is set if any
// value is not finite.
#include "common.cl"

#define HEADER 64  // RESULT_HEADER on the host

kernel void export_result(const global stored *in, Shape from, Window window, int sigmoid, int mask,
                          float threshold, global uchar *result) {
    const Shape to = {from.batch, 1, window.bottom - window.top, window.right - window.left};
    const size_t id = get_global_id(0);
    if (id >= pixels_of(to)) return;
    const Place p = place_of(to, id);
    const size_t pixel = index_of(from, 0, p.image, window.top + p.y, window.left + p.x);
    float best = -INFINITY, check = 0.0f;
    int best_class = 0;
    for (int c = 0; c < from.channels; c++) {
        float value = load_value(in, value_index(from, c, pixel));
        check += value * 0.0f;
        if (sigmoid) value = 1.0f / (1.0f + exp(-value));
        if (value > best) best = value, best_class = c;
        if (!mask) ((global float *)(result + HEADER))[id * from.channels + c] = value;
    }
    if (mask) result[HEADER + id] = from.channels == 1 ? best > threshold : best_class;
    if (check != 0.0f) atomic_or((volatile global int *)result, 1);
}
