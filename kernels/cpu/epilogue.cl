// What follows the sums and their bias: residual, activation, scale and shift, and the output's statistics.
//
// A kernel applies `early_slope` as it stores its sums, which is all that most layers need. For the others it then
// passes each rectangle to `finish`, while that is still in the cache.
#include "cpu/sources.cl"
#include "cpu/tasks.cl"

typedef struct {
    Shape shape;
    Window window;
    int slices, planar;
    int padded;   // the length of a row of parameters
    int rescale;  // whether scale and shift do anything
    int parts;    // of a sample, each with statistics of its own
    int groups;   // of a norm that norm.cl is to finish, or zero
    float epsilon;
    Activation curve;
    Source residual;  // whose prologue has no curve
} Output;

// The rows of `parameters`. The scale is zero in padding lanes, and the slope is 1 where there is a curve.
enum { BIAS, SLOPE, SCALE, SHIFT };

// The residual's values and the partials, which are as in moments.cl, may be null. The last two are for norm.cl.
typedef struct {
    const Output *output;  // null among the arguments, until the kernel sets it
    const global float *parameters;
    Operand residual;
    global float *values;
    global float4 *partials;
    const global float *norm;
    global float *scaling;
} Target;

INLINE vec parameter(const Target *t, int row, int block) {
    return of_block(t->parameters + row * t->output->padded, block, t->output->planar);
}

INLINE vec early_slope(const Target *t, int block) { return t->residual.values ? (vec)1.0f : parameter(t, SLOPE, block); }

INLINE bool needs_finish(const Target *t) {
    return t->residual.values || t->output->curve.kind || t->output->rescale;
}

// Vectors of one block, and how many lie from row to row. Sums that are not in their place yet have had no slope.
typedef struct {
    int block, sample, rows, columns;
    const global vec *sums, *residual;
    global vec *to;
    long sums_pitch, sums_step, residual_pitch, residual_step, pitch;
} Rectangle;

// A window of the output, whose sums are in their place.
INLINE Rectangle rectangle_at(const Target *t, int block, int image, Window w) {
    const Shape shape = t->output->shape;
    const size_t at = index_of(shape, block, image, w.top, w.left);
    global vec *to = (global vec *)t->values + at;
    const Rectangle r = {block, image / t->output->slices, w.bottom - w.top, w.right - w.left,
                         to, (const global vec *)t->residual.values + at, to, shape.width, 1, shape.width, 1, shape.width};
    return r;
}

OUTLINED void finish(const Target *t, const Rectangle *rectangle) {
    const Rectangle r = *rectangle;
    const Output *o = t->output;
    const vec slope = parameter(t, SLOPE, r.block);
    const bool plain = !has_prologue(&t->residual);
    Prologue found;
    if (!plain) find_prologue(&o->residual, &t->residual, r.block, r.sample, &found);
    const Prologue p = found;
    ROLLED for (long y = 0; y < r.rows; y++) {
        const global vec *sums = r.sums + y * r.sums_pitch, *residual = r.residual + y * r.residual_pitch;
        global vec *to = r.to + y * r.pitch;
        if (!plain)
            ROLLED for (long x = 0; x < r.columns; x++)
                to[x] = leaky(sums[x * r.sums_step] + through(&p, residual[x * r.residual_step]), slope);
        else if (t->residual.values)
            ROLLED for (long x = 0; x < r.columns; x++)
                to[x] = leaky(sums[x * r.sums_step] + residual[x * r.residual_step], slope);
        else if (sums != to)
            ROLLED for (long x = 0; x < r.columns; x++) to[x] = leaky(sums[x * r.sums_step], slope);
        if (o->curve.kind) curve_row(to, r.columns, &o->curve);
        if (!o->rescale) continue;
        const vec scale = parameter(t, SCALE, r.block), shift = parameter(t, SHIFT, r.block);
        ROLLED for (long x = 0; x < r.columns; x++) to[x] = to[x] * scale + shift;
    }
}

