// Any run of 3x3 convolutions in one launch, on NVIDIA's tensor cores. Sizes and tilings are data.
//
// The host lists jobs, a few tiles each, so that each needs only jobs before it. Work-groups take them from
// an atomic counter, and wait on counters for just the rows that they read. So a job waits only on jobs that
// have started, however many work-groups the GPU runs at once, and one layer begins while another ends.
//
// A work-group is two teams that multiply, 128 work-items that load halos, and four warps with a task each:
// to fetch jobs, to load weights, to announce finished jobs, and to import the image and deliver the result.
//
// state: the next job and the next pixels; then two sets of counters, and the partial sums of split tiles.
// Runs use the sets in turn and clear the other, so nothing has to be reset between runs.
#include "gpu/tensor/load.cl"
#include "gpu/tensor/wgmma.cl"
#include "gpu/tensor/mma.cl"
#include "gpu/tensor/deliver.cl"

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

// One work-item. It bears the wait for the stores to land, so that the teams need not.
INLINE void publish_jobs(local Shared *shared, uint last_layer, global uint *state) {
    bool ending = false;
    ROLLED for (uint n = 0;; n++) {
        await_or_trap(ADDRESS(shared->posted + n % QUEUE), n / QUEUE % 2);
        const local Job *job = shared->jobs + n % QUEUE;
        if (!ending && (uint)job->layer >= last_layer) ending = true, ARRIVE(shared->ending, 0);
        if (job->layer < 0) return;
        const uint counter = job->counter, stores = job->split + 1 == shared->layers[job->layer].splits;
        state[counter ^ 1] = 0;
        await_or_trap(ADDRESS(shared->done + n % QUEUE), n / QUEUE % 2);
        if (stores) count_finished(state + counter, job->tiles);
        ARRIVE(shared->published, n);
    }
}

INLINE void compute_job(local Shared *shared, uint n, const Job *job, Ring *ring, global uint *state, uint warp,
                        uint lane, const int patches, const int outputs) {
    const local Layer *layer = shared->layers + job->layer;
    const local float4 *parameters = shared->parameters[n % QUEUE];
    const uint team = warp / 4;
    const int count = patches * outputs / 2;
    const bool small = WGMMA && count <= 32;
    uint tile = 0;
    ROLLED do {
        Operands o = operands_of(layer->source + !job->first_steps, team);
        const uint splits = count > 64 ? 1 : layer->splits, rows = layer->parameter_rows;
        Targets targets;  // worked out while waiting: for a small tile's inputs, or for the first products
        if (small) targets = targets_of(layer, job, tile, patches);
        uint stage = next_stage(ring, o.start.bytes);
        AWAIT(shared->full, ring->step);  // the parameters come with the job's first stage
        float sums[MAX_SUMS];
        EACH_GROUP(g) {
            const Lanes bias = parameter(parameters, rows, g, 0, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) SUM(i, r, g, c) = count <= 64 && job->split ? 0.0f : bias.lane[c];
        }
        if (STAGES_RUNNING) settle(sums, count);
        multiply_stage(sums, o, (ADDRESS(shared->ring) + stage) / 16, patches, outputs);
        if (!STAGES_RUNNING) WARP_ARRIVES(shared->empty, ring->step, lane);
        if (!small && STAGES_RUNNING) targets = targets_of(layer, job, tile, patches);
        ring->step++;
        ROLLED for (uint step = 1; step < job->steps; step++, ring->step++) {
            if (step == job->first_steps) o = operands_of(layer->source + 1, team);
            stage = next_stage(ring, o.start.bytes);
            AWAIT(shared->full, ring->step);
            multiply_stage(sums, o, (ADDRESS(shared->ring) + stage) / 16, patches, outputs);
            await_previous_stage();
            WARP_ARRIVES(shared->empty, ring->step - STAGES_RUNNING, lane);
        }
        if (!small && !STAGES_RUNNING) targets = targets_of(layer, job, tile, patches);
        if (STAGES_RUNNING) settle(sums, count);
        if (STAGES_RUNNING) WARP_ARRIVES(shared->empty, ring->step - 1, lane);
        if (!RARELY(splits > 1) || gather_splits(sums, splits, job, state, warp, lane, count))
            finish_tile(sums, targets, layer, parameters, lane, patches, outputs);
    } while (++tile < job->tiles);
}

