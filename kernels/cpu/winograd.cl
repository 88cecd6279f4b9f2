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
//           keep, `raw`: [panel][source][channel][VECTORS][3][3] vectors, transformed here a chunk at a time
#include "cpu/epilogue.cl"
#include "cpu/tile.cl"
#include "cpu/winograd_transforms.cl"

#define MAX_BATCH 96  // as on the host
#define GAP 2         // vectors between the points of an array, which spread them over the cache's sets

typedef struct { Shape shape; Window window; int upsampled, chunk; } Source;  // the chunk counts blocks

typedef struct {
    Source sources[2];  // one that is not upsampled comes first; the second may have no channels
    Region output;      // the window starts on even positions
    int batches, raw, rescale, head_channels;
    int inputs_at, weights_at, pixels_at, scratch_size;  // a worker's scratch, in vectors; products come first
} Layer;

// Tiles that lie side by side in the image and in one register tile, which has `height` rows from `first` on.
typedef struct { int image, y, x, count, tile, first, height; } Run;
typedef struct { int tiles, rows, run_count; Run runs[MAX_BATCH]; } Batch;  // `rows` includes unused ones

OUTLINED void find_batch(const Layer *l, int index, Batch *batch) {
    const Window w = l->output.window;
    const int across = CEIL_DIV(w.right - w.left, TILE), down = CEIL_DIV(w.bottom - w.top, TILE);
    const int total = l->output.shape.batch * down * across;
    // Batches are whole register tiles, and as equal as that allows.
    const long units = CEIL_DIV(total, ROWS);
    const int start = units * index / l->batches * ROWS;
    const int tiles = MIN((int)(units * (index + 1) / l->batches * ROWS), total) - start;
    int image = start / across / down, row = start / across % down, column = start % across, runs = 0, first = 0;
    for (int height; first < tiles; first += height) {
        height = next_height(tiles - first);
        for (int tile = first, stop = MIN(first + height, tiles); tile < stop;) {
            const int count = MIN(stop - tile, across - column);
            const Run run = {image, w.top + row * TILE, w.left + column * TILE, count, tile, first, height};
            batch->runs[runs++] = run;
            tile += count, column += count;
            if (column == across) column = 0, row++;
            if (row == down) row = 0, image++;
        }
    }
    batch->tiles = tiles, batch->rows = first, batch->run_count = runs;
}

// One block of one run: down the columns, which neighbouring tiles share, and then along the rows.
// Whatever lies outside the source's window counts as zero. `stride` is from one point to the next.
INLINE void transform_run(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                          global vec *to, long stride, const int up) {
    const int step = TILE >> up, top = (run->y >> up) - 1, left = (run->x >> up) - 1, width = run->count * step + 2;
    const int start = MAX(s->window.left - left, 0), stop = MIN(s->window.right - left, width);
    const global vec *rows[SPAN];
    REPEAT(y, SPAN, step + 2) {
        const bool real = top + y >= s->window.top && top + y < s->window.bottom;
        rows[y] = real ? plane + (long)(top + y) * s->shape.width + left : zeros;
    }
    vec columns[ROWS * TILE + 2][SPAN], d[SPAN], r[SPAN];
    ROLLED for (long x = 0; x < width; x++) {
        if (x >= start && x < stop) {
            UNROLL for (int y = 0; y < SPAN; y++) d[y] = rows[(y + up) >> up][x];
            transform_input(d, r);
            REPEAT(i, SPAN, SPAN - up) columns[x][i] = r[i];
        } else {
            REPEAT(i, SPAN, SPAN - up) columns[x][i] = 0.0f;
        }
    }
    ROLLED for (int i = 0; i < SPAN - up; i++, to += (SPAN - up) * stride)
        ROLLED for (long t = 0; t < run->count; t++) {
            UNROLL for (int x = 0; x < SPAN; x++) d[x] = columns[t * step + ((x + up) >> up)][i];
            transform_input(d, r);
            REPEAT(j, SPAN, SPAN - up) to[j * stride + t] = r[j];
        }
}

// Returns the end of what it wrote.
OUTLINED global vec *transform_source(const global vec *in, const Source *s, const Batch *batch,
                                    const global vec *zeros, global vec *to) {
    const int side = SPAN - s->upsampled;
    for (int done = 0; done < blocks_of(s->shape); done += s->chunk) {
        const int blocks = MIN(s->chunk, blocks_of(s->shape) - done), stride = blocks * batch->rows + GAP;
        for (int block = 0; block < blocks; block++)
            for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
                const global vec *plane = in + index_of(s->shape, done + block, run->image, 0, 0);
                global vec *first = to + run->first * blocks + block * run->height + run->tile - run->first;
                if (s->upsampled) transform_run(plane, s, run, zeros, first, stride, 1);
                else transform_run(plane, s, run, zeros, first, stride, 0);
            }
        to += side * side * stride;
    }
    return to;
}

