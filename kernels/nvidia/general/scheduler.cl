// How a work-group gets its jobs, waits for their inputs and announces their results.
//
// The host lists jobs so that each needs only jobs before it, and work-groups take them in that order from an
// atomic counter. So a job waits only on jobs that have started, however many work-groups the GPU runs at once.
#include "nvidia/general/ptx.cl"

// One thread. The first word of a set counts the jobs taken, and the last job has no record.
INLINE void fetch_next_job(const Worker *w) {
    const local Header *header = HEADER(w);
    const uint ticket = take_ticket(STATE(w), -1);
    const ulong job = header->first_job + MIN(ticket, header->job_count) * sizeof(Job);
    EACH(i, sizeof(Job) / 16) copy_async(address_of(header->jobs + (w->turn ^ 1)) + 16 * i, job + 16 * i);
}

// Every job calls this once, when it will soon end.
INLINE void ask_for_job(const Worker *w) {
    if (w->id == CONSUMERS) fetch_next_job(w);
}

// By all threads together.
INLINE void copy_units(const Worker *w, uint to, ulong from, uint units) {
    ROLLED for (uint i = w->id; i < units; i += THREADS) copy_async(to + 16 * i, from + 16 * i);
}

INLINE ulong relocated(const Worker *w, ulong address) {
    return HEADER(w)->buffers[address >> 56] + (address << 8 >> 8);
}

INLINE uint2 wait_at(const Worker *w, uint index) {
    return index < JOB(w)->wait_count ? ((const global uint2 *)w->tables)[JOB(w)->waits + index] : (uint2)0;
}

// Returns this thread's first wait, which comes in the same round trip.
INLINE uint2 load_record(const Worker *w) {
    const uint2 wait = wait_at(w, w->id);
    enum { READERS = THREADS - 32 };  // the last warp is still announcing the job before
    if (w->id < READERS) {
        ROLLED for (uint i = w->id; i < JOB(w)->record_size; i += READERS)
            copy_async(address_of(w->memory + RECORD + i), (ulong)(w->tables + JOB(w)->record + i));
        await_own_copies();
        ROLLED for (uint i = w->id; i % 8 == 0 && i < 8 * JOB(w)->cards; i += READERS) {
            local ulong2 *addresses = (local ulong2 *)(w->memory + RECORD + i);
            *addresses = (ulong2)(relocated(w, addresses->x), relocated(w, addresses->y));
        }
    }
    sync_threads();
    return wait;
}

// Also for the copies that the job has started so far.
INLINE void await_inputs(const Worker *w, uint2 wait) {
    ROLLED for (uint i = w->id; wait.y; i += THREADS, wait = wait_at(w, i)) await_count(STATE(w) + wait.x, wait.y);
    await_own_copies();
    sync_threads();
}
