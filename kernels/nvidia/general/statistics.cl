// Each channel's sum and sum of squares, added up by all the jobs that write a sample.
//
// Jobs end in any order, so these additions are exact: a job's total is split into a whole number of quanta, and a
// multiple of 2^43 quanta. The first parts are added as integers, and the second as doubles, which carry a NaN too.
// The results therefore repeat bit for bit, with no pass that merges them. The host derives the quanta from the
// norm's epsilon; the totals stay exact while the values are within about 10^8 times its root.
#include "nvidia/general/scheduler.cl"

typedef struct { long low[2]; double high[2]; } Total;

INLINE global Total *totals_of(const Worker *w, Totals totals) {
    return (global Total *)(STATE(w) + totals.at) + JOB(w)->sample * totals.channels;
}

// Threads sum their values' distances from a pivot, which keeps a large mean out of the rounding.
INLINE double about_zero(float sum, float squares, float pivot, float count, bool squared) {
    const double moved = (double)pivot * count + sum;
    return count == 0 ? 0.0 : squared ? squares + pivot * (moved + sum) : moved;
}

// Each consumer has left one total at TOTALS: of its slot's channel id / 2 % 8, and of the squares if its id is odd.
INLINE void add_totals(const Worker *w) {
    const local double *all = (const local double *)(w->memory + TOTALS);
    sync_consumers();
    const Totals totals = LAYER(w)->totals;
    const uint plane = JOB(w)->plane + LAYOUT(w)->slots[w->id / 16].plane, merged = LAYOUT(w)->merged[w->id / 16];
    if (!merged || plane >= LAYER(w)->planes) return;
    double total = 0.0;
    ROLLED for (uint left = merged; left;)
        EACH(i, 4) {  // with no branch, so that the loads overlap
            const uint some = left | 0x8000;
            const double part = all[16 * (31 - clz(some & -some)) + w->id % 16];
            total += left ? part : 0.0, left &= left - 1;
        }
    const double quanta = total * (1.0f / (w->id % 2 ? totals.quantum[1] : totals.quantum[0]));
    const double high = rint(quanta * 0x1p-43) * 0x1p43;
    global Total *to = totals_of(w, totals) + 8 * plane + w->id / 2 % 8;
    add_integer(to->low + w->id % 2, (long)rint(quanta - high));
    if (high != 0.0) add_double(to->high + w->id % 2, high);
}

INLINE double2 quanta_of(const global Total *total) {
    const long2 low = *(const global long2 *)total->low;
    return (double2)(low.x, low.y) + *(const global double2 *)total->high;
}

// The scale and shift that take a channel's group to a mean of 0 and a variance of 1.
INLINE float2 standardising(const Worker *w, const local Prologue *p, uint channel) {
    const Totals totals = p->totals;
    const global Total *from = totals_of(w, totals) + mul_hi(2 * channel, p->per_group) * p->group;
    double2 sums = quanta_of(from);
    _Pragma("unroll 3") for (uint i = 1; i < p->group; i++) sums += quanta_of(from + i);
    const double2 moments = sums * ((double2)(totals.quantum[0], totals.quantum[1]) * p->share);
    const float variance = moments.y - moments.x * moments.x;
    const float scale = rsqrt(max_or_nan(variance, 0.0f) + p->epsilon) + taint(variance);
    return (float2)(scale, -(float)moments.x * scale);
}

// A scaling is [sample][scale, shift][channel], with the channels padded to 16.
INLINE uint scaling_pitch(uint channels) { return CEIL_DIV(channels, 16) * 16; }

INLINE global float *scaling_of(const Worker *w, ulong scaling, uint channels) {
    return (global float *)scaling + JOB(w)->sample * 2 * scaling_pitch(channels);
}