// `count` raw 3x3 kernels to [point][count + GAP] vectors.
INLINE void transform_chunk(const global vec *raw, global vec *to, long count, const int up) {
    ROLLED for (int k = 0; k < count; k++, raw += 9) {
        vec columns[3][SPAN], r[SPAN];
        UNROLL for (int x = 0; x < 3; x++) transform_weights(raw[x], raw[3 + x], raw[6 + x], columns[x]);
        global vec *point = to + k;
        REPEAT(i, SPAN, SPAN - up) {
            transform_weights(columns[0][i], columns[1][i], columns[2][i], r);
            REPEAT(j, SPAN, SPAN - up) *point = r[j], point += count + GAP;
        }
    }
}

// One register tile. For every two channels it prefetches at `ahead`, and moves that on by `step` bytes.
INLINE void multiply(const global float *inputs, const global vec *weights, global vec *products, int blocks,
                     bool fresh, const global char *ahead, long step, const int height) {
    vec sums[ROWS][VECTORS];
    if (fresh) {
        EACH_SUM(t, v, height) sums[t][v] = 0.0f;
    } else {
        EACH_SUM(t, v, height) sums[t][v] = products[t * VECTORS + v];
    }
    ROLLED do {
        UNROLL for (int k = 0; k < LANES; k++) {
            if (k % 2 == 0) PREFETCH(ahead), ahead += step;
            EACH_SUM(t, v, height) sums[t][v] += inputs[t * LANES + k] * weights[k * VECTORS + v];
        }
        inputs += height * LANES, weights += LANES * VECTORS;
    } while (--blocks);
    EACH_SUM(t, v, height) products[t * VECTORS + v] = sums[t][v];
}

// All of one panel's products. `transformed` is room for one chunk of weights.
OUTLINED void multiply_panel(const Layer *l, const Batch *batch, const global vec *inputs, const global vec *weights,
                           global vec *transformed, global vec *products) {
    const int groups = CEIL_DIV(batch->tiles, ROWS), product_stride = batch->rows * VECTORS + GAP;
    bool fresh = true;
    if (l->sources[0].upsampled)  // nothing is added to the last row and column of points
        ROLLED for (int i = 0; i < POINTS * product_stride; i++) products[i] = 0.0f;
    ROLLED for (const Source *s = l->sources; s < l->sources + 2; s++) {
        const int side = SPAN - s->upsampled, pair_bytes = 2 * VECTORS * sizeof(vec);
        // Spreads the prefetches of the coming weights evenly over the products.
        const int step = l->raw ? CEIL_DIV(pair_bytes * 9, side * side * groups) : CEIL_DIV(pair_bytes, groups);
        for (int done = 0; done < blocks_of(s->shape); done += s->chunk, fresh = false) {
            const int blocks = MIN(s->chunk, blocks_of(s->shape) - done), count = blocks * LANES * VECTORS;
            const global vec *u = l->raw ? transformed : weights;
            if (l->raw && s->upsampled) transform_chunk(weights, transformed, count, 1);
            else if (l->raw) transform_chunk(weights, transformed, count, 0);
            weights += count * (l->raw ? 9 : side * side);
            const global char *ahead = (const global char *)weights;
            ROLLED for (int i = 0; i < side; i++)
                ROLLED for (int j = 0; j < side; j++, u += count + l->raw * GAP, inputs += GAP) {
                    global vec *to = products + (i * SPAN + j) * product_stride;
                    if (!l->raw) ahead = (const global char *)u + MAX(count * (int)sizeof(vec), 4096);
                    for (int left = batch->tiles, height; left > 0; left -= height) {
                        height = next_height(left);
                        WITH_HEIGHT(height, multiply, (const global float *)inputs, u, to, blocks, fresh, ahead, step);
                        inputs += height * blocks, to += height * VECTORS, ahead += blocks * (LANES / 2) * step;
                    }
                }
        }
    }
}

