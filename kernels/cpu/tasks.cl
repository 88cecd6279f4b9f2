// Shares a layer's tasks among its workers: one work-item for each thread, in a group of its own. That is
// also the only launch shape, so PoCL compiles each kernel once.
//
// A worker owns a stretch of consecutive tasks, which keeps neighbours in one core's cache. When it has run
// out it takes from the far end of the others' stretches. No result depends on who computes it.
#include "cpu/compiler.cl"

// One cache line for each worker. Between launches all is zero, but for the first one's count of them.
typedef struct { int claimed, stolen, completed, finished, unused[11]; uint launches; } Stretch;
typedef struct { volatile global Stretch *stretches; int worker, workers, tasks, taken, visited; uint launch; } Queue;

INLINE Queue open_queue(volatile global Stretch *stretches, int worker, int workers) {
    const Queue queue = {stretches, worker, workers, 0, 0, 0, stretches->launches};
    return queue;
}

// The next of so many tasks, or -1 when none is left.
RARELY int next_task(Queue *queue, long tasks) {
    const int workers = queue->workers;
    queue->tasks = tasks;
    ROLLED for (; queue->visited < workers; queue->visited++) {
        const int owner = (queue->worker + queue->visited) % workers;
        const int start = tasks * owner / workers, size = tasks * (owner + 1) / workers - start;
        volatile global Stretch *stretch = queue->stretches + owner;
        if (stretch->claimed < size && atomic_inc(&stretch->claimed) < size) {
            const int own = queue->taken++;
            return start + (queue->visited ? size - 1 - atomic_inc(&stretch->stolen) : own);
        }
    }
    return -1;
}

// Reports a worker's tasks as done. It is true for one worker, which can then read what all have written.
INLINE bool completes_layer(const Queue *queue) {
    FENCE();
    const bool last = queue->taken && atomic_add(&queue->stretches->completed, queue->taken) + queue->taken == queue->tasks;
    FENCE();
    return last;
}

// That `last` worker releases the others. One `waits` only for those that are running tasks, never for one that has yet
// to start. So it cannot hang, however few threads the driver has. Whoever leaves after all others clears the counters.
INLINE void close_queue(const Queue *queue, bool last, bool waits) {
    volatile global Stretch *first = queue->stretches;
    FENCE();
    if (last) atomic_inc(&first->completed);
    ROLLED while (waits && first->completed <= queue->tasks) PAUSE();
    FENCE();
    if (atomic_inc(&first->finished) < queue->workers - 1) return;
    ROLLED for (int i = 0; i < queue->workers; i++) first[i].claimed = first[i].stolen = 0;
    first->completed = first->finished = 0, first->launches++;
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
