// 3x3 convolution by Winograd's F(4x4, 3x3) or F(6x6, 3x3), of one or two joined sources, each of which may be read
// through a nearest 2x upsample. After the epilogue it can also write a 2x2 max pool, or a 1x1 head alone.
//
// The output's tiles are numbered along rows, then down, then through the images, and cut into batches.
// A task is one batch and one panel of outputs (with a head: all panels). Its worker
//   1. transforms the batch's inputs, unless it still has them from its last task; where there are more workers than
//      batches they do so together,
//   2. multiplies them by the weights: one matrix product for each point, a chunk of channels at a time,
//   3. transforms the products back into pixels.
//
// A panel has the layer's `vectors`: VECTORS, or twice as many where channels of zeros are skipped.
//
// inputs:   [source][chunk][slot][block][tile] vectors; a slot is a point, or several of an upsampled source.
//           Where zeros are skipped, a slot is [group][block][tile of the group]
// products: [point][tile][vectors] vectors
// weights:  [panel][source][chunk][point][channel][vectors] vectors; or, where those would be too large to keep,
//           `raw`: [panel][source][chunk][3 rows][3 columns][channel][vectors] vectors, transformed here
#include "cpu/winograd_input.cl"
#include "cpu/winograd_multiply.cl"
#include "cpu/winograd_output.cl"

typedef struct { const global vec *sources[2], *weights, *head; global vec *scratch; volatile global uint *states; } Buffers;

// What is needed after a panel's products: its outputs, and its share of the next batch's inputs.
INLINE void plan_fetches(Fetches *list, const Layer *l, const Buffers *b, const Target *target, const Batch *batch,
                         const Batch *next, int panel, int panels) {
    const Shape pooled = halved(l->output.shape);
    const int block = panel * l->vectors, stop_block = block + l->vectors;
    list->next = list->end = list->rows;
    if (!l->head_channels) list_fetches(list, target->out, &l->output.shape, batch, block, stop_block, 0, 0);
    if (target->pooled) list_fetches(list, target->pooled, &pooled, batch, block, stop_block, 1, 0);
    ROLLED for (int i = 0; i < 2; i++) {
        const Source *s = l->sources + i;
        const int start = blocks_of(s->shape) * panel / panels, stop = blocks_of(s->shape) * (panel + 1) / panels;
        list_fetches(list, b->sources[i], &s->shape, next, start, stop, s->upsampled, 1);
    }
    list->end->start = list->end->stop = (const global char *)b->weights;
}

RARELY void run_tasks(const Layer *l, const Buffers *b, Scratch *scratch, const Target *target, Queue *queue) {
    const int blocks = blocks_of(l->output.shape), vectors = l->vectors, panels = CEIL_DIV(blocks, vectors);
    const int parts = l->head_channels ? 1 : panels;
    size_t panel_size = 0;
    ROLLED for (int i = 0; i < 2; i++) {
        const int side = l->raw ? 3 : l->size + 2 - l->sources[i].upsampled;
        panel_size += blocks_of(l->sources[i].shape) * LANES * vectors * side * side;
    }
    Batch batch, next;
    Points points;
    UNROLL for (int kind = 0; kind < KINDS; kind++) points.ends[kind] = 0;
    Fetches fetches;
    for (int task, held = -1; (task = next_task(queue, l->batches * parts)) >= 0;) {
        const Run *runs = batch.runs;
        if (held != task / parts) {
            held = task / parts;
            find_batch(l, held, &batch);
            find_batch(l, held + 1, &next);
            update_points(l, &batch, &points);
            if (b->states) {  // a shared batch lies in the scratch of the worker with its number
                scratch->inputs = b->scratch + (size_t)held * l->scratch_size + l->inputs_at;
                scratch->states = b->states + held * input_blocks(l);
            }
            transform_batch(l, &batch, b->sources, scratch, queue);
        }
        // Workers start on different panels, so that they do not all wait for the same weights.
        ROLLED for (int panel = (task + held * parts / l->batches) % parts; panel < panels; panel += parts) {
            plan_fetches(&fetches, l, b, target, &batch, &next, panel, panels);
            multiply_panel(l, &batch, &points, b->weights + panel * panel_size, scratch, &fetches);
            ROLLED for (const Run *run = runs; run < runs + batch.run_count; run++)
                ROLLED for (int v = 0; v < MIN(vectors, blocks - panel * vectors); v++)
                    write_run(l, &batch, run, scratch->products + run->tile * vectors + v, panel * vectors + v, target);
        }
        if (l->head_channels)
            ROLLED for (int i = 0; i < batch.run_count; i++) write_head(l, &batch, runs + i, b->head, target);
    }
}

WORKER void winograd(const Layer layer, const global vec *first, const global vec *second, const global vec *weights,
                     const global Parameters *parameters, const global vec *residual, Activation activation,
                     const global vec *head, global vec *out, global vec *pooled, const global vec *zeros,
                     global vec *all_scratch, volatile global uint *states, volatile global Stretch *stretches) {
    const Layer l = layer;
    global vec *own = all_scratch + get_global_id(0) * l.scratch_size;
    const Buffers buffers = {{first, second}, weights, head, all_scratch, states};
    Scratch scratch = {own, own + l.inputs_at, own + l.weights_at, (global Live *)(own + l.live_at), 0, zeros};
    const Target target = {{parameters, residual, activation, l.rescale}, out, pooled, own + l.pixels_at};
    Queue queue = open_queue(stretches);
    run_tasks(&l, &buffers, &scratch, &target, &queue);
}
