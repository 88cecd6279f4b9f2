// A convolution as an implicit matrix product: rows of weights by pixels.
//
// Each of the two warp groups sums 64 rows of weights by a strip of the grid, 8 points wide and 4 to 16 high. A row of
// weights makes one output channel of one phase: one of the pixels that a point of the grid stands for. With phases
// the host turns transposed, upsampling, narrow and depthwise convolutions into this same product, and a residual is
// one more source, whose weights are ones.
//
// A small product takes as long to read its weights as a large one. So where a layer has too few tiles, the warp groups
// take the same strip and alternate stages, and then each finishes half of its rows.
//
// A warp can do little else while it issues products, so other warp groups load and prepare the stages for it.
#include "nvidia/general/epilogue.cl"
#include "nvidia/general/loads.cl"

typedef struct {
    const local uint2 *taps;
    uint2 first_taps[3];
    uint count, weights, pixels, row;
    uint small_weights, small_pixels;  // in fp32: from those to the operands of the small products
} Products;

#if WGMMA
INLINE void each_tap(float *d, Products p, const int rows, const bool tf32) {
#define TAP(tap) product(d, upsample(16u, p.weights + (tap).x), upsample(p.row, p.pixels + (tap).y), rows, tf32)
    // The next taps are read before they are known to be needed; tables are followed by more of the record.
    const local uint2 *next = p.taps;
    uint2 taps[3];
    EACH(i, 3) taps[i] = p.first_taps[i];
    uint left = p.count;
    ROLLED for (; left >= 3; left -= 3) {
        next += 3;
        begin_products();
        EACH(i, 3) TAP(taps[i]), taps[i] = next[i];
        commit_products();
    }
    ROLLED for (; left; left--, taps[0] = taps[1]) {
        begin_products();
        TAP(taps[0]);
        commit_products();
    }
}

// In fp32 the small products come first.
INLINE void multiply(const Worker *w, float *d, Products p, const int rows) {
    if (!HALF) {
        Products small = p;
        small.weights += p.small_weights, small.pixels += p.small_pixels;
        each_tap(d, small, rows, false);
    }
    each_tap(d, p, rows, !HALF);
}

#else
INLINE void multiply(const Worker *w, float *d, Products p, const int rows) {
    const uint lane = w->id % 32, weights = p.weights + w->id / 32 % 4 * 32 + lane / 8 % 2 * 16 + lane / 16 * 8 + lane % 8;
    ROLLED for (uint n = 0; n < p.count; n++) {
        const uint2 tap = p.taps[n];
        const uint pixels = p.pixels + (tap.y & 0xffff) + lane / 16 * p.row + lane / 8 % 2 * (tap.y >> 16) + lane % 8;
        uint a[4], b[4];
        load_matrices(a, 16 * (weights + (tap.x & 0xffff)));
        EACH(pair, rows / 2) {
            load_matrices(b, 16 * (pixels + 2 * pair * p.row));
            warp_product(d + 8 * pair, a, b), warp_product(d + 8 * pair + 4, a, b + 2);
        }
    }
}
#endif

INLINE void multiply_stage(const Worker *w, float *d, Products p, uint rows) {
    if (rows == MOST_ROWS) multiply(w, d, p, MOST_ROWS);
    else if (rows == 4) multiply(w, d, p, 4);
    else multiply(w, d, p, 8);
}

// Tensor cores round their sums toward zero, which adds up over thousands of products. So in fp32 they sum only one
// stage, and the stages are added in ordinary arithmetic.
INLINE void multiply_and_wait(const Worker *w, float *sums, Products p, uint rows) {
    float part[SUMS];
    EACH(i, SUMS) part[i] = 0.0f;
    if (!HALF) await_products(part);
    multiply_stage(w, HALF ? sums : part, p, rows);
    await_products(HALF ? sums : part);
    if (!HALF) EACH(i, SUMS) sums[i] += part[i];
}

// What a consumer needs of a segment. It reads one ahead, which may be past the last.
typedef struct { Operands operands; uint stages, taps, row, chunk_size, region; } Upcoming;

INLINE Upcoming upcoming(const Worker *w, const local Segment *s) {
    const Upcoming next = {s->operands[w->warp / 4], s->stages, s->taps, s->row, s->chunk_size, s->region};
    return next;
}

// Of one tile, of which this warp group takes every `stride`th stage.
INLINE void sum_products(const Worker *w, Walk *walk, float *sums, uint rows, uint stride) {
    if (HALF) await_products(sums);
    const uint set = walk->full + walk->prepared * READY;
    const local Segment *s = SEGMENTS(w);
    uint n = w->warp / 4 & stride - 1;
    if (n) step_by(walk, 1), find_stage(walk, &s, &n);
    Upcoming next = upcoming(w, s);
    ROLLED do {
        const Operands o = next.operands;
        const uint count = warp_uniform(next.stages), taps = warp_uniform(o.count), last_taps = warp_uniform(o.last_count);
        Products p = {(const local uint2 *)(RECORD(w) + next.taps), .row = warp_uniform(next.row),
                      .small_weights = next.chunk_size / 2, .small_pixels = 2 * next.region};
        next = upcoming(w, ++s);
        ROLLED do {
            const uint start = stage_at(w, walk) / 16;
            p.count = n + 1 == count ? last_taps : taps, p.weights = start + o.weights, p.pixels = start + o.pixels;
            EACH(i, 3) p.first_taps[i] = p.taps[i];
            await_barrier(BARRIER(w, set, walk->slot), phase_of(walk, set));
            multiply_and_wait(w, sums, p, rows);
            arrive_if(w->id % 32 < stride, BARRIER(w, EMPTY, walk->slot));
            step_by(walk, stride);
        } while ((n += stride) < count);
        n -= count;
        if (n && warp_uniform(next.stages) == 1) n = 0, next = upcoming(w, ++s);  // the other warp group's
    } while (is_segment(walk, s));
}

// The consumers' part of a convolution.
INLINE void consume(Worker *w) {
    const local Layer *layer = LAYER(w);
    Walk walk = start_walk(w);
    const uint height = warp_uniform(layer->tile_height), split = warp_uniform(layer->split);
    const uint alternates = warp_uniform(layer->second_y != 0), rows = height >> alternates;
    const bool finishes = split + 1 == warp_uniform(layer->splits);
    ((local double *)(w->memory + TOTALS))[w->id] = 0.0;
    ROLLED for (; walk.done < walk.stages; walk.tile++) {
        float sums[SUMS];
        start_sums(w, sums, finishes && !(alternates & w->warp / 4));
        sum_products(w, &walk, sums, height, 1 + alternates);
        w->id = forgotten(w->id);
        if (alternates) swap_halves(w, sums, rows);
        if (finishes && split) {
            if (w->id == 0) await_count(STATE(w) + JOB(w)->partials_counter, split);
            sync_consumers();
            add_partials(w, sums, rows);
        }
        if (walk.done >= walk.stages && !is_in_workspace(w)) give_workspace();
        if (finishes) finish_tile(w, sums, rows, w->context->tiles[walk.tile]);
        else store_partials(w, sums, rows);
    }
    if (finishes && warp_uniform(layer->totals.at)) add_totals(w);
    const uint counter = JOB(w)->counter;
    sync_consumers();
    announce(w, counter, is_in_workspace(w));
}
