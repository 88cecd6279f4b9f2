// A chunk's products in a convolution of stride 2, plain or transposed, which is four of stride 1: one for each phase of
// its input or output. Their kernels have one or two taps on an axis, and so need fewer points. The weights are raw.
#include "cpu/winograd_dense.cl"

// What the tap at a place among the three adds to a point's weight.
INLINE float tap_factor(int place, int point) {
    if (is_tap(point)) return place == (point == ZERO ? 0 : 2);
    return place == 0 ? 1.0f : place == 1 ? point_value(point) : point_value(point) * point_value(point);
}

// The weights at a point, times a factor, from taps of `count` vectors each.
OUTLINED void mix_taps(const global vec *taps, long count, const Frame *frame, int point, float factor, global vec *to) {
    const float a = factor * tap_factor(frame->first, point), b = factor * tap_factor(frame->first + 1, point);
    const global vec *second = taps + count;
    ROLLED for (long i = 0; i < count; i += 4) {
        if (frame->taps == 1) UNROLL for (int k = 0; k < 4; k++) to[i + k] = a * taps[i + k];
        else UNROLL for (int k = 0; k < 4; k++) to[i + k] = a * taps[i + k] + b * second[i + k];
    }
}

// `step` paces the prefetches of the weights that come next.
OUTLINED void multiply_phase(const Chunk *chunk, const Frame *down, const Frame *along, long step, global vec *room,
                             Fetches *fetches) {
    const Chunk c = *chunk;
    Work w = {0, 0, c.pitch, c.blocks, c.turn, c.fresh, 0, (const global char *)(c.weights + 4 * c.plane), step};
    const Weights mixed = {room + 2 * c.plane};
    ROLLED for (int i = 0; i < c.span; i++) {
        if (is_skipped(down, i)) continue;
        const bool lone = down->taps == 1;
        if (!lone) mix_taps(c.weights, along->taps * c.plane, down, i, 1.0f, room);
        ROLLED for (const Point *point = c.points + i * c.span; point < c.points + (i + 1) * c.span; point++) {
            if (is_skipped(along, point->column) || point->tiles <= 0) continue;
            mix_taps(lone ? c.weights : room, c.plane, along, point->column, lone ? tap_factor(down->first, i) : 1.0f,
                     room + 2 * c.plane);
            w.inputs = c.inputs + point->inputs + point->start, w.products = c.products + point->products;
            const Point *next = point + 1;
            ROLLED while (next < c.points + c.span * c.span && is_skipped(along, next->column)) next++;
            w.coming_inputs = (const global char *)(c.inputs + next->inputs);
            multiply_tiles(&w, mixed, point->tiles, fetches);
        }
    }
}
