// Dense convolution of any kernel size, stride and dilation, transposed too, of one or two joined sources.
//
// The host restates each as sums over a grid. A grid position yields one output pixel for each *phase*: a plain
// convolution has one phase, and a transposed one, or one behind an upsample, has several. A task covers a
// patch of the grid and a range of panels. Its worker first copies the *lines* that each grid row reads, with
// zeros for padding and with the stride taken out, so the products need no bounds checks and neighbours are
// adjacent. Each *step* of a phase then multiplies one block of one line, at some shift, by its weights.
//
// Sources have SOURCE_LANES lanes: LANES, or 1 for an image of few channels.
// With SEPARABLE the convolution is 1x1, and its lines are computed by a depthwise one of the first source.
//
// lines:   [grid row][line][line_length] source vectors, in the worker's scratch
// weights: [panel][step][SOURCE_LANES][VECTORS] vectors
#include "cpu/epilogue.cl"
#include "cpu/tile.cl"
#ifdef SEPARABLE
#include "cpu/depthwise_row.cl"
#endif

#if SOURCE_LANES == 1
typedef float source_vec;
typedef vec loose_vec __attribute__((aligned(4)));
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
#if SOURCE_LANES == 1
        if (stride == 1)
            ROLLED for (; i + LANES <= length && x + LANES <= s->window.right; i += LANES, x += LANES)
                *(global loose_vec *)(to + i) = *(const global loose_vec *)(from + x);
#endif
        ROLLED for (; i + 4 <= length && x + 3 * stride < s->window.right; i += 4, x += 4 * stride)
            UNROLL for (int k = 0; k < 4; k++) to[i + k] = from[x + k * stride];
        ROLLED for (; i < length && x < s->window.right; i++, x += stride) to[i] = from[x];
    }
    ROLLED for (; i < length; i++) to[i] = 0.0f;
}

// What the register tiles of one phase and panel share.
typedef struct {
    const global int *offsets;  // of each step's first pixel among the lines
    const global vec *weights;
    int steps, block, vectors;
    long stride, plane;  // of the output, from one pixel and from one block to the next
    global vec *out;
    Epilogue epilogue;
} Work;

// One register tile: `count` pixels of a row, at most its height, which go to `at` and on.
INLINE void convolve(const Work *w, const global source_vec *lines, size_t at, int count, const int height) {
    const Epilogue *e = &w->epilogue;
    const global vec *weights = w->weights;
    vec sums[ROWS][VECTORS];
    EACH_SUM(t, v, height) sums[t][v] = e->parameters[w->block + v].bias;
    ROLLED for (int step = 0; step < w->steps; step++, weights += SOURCE_LANES * VECTORS) {
        const global float *in = (const global float *)(lines + w->offsets[step]);
        UNROLL for (int k = 0; k < SOURCE_LANES; k++)
            EACH_SUM(t, v, height) sums[t][v] += in[t * SOURCE_LANES + k] * weights[k * VECTORS + v];
    }
    if (ACTIVATION == LEAKY_RELU && count >= height && w->vectors == VECTORS && !e->rescale) {
        UNROLL for (int v = 0; v < VECTORS; v++, at += w->plane) {
            const global vec *residual = e->residual + at;
            global vec *to = w->out + at;
            if (e->residual) REPEAT(t, ROWS, height) sums[t][v] += *residual, residual += w->stride;
            REPEAT(t, ROWS, height) *to = quick_activate(sums[t][v], e->activation), to += w->stride;
        }
        return;
    }
    vec spilled[VECTORS][ROWS];
    EACH_SUM(t, v, height) spilled[v][t] = sums[t][v];
    ROLLED for (int v = 0; v < w->vectors; v++, at += w->plane)
        ROLLED for (int t = 0; t < MIN(count, height); t++)
            w->out[at + t * w->stride] = finish(spilled[v][t], e, w->block + v, at + t * w->stride);
}

