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

// Some outputs of one layer of a gate, from the channels' means or from the layer before. A row of weights is the
// layer's `width` floats, and ends with the bias. `tile_width` threads share a row.
INLINE void dense_rows(Worker *w, uint2 wait) {
    const local Layer *layer = LAYER(w);
    const local Prologue *p = PROLOGUES(w);
    const uint width = layer->width, rows = JOB(w)->count, lanes = layer->tile_width;
    local float *inputs = (local float *)(w->memory + layer->ring.start), *weights = inputs + width;
    copy_units(w, address_of(weights), (ulong)(w->weights + JOB(w)->weights), rows * width / 4);
    ask_for_job(w);
    await_inputs(w, wait);
    ROLLED for (uint first = 4 * w->id; first < width; first += 4 * THREADS) {
        float4 values;
        if (p->kind == FROM_TOTALS) {
            const global Total *totals = totals_of(w, p->totals);
            EACH(i, 4) values[i] = quanta_of(totals + MIN(first + i, p->channels - 1)).x * (p->totals.quantum[0] * p->share);
        } else EACH(i, 4) values[i] = scaling_of(w, p->scaling, p->channels)[MIN(first + i, p->channels - 1)];
        EACH(i, 4) inputs[first + i] = first + i < p->channels ? values[i] : first + i == width - 1;
    }
    sync_threads();
    const uint row = w->id / lanes, channel = JOB(w)->first + row;
    float4 sums = 0.0f;
    if (row < rows)
        _Pragma("unroll 4") for (uint i = w->id % lanes; i < width / 4; i += lanes)
            sums += ((const local float4 *)inputs)[i] * ((const local float4 *)(weights + row * width))[i];
    float sum = sums.x + sums.y + sums.z + sums.w;
    ROLLED for (uint apart = 1; apart < lanes; apart *= 2) sum += as_float(swap_lanes(as_uint(sum), apart));
    if (row >= rows || w->id % lanes) return;
    global float *to = scaling_of(w, layer->output, layer->channels) + channel;
    to[0] = channel < layer->channels ? activate(sum, layer->activation) : 0.0f;
    to[scaling_pitch(layer->channels)] = 0.0f;
}
