// Step 3 of winograd.cl: from products to pixels, down the columns and then along the rows; and on to the pool or
// the head.
#include "cpu/winograd_batch.cl"

typedef vec HalfDone[MAX_SIZE][MAX_SPAN];  // of one tile

// `stride` is from one point to the next, and `side` of them make a row. `vectors` is from tile to tile.
INLINE void restore_columns(const global vec *products, long stride, int side, long vectors, const Run *run,
                            HalfDone *tiles, const int size) {
    const long count = run->count;
    ROLLED for (int j = 0; j < run->width + 2; j++, products += stride)
        ROLLED for (long t = 0; t < count; t++) {
            vec m[MAX_SPAN], r[MAX_SIZE];
            REPEAT(i, MAX_SPAN, size + 2) m[i] = products[i * side * stride + t * vectors];
            transform_output(m, -0.0f, r, size);
            REPEAT(y, MAX_SIZE, size) tiles[t][y][j] = r[y];
        }
}

INLINE void restore_row(const HalfDone *tiles, int count, int y, vec bias, vec slope, global vec *to, const int size) {
    ROLLED for (int t = 0; t < count; t++, to += size) {
        vec r[MAX_SIZE];
        transform_output(tiles[t][y], bias, r, size);
        REPEAT(x, MAX_SIZE, size) to[x] = leaky(r[x], slope);
    }
}

INLINE global vec *head_row(const Layer *l, const Batch *batch, const Run *run, global vec *pixels, int block, int y) {
    return pixels + RUN_ROOM + ((block * l->size + y) * batch->tiles + run->tile) * l->size;
}

INLINE void write_pool(const Layer *l, const Run *run, const Rectangle *r, global vec *pooled) {
    const Shape shape = halved(l->output.shape);
    const long pitch = r->pitch, columns = r->columns / 2;
    pooled += index_of(shape, r->block, image_of(l, run), run->y / 2, run->x / 2);
    ROLLED for (int y = 0; y < r->rows / 2; y++, pooled += shape.width) {
        const global vec *above = r->to + 2 * y * pitch, *below = above + pitch;
        ROLLED for (long x = 0; x < columns; x++)
            pooled[x] = larger(larger(above[2 * x], below[2 * x]), larger(above[2 * x + 1], below[2 * x + 1]));
    }
}

// A phase of the output has every other pixel. It is finished in the scratch, and then spread out.
INLINE void spread_phase(const Rectangle *r, global vec *to, long pitch) {
    const long columns = r->columns;
    ROLLED for (long y = 0; y < r->rows; y++, to += pitch) {
        const global vec *from = r->to + y * RUN_PITCH;
        ROLLED for (long x = 0; x < columns; x++) to[2 * x] = from[x];
    }
}

// One block and phase of one run.
OUTLINED void write_run(const Layer *l, const Batch *batch, const Run *run, const global vec *products, int block,
                        int phase, const Target *target, global vec *pixels, global vec *pooled, Tally *tally) {
    const bool spread = l->phases == OUTPUT_PHASES;
    const Shape shape = l->output.shape;
    const Window limit = l->output.window;
    const Window window = {run->y, run->x, MIN(run->y + run->height, (limit.bottom + spread - phase / 2) >> spread),
                           MIN(run->x + run->count * run->width, (limit.right + spread - phase % 2) >> spread)};
    Rectangle r = rectangle_at(target, block, image_of(l, run), window);
    if (r.rows <= 0 || r.columns <= 0) return;
    if (l->head_channels)
        r.sums = r.to = head_row(l, batch, run, pixels, block, 0), r.sums_pitch = r.pitch = batch->tiles * l->size;
    const size_t phase_at = index_of(shape, block, run->sample, 2 * run->y + phase / 2, 2 * run->x + phase % 2);
    if (spread) {
        r.sums = r.to = pixels, r.sums_pitch = r.pitch = RUN_PITCH;
        r.residual = (const global vec *)target->residual.values + phase_at, r.residual_pitch *= 2, r.residual_step = 2;
    }
    // Tiles that reach past the window cannot be written in place.
    const bool in_place = spread || r.columns == run->count * run->width;
    if (!in_place) r.sums = pixels, r.sums_pitch = RUN_PITCH;
    const vec bias = parameter(target, BIAS, block), slope = in_place ? early_slope(target, block) : (vec)1.0f;
    HalfDone tiles[MAX_RUN];
    WITH_SIZE(run->height, restore_columns, products, product_pitch(l, batch), l->size + 2, l->vectors, run, tiles);
    ROLLED for (int y = 0; y < r.rows; y++)
        WITH_SIZE(run->width, restore_row, tiles, run->count, y, bias, slope, (global vec *)r.sums + y * r.sums_pitch);
    if (!in_place || needs_finish(target)) finish(target, &r);
    if (target->partials) measure(&r, tally);
    if (spread) spread_phase(&r, (global vec *)target->values + phase_at, 2 * shape.width);
    if (pooled) write_pool(l, run, &r, pooled);
}

// head: [channel][bias in the first lane, then each block] vectors. The output has one lane.
OUTLINED void write_head(const Layer *l, const Batch *batch, const Run *run, const global vec *head, global vec *pixels,
                         global float *out) {
    const Shape shape = l->output.shape;
    const int blocks = blocks_of(shape), plane = l->size * l->size * batch->tiles;
    const int columns = MIN(run->count * run->width, l->output.window.right - run->x);
    ROLLED for (int c = 0; c < l->head_channels; c++, head += blocks + 1)
        ROLLED for (int y = 0; y < MIN(run->height, l->output.window.bottom - run->y); y++) {
            const global vec *row = head_row(l, batch, run, pixels, 0, y);
            global float *to = out + index_of(shape, c, image_of(l, run), run->y + y, run->x);
            ROLLED for (int x = 0; x < columns; x += 2) {
                vec sums[2] = {head[0], head[0]};
                ROLLED for (long b = 0; b < blocks; b++)
                    UNROLL for (int i = 0; i < 2; i++) sums[i] += row[b * plane + x + i] * head[b + 1];
                REPEAT(i, 2, columns - x) to[x + i] = sum_of_lanes(sums[i]);
            }
        }
}
