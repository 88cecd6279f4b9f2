// Resizing, padding and cropping. The host works out which positions each output slice, row and column mixes, so
// every coordinate rule and padding mode is the same here. A position of -1 gives `fill`.
// slices: [output][depth_taps]; rows, columns: [output][TAPS], which the host defines. For each place in `to`.
#include "layers/launch.cl"

typedef struct { int at; float weight; } Tap;

PLAIN void resample(const global stored *restrict in, Shape from, Slices depth, int depth_taps,
                    const global Tap *restrict slices, const global Tap *restrict rows,
                    const global Tap *restrict columns, float fill, global stored *restrict out, Shape to) {
    EACH_PLACE(p, to) {
        const int sample = (uint)p.image / (uint)depth.outputs, z = p.image - sample * depth.outputs;
        const global Tap *down = rows + p.y * TAPS, *across = columns + p.x * TAPS;
        vec sum = 0.0f;
        if (TAPS == 1 && (slices[z * depth_taps].at | down->at | across->at) < 0) {
            sum = zero_padding(fill, p.block, to.channels);
        } else {
            for (int k = 0; k < depth_taps; k++) {
                const Tap slice = slices[z * depth_taps + k];
                const size_t first = index_of(from, p.block, sample * depth.inputs + slice.at, 0, 0);
                UNROLL for (int i = 0; i < TAPS; i++)
                    UNROLL for (int j = 0; j < TAPS; j++)
                        sum += load(in, first + (uint)(down[i].at * from.width + across[j].at))
                               * (slice.weight * down[i].weight * across[j].weight);
            }
        }
        store(out, index_at(to, p), sum);
    }
}
