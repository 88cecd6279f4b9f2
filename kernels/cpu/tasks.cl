// Shares a launch's tasks among its workers: one work-item for each thread, in a group of its own. That is
// also the only launch shape, so PoCL compiles each kernel once.
//
// A worker owns a stretch of consecutive tasks, which keeps neighbours in one core's cache. When it has run
// out it takes from the far end of the others' stretches. No result depends on who computes it.
#include "cpu/compiler.cl"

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
