// A chunk's products over all of its channels, from finished weights or from raw ones.
#include "cpu/winograd_points.cl"

// Three raw taps (a, b, c), `stride` apart, are transformed to a + p b + p^2 c. That "opens" a pair of points, and
// the second one "closes" it: its value is the first one's plus 2 p b, and takes that one's place.
enum { FINISHED, OPENING, CLOSING };
typedef struct { const global vec *from; long stride; global vec *kept; float p; } Weights;

INLINE vec weight_at(const Weights *u, long i, const int form) {
    const global vec *a = u->from + i, *b = a + u->stride, *c = b + u->stride;
    if (form == FINISHED) return *a;
    return u->kept[i] = form == OPENING ? *a + u->p * (*b + u->p * *c) : u->kept[i] + (2.0f * u->p) * *b;
}

// At these two points the weight is a or c itself.
INLINE bool is_tap(int point) { return point == ZERO || point == INFINITE; }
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
INLINE void multiply(Work *w, Weights weights, const int form, const int height) {
    vec sums[ROWS][VECTORS];
    EACH_SUM(t, v, height) sums[t][v] = 0.0f;
    const global vec *inputs = w->inputs + w->turn * w->pitch;
    // To the end of the ring, and then from its start.
    ROLLED for (int blocks = w->blocks - w->turn, rest = w->turn; blocks; blocks = rest, rest = 0, inputs = w->inputs)
        ROLLED do {
            UNROLL for (int k = 0; k < LANES; k++) {
                vec u[VECTORS];
                if (k % PREFETCH_EVERY == 0) PREFETCH(w->coming_weights), w->coming_weights += w->step;
                if (k * CACHE_LINE < ROWS * sizeof(vec)) PREFETCH(w->coming_inputs + k * CACHE_LINE);
                UNROLL for (int v = 0; v < VECTORS; v++) u[v] = weight_at(&weights, k * VECTORS + v, form);
                EACH_SUM(t, v, height) sums[t][v] += ((const global float *)inputs)[t * LANES + k] * u[v];
            }
            inputs += w->pitch, w->coming_inputs += ROWS * sizeof(vec);
            weights.from += LANES * VECTORS, weights.kept += LANES * VECTORS;
        } while (--blocks);
    if (!w->fresh) EACH_SUM(t, v, height) sums[t][v] += w->products[t * VECTORS + v];
    EACH_SUM(t, v, height) w->products[t * VECTORS + v] = sums[t][v];
    w->inputs += height, w->products += height * VECTORS;
}

INLINE void keep_all(const Weights *u, long count, const int form) {
    ROLLED for (long i = 0; i < count; i += 4) UNROLL for (int k = 0; k < 4; k++) weight_at(u, i + k, form);
}

// Raw kernels are transformed down their three columns, into a row of `room`, and then along that row. A point's first
// register tile does so on its way, since writing the weights out beforehand would cost as much as the products of a
// small image. Only the middle column belongs to no point.
INLINE void start_raw_row(const Chunk *c, int i, global vec *room) {
    const Weights middle = {c->weights + c->plane, 3 * c->plane, room + c->plane, point_value(i)};
    if (is_tap(i)) return;
    if (opens_pair(i, c->first)) keep_all(&middle, c->plane, OPENING);
    else keep_all(&middle, c->plane, CLOSING);
}

// Returns the finished weights of point (i, j), and counts off the tiles that it has multiplied to get them.
INLINE const global vec *start_raw_point(const Chunk *c, Work *w, int i, int j, global vec *room, int *tiles) {
    const long plane = c->plane, column = 2 * (j == INFINITE) * plane;
    const global vec *row = is_tap(i) ? c->weights + 6 * (i == INFINITE) * plane : room;
    const int point = is_tap(j) ? i : j;
    if (is_tap(point) || *tiles <= 0) return row + column;
    Weights u = {row, plane, room + 3 * plane, point_value(point)};
    if (is_tap(j)) u.from = c->weights + column, u.stride = 3 * plane, u.kept = room + column;
    if (opens_pair(point, c->first)) multiply(w, u, OPENING, FEWEST_ROWS);  // a low tile leaves registers for the taps
    else multiply(w, u, CLOSING, FEWEST_ROWS);
    *tiles -= FEWEST_ROWS;
    return u.kept;
}

INLINE void multiply_tiles(Work *w, Weights finished, int left, Fetches *fetches) {
    ROLLED for (int height; left > 0; left -= height) {
        height = next_height(left);
        WITH_HEIGHT(height, multiply, w, finished, FINISHED);
        keep_pace(fetches);
    }
}

// `room` is null if the weights are finished. Raw ones are prefetched a chunk ahead.
OUTLINED void multiply_dense(const Chunk *chunk, long step, global vec *room, Fetches *fetches) {
    const Chunk c = *chunk;
    const Point *point = c.points;
    const global vec *next = c.weights;
    Work w = {0, 0, c.pitch, c.blocks, c.turn, c.fresh, 0, (const global char *)(c.weights + 9 * c.plane), step};
    ROLLED for (int i = c.first; i < c.span; i++) {
        if (room) start_raw_row(&c, i, room);
        ROLLED for (int n = c.first; n < c.span; n++, point++) {
            w.inputs = c.inputs + point->inputs + point->start, w.products = c.products + point->products;
            w.coming_inputs = (const global char *)(c.inputs + point[1].inputs);
            int left = point->tiles;
            Weights u = {next};
            if (room) u.from = start_raw_point(&c, &w, i, point->column, room, &left);
            else w.coming_weights = ahead_of(next, c.plane), next += c.plane;
            multiply_tiles(&w, u, left, fetches);
        }
    }
}
