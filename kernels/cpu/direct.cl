// Dense convolution of any kernel size, stride and dilation, transposed too, of one or two joined sources.
//
// The host restates each as sums over a grid. A grid position yields one output pixel for each *phase*: a plain
// convolution has one phase, and a transposed one, or one behind an upsample, has several. A task covers a
// patch of the grid and a range of panels. Its worker first copies the *lines* that each grid row reads, with
// zeros for padding and with the stride taken out, so the products need no bounds checks and neighbours are
// adjacent. Each *step* of a phase then multiplies one block of one line, at some shift, by its weights.
//
// Sources have SOURCE_LANES lanes: LANES, or 1 for an image of few channels.
// lines:   [grid row][line][line_length] source vectors, in the worker's scratch
// weights: [panel][step][SOURCE_LANES][VECTORS] vectors
#include "cpu/epilogue.cl"
#include "cpu/tile.cl"

#if SOURCE_LANES == 1
typedef float source_vec;
#else
typedef vec source_vec;
#endif

typedef struct { Shape shape; Window window; int stride_y, stride_x; } Source;
typedef struct { int source, block, y, x; } Line;  // grid position (0, 0) reads this pixel
typedef struct { int y, x, first_step, stop_step; } Phase;  // and writes this one

typedef struct {
    Source sources[2];
    Region output;
    Window grid;
    int stride_y, stride_x;  // of the output, from one grid position to the next
    int phases, steps, lines, line_length;
    int patch_rows, patch_columns, parts, rescale;  // the panels are cut into `parts` ranges
} Layer;

OUTLINED void copy_line(const global source_vec *in, const Source *s, Line line, int image, int row, int column,
                      int length, global source_vec *to) {
    const int y = row * s->stride_y + line.y, left = column * s->stride_x + line.x;
    int i = 0;
    if (y >= s->window.top && y < s->window.bottom) {
        const global source_vec *from = in + index_of(s->shape, line.block, image, y, 0);
        const long stride = s->stride_x;
        long x = left;
        ROLLED for (; i < length && x < s->window.left; i++, x += stride) to[i] = 0.0f;
        ROLLED for (; i + 4 <= length && x + 3 * stride < s->window.right; i += 4, x += 4 * stride)
            UNROLL for (int k = 0; k < 4; k++) to[i + k] = from[x + k * stride];
        ROLLED for (; i < length && x < s->window.right; i++, x += stride) to[i] = from[x];
    }
    ROLLED for (; i < length; i++) to[i] = 0.0f;
}

// One register tile: `count` pixels of a row, at most its height, which go to `at` and then `stride` apart.
INLINE void convolve(const global source_vec *lines, const global int *offsets, const global vec *weights, int steps,
                     const Epilogue *e, int block, Shape to, global vec *out, size_t at, long stride, int count,
                     const int height) {
    vec sums[ROWS][VECTORS];
    EACH_SUM(t, v, height) sums[t][v] = e->parameters[block + v].bias;
    ROLLED for (int step = 0; step < steps; step++, weights += SOURCE_LANES * VECTORS) {
        const global float *in = (const global float *)(lines + offsets[step]);
        UNROLL for (int k = 0; k < SOURCE_LANES; k++)
            EACH_SUM(t, v, height) sums[t][v] += in[t * SOURCE_LANES + k] * weights[k * VECTORS + v];
    }
    const int vectors = MIN(VECTORS, blocks_of(to) - block);
    if (ACTIVATION == LEAKY_RELU && count >= height && vectors == VECTORS && !e->rescale) {
        if (e->residual) EACH_SUM(t, v, height) sums[t][v] += e->residual[at + v * pixels_of(to) + t * stride];
        EACH_SUM(t, v, height) out[at + v * pixels_of(to) + t * stride] = quick_activate(sums[t][v], e->activation);
        return;
    }
    vec spilled[VECTORS][ROWS];
    EACH_SUM(t, v, height) spilled[v][t] = sums[t][v];
    ROLLED for (int v = 0; v < vectors; v++, at += pixels_of(to))
        ROLLED for (int t = 0; t < MIN(count, height); t++)
            out[at + t * stride] = finish(spilled[v][t], e, block + v, at + t * stride);
}

// One phase and panel of a patch. Grid positions whose pixel is outside the output's window are left out.
OUTLINED void convolve_patch(const Layer *l, int image, Window patch, Phase phase, int block,
                           const global source_vec *lines, const global int *offsets, const global vec *weights,
                           const Epilogue *e, global vec *out) {
    const Window w = l->output.window;
    const int start = patch.left + (patch.left * l->stride_x + phase.x < w.left);
    const int stop = patch.right - ((patch.right - 1) * l->stride_x + phase.x >= w.right);
    for (int row = patch.top; row < patch.bottom; row++, lines += l->lines * l->line_length) {
        const int y = row * l->stride_y + phase.y;
        if (y < w.top || y >= w.bottom) continue;
        for (int column = start, height; column < stop; column += height) {
            height = next_height(stop - column);
            const size_t at = index_of(l->output.shape, block, image, y, column * l->stride_x + phase.x);
            WITH_HEIGHT(height, convolve, lines + column - patch.left, offsets + phase.first_step,
                        weights + phase.first_step * SOURCE_LANES * VECTORS, phase.stop_step - phase.first_step, e,
                        block, l->output.shape, out, at, l->stride_x, stop - column);
        }
    }
}

WORKER void direct(const Layer layer, const global source_vec *first, const global source_vec *second,
                   const global Line *line_table, const global Phase *phases, const global int *offsets,
                   const global vec *weights, const global Parameters *parameters, const global vec *residual,
                   Activation activation, global vec *out, global source_vec *scratch, int scratch_size,
                   volatile global Stretch *stretches) {
    const Layer l = layer;
    const Epilogue epilogue = {parameters, residual, activation, l.rescale};
    const int panels = CEIL_DIV(blocks_of(l.output.shape), VECTORS);
    const int across = CEIL_DIV(l.grid.right - l.grid.left, l.patch_columns);
    const int down = CEIL_DIV(l.grid.bottom - l.grid.top, l.patch_rows);
    scratch += get_global_id(0) * scratch_size;

    Queue queue = open_queue(stretches, l.output.shape.batch * down * across * l.parts);
    for (int task, held = -1; (task = next_task(&queue)) >= 0;) {
        const int index = task / l.parts, part = task % l.parts, image = index / across / down;
        const int top = l.grid.top + index / across % down * l.patch_rows;
        const int left = l.grid.left + index % across * l.patch_columns;
        const Window patch = {top, left, MIN(top + l.patch_rows, l.grid.bottom), MIN(left + l.patch_columns, l.grid.right)};
        if (held != index) {
            held = index;
            ROLLED for (int i = 0; i < l.lines; i++)
                ROLLED for (int row = top; row < patch.bottom; row++) {
                    const Line line = line_table[i];
                    copy_line(line.source ? second : first, l.sources + line.source, line, image, row, left,
                              l.line_length, scratch + ((row - top) * l.lines + i) * l.line_length);
                }
        }
        for (int panel = panels * part / l.parts; panel < panels * (part + 1) / l.parts; panel++)
            ROLLED for (int i = 0; i < l.phases; i++)
                convolve_patch(&l, image, patch, phases[i], panel * VECTORS, scratch, offsets,
                               weights + (size_t)panel * l.steps * SOURCE_LANES * VECTORS, &epilogue, out);
    }
}