// One block of one tile, from its products to `rows` by `columns` pixels at `to`, whose rows are `pitch` apart.
// `at` is the tile's place in the output tensor, whose rows are `width` apart.
INLINE void write_tile(const global vec *products, long stride, const Epilogue *e, int block, size_t at, int width,
                       int rows, int columns, global vec *to, long pitch) {
    vec half_done[TILE][SPAN], m[SPAN], r[TILE];
    UNROLL for (int j = 0; j < SPAN; j++) {
        UNROLL for (int i = 0; i < SPAN; i++) m[i] = products[(i * SPAN + j) * stride];
        transform_output(m, -0.0f, r);
        UNROLL for (int y = 0; y < TILE; y++) half_done[y][j] = r[y];
    }
    const vec bias = e->parameters[block].bias;
    const bool simple = columns == TILE && !e->residual && !e->rescale;
    ROLLED for (int y = 0; y < rows; y++, to += pitch, at += width) {
        transform_output(half_done[y], bias, r);
        if (simple) {
            UNROLL for (int x = 0; x < TILE; x++) to[x] = quick_activate(r[x], e->activation);
        } else {
            REPEAT(x, TILE, columns) to[x] = finish(r[x], e, block, at + x);
        }
    }
}

INLINE void pool_tile(const global vec *from, long width, int rows, int columns, global vec *to) {
    ROLLED for (int y = 0; y < rows; y += 2, from += 2 * width, to += width / 2)
        REPEAT(x, TILE / 2, columns / 2)
            to[x] = larger(larger(from[2 * x], from[2 * x + 1]), larger(from[width + 2 * x], from[width + 2 * x + 1]));
}

// pixels: [tile][block][TILE][TILE] vectors. head: [channel][bias in the first lane, then each block] vectors.
OUTLINED void write_head(const Layer *l, const Batch *batch, const global vec *pixels, const global vec *head,
                       global float *out) {
    const Shape to = l->output.shape;
    const int blocks = blocks_of(to);
    for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        for (int t = 0; t < run->count; t++, pixels += blocks * TILE * TILE) {
            const int left = run->x + t * TILE, columns = l->output.window.right - left;
            ROLLED for (int c = 0; c < l->head_channels; c++)
                ROLLED for (int y = 0; y < MIN(TILE, l->output.window.bottom - run->y); y++) {
                    const global vec *w = head + c * (blocks + 1);
                    vec sums[TILE];
                    UNROLL for (int x = 0; x < TILE; x++) sums[x] = w[0];
                    ROLLED for (int b = 0; b < blocks; b++)
                        UNROLL for (int x = 0; x < TILE; x++) sums[x] += pixels[(b * TILE + y) * TILE + x] * w[b + 1];
                    global float *row = out + index_of(to, c, run->image, run->y + y, left);
                    REPEAT(x, TILE, columns) row[x] = sum_of_lanes(sums[x]);
                }
        }
}

OUTLINED void write_panel(const Layer *l, const Batch *batch, const global vec *products, const Epilogue *e, int panel,
                        global vec *out, global vec *pooled, global vec *pixels) {
    const Shape to = l->output.shape, halved = {to.batch, to.channels, to.height / 2, to.width / 2};
    const int blocks = blocks_of(to), stride = batch->rows * VECTORS + GAP;
    for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        ROLLED for (int t = 0; t < run->count; t++) {
            const int x = run->x + t * TILE, tile = run->tile + t;
            const int rows = MIN(TILE, l->output.window.bottom - run->y), columns = MIN(TILE, l->output.window.right - x);
            ROLLED for (int v = 0, block = panel * VECTORS; v < VECTORS && block < blocks; v++, block++) {
                const size_t at = index_of(to, block, run->image, run->y, x);
                global vec *target = l->head_channels ? pixels + (tile * blocks + block) * TILE * TILE : out + at;
                write_tile(products + tile * VECTORS + v, stride, e, block, at, to.width, rows, columns, target,
                           l->head_channels ? TILE : to.width);
                if (pooled)
                    pool_tile(target, to.width, rows, columns, pooled + index_of(halved, block, run->image, run->y / 2, x / 2));
            }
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

    Batch batch;
    Queue queue = open_queue(stretches, l.batches * parts);
    for (int task, held = -1; (task = next_task(&queue)) >= 0;) {
        if (held != task / parts) {
            held = task / parts;
            find_batch(&l, held, &batch);
            global vec *to = scratch + l.inputs_at;
            ROLLED for (int i = 0; i < 2; i++) to = transform_source(i ? second : first, l.sources + i, &batch, zeros, to);
        }
        for (int panel = task % parts; panel < panels; panel += parts) {
            multiply_panel(&l, &batch, scratch + l.inputs_at, weights + panel * panel_size, scratch + l.weights_at, scratch);
            write_panel(&l, &batch, scratch, &epilogue, panel, out, pooled, scratch + l.pixels_at);
        }
        if (l.head_channels) write_head(&l, &batch, scratch + l.pixels_at, head, (global float *)out);
    }
}
