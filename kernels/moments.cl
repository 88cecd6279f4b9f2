// The statistics of some values, and how those of two sets merge. Variances are kept as squared deviations from
// each set's own mean, which do not cancel when the mean is large. Merges keep a fixed order, so results repeat.
//
// Between launches they are partials: a float4 (count, mean, squares, peak) at [sample][channel][part].
#include "common.cl"

typedef struct { vec mean, squares, peak; float count; } Moments;

INLINE Moments no_moments(void) {
    const Moments none = {(vec)0.0f, (vec)0.0f, (vec)-INFINITY, 0.0f};
    return none;
}

INLINE Moments merged(Moments a, Moments b) {
    const float count = a.count + b.count, share = b.count / MAX(count, 1.0f);
    const vec step = b.mean - a.mean;
    const Moments both = {a.mean + step * share, a.squares + b.squares + step * (a.count * share) * step,
                          larger(a.peak, b.peak), count};
    return both;
}

// Merges the moments of a group of ITEMS work-items, a power of two. Each of the first `kinds` gets those of all
// whose numbers equal its own modulo `kinds`. The whole group must call this.
INLINE Moments merged_in_group(Moments own, local Moments *shared, uint item, const uint kinds) {
    UNROLL for (uint reach = ITEMS / 2; reach >= kinds; reach /= 2) {
        if (item >= reach && item < 2 * reach) shared[item] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < reach) own = merged(own, shared[item + reach]);
    }
    return own;
}

// `lanes` counts vectors of LANES channels.
INLINE void write_moments(global float4 *partials, Moments m, uint sample, int channels, uint lanes, uint part, uint parts) {
    const Lanes mean = {m.mean}, squares = {m.squares}, peak = {m.peak};
    partials += ((size_t)sample * channels + lanes * LANES) * parts + part;
    UNROLL for (int i = 0; i < LANES; i++)
        if (lanes * LANES + i < channels)
            partials[(size_t)i * parts] = (float4)(m.count, mean.lane[i], squares.lane[i], peak.lane[i]);
}
