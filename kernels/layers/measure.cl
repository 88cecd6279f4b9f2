// The partial statistics of a tensor in memory: its peaks if the host sets PEAK, else its means and deviations.
// Work is shared out as in map.cl. A work-item has several loads under way, since it has no store to wait for.
#include "moments.cl"

#define STRIDE (ITEMS / SHARES)
#define AT_ONCE 4  // _MEASURED_AT_ONCE on the host

INLINE Moments moments_of(const vec *x, const int count) {
    Moments m = no_moments();
    m.count = count;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        if (i < count && PEAK) m.peak = larger(m.peak, x[i]);
        if (i < count && !PEAK) m.mean += x[i] * (1.0f / count);
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (i < count && !PEAK) m.squares += (x[i] - m.mean) * (x[i] - m.mean);
    return m;
}

kernel GROUP_OF(ITEMS) void measure(const global stored *restrict in, Shape from, int slices, int steps,
                                    global float4 *restrict partials) {
    local Moments shared[ITEMS];
    const uint item = own_item(), pixels = slices * from.height * from.width;
    const Shape work = {1, 1, from.batch / slices, CEIL_DIV(pixels, steps * STRIDE)};
    const Place mine = place_of(work, get_group_id(0));
    const uint sample = mine.y, start = mine.x * steps * STRIDE, count = MIN(steps * STRIDE, pixels - start);
    in += ((mine.block * pixels_of(from) + sample * pixels + start) * SHARES + item % SHARES) * LANES;

    // The running mean is kept near zero, where adding to it rounds least. One pixel alone may be far from the rest.
    vec origin = 0.0f;
    if (!PEAK) UNROLL for (int i = 0; i < AT_ONCE; i++) origin += load(in, count * i / AT_ONCE * SHARES) * (1.0f / AT_ONCE);
    Moments all = no_moments();
    vec x[AT_ONCE];
    uint at = item / SHARES;
    ROLLED for (; at + (AT_ONCE - 1) * STRIDE < count; at += AT_ONCE * STRIDE) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) x[i] = load(in, (at + i * STRIDE) * SHARES) - origin;
        all = merged(all, moments_of(x, AT_ONCE));
    }
    ROLLED for (; at < count; at += STRIDE) {
        x[0] = load(in, at * SHARES) - origin;
        all = merged(all, moments_of(x, 1));
    }
    all = merged_in_group(all, shared, item, SHARES);
    all.mean += origin;
    if (item < SHARES) write_moments(partials, all, sample, from.channels, mine.block * SHARES + item, mine.x, work.width);
}
