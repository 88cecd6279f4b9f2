// Concatenation: one launch for each input, in order, copies it to output channels first..stop.
// One work-item per output vector that those channels touch. Later lanes are zeroed; earlier ones are kept.
#include "common.cl"

kernel void concat(const global stored *in, int first, int stop, global stored *out, Shape to) {
    const size_t id = get_global_id(0), at = first / LANES * pixels_of(to) + id;
    if (at >= CEIL_DIV(stop, LANES) * pixels_of(to)) return;
    if (first % LANES == 0) {
        store(out, at, load(in, id));
        return;
    }
    const int block = block_of(to, at);
    const size_t pixel = at - block * pixels_of(to);
    for (int c = MAX(first, block * LANES); c < (block + 1) * LANES; c++)
        store_value(out, value_index(to, c, pixel), c < stop ? load_value(in, value_index(to, c - first, pixel)) : 0.0f);
}
