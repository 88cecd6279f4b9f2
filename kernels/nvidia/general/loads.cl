// Fills the ring of stages. A stage is some chunks of one segment: [plane][halo row][halo column] of 16 bytes, then
// the weights. Eight neighbouring pixels are then the 128 bytes that the tensor cores take as an 8x8 matrix, and a
// tap is only an offset.
#include "nvidia/general/prepare.cl"
#include "nvidia/general/ring.cl"

// Moves the segments to the job's image and planes, lists its tiles and loads its parameters.
INLINE void place_job(const Worker *w) {
    const local Job *job = JOB(w);
    const local Layer *layer = LAYER(w);
    const uint own = w->id - CONSUMERS;
    if (own < 128)
        copy_async(address_of(w->context->parameters + own), (ulong)(w->weights + job->weights + own % 64 + own / 64 * layer->second_weights));
    ROLLED for (uint i = own ^ 64; i < layer->segments; i += PRODUCERS) {  // not the warp that waits
        local Segment *s = (local Segment *)SEGMENTS(w) + i;
        const uint slice = job->slice * s->slice_step + s->front, image = job->sample * s->slices + slice;
        const uint plane = (s->on_output ? job->plane : job->source_plane) + s->plane;
        s->tensor += ((ulong)plane * s->pixels + image * s->height * s->width) * PIXEL_BYTES;
        s->planes = plane < s->planes && slice < s->slices ? s->planes - plane : 0;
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

// A segment's, in units.
typedef struct { uint first, halo_size, stage_size, last_size, stages, second; } Weights;

INLINE Weights weights_of(const Worker *w, const local Segment *s) {
    const Weights k = {warp_uniform(JOB(w)->weights + s->weights), warp_uniform(s->halo_size), warp_uniform(s->stage_size),
                       warp_uniform(s->last_size), warp_uniform(s->stages), warp_uniform(LAYER(w)->second_weights)};
    return k;
}

// Those of the nth stage. One warp calls the copy engine; without one, `sharers` threads copy.
INLINE void load_weights(const Worker *w, const Walk *walk, Weights k, uint n, uint sharers) {
    const uint size = n + 1 < k.stages ? k.stage_size : k.last_size, to = stage_at(w, walk) + 16 * k.halo_size;
    const global uint4 *from = w->weights + (k.first + n * k.stage_size);
#if WGMMA
    if ((w->warp + 1 & sharers / 32 - 1) != 0) return;
    copy_bulk(to, (ulong)from, 16 * size, BARRIER(w, walk->full, walk->slot));
    if (k.second) copy_bulk(to + 16 * k.stage_size, (ulong)(from + k.second), 16 * size, BARRIER(w, walk->full, walk->slot));
#else
    ROLLED for (uint i = w->id & sharers - 1; i < size; i += sharers) {
        copy_async(to + 16 * i, (ulong)(from + i));
        if (k.second) copy_async(to + 16 * (k.stage_size + i), (ulong)(from + k.second + i));
    }
#endif
}

// Weights depend on no earlier layer, so the first stages' are on their way while the job waits for its inputs. A warp
// sends for each.
typedef struct { Weights weights; uint slot, stage; } Early;

INLINE Early early_weights(const Worker *w, const Walk *walk) {
    const uint slot = THREADS / 32 - 1 - w->warp, stages = warp_uniform(LAYER(w)->stages);
    const local Segment *s = SEGMENTS(w);
    uint n = slot;
    ROLLED while (n >= stages) n -= stages;
    find_stage(walk, &s, &n);
    const Early early = {weights_of(w, s), slot, n};
    return early;
}

// All that must wait for the job before, or for other layers.
INLINE void start_job(const Worker *w, Walk walk, Early early, uint2 wait) {
    if (!is_in_workspace(w)) take_workspace(w);
    walk.slot = early.slot;
    if (walk.slot < MIN(walk.ring.early, walk.stages)) {
        fence_async_proxy();
        load_weights(w, &walk, early.weights, early.stage, 32);
    }
    if (walk.prepared) load_coefficients(w);
    await_counts(w, wait);
    sync_producers();
    hand_over();
}

INLINE void load_halo(uint to, ulong from, Share share, Sharing sharing, uint height) {
    int passes = sharing.passes;
    ROLLED do
        EACH(i, PASSES_TOGETHER) {
            copy_async_if(share.y < share.y_end, to, from, (uint)share.y < height);
            share.y += sharing.y_step, to += sharing.step, from += sharing.row_bytes;
        }
    while ((passes -= PASSES_TOGETHER) > 0);
}

// The stage after which the last crew asks for the next job: its last. Reading a record takes longer than the consumers
// need for a full ring, so a long job asks sooner, unless its producers have no time to spare.
INLINE uint stage_to_ask_at(Crew crew, const Walk *walk) {
    const uint last = walk->stages - 1 - (walk->stages & crew.turns - 1);
    return !walk->prepared && last > walk->ring.slots ? last - 2 : last;
}

// Where the ring has room, a crew prepares a stage only after its next is on its way; but not its first or last.
INLINE void load_stages(const Worker *w, Crew crew, Walk *walk, uint2 wait) {
    const Early early = early_weights(w, walk);
    const bool can_lag = walk->ring.slots > 2 * crew.turns;
    const uint ask_at = w->id == THREADS - 1 ? stage_to_ask_at(crew, walk) : -1;
    bool lags = false;
    Loaded behind = {0};
    ROLLED for (; walk->done < walk->stages; walk->tile++) ROLLED for (const local Segment *s = SEGMENTS(w); is_segment(walk, s); s++) {
        const Share share = share_of(w, s, walk->tile, crew.sharer);
        const Sharing sharing = s->sharing;
        const Weights weights = weights_of(w, s);
        const uint height = s->height, planes = (uint)share.x < s->width ? s->planes : 0;
        const uint stage_planes = s->stage_planes, table = warp_uniform(s->coefficients), region = s->region;
        const ulong stage_bytes = s->stage_bytes;
        ulong from = s->tensor + ((long)share.plane * s->pixels + (share.y * (int)s->width + share.x)) * PIXEL_BYTES
            + (HALF ? 0 : w->id % 2 * 16);
        ROLLED for (uint n = 0, plane = share.plane; n < weights.stages; n++, from += stage_bytes, plane += stage_planes, step_by(walk, 1)) {
            if ((walk->done & crew.turns - 1) != crew.turn) continue;
            const bool is_first = walk->done < crew.turns;
            const Loaded loaded = {stage_at(w, walk) + 16 * share.at, share.y, share.y_end, sharing, plane < planes ? height : 0,
                                   table, 2 * plane + (HALF ? 0 : w->id % 2), region,
                                   BARRIER(w, walk->full, walk->slot), phase_of(walk, walk->full)};
            if (is_first) start_job(w, *walk, early, wait);
            if (walk->done >= walk->ring.slots) await_barrier(BARRIER(w, EMPTY, walk->slot), phase_of(walk, EMPTY) ^ 1);
            if (walk->done >= walk->ring.early && walk->done < walk->ring.reloads) load_weights(w, walk, weights, n, crew.size);
            load_halo(loaded.at, from, share, sharing, loaded.height);
            arrive_after_copies(loaded.full);
            if (walk->done == ask_at && !lags) ask_for_job(w);  // while the stage arrives
            if (!walk->prepared) continue;
            if (is_first && warp_uniform(LAYER(w)->prologues)) finish_coefficients(w), sync_producers();
            const bool at_once = is_first || !can_lag || walk->done + crew.turns >= walk->stages;
            if (!lags) behind = loaded;
            ROLLED for (uint left = lags + at_once; left; left--, behind = loaded) prepare_stage(w, behind);
            if (walk->done == ask_at && lags) ask_for_job(w);
            lags = !at_once;
        }
    }
}

// The producers' part of a convolution.
INLINE void produce(const Worker *w, uint2 wait) {
    place_job(w);
    if (wait.y && read_count(STATE(w) + wait.x) >= wait.y) wait.y = 0;  // while there is time
    sync_producers();
    Walk walk = start_walk(w);
    load_stages(w, crew_of(w, walk.full / 2 + 1), &walk, wait);
    if (w->id == CONSUMERS + 32) HEADER(w)->phases = phases_after(w, &walk);
    // The next record replaces the last job's, so the consumers must have left that. A longer job has seen them do so.
    if (walk.stages <= walk.ring.slots) await_barrier(BARRIER(w, EMPTY, 0), w->context->phases >> EMPTY * MOST_STAGES & 1);
}
