// 3x3 convolution by Winograd's F(TILE x TILE, 3x3), of one or two joined sources, each of which may be read
// through a nearest 2x upsample. After the epilogue it can also write a 2x2 max pool, or a 1x1 head alone.
//
// The output's tiles are numbered along rows, then down, then through the images, and cut into batches.
// A task is one batch and one panel of outputs (with a head: all panels). Its worker
//   1. transforms the batch's inputs, unless it still has them from its last task,
//   2. multiplies them by the weights: one matrix product for each point, a chunk of channels at a time,
//   3. transforms the products back into pixels.
//
// inputs:   [source][chunk][point][register tile][block][row] vectors, in the order in which 2 reads them
// products: [point][tile][VECTORS] vectors
// weights:  [panel][source][chunk][point][channel][VECTORS] vectors; or, where those would be too large to
//           keep, `raw`: [panel][source][chunk][3 rows][channel][VECTORS][3 columns] vectors, transformed here
#include "cpu/winograd_input.cl"
#include "cpu/winograd_multiply.cl"
#include "cpu/winograd_output.cl"

// What is needed after a panel's products: its outputs, and its share of the next batch's inputs.
INLINE void plan_fetches(Fetches *list, const Layer *l, const Batch *batch, const Batch *next, int panel, int panels,
                         const global vec *first, const global vec *second, const global vec *out,
                         const global vec *pooled) {
    const Shape to = l->output.shape, halved = {to.batch, to.channels, to.height / 2, to.width / 2};
    const int block = panel * VECTORS;
    list->count = 0;
    if (!l->head_channels) list_fetches(list, out, &to, batch, block, block + VECTORS, 0, 0);
    if (pooled) list_fetches(list, pooled, &halved, batch, block, block + VECTORS, 1, 0);
    ROLLED for (int i = 0; i < 2; i++) {
        const Source *s = l->sources + i;
        const int start = blocks_of(s->shape) * panel / panels, stop = blocks_of(s->shape) * (panel + 1) / panels;
        list_fetches(list, i ? second : first, &s->shape, next, start, stop, s->upsampled, 1);
    }
}

WORKER void winograd(const Layer layer, const global vec *first, const global vec *second, const global vec *weights,
                     const global Parameters *parameters, const global vec *residual, Activation activation,
                     const global vec *head, global vec *out, global vec *pooled, const global vec *zeros,
                     global vec *scratch, volatile global Stretch *stretches) {
    const Layer l = layer;
    const Epilogue epilogue = {parameters, residual, activation, l.rescale};
    const int panels = CEIL_DIV(blocks_of(l.output.shape), VECTORS), parts = l.head_channels ? 1 : panels;
    size_t panel_size = 0;
    UNROLL for (int i = 0; i < 2; i++) {
        const int side = l.raw ? 3 : SPAN - l.sources[i].upsampled;
        panel_size += blocks_of(l.sources[i].shape) * LANES * VECTORS * side * side;
    }
    scratch += get_global_id(0) * l.scratch_size;

    Batch batch, next;
    Fetches fetches;
    Queue queue = open_queue(stretches, l.batches * parts);
    for (int task, held = -1; (task = next_task(&queue)) >= 0;) {
        if (held != task / parts) {
            held = task / parts;
            find_batch(&l, held, &batch);
            find_batch(&l, held + 1, &next);
            global vec *to = scratch + l.inputs_at;
            ROLLED for (int i = 0; i < 2; i++) to = transform_source(i ? second : first, l.sources + i, &batch, zeros, to);
        }
        for (int panel = task % parts; panel < panels; panel += parts) {
            plan_fetches(&fetches, &l, &batch, &next, panel, panels, first, second, out, pooled);
            multiply_panel(&l, &batch, scratch + l.inputs_at, weights + panel * panel_size, scratch + l.weights_at, scratch, &fetches);
            write_panel(&l, &batch, scratch, &epilogue, panel, out, pooled, scratch + l.pixels_at);
        }
        if (l.head_channels) write_head(&l, &batch, scratch + l.pixels_at, head, (global float *)out);
    }
}
