// The weights of a convolution of stride 2, plain or transposed, which is four of stride 1: one for each phase of its
// input or output. Their kernels have one or two taps on an axis, and so need fewer points. They are stored raw.
#include "cpu/winograd_points.cl"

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

INLINE void start_phase_row(const Chunk *c, int i, global vec *room) {
    if (c->down->taps > 1) mix_taps(c->weights, c->along->taps * c->plane, c->down, i, 1.0f, room);
}

// Returns the finished weights of point (i, j).
INLINE const global vec *start_phase_point(const Chunk *c, int i, int j, global vec *room) {
    const bool lone = c->down->taps == 1;
    global vec *to = room + 2 * c->plane;
    mix_taps(lone ? c->weights : room, c->plane, c->along, j, lone ? tap_factor(c->down->first, i) : 1.0f, to);
    return to;
}
