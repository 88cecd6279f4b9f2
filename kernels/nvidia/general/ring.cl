// The ring of stages that producers fill and consumers multiply, and each warp group's walk through it.
//
// The tensor cores keep local memory busy, so each read of the record takes long. Loops read what they need before
// they start.
#include "nvidia/general/scheduler.cl"

#define BARRIER(w, set, slot) address_of(HEADER(w)->barriers[set] + (slot))

typedef struct {
    Ring ring;
    uint stages;    // of the job
    uint prepared;  // their values are changed in local memory
    uint full;      // the set of barriers
    uint phases;    // of all barriers, while it is in this round of the ring
    uint end;       // the address after the segments
    uint slot, done, tile;  // where it is
} Walk;

INLINE Walk start_walk(const Worker *w) {
    const local Layer *layer = LAYER(w);
    const Ring ring = layer->ring;
    const Walk walk = {{warp_uniform(ring.start), warp_uniform(ring.slot_size), warp_uniform(ring.slots), warp_uniform(ring.early),
                        warp_uniform(ring.reloads)},
                       warp_uniform(JOB(w)->count * layer->stages), !HALF || warp_uniform(layer->prologues),
                       HALF ? 2 * warp_uniform(layer->turns) - 2 : FULL, warp_uniform(w->context->phases),
                       warp_uniform(address_of(SEGMENTS(w) + layer->segments))};
    return walk;
}

INLINE uint stage_at(const Worker *w, const Walk *walk) {
    return address_of(w->memory + walk->ring.start + walk->slot * walk->ring.slot_size);
}

INLINE void step_by(Walk *walk, uint stages) {
    walk->done += stages, walk->slot += stages;
    if (walk->slot >= walk->ring.slots) walk->slot -= walk->ring.slots, walk->phases = ~walk->phases;
}

INLINE uint phase_of(const Walk *walk, uint set) { return walk->phases >> set * MOST_STAGES + walk->slot & 1; }

INLINE bool is_segment(const Walk *walk, const local Segment *s) { return warp_uniform(address_of(s) < walk->end); }

// From the nth stage of this segment, or of those that follow, to the segment that has it.
INLINE bool find_stage(const Walk *walk, const local Segment **s, uint *n) {
    ROLLED for (uint count; is_segment(walk, *s); *n -= count, ++*s)
        if (*n < (count = warp_uniform((*s)->stages))) return true;
    return false;
}

// Each barrier that a finished walk has used has changed its phase once for each stage in its slot.
INLINE uint phases_after(const Worker *w, const Walk *walk) {
    const uint before = w->context->phases;
    const uint in_whole_rounds = (walk->phases ^ before) & (1 << walk->ring.slots) - 1, in_last_round = (1 << walk->slot) - 1;
    const uint used = (1 | walk->prepared << MOST_STAGES) << walk->full * MOST_STAGES | 1 << EMPTY * MOST_STAGES;
    return before ^ used * (in_whole_rounds ^ in_last_round);
}
