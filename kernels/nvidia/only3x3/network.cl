// Any run of 3x3 convolutions in one launch, on NVIDIA's tensor cores. Sizes and ranked_shapes are data.
//
// The host lists jobs, a few tiles each, so that each needs only jobs before it. Work-groups take them from
// an atomic counter, and wait on counters for just the rows that they read. So a job waits only on jobs that
// have started, however many work-groups the GPU runs at once, and one layer begins while another ends.
//
// A work-group is two consumer warp groups that multiply, 128 work-items that load halos, and four warps with a
// task each: to fetch jobs, to load weights, to store and announce finished jobs, and to import the image and
// deliver the result.
//
// state: the next job, pixels and parcel; then two sets of counters, and the split-K partials.
// Runs use the sets in turn and clear the other, so nothing has to be reset between runs.
#include "nvidia/only3x3/load.cl"
#include "nvidia/only3x3/consumers.cl"
#include "nvidia/only3x3/staging.cl"
#include "nvidia/only3x3/deliver.cl"

#define GROUP_SIZE 512

INLINE void fetch_jobs(local Shared *shared, const global uint *jobs, uint job_count, global uint *state,
                       uint ticket, uint lane) {
    const uint words = sizeof(Job) / 4, per_run = job_count + get_num_groups(0);
    const uint set = from_lane(ticket, 0) >= per_run;
    ROLLED for (uint n = 0;; n++) {
        const uint index = from_lane(ticket, 0) - set * per_run;
        const uint word = index < job_count && lane < words ? jobs[index * words + lane] : -1;
        if (n >= QUEUE) AWAIT(shared->published, n - QUEUE);
        local Job *job = shared->jobs + n % QUEUE;
        if (lane < words) ((local uint *)job)[lane] = word;
        sync_warp();
        if (lane < 2) write_tile_desc(shared->tile_descs[n % QUEUE] + lane, job, shared->layers, lane);
        sync_warp();
        if (lane == 0) job->counter += set, ARRIVE(shared->posted, n);
        if (index >= job_count) return;

        // Ten lanes watch each input's counters.
        const uint input = min(lane / 10, 2u), expected = shared->layers[job->layer].expected[input];
        for (uint i = lane - 10 * input; i < job->waits[input].count; i += 10)
            await_count(state + job->waits[input].first + 2 * i + set, expected);
        sync_warp();
        if (lane == 0) ARRIVE(shared->ready, n);
        AWAIT(shared->loading_last, n);  // not sooner: an idle work-group should get the job
        if (lane == 0) ticket = take_ticket(state + JOB_TICKET, job_count);
    }
}

// One work-item. It bears the wait for the stores to land, so that the consumers need not.
INLINE void publish_jobs(local Shared *shared, uint last_layer, global uint *state) {
    bool ending = false;
    uint staged = 0;
    ROLLED for (uint n = 0;; n++) {
        await_or_trap(ADDRESS(shared->posted + n % QUEUE), n / QUEUE % 2);
        const local Job *job = shared->jobs + n % QUEUE;
        if (!ending && (uint)job->layer >= last_layer) ending = true, ARRIVE(shared->ending, 0);
        if (job->layer < 0) return;
        const local Layer *layer = shared->layers + job->layer;
        const uint counter = job->counter, stores = job->split + 1 == layer->splits;
        state[counter ^ 1] = 0;
        if (STAGING && layer->grid.strip) store_staged(shared, job, layer, &staged);
        await_or_trap(ADDRESS(shared->done + n % QUEUE), n / QUEUE % 2);
        if (stores) count_finished(state + counter, job->tiles);
        ARRIVE(shared->published, n);
    }
}

#if WGMMA  // The consumers take the registers that the others do not need.
#define REGISTERS(change, fp16, fp32) \
    asm volatile(SM90A "setmaxnreg." change ".sync.aligned.u32 %0;" ::"n"(HALF ? fp16 : fp32))
#else
#define REGISTERS(change, fp16, fp32)
#endif

// tables: the layers, then the jobs. `arena` holds the tensors that only this launch uses.
// `stream` is 0, or the address of pinned host memory that stands in for `pixels`. `outbox` is 0, or the
// address there for the result.
kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void convolutions(const global ulong *tables, int layer_count, int job_count, global uint *state,
                  const global uint4 *weights, global uchar *arena, global uchar *a, global uchar *b,
                  global uchar *c, global uchar *d, global uchar *e, Pixels import,
                  const global uchar *pixels, ulong stream, global int *not_finite, Delivery delivery,
                  ulong outbox) {
#if WGMMA
    asm volatile("exit; //sm_90 only");  // the first build is wanted for its PTX alone; the host removes this
#endif
    local Shared shared __attribute__((aligned(128)));
    const uint id = kept(get_local_id(0)), lane = id % 32, warp = from_lane(id / 32, 0), words = sizeof(Layer) / 8;
    const uint ticket = id == 2 * WARP_GROUP + LOADERS ? take_ticket(state + JOB_TICKET, job_count) : 0;
    for (uint i = id; i < layer_count * words; i += GROUP_SIZE) {
        const ulong word = tables[i];
        const uint n = i % words < ADDRESSES ? word >> 56 : 0;
        const ulong base = (ulong)(n == 1 ? arena : n == 2 ? a : n == 3 ? b : n == 4 ? c : n == 5 ? d : e);
        ((local ulong *)shared.layers)[i] = n ? base + (word << 8 >> 8) : word;
    }
    if (lane == 0) {  // there is a warp for each slot; the lanes of one would take turns
        prepare(shared.claimed + warp, 1), prepare(shared.full + warp, LOADERS + WEIGHT_ARRIVALS);
        prepare(shared.empty + warp, 2 * WARP_GROUP / 32);
        if (warp < QUEUE) {
            prepare(shared.posted + warp, 1), prepare(shared.ready + warp, 1), prepare(shared.loading_last + warp, 1);
            prepare(shared.done + warp, 2 * WARP_GROUP / 32), prepare(shared.published + warp, 1);
        }
        if (warp == QUEUE)
            prepare(shared.ending, 1), prepare(shared.staging_full, 2 * WARP_GROUP / 32),
                prepare(shared.staging_empty, 1);
    }
    fence_for_tensor_cores();
    barrier(CLK_LOCAL_MEM_FENCE);

    if (warp < 8) {
        REGISTERS("inc", 200, 192);
        compute_jobs(&shared, state, id, warp, lane);
    } else if (warp < 12) {
        REGISTERS("dec", 64, 88);
        load_halos(&shared, id - 2 * WARP_GROUP);
    } else {
        REGISTERS("dec", 48, 40);
        if (warp == 12)
            fetch_jobs(&shared, (const global uint *)(tables + layer_count * words), job_count, state, ticket, lane);
        else if (warp == 13) load_weights(&shared, weights, lane);
        else if (id == 14 * 32) publish_jobs(&shared, layer_count - 1, state);
        else if (warp == 15 && import.rows) {
            if (get_group_id(0) == 0 && lane == 0) *not_finite = 0;
            import_pixels(&shared, import, (ulong)pixels, stream, state, lane);
            if (delivery.pixels) deliver(&shared, shared.layers + layer_count - 1, delivery, outbox, state, lane);
        }
    }
}
