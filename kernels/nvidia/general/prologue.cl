// What is done to a source's values as they are read: a scale, a shift, and a slope below zero. That takes two
// operations: z = x * scale + shift, and then z + |z| * bend.
//
// A job works these coefficients out for its sample, into local memory: three vectors for each four channels.
#include "nvidia/general/statistics.cl"

typedef struct { float4 scale, shift, bend; } Coefficients;

#define EACH_PROLOGUE(p) ROLLED for (const local Prologue *p = PROLOGUES(w); p < PROLOGUES(w) + LAYER(w)->prologues; p++)

// The part that depends on no earlier layer.
INLINE void load_coefficients(const Worker *w) {
    enum { UNITS = 2 * sizeof(Coefficients) / 16 };  // of a plane
    EACH_PROLOGUE(p)
        copy_units(w, address_of(w->memory + p->coefficients + UNITS * p->first), p->constants + 16 * UNITS * p->first,
                   UNITS * (p->stop - p->first));
}

// The producers do the work. A barrier must follow.
INLINE void finish_coefficients(const Worker *w) {
    if (w->id >= CONSUMERS) EACH_PROLOGUE(p) {
        local Coefficients *table = (local Coefficients *)(w->memory + p->coefficients);
        if (p->kind == FROM_TOTALS)
            BY_PRODUCERS(channel, 8 * p->first, MIN(8 * p->stop, p->channels)) {
                const float2 scaling = standardising(w, p, channel);
                local float *own = (local float *)(table + channel / 4) + channel % 4;
                own[4] += own[0] * scaling.y, own[0] *= scaling.x;
            }
        else if (p->kind == FROM_SCALING)
            BY_PRODUCERS(quad, 2 * p->first, 2 * p->stop) {
                const global float4 *from = (const global float4 *)scaling_of(w, p->scaling, p->channels) + quad;
                table[quad].shift += table[quad].scale * from[scaling_pitch(p->channels) / 4];
                table[quad].scale *= from[0];
            }
    }
}

// `quad` counts fours of channels.
INLINE Coefficients coefficients_at(const Worker *w, uint table, uint quad) {
    return ((const local Coefficients *)(w->memory + table))[quad];
}

INLINE float4 transformed(float4 x, Coefficients c) {
    x = x * c.scale + c.shift;
    return x + (float4)(fabs(x.x), fabs(x.y), fabs(x.z), fabs(x.w)) * c.bend;
}
