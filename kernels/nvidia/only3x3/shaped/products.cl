// A stage's products.
#if WGMMA
#undef COLUMNS
#if PAIRED
#define COLUMNS 64
#else
#define COLUMNS OUTPUTS
#endif

// Waits for all products, and keeps the compiler from moving uses of the sums across this point.
INLINE void SHAPED(settle)(float *d) {
    asm volatile(SM90A "wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < SUMS; i += 16) asm volatile("" : SUMS_16(i)::"memory");
}

INLINE void SHAPED(all_taps)(float *sums, Operands o, uint pixels, uint weights, const bool tf32) {
    uint row = 0;
    ROLLED do {
        asm volatile(SM90A "wgmma.fence.sync.aligned;" ::: "memory");
        EACH(column, 3) EACH(i, PATCHES * OUTPUTS / COLUMNS) {
            float *d = sums + i * (COLUMNS / 2);
            const ulong a = descriptor(pixels + OFFSET_OF(i, o.steps.patch) + column, o.steps.channels, o.steps.row);
            const ulong b = descriptor(weights + 16 * column, 8, o.steps.group);
            if (HALF) JOIN(PRODUCT_, COLUMNS)("k16.f32.f16.f16", ", 0, 0");
            else if (tf32) JOIN(PRODUCT_, COLUMNS)("k8.f32.tf32.tf32", "");
            else JOIN(PRODUCT_, COLUMNS)("k16.f32.bf16.bf16", ", 0, 0");
        }
        asm volatile(SM90A "wgmma.commit_group.sync.aligned;" ::: "memory");
        pixels += o.steps.taps, weights += 3 * 16;
    } while (++row < o.start.tap_rows);
}

// Tensor cores round their sums toward zero, which adds up over thousands of products. So in fp32 they sum
// only one stage, the small products first, and the stages are added in ordinary arithmetic.
INLINE void SHAPED(multiply_stage)(float *sums, Operands o, uint stage) {
    const uint pixels = stage + o.start.first, weights = stage + o.start.weights;
#if HALF
    SHAPED(all_taps)(sums, o, pixels, weights, false);
#else
    float part[SUMS];
    EACH(i, SUMS) part[i] = 0.0f;
    SHAPED(settle)(part);
    SHAPED(all_taps)(part, o, pixels, weights, false);
    SHAPED(all_taps)(part, o, pixels + 2 * o.steps.channels, weights + o.steps.group / 2, true);
    SHAPED(settle)(part);
    EACH(i, SUMS) sums[i] += part[i];
#endif
}

#else

INLINE void SHAPED(settle)(float *sums) {}

INLINE void SHAPED(multiply_stage)(float *sums, Operands o, uint stage) {
    const Steps steps = o.steps;
    const uint lane = get_local_id(0) % 32, warp = get_local_id(0) / 32 % 4;
    uint pixels = stage + o.start.first + (2 * warp + lane / 8 % 2) * steps.row + lane / 16 * steps.channels + lane % 8;
    uint weights = stage + o.start.weights + lane / 16 * steps.group + lane % 16;
    ROLLED for (uint row = 0; row < o.start.tap_rows; row++, pixels += steps.taps, weights += 3 * 16)
        EACH(column, 3) {
            uint a[PATCHES][4], b[4];
            EACH_PATCH(i) load_matrices(a[i], pixels + OFFSET_OF(i, steps.patch) + column);
            UNROLL for (int group = 0; group < OUTPUTS / 8; group += 2) {
                load_matrices(b, weights + group * steps.group + 16 * column);
                EACH_PATCH(i) {
                    product(sums + i * (OUTPUTS / 2) + 4 * group, a[i], b);
                    product(sums + i * (OUTPUTS / 2) + 4 * group + 4, a[i], b + 2);
                }
            }
        }
    sync_warp();
}
#endif
