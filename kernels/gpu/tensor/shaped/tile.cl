// A team's share of a tile.
//
// Reads of local memory queue behind a tile's stores, and the tensor cores rest meanwhile. So with a large tile
// the team reads all that the epilogue and the next tile need while the last products still run.
#include "gpu/tensor/shaped/products.cl"
#include "gpu/tensor/shaped/splits.cl"
#include "gpu/tensor/shaped/epilogue.cl"

INLINE void SHAPED(compute_tile)(local Shared *shared, Turn *next, Ring *ring, global uint *state, uint warp,
                                 uint lane) {
    enum { SMALL = WGMMA && SUMS <= 32, AHEAD = STAGES_RUNNING && !SMALL };
    const Turn turn = *next;
    const local Layer *layer = shared->layers + turn.job.layer;
    const local Job *job = shared->jobs + turn.n % QUEUE;
    const local float4 *parameters = shared->parameters[turn.n % QUEUE];  // they come with the job's first stage
    Targets targets;
    if (SMALL) targets = SHAPED(targets_of)(layer, job, turn.tile, turn.id);  // such a tile mostly waits for its inputs
    float sums[SUMS];
    EACH(s, SUMS) sums[s] = 0.0f;
    SHAPED(settle)(sums);

    // The operands change outside the inner loop, so that they stay in uniform registers.
    Operands o = turn.operands;
    uint step = 0, stop = turn.job.first_steps ? turn.job.first_steps : turn.job.steps;
    ROLLED for (;; stop = turn.job.steps, o = operands_of(layer->source + 1, warp / 4)) {
        ROLLED do {
            const uint stage = next_stage(ring, o.start.bytes);
            AWAIT(shared->full, ring->step);
            SHAPED(multiply_stage)(sums, o, (ADDRESS(shared->ring) + stage) / 16);
            await_previous_stage();
            WARP_ARRIVES(shared->empty, ring->step - STAGES_RUNNING, lane | (STAGES_RUNNING && !step));
            ring->step++;
        } while (++step < stop);
        if (step == turn.job.steps) break;
    }

    Lanes bias[OUTPUTS / 32];
    EACH_GROUP(g) bias[g] = parameter(parameters, layer->parameter_rows, g, 0, lane);
    const uint splits = CAN_SPLIT ? layer->splits : 1;
    if (!SMALL) targets = SHAPED(targets_of)(layer, job, turn.tile, turn.id);
    next->trays += targets.tray;
    if (targets.tray) AWAIT(shared->cleared, next->trays);  // the first such wait is over at once
    if (AHEAD) next_turn(shared, next, warp / 4);
    if (STAGES_RUNNING) {
        SHAPED(settle)(sums);
        WARP_ARRIVES(shared->empty, ring->step - 1, lane);
    }
    if (targets.tray) {
        SHAPED(add_bias)(sums, bias);
        SHAPED(store_tile)(sums, targets, ADDRESS(shared->tray), lane, true, true);
        sync_warp();
        WARP_ARRIVES(shared->laid, 0, lane);
    } else if (splits == 1 || SHAPED(gather_splits)(sums, splits, job, state, warp, lane)) {
        SHAPED(add_bias)(sums, bias);
        SHAPED(finish_tile)(sums, targets, layer, parameters, lane);
    }
    end_turn(shared, &turn, lane);
    if (!AHEAD) next_turn(shared, next, warp / 4);
}

#undef PATCHES
#undef OUTPUTS
