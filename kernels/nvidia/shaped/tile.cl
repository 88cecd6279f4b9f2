// A team's share of a tile.
//
// The sums start from zero and get their bias last, so that nothing but the brief precedes the first product.
#include "nvidia/shaped/products.cl"
#include "nvidia/shaped/splits.cl"
#include "nvidia/shaped/epilogue.cl"

INLINE void SHAPED(end_products)(local Shared *shared, float *sums, const Ring *ring, uint lane) {
    if (!STAGES_RUNNING) return;
    SHAPED(settle)(sums);
    WARP_ARRIVES(shared->empty, ring->step - 1, lane);
}

INLINE void SHAPED(compute_tile)(local Shared *shared, Turn *next, Ring *ring, global uint *state, uint warp,
                                 uint lane) {
    enum { SMALL = WGMMA && SUMS <= 32 };
    const Turn turn = *next;
    const local Layer *layer = shared->layers + turn.brief.layer;
    const local Job *job = shared->jobs + turn.n % QUEUE;
    const local float4 *parameters = shared->parameters[turn.n % QUEUE];  // they come with the job's first stage
    Targets targets;
    if (SMALL) targets = SHAPED(targets_of)(layer, job, turn.tile, turn.id);  // such a tile mostly waits for its inputs
    float sums[SUMS];
    EACH(s, SUMS) sums[s] = 0.0f;
    SHAPED(settle)(sums);

    // The operands change outside the inner loop, so that they stay in uniform registers.
    Operands o = turn.brief.operands;
    uint step = 0, stop = turn.brief.first_steps ? turn.brief.first_steps : turn.brief.steps;
    ROLLED for (;; stop = turn.brief.steps, o = operands_of(layer->source + 1, warp / 4)) {
        ROLLED do {
            const uint stage = next_stage(ring, o.start.bytes);
            AWAIT(shared->full, ring->step);
            SHAPED(multiply_stage)(sums, o, (ADDRESS(shared->ring) + stage) / 16);
            await_previous_stage();
            WARP_ARRIVES(shared->empty, ring->step - STAGES_RUNNING, lane | (STAGES_RUNNING && !step));
            ring->step++;
        } while (++step < stop);
        if (step == turn.brief.steps) break;
    }

    Lanes bias[OUTPUTS / 32];
    EACH_GROUP(g) bias[g] = parameter(parameters, turn.brief.parameter_rows, g, 0, lane);
    if (FITS_TRAY && turn.brief.tray.tensors) {  // it reads ahead while the last products run
        const bool clear = is_over(ADDRESS(shared->cleared), ++next->trays % 2);  // at first, at once
        next_turn(shared, next, warp / 4);
        if (!clear) AWAIT(shared->cleared, next->trays);
        SHAPED(end_products)(shared, sums, ring, lane);
        SHAPED(add_bias)(sums, bias);
        SHAPED(store_tile)(sums, SHAPED(places_on)(turn.brief.tray, turn.id), ADDRESS(shared->tray), lane, true, true);
        sync_warp();
        WARP_ARRIVES(shared->laid, 0, lane);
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
