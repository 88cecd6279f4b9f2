// Fills the ring of stages. A stage is some chunks of one segment: [plane][halo row][halo column] of 16 bytes, then
// the weights. Eight neighbouring pixels are then the 128 bytes that the tensor cores take as an 8x8 matrix, and a
// tap is only an offset.
//
// In fp32 each value x is split into `high`, rounded to tf32, and the rest. A plane takes four regions: `high` of
// its first four channels and of its last four, then for each of those fours x and the rest, in bf16.
// x * w is high * high plus two small products, which bf16 is precise enough for.
#include "nvidia/general/prologue.cl"

#define BARRIER(w, set, slot) address_of(HEADER(w)->barriers[set] + (slot))

// Moves the segments to the job's image and planes, lists its tiles and loads its parameters.
INLINE void place_job(const Worker *w) {
    const local Job *job = JOB(w);
    const local Layer *layer = LAYER(w);
    const uint own = w->id - CONSUMERS;
    if (own < 128)
        copy_async(address_of(w->context->parameters + own), (ulong)(w->weights + job->weights + own % 64 + own / 64 * layer->second_weights));
    ROLLED for (uint i = own ^ 64; i < layer->segments; i += PRODUCERS) {  // not the warp that waits
        local Segment *s = (local Segment *)SEGMENTS(w) + i;
        const uint slice = job->slice + s->front, image = s->on_output ? job->image : job->sample * s->slices + slice;
        const uint plane = (s->on_output ? job->plane : job->source_plane) + s->plane;
        s->tensor += ((ulong)plane * s->pixels + image * s->height * s->width) * PIXEL_BYTES;
        s->planes = plane < s->planes && (s->on_output || slice < s->slices) ? s->planes - plane : 0;
        if (s->coefficients) s->coefficients += plane * 2 * sizeof(Coefficients) / 16;
    }
    if (own == 32) w->context->phases = HEADER(w)->phases;
    if (own - 32 < job->count) {
        const uint tile = job->first + own - 32, row = tile / layer->tiles_across;
        w->context->tiles[own - 32] = (int2)((tile - row * layer->tiles_across) * layer->tile_width, row * layer->tile_height);
    }
}

// A thread's share of a halo.
typedef struct {
    uint at, plane;
    int x, y, y_end;
} Share;

// In fp32 two threads take half of a pixel each.
INLINE Share share_of(const Worker *w, const local Segment *s, uint tile, uint sharer) {
    const int entry = ((const local int *)(RECORD(w) + s->shares))[sharer >> !HALF];
    const int2 origin = w->context->tiles[tile];
    const int top = origin.y * s->stride_y + s->top;
    const Share share = {
        .at = (entry & 0x3fff) + (HALF ? 0 : w->id % 2 * s->region),
        .plane = entry >> 26,
        .x = origin.x * s->stride_x + s->left + (entry >> 19 & 127) * s->step_x >> s->doubled,
        .y = top + (entry >> 14 & 31) * s->step_y,
        .y_end = entry < 0 ? INT_MIN : top + s->reach,
    };
    return share;
}

// A walk through a job's stages. Each warp group makes its own.
typedef struct {
    Ring ring;
    uint stages;    // of the job
    uint prepared;  // their values are changed in local memory
    uint full;      // the set of barriers
    uint phases;    // of all barriers, while it is in this round of the ring
    uint slot, done, tile;  // where it is
} Walk;

INLINE Walk start_walk(const Worker *w) {
    const local Layer *layer = LAYER(w);
    const Ring ring = layer->ring;
    const Walk walk = {{warp_uniform(ring.start), warp_uniform(ring.slot_size), warp_uniform(ring.slots), warp_uniform(ring.reloads)},
                       warp_uniform(JOB(w)->count * layer->stages), !HALF || warp_uniform(layer->prologues),
                       HALF ? 2 * warp_uniform(layer->turns) - 2 : FULL, warp_uniform(w->context->phases)};
    return walk;
}

INLINE uint stage_at(const Worker *w, const Walk *walk) {
    return address_of(w->memory + walk->ring.start + walk->slot * walk->ring.slot_size);
}

INLINE void step_by(Walk *walk, uint stages) {
    walk->done += stages, walk->slot += stages;
    if (walk->slot >= walk->ring.slots) walk->slot -= walk->ring.slots, walk->phases = ~walk->phases;
}

INLINE void await_stage(const Worker *w, const Walk *walk, uint set, const bool of_last_round) {
    await_barrier(BARRIER(w, set, walk->slot), walk->phases >> set * MOST_STAGES + walk->slot & 1 ^ of_last_round);
}

INLINE bool is_segment(const Worker *w, const local Segment *s) { return warp_uniform(s < SEGMENTS(w) + LAYER(w)->segments); }

#define EACH_SEGMENT(s) \
    ROLLED for (; walk->done < walk->stages; walk->tile++) \
        ROLLED for (const local Segment *s = SEGMENTS(w); is_segment(w, s); s++)

