// 3x3 convolution by Winograd's F(4x4, 3x3) or F(6x6, 3x3), of joined sources, each of which may be read through a
// nearest 2x upsample. In a volume the depth taps are further channels. After the epilogue it can also write a 2x2 max
// pool, or a 1x1 head alone. winograd_phases.cl makes it a convolution of stride 2.
//
// The output's tiles are numbered along rows, then down, then through the images, and cut into batches.
// A task is one batch and one panel of outputs (with a head: all panels). Its worker
//   1. transforms the batch's inputs, unless it still has them from its last task; where there are more workers than
//      batches they do so together,
//   2. multiplies them by the weights: one matrix product for each point, a chunk of channels at a time,
//   3. transforms the products back into pixels.
//
// A panel has the layer's `vectors`: VECTORS, half as many for few outputs, or twice as many where zeros are skipped.
//
// inputs:   [source][chunk][slot][depth tap][block][tile] vectors; a slot is a point, or several of an upsampled
//           source. Where zeros are skipped, a slot is [group][block][tile of the group]
// products: [point][tile][vectors] vectors
// weights:  [panel][source][chunk][point][depth tap][channel][vectors] vectors; or, where those would be too large to
//           keep, `raw`, with [3 rows][3 columns] in place of the points, and transformed here
#include "cpu/winograd_input.cl"
#include "cpu/winograd_multiply.cl"
#include "cpu/winograd_output.cl"

typedef struct {
    global vec *scratch;
    Operand operands[MAX_SOURCES];
    Target target;
    const global vec *weights, *head, *zeros;
    global vec *pooled;
    volatile global uint *states;
} Arguments;

// What is needed after a panel's products: its outputs and residual, and its share of the next batch's inputs.
INLINE void plan_fetches(Fetches *list, const Layer *l, const Arguments *b, const Target *target, const Batch *batch,
                         const Batch *next, int panel, int panels) {
    const Shape pooled = halved(l->output.shape), *shape = &l->output.shape;
    const int block = panel * l->vectors, stop_block = block + l->vectors, halves = l->phases == OUTPUT_PHASES ? 4 : 2;
    clear_fetches(list);
    list->calls = l->panel_points * batch->tiles / tile_rows(l) * 3 / 4 + 1;  // edges leave out some
    if (target->residual.values) list_fetches(list, l, 0, target->residual.values, shape, batch, block, stop_block, halves);
    if (!l->head_channels) list_fetches(list, l, 0, target->values, shape, batch, block, stop_block, halves);
    if (b->pooled) list_fetches(list, l, 0, (global float *)b->pooled, &pooled, batch, block, stop_block, 1);
    if (SLOW_L3) return;
    ROLLED for (int i = 0; i < (l->phases == INPUT_PHASES ? 1 : l->source_count); i++) {
        const Source *s = l->sources + i;
        const int start = blocks_of(s->shape) * panel / panels, stop = blocks_of(s->shape) * (panel + 1) / panels;
        list_fetches(list, l, s, b->operands[i].values, &s->shape, next, start, stop, 2 * s->stride_x >> s->upsampled);
    }
}

// `part` counts the batches of a sample, and matters only for statistics.
RARELY void run_panel(const Layer *l, const Arguments *b, const Scratch *scratch, const Target *target, const Batch *batch,
                      const Points *points, Fetches *fetches, int panel, int part) {
    const global vec *weights = b->weights + (size_t)panel * l->panel_weights;
    const int first = panel * l->vectors, count = MIN(l->vectors, blocks_of(l->output.shape) - first);
    Tally tallies[WIDE_VECTORS];
    ROLLED for (int v = 0; v < count; v++) tallies[v] = empty_tally();
    ROLLED for (int phase = 0; phase < (l->phases == OUTPUT_PHASES ? 4 : 1); phase++) {
        weights = multiply_panel(l, batch, points, phase, weights, scratch, fetches);
        ROLLED for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
            ROLLED for (int v = 0; v < count; v++)
                write_run(l, batch, run, scratch->products + run->tile * l->vectors + v, first + v, phase, target,
                          scratch->pixels, b->pooled, tallies + v);
    }
    if (target->partials)
        ROLLED for (int v = 0; v < count; v++) write_partials(target, tallies + v, first + v, batch->runs[0].sample, part);
}

RARELY void run_tasks(const Layer *l, const Arguments *b, Scratch *scratch, const Target *target, Queue *queue) {
    const int panels = CEIL_DIV(blocks_of(l->output.shape), l->vectors), ranges = l->head_channels ? 1 : panels;
    Batch batch, next;
    Points points;
    UNROLL for (int kind = 0; kind < KINDS; kind++) points.ends[kind] = 0;
    Fetches fetches;
    for (int task, held = -1; (task = next_task(queue, l->batches * ranges)) >= 0;) {
        if (held != task / ranges) {
            const int index = task / ranges, slices = l->output.slices;
            const int moved = l->rolling && held >= 0 && index / slices == held / slices ? index - held : l->taps;
            held = index;
            find_batch(l, held, &batch);
            find_batch(l, held + 1, &next);
            update_points(l, &batch, &points);
            if (b->states) {  // a shared batch lies in the scratch of the worker with its number
                scratch->inputs = b->scratch + (size_t)held * l->scratch_size + l->inputs_at;
                scratch->states = b->states + held * input_blocks(l);
            }
            const int first_tap = moved > 0 ? MAX(l->taps - moved, 0) : 0;
            const int stop_tap = moved > 0 ? l->taps : MIN(-moved, l->taps);
            transform_batch(l, &batch, b->operands, first_tap, stop_tap, scratch, queue);
        }
        // Workers start on different panels, so that they do not all wait for the same weights.
        ROLLED for (int panel = (task + held * ranges / l->batches) % ranges; panel < panels; panel += ranges) {
            plan_fetches(&fetches, l, b, target, &batch, &next, panel, panels);
            run_panel(l, b, scratch, target, &batch, &points, &fetches, panel, held % l->output.parts);
        }
        if (l->head_channels)
            ROLLED for (int i = 0; i < batch.run_count; i++)
                write_head(l, &batch, batch.runs + i, b->head, scratch->pixels, target->values);
    }
}

INLINE void run_layer(const Layer *l, Arguments *b, Queue *queue) {
    global vec *own = b->scratch + (size_t)queue->worker * l->scratch_size;
    Scratch scratch = {own, own + l->inputs_at, own + l->weights_at, own + l->pixels_at, (global Live *)(own + l->live_at),
                       0, b->zeros};
    run_tasks(l, b, &scratch, &b->target, queue);
}

#include "cpu/chain.cl"
CHAIN(winograd)
