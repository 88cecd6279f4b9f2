// From partial statistics to a table of [sample][2][padded] floats, whose padding is zero. LANES is 1.
// One work-group for each sample and group of channels. parameters: [gamma, beta][padded], for a norm.
#include "moments.cl"

// What the table's two rows hold, as in statistics.py.
enum { SCALE_AND_SHIFT, SCALE_AND_MEAN, MEAN, SUM, PEAK };

kernel GROUP_OF(ITEMS) void merge_moments(const global float4 *restrict partials, int parts, int channels, int groups,
                                          int summary, const global float *restrict parameters, float epsilon,
                                          global float *restrict table, int padded) {
    local Moments shared[ITEMS];
    const uint item = own_item(), sample = get_group_id(0) / groups, size = channels / groups;
    const uint first = get_group_id(0) % groups * size, stop = first + size;
    partials += ((size_t)sample * channels + first) * parts;
    Moments all = no_moments();
    for (uint at = item; at < size * parts; at += ITEMS) {
        const float4 partial = partials[at];
        const Moments part = {partial.y, partial.z, partial.w, partial.x};
        all = merged(all, part);
    }
    all = merged_in_group(all, shared, item, 1);
    if (item == 0) shared[0] = all;
    barrier(CLK_LOCAL_MEM_FENCE);

    all = shared[0];
    table += (size_t)sample * 2 * padded;
    for (uint c = first + item; c < (stop == channels ? padded : stop); c += ITEMS) {
        float upper = summary == PEAK ? all.peak : summary == SUM ? all.mean * all.count : all.mean, lower = 0.0f;
        if (summary <= SCALE_AND_MEAN) {
            // A variance that has overflowed must not become a scale of zero.
            upper = parameters[c] / sqrt(all.squares / all.count + epsilon) + all.squares * 0.0f;
            lower = summary == SCALE_AND_MEAN ? all.mean : parameters[padded + c] - all.mean * upper;
        }
        table[c] = c < channels ? upper : 0.0f, table[padded + c] = c < channels ? lower : 0.0f;
    }
}
