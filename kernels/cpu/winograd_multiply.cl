// Step 2 of winograd.cl: for each point, transformed inputs times transformed weights.
#include "cpu/winograd_dense.cl"
#include "cpu/winograd_live.cl"

#define FETCHED_LINES 8  // after each register tile

INLINE void fetch_some(Fetches *list) {
    if (list->next == list->end) return;
    UNROLL for (int i = 0; i < FETCHED_LINES; i++) PREFETCH(list->next->start + i * CACHE_LINE);
    advance(list, FETCHED_LINES * CACHE_LINE);
}

// Finished weights hold the factors that an upsampled source's slots lack, but raw ones cannot. So the products are
// divided by them before such a source is added, and multiplied after.
RARELY void scale_products(global vec *products, int span, int pitch, bool divide) {
    ROLLED for (int i = 1; i < span; i++)
        ROLLED for (int j = 1; j < span; j++) {
            const float product = upsampled_factor(i) * upsampled_factor(j), factor = divide ? 1.0f / product : product;
            ROLLED for (int k = 0; k < pitch; k++) products[(i * span + j) * pitch + k] *= factor;
        }
}

// All of one panel's products.
OUTLINED void multiply_panel(const Layer *l, const Batch *batch, const global vec *weights, const Scratch *scratch,
                             Fetches *fetches) {
    const int span = l->size + 2, raw = l->raw, pitch = product_pitch(l, batch);
    const int register_tiles = CEIL_DIV(batch->tiles, ROWS), groups = CEIL_DIV(batch->tiles, GROUP);
    const global vec *inputs = scratch->inputs;
    const global Live *live = scratch->live;
    global vec *products = scratch->products, *room = scratch->room;
    Work w;
    w.fresh = true, w.pitch = input_pitch(batch);
    if (l->sources[0].upsampled)  // nothing is added to the first row and column of points
        ROLLED for (int i = 0; i < span * span * pitch; i++) products[i] = 0.0f;
    ROLLED for (const Source *s = l->sources; s < l->sources + 2; s++) {
        const int up = s->upsampled, points = (span - up) * (span - up), side = (l->size >> up) + 2;
        // Spreads the prefetches evenly over the products.
        const int bytes = PREFETCH_EVERY * VECTORS * sizeof(vec);
        w.step = raw ? CEIL_DIV(bytes * 10, points * register_tiles) : CEIL_DIV(bytes, register_tiles);
        if (raw && up) scale_products(products, span, pitch, true);
        ROLLED for (int done = 0; done < blocks_of(s->shape); done += l->chunk, live += groups, w.fresh = false) {
            w.blocks = MIN(l->chunk, blocks_of(s->shape) - done);
            const long count = w.blocks * LANES * l->vectors, stride = w.blocks * w.pitch + GAP;
            const global vec *u = raw ? room : weights;
            w.coming_weights = (const global char *)(weights + 9 * count);
            ROLLED for (int i = up; i < span; i++) {
                const global vec *rows = raw ? weight_rows(weights, 3 * count, i, up, room + count) : 0;
                ROLLED for (int j = up; j < span; j++, u += raw ? 0 : count) {
                    // The tiles that need this point, from the start of a group if need be.
                    const bool no_low = i >= l->last_height + 2, no_narrow = j >= l->last_width + 2;
                    uint start = no_narrow ? batch->ends[NARROW] : 0;
                    if (skips_zeros(l)) start -= start % GROUP;
                    int left = batch->ends[no_low ? FULL : no_narrow ? LOW : LOW_AND_NARROW] - start;
                    const global vec *slot = inputs + (slot_of(i, up) * side + slot_of(j, up)) * stride;
                    w.inputs = slot + start, w.coming_inputs = (const global char *)(slot + stride);
                    w.products = products + (i * span + j) * pitch + start * l->vectors;
                    if (!raw) w.coming_weights = (const global char *)(u + MAX(count, 4096 / (long)sizeof(vec)));
                    if (skips_zeros(l)) {
                        const Work copy = w;  // leaves `w` in registers
                        multiply_live(&copy, u, live + start / GROUP, CEIL_DIV(left, GROUP), scratch->zeros, fetches);
                        continue;
                    }
                    if (raw && left > 0) multiply_raw(&w, rows, j, room), left -= FEWEST_ROWS;
                    ROLLED for (int height; left > 0; left -= height) {
                        height = next_height(left);
                        WITH_HEIGHT(height, multiply, &w, u, room, 0.0f, FINISHED);
                        fetch_some(fetches);
                    }
                }
            }
            weights += count * (raw ? 9 : points), inputs += side * side * stride;
        }
        if (raw && up) scale_products(products, span, pitch, false);
    }
}
