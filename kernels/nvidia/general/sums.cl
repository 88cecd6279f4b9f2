// The totals of a tensor that is already in memory. A job is some rows of some planes, and each half of a warp keeps
// to one plane.
#include "nvidia/general/pixels.cl"
#include "nvidia/general/statistics.cl"

// A thread's pixels of a job: of one plane, every few of those that its rows have.
typedef struct { uint plane, first, step, count; } Stripe;

INLINE Stripe stripe_of(const Worker *w) {
    const Slot slot = LAYOUT(w)->slots[w->id / 16];
    const uint plane = JOB(w)->plane + slot.plane, planes = LAYER(w)->planes;
    const Stripe s = {MIN(plane, planes - 1), 16 * slot.y + w->id % 16, 16 * slot.x,
                      plane < planes ? JOB(w)->count * LAYER(w)->width : 0};
    return s;
}

INLINE float over_slot(float value) {
    EACH(i, 4) value += as_float(swap_lanes(as_uint(value), 1 << i));
    return value;
}

// The tensor is the layer's `output`.
INLINE void sum_rows(Worker *w, uint2 wait) {
    const local Layer *layer = LAYER(w);
    await_inputs(w, wait);
    ask_for_job(w);
    if (w->id >= CONSUMERS) return;
    const Stripe s = stripe_of(w);
    const global Pixel *in = (const global Pixel *)layer->output + (ulong)s.plane * layer->pixels
        + (JOB(w)->image * layer->height + JOB(w)->first) * layer->width;
    const Plane pivot = {decoded(in[0])};
    Plane sum = {(float8)0.0f}, squares = sum;
    float seen = 0.0f;
    _Pragma("unroll 4") for (uint at = s.first; at < s.count; at += s.step) {
        const float8 distance = decoded(in[at]) - pivot.all;
        sum.all += distance, squares.all += distance * distance, seen += 1.0f;
    }
    float own[3];
    EACH(i, 8) {
        const float all[3] = {over_slot(sum.at[i]), over_slot(squares.at[i]), pivot.at[i]};
        EACH(j, 3) if (i == 0 || w->id / 2 % 8 == i) own[j] = all[j];
    }
    ((local double *)(w->memory + TOTALS))[w->id] = about_zero(own[0], own[1], own[2], over_slot(seen), w->id & 1);
    add_totals(w);
}
