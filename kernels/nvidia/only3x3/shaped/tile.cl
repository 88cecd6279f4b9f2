// A consumer's share of a tile.
//
// The sums start from zero and get their bias last, so that nothing but the tile descriptor precedes the first
// product.
#include "nvidia/only3x3/shaped/products.cl"
#include "nvidia/only3x3/shaped/splits.cl"
#include "nvidia/only3x3/shaped/epilogue.cl"

INLINE void SHAPED(end_products)(local Shared *shared, float *sums, const Ring *ring, uint lane) {
    if (!STAGES_RUNNING) return;
    SHAPED(settle)(sums);
    WARP_ARRIVES(shared->empty, ring->step - 1, lane);
}

INLINE void SHAPED(compute_tile)(local Shared *shared, Turn *next, Ring *ring, global uint *state, uint warp,
                                 uint lane) {
    enum { SMALL = WGMMA && SUMS <= 32 };
    const Turn turn = *next;
    const local Layer *layer = shared->layers + turn.tile_desc.layer;
    const local Job *job = shared->jobs + turn.n % QUEUE;
    const local float4 *parameters = shared->parameters[turn.n % QUEUE];  // they come with the job's first stage
    Targets targets;
    if (SMALL) targets = SHAPED(targets_of)(layer, job, turn.tile, turn.id);  // such a tile mostly waits for its inputs
    float sums[SUMS];
    EACH(s, SUMS) sums[s] = 0.0f;
    SHAPED(settle)(sums);

    // The operands change outside the inner loop, so that they stay in uniform registers.
    Operands o = turn.tile_desc.operands;
    uint step = 0, stop = turn.tile_desc.first_steps ? turn.tile_desc.first_steps : turn.tile_desc.steps;
    ROLLED for (;; stop = turn.tile_desc.steps, o = operands_of(layer->source + 1, warp / 4)) {
        ROLLED do {
            const uint stage = next_stage(ring, o.start.bytes);
            AWAIT(shared->full, ring->step);
            SHAPED(multiply_stage)(sums, o, (ADDRESS(shared->ring) + stage) / 16);
            await_previous_stage();
            WARP_ARRIVES(shared->empty, ring->step - STAGES_RUNNING, lane | (STAGES_RUNNING && !step));
            ring->step++;
        } while (++step < stop);
        if (step == turn.tile_desc.steps) break;
    }

    Lanes bias[OUTPUTS / 32];
    EACH_GROUP(g) bias[g] = parameter(parameters, turn.tile_desc.parameter_rows, g, 0, lane);
    if (FITS_STAGING && turn.tile_desc.staging.tensors) {  // it reads ahead while the last products run
        const bool clear = is_over(ADDRESS(shared->staging_empty), ++next->staged % 2);  // at first, at once
        next_turn(shared, next, warp / 4);
        if (!clear) AWAIT(shared->staging_empty, next->staged);
        SHAPED(end_products)(shared, sums, ring, lane);
        SHAPED(add_bias)(sums, bias);
        SHAPED(store_tile)(sums, SHAPED(staging_targets)(turn.tile_desc.staging, turn.id),
                           ADDRESS(shared->staging), lane, true, true);
        sync_warp();
        WARP_ARRIVES(shared->staging_full, 0, lane);
        return end_turn(shared, &turn, lane);
    }
    const uint splits = CAN_SPLIT ? layer->splits : 1;
    if (!SMALL) targets = SHAPED(targets_of)(layer, job, turn.tile, turn.id);
    SHAPED(end_products)(shared, sums, ring, lane);
    if (splits == 1 || SHAPED(gather_splits)(sums, splits, job, state, warp, lane)) {
        SHAPED(add_bias)(sums, bias);
        SHAPED(finish_tile)(sums, targets, layer, parameters, lane);
    }
    end_turn(shared, &turn, lane);
    next_turn(shared, next, warp / 4);
}

#undef PATCHES
#undef OUTPUTS
