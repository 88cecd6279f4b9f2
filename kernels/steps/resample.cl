// Resamples along one axis, and clips. in: [outer][before][inner], out: [outer][after][inner], where
// along = (before, after, inner, taps). weights: [tap][after]. bounds: (low, high) pairs, `bound_steps` apart.
// One work-item per output value.
kernel void resample(const global float *in, int4 along, const global int *first, const global float *weights,
                     const global float2 *bounds, int4 bound_steps, global float *out, int4 size) {
    const uint id = get_global_id(0), before = along.s0, after = along.s1, inner = along.s2;
    if (id >= voxel_at(size, size.s0, 0, 0) * size.s3) return;
    const uint line = id / inner, outer = line / after, at = line - outer * after;
    in += (outer * before + first[at]) * inner + (id - line * inner);
    float sum = 0.0f;
    for (uint tap = 0; tap < along.s3; tap++) sum += weights[tap * after + at] * in[tap * inner];
    const float2 bound = bounds[dot4(position_of(size, id), bound_steps)];
    out[id] = MIN(bound.y, MAX(bound.x, sum));
}
