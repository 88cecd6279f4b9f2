// Shares a launch's tasks among its workers: one work-item for each thread, in a group of its own. That is
// also the only launch shape, so PoCL compiles each kernel once.
//
// A worker owns a stretch of consecutive tasks, which keeps neighbours in one core's cache. When it has run
// out it takes from the far end of the others' stretches. No result depends on who computes it.
#include "cpu/compiler.cl"

// One cache line for each worker. All zero between launches.
typedef struct { int claimed, stolen, finished, unused[13]; } Stretch;
typedef struct { volatile global Stretch *stretches; int worker, workers, done, visited; } Queue;

INLINE Queue open_queue(volatile global Stretch *stretches) {
    const Queue queue = {stretches, get_global_id(0), get_global_size(0), 0, 0};
    return queue;
}

// The next of so many tasks, or -1 when none is left. The last worker to hear that clears the counters.
RARELY int next_task(Queue *queue, long tasks) {
    const int workers = queue->workers;
    ROLLED for (; queue->visited < workers; queue->visited++) {
        const int owner = (queue->worker + queue->visited) % workers;
        const int start = tasks * owner / workers, size = tasks * (owner + 1) / workers - start;
        volatile global Stretch *stretch = queue->stretches + owner;
        if (stretch->claimed < size && atomic_inc(&stretch->claimed) < size)
            return start + (queue->visited ? size - 1 - atomic_inc(&stretch->stolen) : queue->done++);
    }
    if (atomic_inc(&queue->stretches->finished) == workers - 1) {
        ROLLED for (int i = 0; i < workers; i++) queue->stretches[i].claimed = queue->stretches[i].stolen = 0;
        queue->stretches->finished = 0;
    }
    return -1;
}
