// A group norm's scaling from its layer's partials, as layers/merge_moments.cl makes it. Where the partials are few, the
// worker that completes the layer does this, which saves a launch.
//
// norm: [gamma, beta][padded], and scaling: [sample][scale, shift][padded] floats, whose padding is zero
#include "cpu/epilogue.cl"
#include "cpu/partials.cl"

#define SCALING_LANES 16  // as on the host

RARELY void merge_norm(const Target *t) {
    const Output *o = t->output;
    const int channels = o->shape.channels, size = channels / o->groups, parts = size * o->parts;
    const int padded = CEIL_DIV(channels, SCALING_LANES) * SCALING_LANES;
    const global float4 *partials = t->partials;
    global float *scaling = t->scaling;
    ROLLED for (int sample = 0; sample < o->shape.batch / o->slices; sample++, scaling += 2 * padded) {
        ROLLED for (int first = 0; first < channels; first += size, partials += parts) {
            float count, squares = 0.0f;
            const float mean = mean_of(partials, parts, &count);
            ROLLED for (long i = 0; i < parts; i++) {
                const float deviation = partials[i].y - mean;
                squares += partials[i].z + partials[i].x * deviation * deviation;
            }
            // A variance that has overflowed must not become a scale of zero.
            const float factor = 1.0f / sqrt(squares / count + o->epsilon) + squares * 0.0f;
            ROLLED for (int c = first; c < first + size; c++)
                scaling[c] = t->norm[c] * factor, scaling[padded + c] = t->norm[padded + c] - mean * scaling[c];
        }
        ROLLED for (int c = channels; c < padded; c++) scaling[c] = scaling[padded + c] = 0.0f;
    }
}
