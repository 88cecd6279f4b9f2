// A stage's products on Hopper's wgmma, which reads both matrices straight from local memory.
#include "gpu/tensor/operands.cl"
#if WGMMA

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TEXT(n, types, sums, a_and_b, options) \
    SM90A "wgmma.mma_async.sync.aligned.m64n" n types " {" sums "}, " a_and_b ", 1, 1, 1" options ";"

// d[64 pixels][outputs] += a * b
#define PRODUCT(name, types, options)                                                                           \
    INLINE void name(float *d, ulong a, ulong b, const int outputs) {                                           \
        if (outputs == 32)                                                                                      \
            asm volatile(TEXT("32", types, FIRST_16, "%16, %17", options) : SUMS_16(0) : "l"(a), "l"(b));       \
        else if (outputs == 64)                                                                                 \
            asm volatile(TEXT("64", types, FIRST_32, "%32, %33", options)                                       \
                         : SUMS_16(0), SUMS_16(16) : "l"(a), "l"(b));                                           \
        else                                                                                                    \
            asm volatile(TEXT("128", types, FIRST_64, "%64, %65", options)                                      \
                         : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : "l"(a), "l"(b));                 \
    }
PRODUCT(product_fp16, "k16.f32.f16.f16", ", 0, 0")
PRODUCT(product_bf16, "k16.f32.bf16.bf16", ", 0, 0")
PRODUCT(product_tf32, "k8.f32.tf32.tf32", "")
enum { FP16, BF16, TF32 };

// 8x8 matrices from `start`: `k_step` to the next 8 channels and `row_step` to the next 8 rows.
INLINE ulong descriptor(uint start, uint k_step, uint row_step) { return upsample(row_step, start + (k_step << 16)); }

// Waits for all products, and keeps the compiler from moving uses of the sums across this point.
INLINE void settle(float *d, const int count) {
    asm volatile(SM90A "wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < MAX_SUMS; i += 16) if (i < count) asm volatile("" : SUMS_16(i)::"memory");
}

INLINE void all_taps(float *sums, Operands o, uint pixels, uint weights, const int type, const int patches,
                     const int outputs) {
    uint row = 0;
    ROLLED do {
        asm volatile(SM90A "wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int column = 0; column < 3; column++)
            UNROLL for (int i = 0; i < MAX_PATCHES; i++) if (i < patches) {
                float *d = sums + i * (outputs / 2);
                const ulong a = descriptor(pixels + OFFSET_OF(i, o.steps.patch) + column, o.steps.plane, o.steps.row);
                const ulong b = descriptor(weights + 16 * column, 8, o.steps.group);
                if (type == FP16) product_fp16(d, a, b, outputs);
                if (type == BF16) product_bf16(d, a, b, outputs);
                if (type == TF32) product_tf32(d, a, b, outputs);
            }
        asm volatile(SM90A "wgmma.commit_group.sync.aligned;" ::: "memory");
        pixels += o.steps.pitch, weights += 3 * 16;
    } while (++row < o.start.tap_rows);
}

// Tensor cores round their sums toward zero, which adds up over thousands of products. So in fp32 they sum
// only one stage, the small products first, and the stages are added in ordinary arithmetic.
// In fp16 this stage's last row of taps is still running on return, and only the stage before is done with.
#define STAGES_RUNNING HALF
INLINE void multiply_stage(float *sums, Operands o, uint stage, const int patches, const int outputs) {
#if HALF
    fence_for_tensor_cores();
    all_taps(sums, o, stage + o.start.first, stage + o.start.weights, FP16, patches, outputs);
#else
    const int count = patches * outputs / 2;
    float part[MAX_SUMS];
    UNROLL for (int i = 0; i < MAX_SUMS; i++) if (i < count) part[i] = 0.0f;
    settle(part, count);
    all_taps(part, o, stage + o.start.first, stage + o.start.weights, BF16, patches, outputs);
    all_taps(part, o, stage + o.start.first + 2 * o.steps.plane, stage + o.start.weights + o.steps.group / 2, TF32, patches, outputs);
    settle(part, count);
    UNROLL for (int i = 0; i < MAX_SUMS; i++) if (i < count) sums[i] += part[i];
#endif
}

INLINE void await_previous_stage(void) {
    if (HALF) asm volatile(SM90A "wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
#endif
