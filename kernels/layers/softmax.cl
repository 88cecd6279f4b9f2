// Softmax over the channels. One work-item per pixel.
#include "common.cl"

kernel void softmax(const global stored *in, global stored *out, Shape to) {
    const size_t pixel = get_global_id(0);
    if (pixel >= pixels_of(to)) return;
    float peak = -INFINITY, total = 0.0f;
    for (int c = 0; c < to.channels; c++) peak = MAX(peak, load_value(in, value_index(to, c, pixel)));
    for (int c = 0; c < to.channels; c++) {
        const float x = load_value(in, value_index(to, c, pixel));
        total += exp(x - peak) + x * 0.0f;  // NaN if x has overflowed
    }
    for (int c = 0; c < blocks_of(to) * LANES; c++) {
        const size_t at = value_index(to, c, pixel);
        store_value(out, at, c < to.channels ? exp(load_value(in, at) - peak) / total : 0.0f);
    }
}
