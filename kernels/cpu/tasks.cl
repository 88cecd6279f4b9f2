// Shares a launch's tasks among its workers: one work-item for each thread, in a group of its own. That is
// also the only launch shape, so PoCL compiles each kernel once.
//
// A worker owns a stretch of consecutive tasks, which keeps neighbours in one core's cache. When it has run
// out it takes from the far end of the others' stretches. No result depends on who computes it.
#include "cpu/compiler.cl"

// One cache line for each worker. Between launches all is zero, but for the first one's count of them.
typedef struct { int claimed, stolen, finished, unused[12]; uint launches; } Stretch;
typedef struct { volatile global Stretch *stretches; int worker, workers, done, visited; uint launch; } Queue;

INLINE Queue open_queue(volatile global Stretch *stretches) {
    const Queue queue = {stretches, get_global_id(0), get_global_size(0), 0, 0, stretches->launches};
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
        queue->stretches->finished = 0, queue->stretches->launches++;
    }
    return -1;
}

// Workers that all need the same results can share the work, in pieces. Each goes through them twice: first it takes
// those that none has begun, then `again` those that are still unfinished. So none ever waits for another, and
// two may write the same piece at once, which must therefore get nothing but its final values.
// A piece's state holds the launch's number, and need not be cleared.
INLINE bool take_piece(const Queue *queue, volatile global uint *state, bool again) {
    const uint begun = 2 * queue->launch + 1, found = *state;
    FENCE();
    if (found == begun + 1 || (found == begun && !again)) return false;
    *state = begun;
    return true;
}

INLINE void finish_piece(const Queue *queue, volatile global uint *state) {
    FENCE();
    *state = 2 * queue->launch + 2;
}
