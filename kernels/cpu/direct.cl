// Convolution of any kernel size, stride and dilation, transposed or grouped too, of joined sources.
//
// The host restates each as sums over a grid. A grid position yields one output pixel for each *phase*: a plain
// convolution has one phase, and a transposed one, or one behind an upsample, has several. A task covers a patch of one
// slice of the grid, and a range of *panels*, which are outputs that are computed together. Its worker first copies
// the sheets that the patch reads. Each *step* of a phase then multiplies a few channels of one sheet, at some shift,
// by their weights. There are four methods for that, in the three files below.
//
// weights: [panel][step][channel of the step][output of the panel] floats
#include "cpu/direct_dense.cl"
#include "cpu/direct_sparse.cl"
#include "cpu/direct_strips.cl"

enum { DENSE, SPARSE, DEPTHWISE, NARROW };

// Grid position (0, 0, 0) reads this pixel. The copy lies at so many floats, and has `halo` more rows than the patch.
// A sheet that is only another's neighbour along the rows is not `fetched` ahead: that one brings it along.
typedef struct { int source, block, z, y, x, halo, at, fetched; } SheetPlace;
typedef struct { int z, y, x, first_step, stop_step; } Phase;  // grid position (0, 0, 0) writes this pixel
// With groups, a panel reads the sheets so many blocks further on. Its weights are at so many floats for each step.
typedef struct { int block, blocks, source_block, weights_at; } Panel;

typedef struct {
    Source sources[MAX_SOURCES];
    Output output;
    Window grid;
    int grid_slices, stride_z, stride_y, stride_x;  // the strides are the output's, from one grid position to the next
    int method, grouped, sheets, phases, steps, panels;
    int patch_rows, patch_columns, ranges;  // the panels are cut into so many ranges
    int halo, pitch, step;                  // of the sheets: further columns, and floats between rows and between pixels
    int masks_at, room_at, scratch_size;    // a worker's scratch, in vectors; the sheets come first
} Layer;

typedef struct {
    global vec *scratch;
    Operand operands[MAX_SOURCES];
    Target target;
    const global SheetPlace *sheets;
    const global Phase *phases;
    const global Panel *panels;
    const global int *offsets;  // of each step's first pixel among the sheets, in floats
    const global float *weights;
    Fetches *fetches;  // the kernel sets it
} Arguments;

// `part` counts the patches of a sample.
typedef struct { int sample, part, z; Window window; } Patch;

RARELY void find_patch(const Layer *l, int index, Patch *p) {
    const int across = CEIL_DIV(l->grid.right - l->grid.left, l->patch_columns);
    const int down = CEIL_DIV(l->grid.bottom - l->grid.top, l->patch_rows), parts = down * across * l->grid_slices;
    // A patch's next slice comes next, since that reads some of the same.
    const int part = index % parts, place = part / l->grid_slices;
    const int top = l->grid.top + place / across * l->patch_rows, left = l->grid.left + place % across * l->patch_columns;
    const Window window = {top, left, MIN(top + l->patch_rows, l->grid.bottom),
                           MIN(left + l->patch_columns, l->grid.right)};
    p->sample = index / parts, p->part = part, p->z = part % l->grid_slices, p->window = window;
}

INLINE global Mask *masks_of(const Layer *l, const Arguments *b) { return (global Mask *)(b->scratch + l->masks_at); }

INLINE Sheet sheet_of(const Layer *l, const Patch *p, const global SheetPlace *place, int first_block) {
    const Source *s = l->sources + place->source;
    const Window w = p->window;
    const Sheet sheet = {first_block + place->block, p->sample, p->z * s->stride_z + place->z,
                         w.top * s->stride_y + place->y, w.left * s->stride_x + place->x,
                         w.bottom - w.top + place->halo, w.right - w.left + l->halo, l->pitch, l->step};
    return sheet;
}

// A range of the sheets that a patch will read.
OUTLINED void fetch_sheets(const Layer *l, const Arguments *b, const Patch *p, int first_block, int start, int stop) {
    ROLLED for (const global SheetPlace *place = b->sheets + start; place < b->sheets + stop; place++) {
        if (!place->fetched) continue;
        const Source *s = l->sources + place->source;
        const Sheet sheet = sheet_of(l, p, place, first_block);
        const long lanes = s->planar ? 1 : LANES;
        add_fetches(b->fetches, b->operands[place->source].values + sheet_index(s, &sheet) * lanes, sheet.rows,
                    sheet.columns * s->stride_x * lanes, s->stride_y * s->shape.width * lanes);
    }
}

OUTLINED void read_patch(const Layer *l, const Arguments *b, const Patch *p, int first_block) {
    ROLLED for (const global SheetPlace *place = b->sheets; place < b->sheets + l->sheets; place++) {
        const Source *s = l->sources + place->source;
        const Sheet sheet = sheet_of(l, p, place, first_block);
        global float *to = (global float *)b->scratch + place->at;
        if (s->planar) read_planar_sheet(s, b->operands + place->source, &sheet, to);
        else read_sheet(s, b->operands + place->source, &sheet, (global vec *)to);
    }
    if (l->method == SPARSE) find_masks(b->scratch, l->masks_at, masks_of(l, b));
}

