// Products on Hopper's wgmma, which reads both matrices straight from local memory.
#include "nvidia/only3x3/operands.cl"
#if WGMMA

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TEXT(n, types, sums, a_and_b, options) \
    SM90A "wgmma.mma_async.sync.aligned.m64n" n types " {" sums "}, " a_and_b ", 1, 1, 1" options ";"

// d[64 pixels][outputs] += a * b
#define PRODUCT_32(types, options) \
    asm volatile(TEXT("32", types, FIRST_16, "%16, %17", options) : SUMS_16(0) : "l"(a), "l"(b))
#define PRODUCT_64(types, options) \
    asm volatile(TEXT("64", types, FIRST_32, "%32, %33", options) : SUMS_16(0), SUMS_16(16) : "l"(a), "l"(b))

// 8x8 matrices from `start`: `k_step` to the next 8 channels and `row_step` to the next 8 rows.
INLINE ulong descriptor(uint start, uint k_step, uint row_step) { return upsample(row_step, start + (k_step << 16)); }

// In fp16 a stage's last products are still running when the consumer goes on to the next stage.
#define STAGES_RUNNING HALF
INLINE void await_previous_stage(void) {
    if (HALF) asm volatile(SM90A "wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
#endif
