// Step 2 of winograd.cl: for each point, transformed inputs times transformed weights.
#include "cpu/winograd_dense.cl"
#include "cpu/winograd_live.cl"

// Finished weights hold the factors that an upsampled source's slots lack, but raw ones cannot. So the products are
// divided by them before such a source is added, and multiplied after.
RARELY void scale_products(global vec *products, int span, int pitch, bool divide) {
    ROLLED for (int i = 1; i < span; i++)
        ROLLED for (int j = 1; j < span; j++) {
            const float product = upsampled_factor(i) * upsampled_factor(j), factor = divide ? 1.0f / product : product;
            ROLLED for (int k = 0; k < pitch; k++) products[(i * span + j) * pitch + k] *= factor;
        }
}

// The first source writes the products, and the others add to them. These are the points that it leaves out.
RARELY void clear_skipped(const Layer *l, int phase, global vec *products, long pitch) {
    const int span = l->size + 2, first = l->sources[0].upsampled;
    ROLLED for (int i = 0; i < span; i++)
        ROLLED for (int j = 0; j < span; j++, products += pitch)
            if (MIN(i, j) < first || is_skipped(l->down + phase / 2, i) || is_skipped(l->along + phase % 2, j))
                ROLLED for (long k = 0; k < pitch; k++) products[k] = 0.0f;
}

// All of one panel's products, for one phase of the output. Returns where its weights end.
RARELY const global vec *multiply_panel(const Layer *l, const Batch *batch, const Points *points, int output_phase,
                                        const global vec *weights, const Scratch *scratch, Fetches *fetches) {
    const int span = l->size + 2, raw = l->raw, pitch = product_pitch(l, batch);
    const int register_tiles = CEIL_DIV(batch->tiles, tile_rows(l)), groups = CEIL_DIV(batch->tiles, GROUP);
    const global Live *live = scratch->live;
    Chunk c;
    c.inputs = scratch->inputs, c.weights = weights, c.products = scratch->products;
    c.pitch = input_pitch(l, batch), c.span = span, c.vectors = l->vectors, c.fresh = true;
    if (l->sources[0].upsampled || l->phases) clear_skipped(l, output_phase, c.products, pitch);
    ROLLED for (const Source *s = l->sources; s < l->sources + l->source_count; s++) {
        const int up = s->upsampled, phase = l->phases == INPUT_PHASES ? s - l->sources : output_phase;
        const Frame *down = l->down + phase / 2, *along = l->along + phase % 2;
        const int taps = down->taps * along->taps, count = (span - up + down->taps - 3) * (span - up + along->taps - 3);
        // Spreads the prefetches of weights evenly over the products. Edges leave some points fewer register tiles.
        const int bytes = PREFETCH_EVERY * l->vectors * sizeof(vec), planes = taps + (register_tiles > 1 && !l->phases);
        const int step = raw ? CEIL_DIV(bytes * planes, count * register_tiles) : CEIL_DIV(bytes, register_tiles);
        c.points = points->of[s - l->sources], c.first = up, c.down = l->phases ? down : 0, c.along = along;
        if (raw && up) scale_products(c.products, span, pitch, true);
        ROLLED for (int done = 0; done < blocks_of(s->shape); done += l->chunk, live += groups, c.fresh = false) {
            const int blocks = MIN(l->chunk, blocks_of(s->shape) - done);
            c.blocks = blocks * l->taps, c.turn = blocks * ring_place(l, batch, 0), c.plane = c.blocks * LANES * l->vectors;
            if (skips_zeros(l)) multiply_live(&c, live, scratch->zeros, fetches);
            else multiply_dense(&c, step, raw ? scratch->room : 0, fetches);
            c.weights += c.plane * (raw ? taps : count), c.inputs += chunk_pitch(l, s, c.pitch);
        }
        if (raw && up) scale_products(c.products, span, pitch, false);
    }
    return c.weights;
}
