// A team's share of a job.
#include "gpu/tensor/shaped/products.cl"
#include "gpu/tensor/shaped/splits.cl"
#include "gpu/tensor/shaped/epilogue.cl"

INLINE void SHAPED(compute_job)(local Shared *shared, uint n, const Job *job, Ring *ring, global uint *state,
                                uint warp, uint lane) {
    const local Layer *layer = shared->layers + job->layer;
    const local float4 *parameters = shared->parameters[n % QUEUE];
    // When to work out where the sums go: while waiting for the inputs or for the first products, or last.
    enum { EARLY, MEANWHILE, LATE, WHEN = WGMMA && SUMS <= 32 ? EARLY : STAGES_RUNNING ? MEANWHILE : LATE };
    uint tile = 0;
    ROLLED do {
        Operands o = operands_of(layer->source + !job->first_steps, warp / 4);
        const uint splits = CAN_SPLIT ? layer->splits : 1, rows = layer->parameter_rows;
        const Grid grid = layer->grid;
        Targets targets;
        if (WHEN == EARLY) targets = SHAPED(targets_of)(grid, layer, job, tile);
        uint stage = next_stage(ring, o.start.bytes);
        AWAIT(shared->full, ring->step);  // the parameters come with the job's first stage
        float sums[SUMS];
        EACH_GROUP(g) {
            const Lanes bias = parameter(parameters, rows, g, 0, lane);
            EACH_PATCH(i) EACH(r, 2) EACH(c, 8) SUM(i, r, g, c) = CAN_SPLIT && job->split ? 0.0f : bias.lane[c];
        }
#if STAGES_RUNNING
        SHAPED(settle)(sums);
        SHAPED(multiply_stage)(sums, o, (ADDRESS(shared->ring) + stage) / 16);
        if (WHEN == MEANWHILE) targets = SHAPED(targets_of)(grid, layer, job, tile);
        ring->step++;
#endif
        // The operands change outside the inner loop, so that they stay in uniform registers.
        uint step = STAGES_RUNNING, stop = job->first_steps ? job->first_steps : job->steps;
        ROLLED for (;; stop = job->steps, o = operands_of(layer->source + 1, warp / 4)) {
            ROLLED for (; step < stop; step++, ring->step++) {
                if (STAGES_RUNNING || step) stage = next_stage(ring, o.start.bytes);
                AWAIT(shared->full, ring->step);
                SHAPED(multiply_stage)(sums, o, (ADDRESS(shared->ring) + stage) / 16);
                await_previous_stage();
                WARP_ARRIVES(shared->empty, ring->step - STAGES_RUNNING, lane);
            }
            if (step == job->steps) break;
        }
#if STAGES_RUNNING
        SHAPED(settle)(sums);
        WARP_ARRIVES(shared->empty, ring->step - 1, lane);
#endif
        if (WHEN == LATE) targets = SHAPED(targets_of)(layer->grid, layer, job, tile);
        if (splits == 1 || SHAPED(gather_splits)(sums, splits, job, state, warp, lane))
            SHAPED(finish_tile)(sums, targets, layer, parameters, lane);
    } while (++tile < job->tiles);
}

#undef PATCHES
#undef OUTPUTS
