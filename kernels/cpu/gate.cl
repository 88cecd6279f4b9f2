// A squeeze-excite gate in one launch: the channels' means from their partials (see moments.cl), through two layers, to
// a table of [sample][scale, shift][padded] floats. Its shifts and its padding are zero. One work-item for each sample.
//
// The host defines the kinds of the two activations, SQUEEZE_KIND and EXCITE_KIND.
//
// squeeze, excite: [block of outputs][bias, then each input] vectors
// room:            [sample][padded means, then as many hidden values as fill whole vectors] floats
#include "activation.cl"
#include "cpu/partials.cl"

typedef struct { int parts, channels, padded, hidden; Activation squeeze, excite; } Gate;

INLINE void dense(const global float *in, long inputs, const global vec *weights, Activation a, const int kind,
                  global vec *out, int outputs) {
    a.kind = kind;
    ROLLED for (int block = 0; block < CEIL_DIV(outputs, LANES); block++) {
        vec sum = *weights++;
        ROLLED for (long i = 0; i < inputs; i++) sum += in[i] * *weights++;
        out[block] = activate(sum, a);
    }
}

OUTLINED void run_gate(const Gate *g, const global float4 *partials, const global vec *squeeze, const global vec *excite,
                       global float *means, global float *table) {
    global float *hidden = means + g->padded;
    float count;
    ROLLED for (long c = 0; c < g->channels; c++) means[c] = mean_of(partials + c * g->parts, g->parts, &count);
    dense(means, g->channels, squeeze, g->squeeze, SQUEEZE_KIND, (global vec *)hidden, g->hidden);
    dense(hidden, g->hidden, excite, g->excite, EXCITE_KIND, (global vec *)table, g->channels);
    ROLLED for (long c = g->channels; c < 2 * g->padded; c++) table[c] = 0.0f;
}

WORKER void gate(const Gate sizes, const global float4 *partials, const global vec *squeeze, const global vec *excite,
                 global float *room, global float *table) {
    const Gate g = sizes;
    const size_t sample = get_global_id(0);
    run_gate(&g, partials + sample * g.channels * g.parts, squeeze, excite,
             room + sample * (g.padded + CEIL_DIV(g.hidden, LANES) * LANES), table + sample * 2 * g.padded);
}
