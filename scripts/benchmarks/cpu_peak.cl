// Independent multiply-adds on registers, as many as the processor can start. One work-item per thread.
#pragma OPENCL FP_CONTRACT ON

kernel __attribute__((min_vector_width(8 * sizeof(vec)))) void peak(float factor, global vec *out) {
    vec sums[SUMS], total = 0.0f;
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = (float)i;
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
#pragma unroll
    for (int i = 0; i < SUMS; i++) total += sums[i];
    out[get_global_id(0)] = total;
}