// One phase and panel of a patch. Grid positions whose pixel is outside the output's window are left out.
OUTLINED void multiply_phase(const Layer *l, const Arguments *b, const Target *target, const Patch *p,
                             const global Panel *panel, const global Phase *phase, int image) {
    const Window window = l->output.window, w = p->window;
    const int top = w.top + (w.top * l->stride_y + phase->y < window.top);
    const int left = w.left + (w.left * l->stride_x + phase->x < window.left);
    const int bottom = w.bottom - ((w.bottom - 1) * l->stride_y + phase->y >= window.bottom);
    const int right = w.right - ((w.right - 1) * l->stride_x + phase->x >= window.right);
    const long first = (top - w.top) * l->pitch + (left - w.left) * l->step;
    const long step_weights = panel[1].weights_at - panel->weights_at;
    const Work work = {
        target, panel->block, panel->blocks, bottom - top, right - left, l->sources[0].planar,
        (const global float *)b->scratch + first, l->pitch,
        b->offsets + phase->first_step, phase->stop_step - phase->first_step,
        b->weights + (long)panel->weights_at * l->steps + phase->first_step * step_weights,
        index_of(l->output.shape, panel->block, image, top * l->stride_y + phase->y, left * l->stride_x + phase->x),
        l->stride_y * l->output.shape.width, l->stride_x, pixels_of(l->output.shape), b->scratch + l->room_at,
        b->fetches, l->phases};
    if (work.rows <= 0 || work.columns <= 0) return;
    if (l->method == DENSE) multiply_dense(&work);
    else if (l->method == SPARSE) multiply_sparse(&work, masks_of(l, b) + first / SPARSE_CHANNELS);
    else multiply_strips(&work, l->method == NARROW);
}

// What a patch covers of the output: a window, and a range of images.
typedef struct { Window window; int first, stop; } Cover;

INLINE Cover cover_of(const Layer *l, const Patch *p) {
    const Window w = p->window, limit = l->output.window;
    const int slices = l->output.slices, z = p->z * l->stride_z;
    const Cover cover = {{MAX(w.top * l->stride_y, limit.top), MAX(w.left * l->stride_x, limit.left),
                          MIN(w.bottom * l->stride_y, limit.bottom), MIN(w.right * l->stride_x, limit.right)},
                         p->sample * slices + z, p->sample * slices + MIN(z + l->stride_z, slices)};
    return cover;
}

INLINE void fetch_outputs(const Layer *l, const Arguments *b, const global float *tensor, Cover c,
                          const global Panel *panel) {
    const Shape shape = l->output.shape;
    const Window w = c.window;
    const long lanes = l->output.planar ? 1 : LANES;
    ROLLED for (int image = c.first; image < c.stop; image++)
        ROLLED for (int block = panel->block; block < panel->block + panel->blocks; block++)
            add_fetches(b->fetches, tensor + index_of(shape, block, image, w.top, w.left) * lanes, w.bottom - w.top,
                        (w.right - w.left) * lanes, shape.width * lanes);
}

RARELY void run_panel(const Layer *l, const Arguments *b, const Target *target, const Patch *p, const global Panel *panel) {
    const Output *o = &l->output;
    const Cover c = cover_of(l, p);
    const Window w = c.window;
    if (l->method == SPARSE) fetch_outputs(l, b, target->values, c, panel);
    if (target->residual.values) fetch_outputs(l, b, target->residual.values, c, panel);
    ROLLED for (const global Phase *phase = b->phases; phase < b->phases + l->phases; phase++)
        if (c.first + phase->z < c.stop) multiply_phase(l, b, target, p, panel, phase, c.first + phase->z);
    if (!needs_finish(target) && !target->partials) return;
    ROLLED for (int block = panel->block; block < panel->block + panel->blocks; block++) {
        Tally tally = empty_tally();
        ROLLED for (int image = c.first; image < c.stop; image++) {
            const Rectangle r = rectangle_at(target, block, image, w);
            if (o->planar) finish_planar(target, block, image, w, b->scratch + l->room_at, &tally);
            else if (needs_finish(target)) finish(target, &r);
            if (target->partials && !o->planar) measure(&r, &tally);
        }
        if (target->partials) write_partials(target, &tally, block, p->sample, p->part);
    }
}

RARELY void run_tasks(const Layer *l, const Arguments *b, const Target *target, Queue *queue) {
    const long tasks = l->output.shape.batch / l->output.slices * l->output.parts * l->ranges;
    Patch p, next;
    for (int task, held = -1, held_block; (task = next_task(queue, tasks)) >= 0;) {
        const int index = task / l->ranges, range = task % l->ranges;
        find_patch(l, index, &p);
        find_patch(l, index + 1, &next);
        ROLLED for (int i = l->panels * range / l->ranges; i < l->panels * (range + 1) / l->ranges; i++) {
            const global Panel *panel = b->panels + i;
            if (held != index || held_block != panel->source_block) read_patch(l, b, &p, panel->source_block);
            held = index, held_block = panel->source_block;
            clear_fetches(b->fetches);
            if (!l->grouped) fetch_sheets(l, b, &next, 0, l->sheets * i / l->panels, l->sheets * (i + 1) / l->panels);
            else if (panel[1].source_block != held_block)
                fetch_sheets(l, b, i + 1 < l->panels ? &p : &next, panel[1].source_block, 0, l->sheets);
            run_panel(l, b, target, &p, panel);
        }
    }
}

INLINE void run_layer(const Layer *l, Arguments *b, Queue *queue) {
    Fetches fetches;
    b->scratch += (size_t)queue->worker * l->scratch_size, b->fetches = &fetches;
    run_tasks(l, b, &b->target, queue);
}

#include "cpu/chain.cl"
CHAIN(direct)
