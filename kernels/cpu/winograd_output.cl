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

INLINE void restore_row(const HalfDone *tiles, int count, int y, vec bias, float slope, global vec *to, const int size) {
    ROLLED for (int t = 0; t < count; t++, to += size) {
        vec r[MAX_SIZE];
        transform_output(tiles[t][y], bias, r, size);
        REPEAT(x, MAX_SIZE, size) to[x] = sloped(r[x], slope);
    }
}

// Where a panel's pixels go. `pixels` is scratch: one spare row, and for a head [block][row][tile][size] vectors.
typedef struct { Epilogue epilogue; global vec *out, *pooled, *pixels; } Target;

INLINE global vec *head_row(const Layer *l, const Batch *batch, const Run *run, global vec *pixels, int block, int y) {
    return pixels + MAX_RUN * MAX_SIZE + ((block * l->size + y) * batch->tiles + run->tile) * l->size;
}

// One block of one run.
OUTLINED void write_run(const Layer *l, const Batch *batch, const Run *run, const global vec *products, int block,
                        const Target *target) {
    const Shape shape = l->output.shape;
    const Epilogue e = target->epilogue;
    const int rows = MIN(run->height, l->output.window.bottom - run->y);
    const int columns = MIN(run->count * run->width, l->output.window.right - run->x);
    // Anything but whole tiles with a plain slope takes the way through the spare row.
    const bool simple = ACTIVATION == LEAKY_RELU && !e.residual && !e.rescale && columns == run->count * run->width;
    const vec bias = e.parameters[block].bias;
    HalfDone tiles[MAX_RUN];
    WITH_SIZE(run->height, restore_columns, products, product_pitch(l, batch), l->size + 2, l->vectors, run, tiles);
    size_t at = index_of(shape, block, run->image, run->y, run->x);
    ROLLED for (int y = 0; y < rows; y++, at += shape.width) {
        global vec *to = l->head_channels ? head_row(l, batch, run, target->pixels, block, y) : target->out + at;
        WITH_SIZE(run->width, restore_row, tiles, run->count, y, bias, simple ? e.activation.alpha : 1.0f,
                  simple ? to : target->pixels);
        if (!simple) ROLLED for (int x = 0; x < columns; x++) to[x] = finish(target->pixels[x], &e, block, at + x);
        if (target->pooled && y % 2) {
            const global vec *above = to - shape.width;
            global vec *pooled = target->pooled + index_of(halved(shape), block, run->image, (run->y + y) / 2, run->x / 2);
            ROLLED for (int x = 0; x < columns / 2; x++, above += 2, to += 2)
                pooled[x] = larger(larger(above[0], to[0]), larger(above[1], to[1]));
        }
    }
}

// head: [channel][bias in the first lane, then each block] vectors. The output has one lane.
OUTLINED void write_head(const Layer *l, const Batch *batch, const Run *run, const global vec *head, const Target *target) {
    const Shape shape = l->output.shape;
    const int blocks = blocks_of(shape), plane = l->size * l->size * batch->tiles;
    const int columns = MIN(run->count * run->width, l->output.window.right - run->x);
    ROLLED for (int c = 0; c < l->head_channels; c++, head += blocks + 1)
        ROLLED for (int y = 0; y < MIN(run->height, l->output.window.bottom - run->y); y++) {
            const global vec *row = head_row(l, batch, run, target->pixels, 0, y);
            global float *to = (global float *)target->out + index_of(shape, c, run->image, run->y + y, run->x);
            ROLLED for (int x = 0; x < columns; x += 2) {
                vec sums[2] = {head[0], head[0]};
                ROLLED for (long b = 0; b < blocks; b++)
                    UNROLL for (int i = 0; i < 2; i++) sums[i] += row[b * plane + x + i] * head[b + 1];
                REPEAT(i, 2, columns - x) to[x + i] = sum_of_lanes(sums[i]);
            }
        }
}
