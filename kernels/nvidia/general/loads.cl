// Fills the ring of stages. A stage is some chunks of one segment: [plane][halo row][halo column] of 16 bytes, then
// the weights. Eight neighbouring pixels are then the 128 bytes that the tensor cores take as an 8x8 matrix, and a
// tap is only an offset.
//
// In fp32 each value x is split into `high`, rounded to tf32, and the rest. A plane takes four regions: `high` of
// its first four channels and of its last four, then for each of those fours x and the rest, in bf16.
// x * w is high * high plus two small products, which bf16 is precise enough for.
#include "nvidia/general/prologue.cl"

#define BARRIER(w, kind, slot) address_of(HEADER(w)->kind + (slot))

// Moves the segments to the job's image and planes, and lists its tiles. A barrier must follow.
INLINE void place_job(const Worker *w) {
    const local Job *job = JOB(w);
    const local Layer *layer = LAYER(w);
    ROLLED for (uint i = w->id ^ 64; i < layer->segments; i += THREADS) {  // not the warp that waits
        local Segment *s = (local Segment *)SEGMENTS(w) + i;
        const uint slice = job->slice + s->front, image = s->on_output ? job->image : job->sample * s->slices + slice;
        const uint plane = (s->on_output ? job->plane : job->source_plane) + s->plane;
        s->tensor += ((ulong)plane * s->pixels + image * s->height * s->width) * PIXEL_BYTES;
        s->planes = plane < s->planes && (s->on_output || slice < s->slices) ? s->planes - plane : 0;
        if (s->coefficients) s->coefficients += plane * 2 * sizeof(Coefficients) / 16;
    }
    if (w->id - 32 < job->count) {
        const uint tile = job->first + w->id - 32, row = tile / layer->tiles_across;
        HEADER(w)->tiles[w->id - 32] = (int2)((tile - row * layer->tiles_across) * layer->tile_width, row * layer->tile_height);
    }
}

// A thread's share of a halo.
typedef struct {
    uint at, plane;
    int x, y, y_end;
} Share;

// In fp32 two threads take half of a pixel each.
INLINE Share share_of(const Worker *w, const local Segment *s, uint tile) {
    const int entry = ((const local int *)(w->memory + s->shares))[w->id % WARP_GROUP >> !HALF];
    const int2 origin = HEADER(w)->tiles[tile];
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
    uint stages;            // of the job
    uint prepared;          // its stages pass through the warp group that prepares
    uint slot, done, tile;  // where it is
} Walk;

INLINE uint stage_at(const Worker *w, const Walk *walk) {
    return address_of(w->memory + walk->ring.start + walk->slot * walk->ring.slot_size);
}

INLINE void step_on(Worker *w, Walk *walk) {
    w->phases ^= (walk->prepared ? 0x101 : 1) << walk->slot;
    walk->done++, walk->slot = walk->slot + 1 == walk->ring.slots ? 0 : walk->slot + 1;
}

INLINE bool is_segment(const Worker *w, const local Segment *s) { return warp_uniform(s < SEGMENTS(w) + LAYER(w)->segments); }

#define EACH_SEGMENT(s) \
    ROLLED for (; walk->done < walk->stages; walk->tile++) \
        ROLLED for (const local Segment *s = SEGMENTS(w); is_segment(w, s); s++)

INLINE bool loads_weights(const Worker *w) { return WGMMA ? w->warp == CONSUMERS / 32 + 1 : w->warp / 4 == 2; }

// Those of a segment's nth stage.
INLINE void load_weights(const Worker *w, const Walk *walk, const local Segment *s, uint n) {
    const uint size = n + 1 < s->stages ? s->stage_size : s->last_size, second = LAYER(w)->second_weights;
    const global uint4 *from = w->weights + (JOB(w)->weights + s->weights + n * s->stage_size);
    const uint to = stage_at(w, walk) + 16 * s->halo_size;
#if WGMMA
    copy_bulk(to, (ulong)from, 16 * size, BARRIER(w, full, walk->slot));
    if (second) copy_bulk(to + 16 * s->stage_size, (ulong)(from + second), 16 * size, BARRIER(w, full, walk->slot));
#else
    ROLLED for (uint i = w->id % WARP_GROUP; i < size; i += WARP_GROUP) {
        copy_async(to + 16 * i, (ulong)(from + i));
        if (second) copy_async(to + 16 * (s->stage_size + i), (ulong)(from + second + i));
    }
#endif
}

