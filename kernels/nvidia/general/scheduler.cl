// How a work-group gets its jobs, waits for their inputs and announces their results.
//
// The host lists jobs so that each needs only jobs before it, and work-groups take them in that order from an
// atomic counter. So a job waits only on jobs that have started, however many work-groups the GPU runs at once.
//
// The producers run ahead. They read the next job's record while the consumers multiply, and load its first stages
// during the epilogue. So the two pass the workspace back and forth, once for each job.
#include "nvidia/general/ptx.cl"

// One thread. The first word of a set counts the jobs taken, and the last job has no record.
INLINE void fetch_next_job(const Worker *w) {
    const local Header *header = HEADER(w);
    const uint ticket = take_ticket(STATE(w), -1);
    const ulong job = header->first_job + MIN(ticket, header->job_count) * sizeof(Job);
    EACH(i, sizeof(Job) / 16) copy_async(address_of(&header->next) + 16 * i, job + 16 * i);
}

// Every job calls this once, when it will soon end.
INLINE void ask_for_job(const Worker *w) {
    if (w->id == THREADS - 1) fetch_next_job(w);
}

INLINE void copy_units(const Worker *w, uint to, ulong from, uint units) {
    BY_PRODUCERS(i, 0, units) copy_async(to + 16 * i, from + 16 * i);
}

INLINE ulong relocated(const Worker *w, ulong address) {
    return HEADER(w)->buffers[address >> 56] + (address << 8 >> 8);
}

INLINE bool is_in_workspace(const Worker *w) { return (local uint4 *)w->context == w->memory + WORKSPACE; }

INLINE void give_workspace(void) { signal_threads(TO_PRODUCERS, THREADS); }

INLINE void take_workspace(const Worker *w) {
    await_threads(TO_PRODUCERS, THREADS);
    if (w->id == CONSUMERS) HEADER(w)->context = address_of(w->context);
}

// By the producers, once the consumers have started the job before. Returns this thread's first wait, which comes in
// the same round trip.
INLINE uint2 load_record(Worker *w) {
    await_own_copies();
    sync_producers();
    const local Job *job = &HEADER(w)->next;
    const uint size = warp_uniform(job->record_size), own = w->id - CONSUMERS;
    const uint other = CONTEXTS + (warp_uniform(HEADER(w)->context) == address_of(w->memory + CONTEXTS) ? CONTEXT_SIZE : 0);
    w->context = (local Context *)(w->memory + (size > SMALL_RECORD ? WORKSPACE : other));
    if (size > SMALL_RECORD) take_workspace(w);
    copy_units(w, address_of(RECORD(w)), (ulong)(w->tables + job->record), size);
    const uint2 wait = own < job->wait_count ? ((const global uint2 *)w->tables)[job->waits + own] : (uint2)0;
    if (own < sizeof(Job) / 16) ((local uint4 *)JOB(w))[own] = ((const local uint4 *)job)[own];
    await_own_copies();
    ROLLED for (uint i = own; i % 8 == 0 && i < 8 * job->cards; i += PRODUCERS) {
        local ulong2 *addresses = (local ulong2 *)(RECORD(w) + i);
        *addresses = (ulong2)(relocated(w, addresses->x), relocated(w, addresses->y));
    }
    sync_producers();
    return wait;
}

// Each consumer warp group has its own barrier, so that the first need not wait while the second announces.
#define AWAITING (PRODUCERS + WARP_GROUP)
INLINE void hand_over(void) { signal_threads(TO_FIRST, AWAITING), signal_threads(TO_SECOND, AWAITING); }

// By the consumers; and by the producers in place of `hand_over`, unless it is a convolution.
INLINE void await_job(Worker *w) {
    if (w->warp >= CONSUMERS / 32) signal_threads(TO_FIRST, AWAITING);
    if (w->warp < WARP_GROUP / 32) await_threads(TO_FIRST, AWAITING);
    else await_threads(TO_SECOND, AWAITING);
    w->context = (local Context *)at_address(warp_uniform(HEADER(w)->context));
}

// 0 after the last job.
INLINE uint kind_of_job(const Worker *w) { return warp_uniform(JOB(w)->record_size ? LAYER(w)->kind : 0); }

// Also for the copies that the job has started so far. A barrier must follow.
INLINE void await_counts(const Worker *w, uint2 wait) {
    if (wait.y) await_count(STATE(w) + wait.x, wait.y);
    BY_PRODUCERS(i, PRODUCERS, JOB(w)->wait_count) {
        wait = ((const global uint2 *)w->tables)[JOB(w)->waits + i];
        await_count(STATE(w) + wait.x, wait.y);
    }
    await_own_copies();
}

INLINE void await_inputs(const Worker *w, uint2 wait) {
    await_counts(w, wait);
    sync_threads();
}

// By the consumers, after a barrier that follows all of the job's stores.
INLINE void announce(const Worker *w, uint counter, bool holds_workspace) {
    if (holds_workspace) give_workspace();
    if (counter && w->id == CONSUMERS - 1) add_to_count(STATE(w) + counter, 1);
}
