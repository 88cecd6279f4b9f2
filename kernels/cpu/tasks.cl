// Shares a launch's tasks among its workers: one work-item for each thread, in a group of its own. That is
// also the only launch shape, so PoCL compiles each kernel once.
//
// A worker owns a stretch of consecutive tasks, which keeps neighbours in one core's cache. When it has run
// out it takes from the far end of the others' stretches. No result depends on who computes it.
#include "common.cl"

// Clang splits 512-bit vectors in two unless it is told not to.
#if LANES == 16 && defined(__clang__) && defined(__x86_64__)
#define FULL_WIDTH __attribute__((min_vector_width(512)))
#else
#define FULL_WIDTH
#endif
// The hint stops Intel's runtime from vectorising across work-items as well.
#define WORKER kernel FULL_WIDTH __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(vec)))
// PoCL compiles three copies of a kernel and of all that is inlined into it, so large functions stay apart.
#define OUTLINED static FULL_WIDTH __attribute__((noinline))

#define ROLLED _Pragma("nounroll")
// On the PoCL wheel a loop stays rolled, and its array in memory, if its bound is an argument of an inlined
// function, even a constant one. So loop to a literal limit and test the bound inside.
#define REPEAT(i, limit, bound) UNROLL for (int i = 0; i < (limit); i++) if (i < (bound))

#define CACHE_LINE 64
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p), 0, 3)
#else
#define PREFETCH(p)
#endif

// One cache line for each worker. All zero between launches.
typedef struct { int claimed, stolen, finished, unused[13]; } Stretch;
typedef struct { volatile global Stretch *stretches; int tasks, next, visited; } Queue;

INLINE int stretch_start(int tasks, int worker) { return (long)tasks * worker / (long)get_global_size(0); }

INLINE Queue open_queue(volatile global Stretch *stretches, int tasks) {
    const Queue queue = {stretches, tasks, stretch_start(tasks, get_global_id(0)), 0};
    return queue;
}

// The next task, or -1 when none is left. The last worker to hear that clears the counters.
INLINE int next_task(Queue *queue) {
    const int workers = get_global_size(0);
    for (; queue->visited < workers; queue->visited++) {
        const int owner = ((int)get_global_id(0) + queue->visited) % workers;
        const int stop = stretch_start(queue->tasks, owner + 1), size = stop - stretch_start(queue->tasks, owner);
        volatile global Stretch *stretch = queue->stretches + owner;
        if (stretch->claimed < size && atomic_inc(&stretch->claimed) < size)
            return queue->visited ? stop - 1 - atomic_inc(&stretch->stolen) : queue->next++;
    }
    if (atomic_inc(&queue->stretches->finished) == workers - 1) {
        ROLLED for (int i = 0; i < workers; i++) queue->stretches[i].claimed = queue->stretches[i].stolen = 0;
        queue->stretches->finished = 0;
    }
    return -1;
}