// Weights depend on no earlier layer, so the first stages' are on their way while the job waits for its inputs.
#define EARLY_STAGES 3
INLINE void load_first_weights(const Worker *w, Walk walk) {
    if (!loads_weights(w)) return;
    fence_async_proxy();
    const local Segment *s = SEGMENTS(w);
    ROLLED for (uint n = 0; walk.slot < MIN(MIN(walk.ring.slots, EARLY_STAGES), walk.stages); walk.slot++) {
        load_weights(w, &walk, s, n);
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

// A walk that stops after each stage that it prepares.
typedef struct {
    Worker worker;
    Walk walk;
    const local Segment *segment;
    uint stage;  // of the segment
    Share share;
} Preparer;

// Applies the next stage's prologue in place, and in fp32 splits its values. Padding stays zero.
INLINE void prepare_stage(Preparer *p) {
    Worker *w = &p->worker;
    const local Segment *s = p->segment;
    if (!p->walk.done && warp_uniform(LAYER(w)->prologues)) meet_preparers();
    if (!p->stage) p->share = share_of(w, s, p->walk.tile);
    const Sharing sharing = s->sharing;
    const uint table = warp_uniform(s->coefficients), plane = p->share.plane + p->stage * s->stage_planes;
    const bool real = table && (uint)p->share.x < s->width && plane < s->planes;
    Coefficients k[1 + HALF];
    EACH(i, 1 + HALF) k[i] = coefficients_at(w, table, real ? 2 * plane + (HALF ? i : w->id % 2) : 0);
    const uint height = real ? s->height : 0, region = s->region;
    await_barrier(BARRIER(w, full, p->walk.slot), w->phases >> p->walk.slot & 1);
    if (table) prepare_share(stage_at(w, &p->walk), p->share, sharing, height, k, region);
    else if (!HALF) prepare_share(stage_at(w, &p->walk), p->share, sharing, 0, 0, region);
    fence_async_proxy();
    arrive_if(true, BARRIER(w, ready, p->walk.slot));
    step_on(w, &p->walk);
    if (++p->stage < warp_uniform(s->stages)) return;
    p->stage = 0, p->segment = s + 1;
    if (!is_segment(w, s + 1)) p->segment = SEGMENTS(w), p->walk.tile++;
}

// The fourth warp group's part.
INLINE void prepare_stages(Worker *w, Walk *walk) {
    Preparer preparer = {*w, *walk, SEGMENTS(w)};
    ROLLED for (; walk->done < walk->stages; step_on(w, walk))
        if (walk->prepared) prepare_stage(&preparer);
}

// The third's. Where there is no fourth, it also prepares the stage after the one that it waits to replace.
INLINE void load_stages(Worker *w, Walk *walk) {
    Preparer preparer = {*w, *walk, SEGMENTS(w)};
    EACH_SEGMENT(s) {
        const Share share = share_of(w, s, walk->tile);
        const Sharing sharing = s->sharing;
        const uint count = warp_uniform(s->stages), height = s->height;
        ulong first = s->tensor + ((long)share.plane * s->pixels + (share.y * (int)s->width + share.x)) * PIXEL_BYTES
            + (HALF ? 0 : w->id % 2 * 16);
        int planes_left = (uint)share.x < s->width ? s->planes - share.plane : 0;
        ROLLED for (uint n = 0; n < count; n++, first += s->stage_bytes, planes_left -= s->stage_planes) {
            if (walk->done >= walk->ring.slots) {
                ROLLED while (!HALF && preparer.walk.done + walk->ring.slots < walk->done + 2) prepare_stage(&preparer);
                await_barrier(BARRIER(w, empty, walk->slot), ~w->phases >> walk->slot & 1);
            }
            if (loads_weights(w) && walk->done >= MIN(walk->ring.slots, EARLY_STAGES) && walk->done < walk->ring.reloads)
                load_weights(w, walk, s, n);
            uint to = stage_at(w, walk) + 16 * share.at;
            ulong from = first;
            int y = share.y, passes = sharing.passes;
            ROLLED do
                EACH(i, PASSES_TOGETHER) {
                    copy_async_if(y < share.y_end, to, from, (uint)y < (planes_left > 0 ? height : 0));
                    y += sharing.y_step, to += sharing.step, from += sharing.row_bytes;
                }
            while ((passes -= PASSES_TOGETHER) > 0);
            arrive_after_copies(BARRIER(w, full, walk->slot));
            step_on(w, walk);
        }
    }
    ROLLED while (!HALF && preparer.walk.done < walk->stages) prepare_stage(&preparer);
}
