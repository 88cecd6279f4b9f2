// Any run of a network's layers in one launch, on NVIDIA's tensor cores. Sizes, ops and tilings are data.
//
// Tensors are [plane][batch][row][column] of 8 channels. Work-groups take jobs from a queue until it is empty,
// and each job waits for just the rows that it reads, so that one layer begins while another ends.
//
// jobs: the queue. tables: their waits and records.
// state: a count of work-groups, which tells odd runs from even ones; then two sets of counters and totals, of `set_size` words. Runs use the sets in turn and
// clear the other, so nothing has to be reset between runs.
#include "nvidia/general/mainloop.cl"
#include "nvidia/general/map.cl"
#include "nvidia/general/scalings.cl"
#include "nvidia/general/sums.cl"
#include "nvidia/general/transfers.cl"

#define FIRST_SET 32  // word of the state

// `arena` holds the tensors that only this launch uses. `stream` is 0, or the address of pinned host memory that
// stands in for the pixels. `outbox` is 0, or the address there for the result.
kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void layers(const global uint4 *jobs, int job_count, global uint *state, int set_size, ulong stream, ulong outbox,
            const global uint4 *tables, const global uint4 *weights, global uchar *arena,
            global uchar *b4, global uchar *b5, global uchar *b6,
            global uchar *b7, global uchar *b8, global uchar *b9, global uchar *b10, global uchar *b11,
            global uchar *b12, global uchar *b13, global uchar *b14, global uchar *b15) {
    begin_kernel();
    local uint4 memory[LOCAL_BYTES / 16] __attribute__((aligned(128)));
    Worker worker = {at_address(warp_uniform(address_of(memory))), tables, weights, state, get_local_id(0), warp_uniform(get_local_id(0) / 32), 0}, *w = &worker;
    local Header *header = HEADER(w);
    if (w->id == 32) {
        const ulong buffers[BUFFERS] = {
            0, (ulong)tables, (ulong)weights, (ulong)arena, (ulong)b4, (ulong)b5, (ulong)b6, (ulong)b7, (ulong)b8,
            (ulong)b9, (ulong)b10, (ulong)b11, (ulong)b12, (ulong)b13, (ulong)b14, (ulong)b15};
        EACH(i, BUFFERS) header->buffers[i] = buffers[i];
    }
    if (w->id == 64)
        EACH(set, BARRIER_SETS) EACH(slot, MOST_STAGES)
            prepare_barrier(BARRIER(w, set, slot), set == EMPTY ? CONSUMERS / 32 : PRODUCERS >> set / 2);
    if (w->id == CONSUMERS) {
        const uint groups = get_num_groups(0);
        header->set = FIRST_SET + (take_ticket(state, 2 * groups - 1) < groups ? 0 : set_size);
        header->first_job = (ulong)jobs, header->job_count = job_count, header->context = header->phases = 0;
        fetch_next_job(w);
    }
    sync_threads();
    const bool produces = w->warp >= CONSUMERS / 32;
    if (!produces) give_workspace();

    ROLLED for (;;) {
        w->id = forgotten(w->id);
        uint2 wait = 0;
        if (produces) {
            wait = load_record(w);
            if (kind_of_job(w) == CONVOLUTION) {
                produce(w, wait);
                continue;
            }
            if (!is_in_workspace(w)) take_workspace(w);
        }
        await_job(w);
        const uint kind = kind_of_job(w);
        if (kind == CONVOLUTION) {
            consume(w);
            continue;
        }
        if (!kind) break;
        if (kind == MAP) map_box(w, wait);
        else if (kind == SUM) sum_rows(w, wait);
        else if (kind == NORM) finish_norm(w, wait);
        else if (kind == DENSE) dense_rows(w, wait);
        else if (kind == IMPORT) import_rows(w, wait, stream);
        else if (kind == DELIVER) deliver_parcel(w, wait, outbox);
        else relay_arrivals(w, stream);
        sync_threads();
        if (!produces) announce(w, JOB(w)->counter, true);
    }

    global uint4 *other = (global uint4 *)(state + 2 * FIRST_SET + set_size - header->set);
    ROLLED for (uint i = get_global_id(0); i < set_size / 4; i += get_global_size(0)) other[i] = 0;
}