// The producers that load a stage together.
typedef struct {
    uint turns, turn;  // there are `turns` such crews, and this is one
    uint size, sharer;
} Crew;

INLINE Crew crew_of(const Worker *w, uint turns) {
    const uint size = turns == 1 ? PRODUCERS : WARP_GROUP;
    const Crew crew = {turns, w->warp / 4 & turns - 1, size, w->id & size - 1};
    return crew;
}

INLINE bool has_turn(Crew crew, const Walk *walk) { return (walk->done & crew.turns - 1) == crew.turn; }

// Those of a segment's nth stage.
INLINE void load_weights(const Worker *w, Crew crew, const Walk *walk, const local Segment *s, uint n) {
    if (WGMMA && (w->warp & crew.size / 32 - 1) != 1) return;
    const uint size = n + 1 < s->stages ? s->stage_size : s->last_size, second = LAYER(w)->second_weights;
    const global uint4 *from = w->weights + (JOB(w)->weights + s->weights + n * s->stage_size);
    const uint to = stage_at(w, walk) + 16 * s->halo_size;
#if WGMMA
    copy_bulk(to, (ulong)from, 16 * size, BARRIER(w, walk->full, walk->slot));
    if (second) copy_bulk(to + 16 * s->stage_size, (ulong)(from + second), 16 * size, BARRIER(w, walk->full, walk->slot));
#else
    ROLLED for (uint i = crew.sharer; i < size; i += crew.size) {
        copy_async(to + 16 * i, (ulong)(from + i));
        if (second) copy_async(to + 16 * (s->stage_size + i), (ulong)(from + second + i));
    }
#endif
}

// Weights depend on no earlier layer, so the first stages' are on their way while the job waits for its inputs.
#define EARLY_STAGES 3
INLINE void load_first_weights(const Worker *w, Walk walk) {
    if (WGMMA && w->warp != CONSUMERS / 32 + 1) return;
    fence_async_proxy();
    const local Segment *s = SEGMENTS(w);
    ROLLED for (uint n = 0; walk.slot < MIN(MIN(walk.ring.slots, EARLY_STAGES), walk.stages); walk.slot++) {
        load_weights(w, crew_of(w, 1), &walk, s, n);
        if (++n == s->stages) n = 0, s = s + 1 < SEGMENTS(w) + LAYER(w)->segments ? s + 1 : SEGMENTS(w);
    }
}

#define PASSES_TOGETHER 3

// 16 bytes of a pixel, which `k` transforms if it is `real`.
INLINE void prepare_unit(bool wanted, bool real, uint at, uint4 words, const Coefficients *k, uint region) {
#if HALF
    const float4 low = transformed((float4)(from_halves(words.x), from_halves(words.y)), k[0]);
    const float4 high = transformed((float4)(from_halves(words.z), from_halves(words.w)), k[1]);
    store_unit_if(wanted & real, at, (uint4)(to_halves(low.x, low.y), to_halves(low.z, low.w), to_halves(high.x, high.y), to_halves(high.z, high.w)));
#else
    float4 x = as_float4(words);
    if (k) {
        const float4 changed = transformed(x, k[0]);
        EACH(j, 4) x[j] = real ? changed[j] : 0.0f;
    }
    const uint4 high = (as_uint4(x) + 0x1000) & 0xffffe000;
    const float4 rest = x - as_float4(high);
    store_unit_if(wanted, at, high);
    store_unit_if(wanted, at + 32 * region, (uint4)(to_bf16(x.x, x.y), to_bf16(x.z, x.w), to_bf16(rest.x, rest.y), to_bf16(rest.z, rest.w)));
#endif
}

INLINE void prepare_share(uint stage, Share share, Sharing sharing, uint height, const Coefficients *k, uint region) {
    uint at = stage + 16 * share.at;
    int y = share.y, passes = sharing.passes;
    ROLLED do {
        uint4 words[PASSES_TOGETHER];
        EACH(i, PASSES_TOGETHER) words[i] = *at_address(y + i * sharing.y_step < share.y_end ? at + i * sharing.step : stage);
        EACH(i, PASSES_TOGETHER) {
            prepare_unit(y < share.y_end, (uint)y < height, at, words[i], k, region);
            y += sharing.y_step, at += sharing.step;
        }
    } while ((passes -= PASSES_TOGETHER) > 0);
}

// A walk that follows the loads.
typedef struct {
    Walk walk;
    const local Segment *segment;
    uint stage;  // of the segment
    Share share;
} Preparer;

