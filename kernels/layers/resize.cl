// Nearest and bilinear resizing, upsampling included. The host works out where each output row and
// column reads, so every coordinate rule is the same here. One work-item per output vector.
#include "common.cl"

typedef struct { int first, second; float weight; } Taps;  // the weight is the second's

INLINE vec along_row(const global stored *in, size_t row, Taps x) {
    return load(in, row + x.first) * (1.0f - x.weight) + load(in, row + x.second) * x.weight;
}

kernel void resize(const global stored *in, Shape from, const global Taps *rows, const global Taps *columns,
                   int linear, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const Place p = place_of(to, id);
    const Taps y = rows[p.y], x = columns[p.x];
    const size_t upper = index_of(from, p.block, p.image, y.first, 0);
    const size_t lower = index_of(from, p.block, p.image, y.second, 0);
    if (linear) store(out, id, along_row(in, upper, x) * (1.0f - y.weight) + along_row(in, lower, x) * y.weight);
    else store(out, id, load(in, upper + x.first));
}