// The statistics of a block's values so far. With a planar output all lanes hold the same.
typedef struct { vec mean, squares; float count; } Tally;

INLINE Tally empty_tally(void) {
    const Tally none = {(vec)0.0f, (vec)0.0f, 0.0f};
    return none;
}

INLINE void sum_up(vec deviation, vec *sum, vec *squares) { *sum += deviation, *squares += deviation * deviation; }

// Takes in so many values, by the sums of their deviations from the tally's mean and of the squares of those.
INLINE void add_deviations(Tally *tally, vec sum, vec squares, float count) {
    tally->count += count;
    const vec step = sum * (1.0f / tally->count);
    tally->mean += step, tally->squares += squares - step * sum;
}

// Deviations are taken from the mean so far, and so do not cancel when that is large. The first row goes alone,
// because there is only one of its values to start from.
OUTLINED void measure(const Rectangle *r, Tally *tally) {
    const long columns = r->columns;
    ROLLED for (long y = 0; y < r->rows;) {
        const bool first = tally->count == 0.0f;
        if (first) tally->mean = r->to[columns / 2];
        const long rows = first ? 1 : r->rows - y;
        const vec mean = tally->mean;
        vec sums[4] = {0.0f, 0.0f, 0.0f, 0.0f}, squares[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        ROLLED for (const long stop = y + rows; y < stop; y++) {
            const global vec *row = r->to + y * r->pitch;
            long x = 0;
            ROLLED for (; x + 4 <= columns; x += 4)
                UNROLL for (int k = 0; k < 4; k++) sum_up(row[x + k] - mean, sums + k, squares + k);
            ROLLED for (; x < columns; x++) sum_up(row[x] - mean, sums, squares);
        }
        add_deviations(tally, (sums[0] + sums[1]) + (sums[2] + sums[3]),
                       (squares[0] + squares[1]) + (squares[2] + squares[3]), rows * columns);
    }
}

OUTLINED void write_partials(const Target *t, const Tally *tally, int block, int sample, int part) {
    const Output *o = t->output;
    const int lanes = o->planar ? 1 : LANES, first = block * lanes;
    const float *mean = (const float *)&tally->mean, *squares = (const float *)&tally->squares;
    global float4 *to = t->partials + ((size_t)sample * o->shape.channels + first) * o->parts + part;
    ROLLED for (long i = 0; i < MIN(lanes, o->shape.channels - first); i++)
        to[i * o->parts] = (float4)(tally->count, mean[i], squares[i] < 0.0f ? 0.0f : squares[i], 0.0f);
}

// Finishes and measures a window of one channel of a planar output. Its rows need not be whole vectors, so each
// makes a trip through `room`, which holds two.
OUTLINED void finish_planar(const Target *t, int channel, int image, Window w, global vec *room, Tally *tally) {
    const int count = w.right - w.left, vectors = CEIL_DIV(count, LANES);
    const Rectangle r = {channel, image / t->output->slices, 1, vectors, room, room + vectors, room, 0, 1, 0, 1, 0};
    global float *row = (global float *)room;
    ROLLED for (int y = w.top; y < w.bottom; y++) {
        const size_t at = index_of(t->output->shape, channel, image, y, w.left);
        copy_floats(row, 1, t->values + at, 1, count);
        if (t->residual.values) copy_floats(row + vectors * LANES, 1, t->residual.values + at, 1, count);
        finish(t, &r);
        copy_floats(t->values + at, 1, row, 1, count);
        if (!t->partials) continue;
        if (tally->count == 0.0f) tally->mean = row[count / 2];
        ROLLED for (int x = count; x < vectors * LANES; x++) row[x] = tally->mean.s0;
        vec sum = 0.0f, squares = 0.0f;
        ROLLED for (int i = 0; i < vectors; i++) sum_up(room[i] - tally->mean, &sum, &squares);
        add_deviations(tally, sum_of_lanes(sum), sum_of_lanes(squares), count);
    }
}