// For a team whose rows lie below the last image.
INLINE void skip_job(local Shared *shared, const Job *job, Ring *ring, uint lane) {
    const local Layer *layer = shared->layers + job->layer;
    ROLLED for (uint part = 0; part < 2 * job->tiles; part++) {
        const uint2 chunks = chunks_of(job, layer, part % 2);
        const uint bytes = stage_bytes(layer, part % 2);
        ROLLED for (uint chunk = chunks.x; chunk < chunks.y; chunk++, ring->step++) {
            next_stage(ring, bytes);
            AWAIT(shared->full, ring->step);
            sync_warp();
            WARP_ARRIVES(shared->empty, ring->step, lane);
        }
    }
}

INLINE void compute_jobs(local Shared *shared, global uint *state, uint warp, uint lane) {
    Ring ring = {0};
    Job job;
    ROLLED for (uint n = 0; next_job(shared, n, &job); n++) {
        switch (warp / 4 < job.teams ? job.shape : 7) {
#define SHAPE(index, patches, outputs) \
    case index: compute_job(shared, n, &job, &ring, state, warp, lane, patches, outputs); break
            SHAPE(0, 1, 32); SHAPE(1, 2, 32); SHAPE(2, 4, 32); SHAPE(3, 1, 64); SHAPE(4, 2, 64);
#if MAX_SUMS == 128
            SHAPE(5, 4, 64); SHAPE(6, 2, 128);
#endif
            case 7: skip_job(shared, &job, &ring, lane); break;
            default: __builtin_unreachable();
        }
        sync_warp();
        WARP_ARRIVES(shared->done, n, lane);
    }
}

#if WGMMA  // The teams take the registers that the others do not need.
#define REGISTERS(change, fp16, fp32) asm volatile(SM90A "setmaxnreg." change ".sync.aligned.u32 %0;" ::"n"(HALF ? fp16 : fp32))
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
    const uint id = get_local_id(0), lane = id % 32, warp = from_lane(id / 32, 0), words = sizeof(Layer) / 8;
    const uint ticket = id == 2 * TEAM + LOADERS ? take_ticket(state + JOB_TICKET, job_count) : 0;
    for (uint i = id; i < layer_count * words; i += GROUP_SIZE) {
        const ulong word = tables[i];
        const uint n = i % words < ADDRESSES ? word >> 56 : 0;
        const ulong base = (ulong)(n == 1 ? arena : n == 2 ? a : n == 3 ? b : n == 4 ? c : n == 5 ? d : e);
        ((local ulong *)shared.layers)[i] = n ? base + (word << 8 >> 8) : word;
    }
    if (id < SLOTS) {
        prepare(shared.full + id, LOADERS + WEIGHT_ARRIVALS);
        prepare(shared.empty + id, 2 * TEAM / 32);
    }
    if (id == 0) prepare(shared.ending, 1);
    if (id < QUEUE) {
        prepare(shared.posted + id, 1), prepare(shared.ready + id, 1), prepare(shared.loading_last + id, 1);
        prepare(shared.done + id, 2 * TEAM / 32), prepare(shared.published + id, 1);
    }
    fence_for_tensor_cores();
    barrier(CLK_LOCAL_MEM_FENCE);

    if (warp < 8) {
        REGISTERS("inc", 200, 192);
        compute_jobs(&shared, state, warp, lane);
    } else if (warp < 12) {
        REGISTERS("dec", 64, 88);
        load_halos(&shared, id - 2 * TEAM);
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
