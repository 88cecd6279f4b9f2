// The jobs that turn a tensor's totals into a scaling. The first Prologue card says what they read.
#include "nvidia/general/activations.cl"
#include "nvidia/general/statistics.cl"

// A norm that its readers do not work out for themselves.
INLINE void finish_norm(Worker *w, uint2 wait) {
    ask_for_job(w);
    await_inputs(w, wait);
    const local Prologue *p = PROLOGUES(w);
    const uint pitch = scaling_pitch(p->channels), channel = JOB(w)->first + w->id;
    if (channel < pitch && w->id < CONSUMERS) {
        float2 scaling = 0.0f;
        if (channel < p->channels) {
            const global float *learnt = (const global float *)p->constants + channel / 4 * 12 + channel % 4;
            scaling = learnt[0] * standardising(w, p, channel) + (float2)(0.0f, learnt[4]);
        }
        global float *to = scaling_of(w, LAYER(w)->output, p->channels) + channel;
        to[0] = scaling.x, to[pitch] = scaling.y;
    }
}

// A layer of a gate, in place of a Segment card. A row of its weights is `width` floats, and ends with the bias.
typedef struct {
    ulong weights, unused;
    uint width, channels;
    uint lanes;           // threads that share a row
    uint rows;            // of a layer that the job computes whole; or 0, in the last
    uint inputs, staged;  // where those and the weights are in local memory
    Activation activation;
} CARD Dense;

#define EACH_DENSE(d) \
    ROLLED for (const local Dense *d = (const local Dense *)SEGMENTS(w); d < (const local Dense *)SEGMENTS(w) + LAYER(w)->segments; d++)

// The channels' means, or the outputs of the job before; and a one for the bias.
INLINE void load_dense_inputs(const Worker *w, local float *inputs, uint width) {
    const local Prologue *p = PROLOGUES(w);
    const uint channels = p->channels;
    ROLLED for (uint first = w->id; first < width; first += 3 * THREADS) {
        float values[3];
        if (p->kind == FROM_TOTALS) {
            const global Total *totals = totals_of(w, p->totals);
            EACH(i, 3) values[i] = quanta_of(totals + MIN(first + i * THREADS, channels - 1)).x * (p->totals.quantum[0] * p->share);
        } else EACH(i, 3) values[i] = scaling_of(w, p->scaling, channels)[MIN(first + i * THREADS, channels - 1)];
        EACH(i, 3) {
            const uint at = first + i * THREADS;
            if (at < width) inputs[at] = at < channels ? values[i] : at == width - 1;
        }
    }
}

// Some outputs of one layer of a gate. Each job first computes all of the layer before, if that is small.
INLINE void dense_rows(Worker *w, uint2 wait) {
    const uint first = JOB(w)->first, count = JOB(w)->count;
    EACH_DENSE(d)
        copy_units(w, address_of(w->memory + d->staged), d->weights + (d->rows ? 0 : 4 * first * d->width), (d->rows ?: count) * d->width / 4);
    ask_for_job(w);
    await_inputs(w, wait);
    const local Dense *leading = (const local Dense *)SEGMENTS(w);
    load_dense_inputs(w, (local float *)(w->memory + leading->inputs), leading->width);
    EACH_DENSE(d) {
        const uint lanes = d->lanes, units = d->width / 4, rows = d->rows ?: count, row = w->id / lanes;
        const local float4 *inputs = (const local float4 *)(w->memory + d->inputs), *weights = (const local float4 *)(w->memory + d->staged);
        sync_threads();
        float4 sums = 0.0f;
        if (row < rows) _Pragma("unroll 4") for (uint i = w->id & lanes - 1; i < units; i += lanes) sums += inputs[i] * weights[row * units + i];
        float sum = sums.x + sums.y + sums.z + sums.w;
        ROLLED for (uint apart = 1; apart < lanes; apart *= 2) sum += as_float(swap_lanes(as_uint(sum), apart));
        if (row < rows && !(w->id & lanes - 1)) {
            const uint channel = d->rows ? row : first + row;
            const float value = channel < d->channels ? activate(sum, activation_at(&d->activation)) : row + 1 == d->rows;
            global float *to = scaling_of(w, LAYER(w)->output, d->channels) + channel;
            if (d->rows) ((local float *)(w->memory + d[1].inputs))[row] = value;
            else to[0] = value, to[scaling_pitch(d->channels)] = 0.0f;
        }
    }
}