// One phase and panel of a patch. Grid positions whose pixel is outside the output's window are left out.
OUTLINED void convolve_patch(const Layer *l, int image, Window patch, Phase phase, int block,
                             const global source_vec *lines, const global int *offsets, const global vec *weights,
                             const Epilogue *e, global vec *out) {
    const Shape to = l->output.shape;
    const Window window = l->output.window;
    const Work work = {offsets + phase.first_step, weights + phase.first_step * SOURCE_LANES * VECTORS,
                       phase.stop_step - phase.first_step, block, MIN(VECTORS, blocks_of(to) - block),
                       l->stride_x, pixels_of(to), out, *e};
    const int start = patch.left + (patch.left * l->stride_x + phase.x < window.left);
    const int stop = patch.right - ((patch.right - 1) * l->stride_x + phase.x >= window.right);
    for (int row = patch.top; row < patch.bottom; row++, lines += l->lines * l->line_length) {
        const int y = row * l->stride_y + phase.y;
        if (y < window.top || y >= window.bottom) continue;
        const size_t first = index_of(to, block, image, y, phase.x);
        for (int column = start, height; column < stop; column += height) {
            height = next_height(stop - column);
            WITH_HEIGHT(height, convolve, &work, lines + column - patch.left, first + column * work.stride, stop - column);
        }
    }
}

WORKER void direct(const Layer layer, const global source_vec *first, const global source_vec *second,
                   const global Line *line_table, const global Phase *phases, const global int *offsets,
                   const global vec *weights, const global Parameters *parameters, const global vec *residual,
                   Activation activation, global vec *out, global source_vec *scratch, int scratch_size,
                   volatile global Stretch *stretches
#ifdef SEPARABLE
                   , DepthwiseLayer before, const global vec *taps, const global Parameters *before_parameters,
                   Activation before_activation
#endif
) {
#ifdef SEPARABLE
    const Depthwise depthwise = {before, first, taps, {before_parameters, 0, before_activation, before.rescale}};
#endif
    const Layer l = layer;
    const Epilogue epilogue = {parameters, residual, activation, l.rescale};
    const int panels = CEIL_DIV(blocks_of(l.output.shape), VECTORS);
    const int across = CEIL_DIV(l.grid.right - l.grid.left, l.patch_columns);
    const int down = CEIL_DIV(l.grid.bottom - l.grid.top, l.patch_rows);
    scratch += get_global_id(0) * scratch_size;

    Queue queue = open_queue(stretches);
    for (int task, held = -1; (task = next_task(&queue, l.output.shape.batch * down * across * l.parts)) >= 0;) {
        const int index = task / l.parts, part = task % l.parts, image = index / across / down;
        const int top = l.grid.top + index / across % down * l.patch_rows;
        const int left = l.grid.left + index % across * l.patch_columns;
        const Window patch = {top, left, MIN(top + l.patch_rows, l.grid.bottom), MIN(left + l.patch_columns, l.grid.right)};
        if (held != index) {
            held = index;
            ROLLED for (int i = 0; i < l.lines; i++)
                ROLLED for (int row = top; row < patch.bottom; row++) {
                    const Line line = line_table[i];
                    global source_vec *to = scratch + ((row - top) * l.lines + i) * l.line_length;
#ifdef SEPARABLE
                    depthwise_row(&depthwise, line.block, image, row, left, patch.right, 0, to);
#else
                    copy_line(line.source ? second : first, l.sources + line.source, line, image, row, left,
                              l.line_length, to);
#endif
                }
        }
        for (int panel = panels * part / l.parts; panel < panels * (part + 1) / l.parts; panel++)
            ROLLED for (int i = 0; i < l.phases; i++)
                convolve_patch(&l, image, patch, phases[i], panel * VECTORS, scratch, offsets,
                               weights + (size_t)panel * l.steps * SOURCE_LANES * VECTORS, &epilogue, out);
    }
}
