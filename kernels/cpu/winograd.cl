// 3x3 convolution by Winograd's F(4x4, 3x3) or F(6x6, 3x3), of one or two joined sources, each of which may be read
// through a nearest 2x upsample. After the epilogue it can also write a 2x2 max pool, or a 1x1 head alone.
//
// The output's tiles are numbered along rows, then down, then through the images, and cut into batches.
// A task is one batch and one panel of outputs (with a head: all panels). Its worker
//   1. transforms the batch's inputs, unless it still has them from its last task,
//   2. multiplies them by the weights: one matrix product for each point, a chunk of channels at a time,
//   3. transforms the products back into pixels.
//
// inputs:   [source][chunk][point][block][tile] vectors
// products: [point][tile][VECTORS] vectors
// weights:  [panel][source][chunk][point][channel][VECTORS] vectors; or, where those would be too large to keep,
//           `raw`: [panel][source][chunk][3 rows][channel][VECTORS][3 columns] vectors, transformed here
#include "cpu/winograd_input.cl"
#include "cpu/winograd_multiply.cl"
#include "cpu/winograd_output.cl"

typedef struct { const global vec *sources[2], *weights, *head, *zeros; global vec *scratch; } Buffers;

// What is needed after a panel's products: its outputs, and its share of the next batch's inputs.
INLINE void plan_fetches(Fetches *list, const Layer *l, const Buffers *b, const Target *target, const Batch *batch,
                         const Batch *next, int panel, int panels) {
    const Shape pooled = halved(l->output.shape);
    const int block = panel * VECTORS;
    list->count = 0;
    if (!l->head_channels) list_fetches(list, target->out, &l->output.shape, batch, block, block + VECTORS, 0, 0);
    if (target->pooled) list_fetches(list, target->pooled, &pooled, batch, block, block + VECTORS, 1, 0);
    ROLLED for (int i = 0; i < 2; i++) {
        const Source *s = l->sources + i;
        const int start = blocks_of(s->shape) * panel / panels, stop = blocks_of(s->shape) * (panel + 1) / panels;
        list_fetches(list, b->sources[i], &s->shape, next, start, stop, s->upsampled, 1);
    }
}

RARELY void run_tasks(const Layer *l, const Buffers *b, const Target *target, Queue *queue) {
    const int blocks = blocks_of(l->output.shape), panels = CEIL_DIV(blocks, VECTORS);
    const int parts = l->head_channels ? 1 : panels;
    global vec *products = b->scratch, *inputs = b->scratch + l->inputs_at, *room = b->scratch + l->weights_at;
    size_t panel_size = 0;
    ROLLED for (int i = 0; i < 2; i++) {
        const int side = l->raw ? 3 : l->size + 2 - l->sources[i].upsampled;
        panel_size += blocks_of(l->sources[i].shape) * LANES * VECTORS * side * side;
    }
    Batch batch, next;
    Fetches fetches;
    for (int task, held = -1; (task = next_task(queue, l->batches * parts)) >= 0;) {
        const Run *runs = batch.runs;
        if (held != task / parts) {
            held = task / parts;
            find_batch(l, held, &batch);
            find_batch(l, held + 1, &next);
            global vec *to = inputs;
            ROLLED for (int i = 0; i < 2; i++)
                to = transform_source(l, b->sources[i], l->sources + i, &batch, b->zeros, to);
        }
        ROLLED for (int panel = task % parts; panel < panels; panel += parts) {
            plan_fetches(&fetches, l, b, target, &batch, &next, panel, panels);
            multiply_panel(l, &batch, inputs, b->weights + panel * panel_size, room, products, &fetches);
            ROLLED for (const Run *run = runs; run < runs + batch.run_count; run++)
                ROLLED for (int v = 0; v < MIN(VECTORS, blocks - panel * VECTORS); v++)
                    write_run(l, &batch, run, products + run->tile * VECTORS + v, panel * VECTORS + v, target);
        }
        if (l->head_channels)
            ROLLED for (int i = 0; i < batch.run_count; i++) write_head(l, &batch, runs + i, b->head, target);
    }
}

WORKER void winograd(const Layer layer, const global vec *first, const global vec *second, const global vec *weights,
                     const global Parameters *parameters, const global vec *residual, Activation activation,
                     const global vec *head, global vec *out, global vec *pooled, const global vec *zeros,
                     global vec *scratch, volatile global Stretch *stretches) {
    const Layer l = layer;
    const Buffers buffers = {{first, second}, weights, head, zeros, scratch + get_global_id(0) * l.scratch_size};
    const Target target = {{parameters, residual, activation, l.rescale}, out, pooled, buffers.scratch + l.pixels_at};
    Queue queue = open_queue(stretches);
    run_tasks(&l, &buffers, &target, &queue);
}
