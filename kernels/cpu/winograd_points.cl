// What the two ways to multiply share: the points of a batch, and a chunk of its channels.
#include "cpu/winograd_batch.cl"

// The tiles that need a point: so many from `start`, which is a group's first if zeros are skipped.
// `inputs` is where its slot starts, and `products` where those of the first tile are, in vectors.
typedef struct { int column, start, tiles, inputs, products; } Point;

// Each source's points, row by row, for batches with these `ends`. The one after them only says what to prefetch.
typedef struct { int ends[KINDS]; Point of[MAX_SOURCES][MAX_SPAN * MAX_SPAN + 1]; } Points;

RARELY void list_points(const Layer *l, const Batch *batch, const Source *s, Point *point) {
    const int span = l->size + 2, up = s->upsampled, side = slots_along(l, s);
    const int stride = slot_pitch(l, s, input_pitch(l, batch)), pitch = product_pitch(l, batch);
    const int after_narrow = batch->ends[NARROW] - (skips_zeros(l) ? batch->ends[NARROW] % GROUP : 0);
    ROLLED for (int i = up; i < span; i++)
        ROLLED for (int n = up; n < span; n++, point++) {
            // Raw weights for the other points are made from those for ZERO and INFINITE, so these come first.
            const int j = l->raw && !up && n < ONE ? (n + 1) % ONE : n;
            const bool no_low = i >= l->last_height + 2, no_narrow = j >= l->last_width + 2;
            point->column = j, point->start = no_narrow ? after_narrow : 0;
            point->tiles = batch->ends[no_low ? FULL : no_narrow ? LOW : LOW_AND_NARROW] - point->start;
            point->inputs = (slot_of(i, up) * side + slot_of(j, up)) * stride;
            point->products = (i * span + j) * pitch + point->start * l->vectors;
        }
    point->inputs = side * side * stride;
}

INLINE void update_points(const Layer *l, const Batch *batch, Points *points) {
    bool same = true;
    UNROLL for (int kind = 0; kind < KINDS; kind++)
        same &= points->ends[kind] == batch->ends[kind], points->ends[kind] = batch->ends[kind];
    ROLLED for (int i = 0; i < l->source_count && !same; i++) list_points(l, batch, l->sources + i, points->of[i]);
}

typedef struct {
    const global vec *inputs, *weights;
    global vec *products;
    const Point *points;
    long plane;  // vectors in one point's weights, or in one tap's
    int blocks, pitch, first, span;  // the points of a row are from `first` up to `span`
    int vectors;                     // of the panel
    const Frame *down, *along;       // of the phase, or null
    int turn;                        // the blocks of the inputs' ring that come before the first depth tap's
    bool fresh;                      // there are no products yet to add to
} Chunk;

// At these two points a transformed weight is the first or the last of the three taps itself.
INLINE bool is_tap(int point) { return point == ZERO || point == INFINITE; }

// Finished weights are prefetched a point ahead, or a page if that is more.
INLINE const global char *ahead_of(const global vec *weights, long plane) {
    return (const global char *)weights + MAX(plane * sizeof(vec), 4096);
}
