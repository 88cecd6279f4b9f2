// Resizing, padding and cropping. The host works out which positions each output slice, row and column mixes, so
// every coordinate rule and padding mode is the same here. With one tap, a position of -1 gives `fill`.
// slices: [output][DEPTH_TAPS]; rows, columns: [output][TAPS]. The host defines both counts.
//
// A work-item walks along a row on a processor, and down `strip` rows of a column on a GPU. It keeps what it has
// mixed across the other axes, since an upsample needs that again at the next step.
#include "layers/launch.cl"

#define ALONG_ROW (GROUP == 1)
#define LINES (DEPTH_TAPS * TAPS)
#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

typedef struct { int at; float weight; } Tap;

INLINE vec mixed(const global stored *in, const uint *starts, const float *weights, uint offset) {
    vec sum = 0.0f;
    EACH(line, LINES) sum += load(in, starts[line] + offset) * weights[line];
    return sum;
}

PLAIN void resample(const global stored *restrict in, Shape from, Slices depth, const global Tap *restrict slices,
                    const global Tap *restrict rows, const global Tap *restrict columns, float fill, int strip,
                    global stored *restrict out, Shape to) {
    const Shape items = {to.batch, to.channels, CEIL_DIV(to.height, strip), ALONG_ROW ? 1 : to.width};
    if (get_global_id(0) >= vectors_of(items)) return;
    const Place p = place_of(items, get_global_id(0));
    const int sample = (uint)p.image / (uint)depth.outputs, top = p.y * strip;
    const global Tap *deep = slices + (p.image - sample * depth.outputs) * DEPTH_TAPS;
    const global Tap *across = ALONG_ROW ? rows + top * TAPS : columns + p.x * TAPS;
    const global Tap *along = ALONG_ROW ? columns : rows + top * TAPS;
    const int steps = ALONG_ROW ? to.width : MIN(strip, to.height - top);
    const uint in_step = ALONG_ROW ? 1 : from.width, out_step = ALONG_ROW ? 1 : to.width;

    uint starts[LINES];
    float weights[LINES];
    EACH(line, LINES) {
        const Tap slice = deep[line / TAPS], tap = across[line % TAPS];
        starts[line] = index_of(from, p.block, sample * depth.inputs + slice.at, ALONG_ROW ? tap.at : 0, ALONG_ROW ? 0 : tap.at);
        weights[line] = slice.weight * tap.weight;
    }
    const bool outside = (deep->at | across->at) < 0;
    const vec filling = zero_padding(fill, p.block, to.channels);

    vec held[TAPS];
    int held_at[TAPS];
    EACH(i, TAPS) held[i] = 0.0f, held_at[i] = -1;
    size_t at = index_of(to, p.block, p.image, top, p.x);
    for (int step = 0; step < steps; step++, along += TAPS, at += out_step) {
        if (TAPS == 1) {
            store(out, at, outside || along->at < 0 ? filling : load(in, starts[0] + along->at * in_step));
            continue;
        }
        vec sum = 0.0f;
        EACH(i, TAPS) {
            const Tap tap = along[i];
            if (tap.at != held_at[i]) {
                if (tap.at == held_at[MIN(i + 1, TAPS - 1)]) held[i] = held[MIN(i + 1, TAPS - 1)];
                else held[i] = mixed(in, starts, weights, tap.at * in_step);
                held_at[i] = tap.at;
            }
            sum += held[i] * tap.weight;
        }
        store(out, at, sum);
    }
}
