// A chunk's products over all of its channels, from finished weights or from raw ones.
#include "cpu/winograd_phases.cl"

#define UNROLLED (LANES == 16 ? 4 : LANES)  // channels; more would be slower, to compile and to run

// Three raw taps (a, b, c), `stride` apart, are transformed to a + p b + p^2 c. That "opens" a pair of points, and
// the second one "closes" it: its value is the first one's plus 2 p b, and takes that one's place.
enum { FINISHED, OPENING, CLOSING };
typedef struct { const global vec *from; long stride; global vec *kept; float p; } Weights;

INLINE vec weight_at(const Weights *u, long i, const int form) {
    const global vec *a = u->from + i, *b = a + u->stride, *c = b + u->stride;
    if (form == FINISHED) return *a;
    return u->kept[i] = form == OPENING ? *a + u->p * (*b + u->p * *c) : u->kept[i] + (2.0f * u->p) * *b;
}

// The points are taken from `first` on.
INLINE bool opens_pair(int point, int first) { return point == ONE ? first > MINUS_ONE : point % 2 == 0; }

// Each register tile moves the pointers on to the next one's.
typedef struct {
    const global vec *inputs;
    global vec *products;
    long pitch;  // of the inputs, from block to block
    int blocks, turn;
    bool fresh;
    const global char *coming_inputs, *coming_weights;  // to prefetch
    long step;                                          // bytes from one prefetch of weights to the next
} Work;

// Each chunk is summed from zero: short sums lose less to rounding, which the output transform magnifies.
INLINE void multiply(Work *w, Weights weights, const int form, const int vectors, const int height) {
    const int ahead = (vectors == VECTORS ? ROWS : NARROW_ROWS) * UNROLLED * sizeof(float);
    vec sums[NARROW_ROWS][VECTORS];
    EACH_SUM(t, v) sums[t][v] = 0.0f;
    const global vec *inputs = w->inputs + w->turn * w->pitch;
    // To the end of the ring, and then from its start.
    ROLLED for (int blocks = w->blocks - w->turn, rest = w->turn; blocks; blocks = rest, rest = 0, inputs = w->inputs)
        ROLLED do {
            ROLLED for (long first = 0; first < LANES; first += UNROLLED) {
                const global float *in = (const global float *)inputs + first;
                UNROLL for (int k = 0; k < UNROLLED; k++) {
                    vec u[VECTORS];
                    if (k % PREFETCH_EVERY == 0) PREFETCH(w->coming_weights), w->coming_weights += w->step;
                    if (k * CACHE_LINE < ahead) PREFETCH(w->coming_inputs + k * CACHE_LINE);
                    REPEAT(v, VECTORS, vectors) u[v] = weight_at(&weights, k * vectors + v, form);
                    EACH_SUM(t, v) sums[t][v] += in[t * LANES + k] * u[v];
                }
                w->coming_inputs += ahead, weights.from += UNROLLED * vectors, weights.kept += UNROLLED * vectors;
            }
            inputs += w->pitch;
        } while (--blocks);
    if (!w->fresh) EACH_SUM(t, v) sums[t][v] += w->products[t * vectors + v];
    EACH_SUM(t, v) w->products[t * vectors + v] = sums[t][v];
    w->inputs += height, w->products += height * vectors;
}

OUTLINED void keep_all(const Weights *weights, long count, bool opens) {
    const Weights u = *weights;
    if (opens) ROLLED for (long i = 0; i < count; i += 4) UNROLL for (int k = 0; k < 4; k++) weight_at(&u, i + k, OPENING);
    else ROLLED for (long i = 0; i < count; i += 4) UNROLL for (int k = 0; k < 4; k++) weight_at(&u, i + k, CLOSING);
}

// Raw kernels are transformed down their three columns, into a row of `room`, and then along that row. A point's first
// register tile does so on its way, since writing the weights out beforehand would cost as much as the products of a
// small image. Only the middle column belongs to no point.
INLINE void start_raw_row(const Chunk *c, int i, global vec *room) {
    const Weights middle = {c->weights + c->plane, 3 * c->plane, room + c->plane, point_value(i)};
    if (!is_tap(i)) keep_all(&middle, c->plane, opens_pair(i, c->first));
}

// Returns the finished weights of point (i, j), and counts off the tiles that it has multiplied to get them.
INLINE const global vec *start_raw_point(const Chunk *c, Work *w, int i, int j, global vec *room, int *tiles) {
    const long plane = c->plane, column = 2 * (j == INFINITE) * plane;
    const global vec *row = is_tap(i) ? c->weights + 6 * (i == INFINITE) * plane : room;
    const int point = is_tap(j) ? i : j;
    if (is_tap(point) || *tiles <= 0) return row + column;
    Weights u = {row, plane, room + 3 * plane, point_value(point)};
    if (is_tap(j)) u.from = c->weights + column, u.stride = 3 * plane, u.kept = room + column;
    const bool opens = opens_pair(point, c->first);
    if (c->vectors < VECTORS) keep_all(&u, plane, opens);
    else if (opens) multiply(w, u, OPENING, VECTORS, FEWEST_ROWS);  // a low tile leaves registers for the taps
    else multiply(w, u, CLOSING, VECTORS, FEWEST_ROWS);
    if (c->vectors == VECTORS) *tiles -= FEWEST_ROWS;
    return u.kept;
}

INLINE void multiply_tiles(Work *w, Weights finished, int left, bool narrow, Fetches *fetches) {
    ROLLED for (int height; left > 0; left -= height) {
        height = narrow ? NARROW_ROWS : next_height(left);
        if (narrow) multiply(w, finished, FINISHED, NARROW_VECTORS, NARROW_ROWS);
        else WITH_HEIGHT(height, multiply, w, finished, FINISHED, VECTORS);
        keep_pace(fetches);
    }
}

// `room` is null if the weights are finished. Raw ones are prefetched a chunk ahead, at the pace of `step`.
OUTLINED void multiply_dense(const Chunk *c, long step, global vec *room, Fetches *fetches) {
    const Frame *down = c->down, *along = c->along;
    const Point *point = c->points;
    const global vec *next = c->weights;
    const global char *next_chunk = (const global char *)(c->weights + (down ? 4 : 9) * c->plane);
    Work w = {0, 0, c->pitch, c->blocks, c->turn, c->fresh, 0, next_chunk, step};
    ROLLED for (int i = c->first; i < c->span; i++) {
        const bool skipped = down && is_skipped(down, i);
        if (down && !skipped) start_phase_row(c, i, room);
        if (!down && room) start_raw_row(c, i, room);
        ROLLED for (int n = c->first; n < c->span; n++, point++) {
            int left = point->tiles;
            if (down && (skipped || is_skipped(along, point->column) || left <= 0)) continue;
            const Point *coming = point + 1;
            ROLLED for (int j = n + 1; down && j < c->span && is_skipped(along, coming->column); j++) coming++;
            w.inputs = c->inputs + point->inputs + point->start, w.products = c->products + point->products;
            w.coming_inputs = (const global char *)(c->inputs + coming->inputs);
            Weights u = {next};
            if (down) u.from = start_phase_point(c, i, point->column, room);
            else if (room) u.from = start_raw_point(c, &w, i, point->column, room, &left);
            else w.coming_weights = ahead_of(next, c->plane), next += c->plane;
            multiply_tiles(&w, u, left, c->vectors < VECTORS, fetches);
        }
    }
}
