// What makes compilers for processors, the PoCL wheel above all, produce good code.
#include "common.cl"

// The hint stops Intel's runtime from vectorising across work-items as well.
#define WORKER kernel FULL_WIDTH __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(vec)))
// PoCL compiles three copies of a kernel and of all that is inlined into it, so large functions stay apart.
#define OUTLINED static FULL_WIDTH __attribute__((noinline))
// For code that takes a small share of the time: small code compiles sooner.
#define RARELY OUTLINED __attribute__((cold))

// On the PoCL wheel a loop stays rolled, and its array in memory, if its bound is an argument of an inlined
// function, even a constant one. So loop to a literal limit and test the bound inside.
#define REPEAT(i, limit, bound) UNROLL for (int i = 0; i < (limit); i++) if (i < (bound))

typedef vec loose_vec __attribute__((aligned(4)));  // that may start at any float

#define CACHE_LINE 64
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__) || defined(__INTEL_LLVM_COMPILER))
#define PREFETCH_INTO(level, p) __builtin_prefetch((const void *)(size_t)(p), 0, 4 - (level))
#else
#define PREFETCH_INTO(level, p) ((void)0)
#endif
#define PREFETCH(p) PREFETCH_INTO(1, p)

// Keeps one worker's reads and writes in order, as other workers see them. PoCL's own `mem_fence` does nothing.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define FENCE() __atomic_thread_fence(__ATOMIC_ACQ_REL)
#else
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif

// In a loop that waits: leaves the core to its other hardware thread.
#if defined(__clang__) && defined(__x86_64__)
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE() ((void)0)
#endif

// The place of a number's lowest bit that is set. OpenCL C has `ctz` only from version 2.
#ifdef __clang__
#define LOWEST_BIT(x) __builtin_ctzl(x)
#else
#define LOWEST_BIT(x) (63 - clz((x) & -(x)))
#endif

// Joins the lanes of a vector by an operator, half with half.
#define FOLD_2(v, op) ((v).lo op (v).hi)
#define FOLD_4(v, op) FOLD_2(FOLD_2(v, op), op)
#define FOLD_8(v, op) FOLD_2(FOLD_4(v, op), op)
#define FOLD_16(v, op) FOLD_2(FOLD_8(v, op), op)
#define FOLD_LANES(v, op) JOIN(FOLD_, LANES)(v, op)

INLINE float sum_of_lanes(vec v) { return FOLD_LANES(v, +); }
