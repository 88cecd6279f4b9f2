// Global pooling and group norm. First `reduce_parts` sums up each of PARTS shares of every plane; then the
// shares are merged in a fixed order, so results repeat. Variances are merged as squared deviations from
// each share's own mean, which does not cancel when the mean is large.
#include "common.cl"

#define PARTS 64  // REDUCE_PARTS on the host
#define RUN 64    // values summed before they join the total, to keep rounding small

INLINE int part_start(Shape s, int part) { return (long)s.height * s.width * part / PARTS; }
INLINE int part_size(Shape s, int part) { return part_start(s, part + 1) - part_start(s, part); }

// partials: [block][batch][part][mean or maximum, squared deviations] vectors. One work-item per part.
kernel void reduce_parts(const global stored *in, Shape from, int maximum, global vec *partials) {
    const size_t id = get_global_id(0);
    if (id >= (size_t)blocks_of(from) * from.batch * PARTS) return;
    const int count = part_size(from, id % PARTS);
    const size_t start = id / PARTS * from.height * from.width + part_start(from, id % PARTS);
    vec centre = maximum ? -INFINITY : 0.0f, squares = 0.0f;
    if (maximum) {
        for (int i = 0; i < count; i++) centre = larger(centre, load(in, start + i));
    } else {
        for (int done = 0; done < count; done += RUN) {
            const int run = MIN(RUN, count - done);
            vec mean = 0.0f, spread = 0.0f;
            for (int i = 0; i < run; i++) mean += load(in, start + done + i);
            mean /= (float)run;
            for (int i = 0; i < run; i++) {
                const vec deviation = load(in, start + done + i) - mean;
                spread += deviation * deviation;
            }
            const vec step = mean - centre;
            const float share = (float)run / (done + run);
            centre += step * share;
            squares += spread + step * step * (done * share);
        }
    }
    partials[2 * id] = centre;
    partials[2 * id + 1] = squares;
}

// One work-item per output vector.
kernel void global_pool(const global vec *partials, Shape from, int maximum, global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    vec result = maximum ? -INFINITY : 0.0f;
    for (int part = 0; part < PARTS; part++) {
        const vec value = partials[2 * (id * PARTS + part)];
        if (maximum) result = larger(result, value);
        else result += value * ((float)part_size(from, part) / (from.height * from.width));
    }
    store(out, id, result);
}

// Where a channel's first value is, in an array of [block][batch][per_plane] vectors.
INLINE size_t channel_start(Shape s, int channel, int image, int per_plane) {
    return ((size_t)(channel / LANES) * s.batch + image) * per_plane * LANES + channel % LANES;
}

// moments: [block][batch][mean, 1 / standard deviation] vectors. One work-item per image and group.
kernel void group_moments(const global float *partials, Shape s, int groups, float epsilon, global float *moments) {
    const int id = get_global_id(0), image = id / groups, size = s.channels / groups, first = id % groups * size;
    if (image >= s.batch) return;
    float mean = 0.0f, squares = 0.0f, seen = 0.0f;
    for (int c = first; c < first + size; c++)
        for (int part = 0; part < PARTS; part++) {
            const global float *partial = partials + channel_start(s, c, image, 2 * PARTS) + 2 * part * LANES;
            const float count = part_size(s, part), step = partial[0] - mean, share = count / MAX(seen + count, 1.0f);
            mean += step * share;
            squares += partial[LANES] + step * step * seen * share;
            seen += count;
        }
    const int stop = first + size == s.channels ? blocks_of(s) * LANES : first + size;  // padding lanes too
    for (int c = first; c < stop; c++) {
        moments[channel_start(s, c, image, 2)] = mean;
        moments[channel_start(s, c, image, 2) + LANES] = 1.0f / sqrt(squares / seen + epsilon);
    }
}

// parameters: [block][gamma, beta] vectors. One work-item per vector.
kernel void group_norm(const global stored *in, const global vec *moments, const global vec *parameters,
                       global stored *out, Shape to) {
    const size_t id = get_global_id(0);
    if (id >= vectors_of(to)) return;
    const uint plane = (uint)id / (uint)(to.height * to.width), block = plane / to.batch;
    const vec normal = (load(in, id) - moments[2 * plane]) * moments[2 * plane + 1];
    store(out, id, normal * parameters[2 * block] + parameters[2 * block + 1]);
}