// Applies a stage's prologue in place, and in fp32 splits its values. Padding stays zero.
INLINE void prepare_stage(const Worker *w, Crew crew, Preparer *p) {
    const local Segment *s = p->segment;
    if (p->walk.done < crew.turns && warp_uniform(LAYER(w)->prologues)) finish_coefficients(w), sync_producers();
    if (p->stage < crew.turns) p->share = share_of(w, s, p->walk.tile, crew.sharer);
    const Sharing sharing = s->sharing;
    const uint table = warp_uniform(s->coefficients), plane = p->share.plane + p->stage * s->stage_planes;
    const bool real = table && (uint)p->share.x < s->width && plane < s->planes;
    Coefficients k[1 + HALF];
    EACH(i, 1 + HALF) k[i] = coefficients_at(w, table, real ? 2 * plane + (HALF ? i : w->id % 2) : 0);
    const uint height = real ? s->height : 0, region = s->region;
    await_stage(w, &p->walk, p->walk.full, false);
    if (table) prepare_share(stage_at(w, &p->walk), p->share, sharing, height, k, region);
    else if (!HALF) prepare_share(stage_at(w, &p->walk), p->share, sharing, 0, 0, region);
    fence_async_proxy();
    arrive_if(true, BARRIER(w, p->walk.full + READY, p->walk.slot));
}

// The crew's stages before `stop`.
INLINE void prepare_stages(const Worker *w, Crew crew, Preparer *p, uint stop) {
    ROLLED for (; p->walk.done < stop; step_by(&p->walk, 1)) {
        if (has_turn(crew, &p->walk)) prepare_stage(w, crew, p);
        if (++p->stage < warp_uniform(p->segment->stages)) continue;
        p->stage = 0;
        if (!is_segment(w, ++p->segment)) p->segment = SEGMENTS(w), p->walk.tile++;
    }
}

#define MOST_LAG 2

// Where the ring has room, a stage is prepared only after the next is on its way; but not the first or the last.
INLINE void load_stages(const Worker *w, Crew crew, Walk *walk, uint2 wait) {
    Preparer preparer = {*walk, SEGMENTS(w)};
    const uint lag = MIN(MAX((int)(walk->ring.slots - 2 * crew.turns), 0), MOST_LAG);
    EACH_SEGMENT(s) {
        const Share share = share_of(w, s, walk->tile, crew.sharer);
        const Sharing sharing = s->sharing;
        const uint count = warp_uniform(s->stages), height = s->height;
        ulong first = s->tensor + ((long)share.plane * s->pixels + (share.y * (int)s->width + share.x)) * PIXEL_BYTES
            + (HALF ? 0 : w->id % 2 * 16);
        int planes_left = (uint)share.x < s->width ? s->planes - share.plane : 0;
        ROLLED for (uint n = 0; n < count; n++, first += s->stage_bytes, planes_left -= s->stage_planes, step_by(walk, 1)) {
            if (!has_turn(crew, walk)) continue;
            if (walk->done >= walk->ring.slots) await_stage(w, walk, EMPTY, true);
            if (walk->done >= MIN(walk->ring.slots, EARLY_STAGES) && walk->done < walk->ring.reloads)
                load_weights(w, crew, walk, s, n);
            uint to = stage_at(w, walk) + 16 * share.at;
            ulong from = first;
            int y = share.y, passes = sharing.passes;
            if (walk->done < crew.turns) {  // as late as can be, since the next layer waits for all that follows
                await_counts(w, wait);
                sync_producers();
                signal_threads(TO_CONSUMERS);
            }
            ROLLED do
                EACH(i, PASSES_TOGETHER) {
                    copy_async_if(y < share.y_end, to, from, (uint)y < (planes_left > 0 ? height : 0));
                    y += sharing.y_step, to += sharing.step, from += sharing.row_bytes;
                }
            while ((passes -= PASSES_TOGETHER) > 0);
            arrive_after_copies(BARRIER(w, walk->full, walk->slot));
            const bool at_once = walk->done < crew.turns || walk->done + crew.turns >= walk->stages;
            if (walk->prepared) prepare_stages(w, crew, &preparer, walk->done + 1 - (at_once ? 0 : lag));
        }
    }
}

// Each barrier that a finished walk has used has changed its phase once for each stage in its slot.
INLINE uint phases_after(const Worker *w, const Walk *walk) {
    const uint before = w->context->phases;
    const uint in_whole_rounds = (walk->phases ^ before) & (1 << walk->ring.slots) - 1, in_last_round = (1 << walk->slot) - 1;
    const uint used = (1 | walk->prepared << MOST_STAGES) << walk->full * MOST_STAGES | 1 << EMPTY * MOST_STAGES;
    return before ^ used * (in_whole_rounds ^ in_last_round);
}

// The producers' part of a convolution.
INLINE void produce(const Worker *w, uint2 wait) {
    place_job(w);
    if (wait.y && read_count(STATE(w) + wait.x) >= wait.y) wait.y = 0;  // while there is time
    await_workspace(w);
    Walk walk = start_walk(w);
    load_first_weights(w, walk);
    load_coefficients(w);
    load_stages(w, crew_of(w, walk.full / 2 + 1), &walk, wait);
    if (w->id == CONSUMERS + 32) HEADER(w)->phases = phases_after(w, &walk);
    ask_for_job(w);
    // The next record replaces the last job's, so the consumers must have left that. A longer job has seen them do so.
    if (walk.stages <= walk.ring.slots) await_barrier(BARRIER(w, EMPTY, 0), w->context->phases >> EMPTY * MOST_STAGES & 1);
}
