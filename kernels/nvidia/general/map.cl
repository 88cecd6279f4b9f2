// Pointwise ops, pools and resizes. A job is a box of planes, rows and columns.
//
// It copies the box that it needs of each source to local memory, all at once, and applies the prologues there.
// Outside a source the nearest pixel stands in, which also repeats an axis of length 1.
#include "nvidia/general/activations.cl"
#include "nvidia/general/pixels.cl"
#include "nvidia/general/prologue.cl"

enum { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, MAX_POOL, AVERAGE_POOL, RESIZE };

// A `per_` field is 2^31 / the number, rounded up.
typedef struct { uint rows, columns, per_rows, per_columns, count; } Box;

typedef struct { int rows, columns, stride_y, stride_x; } Pooling;
typedef struct { int first, second; float weight; int unused; } __attribute__((aligned(16))) Between;

// In place of the Layout card. A job's `first` and `count` are its top and left in the output, its `slice` and
// `source_plane` those in the sources, and its `weights` their image. A pool has a source for each slice of its window.
typedef struct {
    ulong rows, columns;  // of a resize: a Between for each of the output's
    Window counted;       // of an average: the pixels that count
    Pooling window;
    Box output, sources;
    uint op;
    uint slopes;  // the coefficients of the result, or 0
    uint tables;  // where the box's Betweens go
    uint strip, height;  // of a resize, in rows. Its `output` counts strips as its rows.
} CARD MapOp;

typedef struct {
    ulong tensor, unused;
    uint height, width, pixels, planes;
    uint at, coefficients;
    uint doubled;      // read through a nearest upsample
    uint one_channel;  // which stands for all
    uint front;        // its offset in slices
} CARD MapSource;

#define MAP_OP(w) ((const local MapOp *)LAYOUT(w))
#define MAP_SOURCES(w) ((const local MapSource *)SEGMENTS(w))
#define MAP_LOOP(i, count) _Pragma("unroll 2") for (uint i = w->id; i < (count); i += THREADS)

// The column, row and plane of a box's nth pixel.
INLINE uint3 place_in(Box box, uint n) {
    const uint line = mul_hi(2 * n, box.per_columns), plane = mul_hi(2 * line, box.per_rows);
    return (uint3)(n - line * box.columns, line - plane * box.rows, plane);
}

INLINE local Pixel *staged(const Worker *w, uint source) { return (local Pixel *)(w->memory + MAP_SOURCES(w)[source].at); }

INLINE float8 with_coefficients(const Worker *w, float8 x, uint table, uint plane) {
    return (float8)(transformed(x.lo, coefficients_at(w, table, 2 * plane)),
                    transformed(x.hi, coefficients_at(w, table, 2 * plane + 1)));
}

INLINE void load_box(const Worker *w, uint source) {
    const MapSource s = MAP_SOURCES(w)[source];
    const Box box = MAP_OP(w)->sources;
    const int top = JOB(w)->slice, left = JOB(w)->source_plane;
    const uint first_plane = JOB(w)->plane, image = (JOB(w)->weights + s.front) * s.height * s.width;
    const uint to = address_of(staged(w, source));
    MAP_LOOP(i, box.count) {
        const uint3 at = place_in(box, i);
        const uint y = MIN(MAX(top + (int)at.y, 0) >> s.doubled, s.height - 1);
        const uint x = MIN(MAX(left + (int)at.x, 0) >> s.doubled, s.width - 1);
        const ulong pixel = (ulong)MIN(first_plane + at.z, s.planes - 1) * s.pixels + (image + y * s.width + x);
        EACH(n, PIXEL_BYTES / 16) copy_async(to + i * PIXEL_BYTES + 16 * n, s.tensor + pixel * PIXEL_BYTES + 16 * n);
    }
}

// Each thread does the pixels that it has loaded.
INLINE void prepare_box(const Worker *w, uint source) {
    const MapSource s = MAP_SOURCES(w)[source];
    const Box box = MAP_OP(w)->sources;
    local Pixel *pixels = staged(w, source);
    if (s.coefficients)
        MAP_LOOP(i, box.count) {
            const uint plane = MIN(JOB(w)->plane + place_in(box, i).z, s.planes - 1);
            pixels[i] = encoded(with_coefficients(w, decoded(pixels[i]), s.coefficients, plane));
        }
    if (s.one_channel) ROLLED for (uint i = w->id; i < box.count; i += THREADS) pixels[i] = encoded(decoded(pixels[i]).s0);
}

INLINE float8 larger_of(float8 a, float8 b) {
    Plane x = {a}, y = {b};
    EACH(i, 8) x.at[i] = max_or_nan(x.at[i], y.at[i]);
    return x.all;
}

// No op turns an infinity into a number.
INLINE float8 combined(float8 a, float8 b, uint op) {
    if (op == ADD) return a + b;
    if (op == SUBTRACT) return a - b;
    if (op == MULTIPLY) return a * b;
    if (op == DIVIDE) {
        Plane x = {b};
        EACH(i, 8) x.at[i] = quick_reciprocal(x.at[i]) + taint(x.at[i]);
        return a * x.all;
    }
    return (op == MAXIMUM ? larger_of(a, b) : -larger_of(-a, -b)) + a * 0.0f + b * 0.0f;
}

INLINE Pixel larger_pixel(Pixel a, Pixel b) {
    EACH(n, PIXEL_BYTES / 16) EACH(i, 4) {
        const uint x = a.words[n][i], y = b.words[n][i];
        a.words[n][i] = HALF ? larger_halves(x, y) : as_uint(max_or_nan(as_float(x), as_float(y)));
    }
    return a;
}

// Three rows and columns at a time; past the window's end its last is taken again.
INLINE Pixel largest(Pixel best, const local Pixel *corner, Pooling window, uint pitch) {
    ROLLED for (int y = 0; y < window.rows; y += 3)
        ROLLED for (int x = 0; x < window.columns; x += 3)
            EACH(i, 3) EACH(j, 3)
                best = larger_pixel(best, corner[MIN(y + i, window.rows - 1) * pitch + MIN(x + j, window.columns - 1)]);
    return best;
}

// `top` and `left` are the corner's, in the source.
INLINE float8 average(const Worker *w, const local Pixel *corner, uint pitch, int top, int left) {
    const Window c = MAP_OP(w)->counted;
    const int bottom = top + MAP_OP(w)->window.rows, right = left + MAP_OP(w)->window.columns;
    float8 sum = 0.0f;
    ROLLED for (int y = MAX(top, 0); y < MIN(bottom, (int)MAP_SOURCES(w)->height); y++)
        ROLLED for (int x = MAX(left, 0); x < MIN(right, (int)MAP_SOURCES(w)->width); x++)
            sum += decoded(corner[(y - top) * pitch + x - left]);
    return sum * (1.0f / ((MIN(bottom, c.bottom) - MAX(top, c.top)) * (MIN(right, c.right) - MAX(left, c.left))));
}

// Slopes, the activation, and zeros in the lanes past the last channel.
INLINE float8 finished(const Worker *w, float8 value, uint plane) {
    const local Layer *layer = LAYER(w);
    Plane x = {value};
    if (MAP_OP(w)->slopes) x.all = with_coefficients(w, x.all, MAP_OP(w)->slopes, plane);
    if (layer->activation.kind) x.all = activated(x.all, activation_at(&layer->activation));
    EACH(i, 8) x.at[i] = 8 * plane + i < layer->channels ? x.at[i] : 0.0f;
    return x.all;
}

// The job's box in the output.
typedef struct { ulong corner; uint width, pixels; uint3 room; } Target;

INLINE Target target_of(const Worker *w) {
    const local Layer *layer = LAYER(w);
    const Job job = *JOB(w);
    const ulong first = (ulong)job.plane * layer->pixels + ((job.image * layer->height + job.first) * layer->width + job.count);
    const Target target = {layer->output + first * PIXEL_BYTES, layer->width, layer->pixels,
                           (uint3)(layer->width - job.count, layer->height - job.first, layer->planes - job.plane)};
    return target;
}

INLINE void store_pixel(const Worker *w, Target t, uint3 at, float8 x, const bool finishes) {
    const Pixel result = encoded(finishes ? finished(w, x, MIN(JOB(w)->plane + at.z, LAYER(w)->planes - 1)) : x);
    const ulong to = t.corner + ((ulong)at.z * t.pixels + (at.y * t.width + at.x)) * PIXEL_BYTES;
    EACH(n, PIXEL_BYTES / 16) store_global_if(at.x < t.room.x & at.y < t.room.y & at.z < t.room.z, to + 16 * n, result.words[n]);
}

INLINE float8 between(float8 first, float8 second, float weight) { return (1.0f - weight) * first + weight * second; }

// A thread goes down a strip of one column, and keeps the two rows of the source that it has interpolated last.
INLINE void resize_box(const Worker *w, bool finishes) {
    const local MapOp *map = MAP_OP(w);
    const Box strips = map->output;
    const uint pitch = map->sources.columns, length = map->strip, height = map->height;
    const Target target = target_of(w);
    const local Between *rows = (const local Between *)(w->memory + map->tables), *columns = rows + height;
    const local Pixel *origin = staged(w, 0) - JOB(w)->slice * (int)pitch - JOB(w)->source_plane;
    ROLLED for (uint i = w->id; i < strips.count; i += THREADS) {
        uint3 at = place_in(strips, i);
        const local Pixel *plane = origin + at.z * map->sources.rows * pitch;
        const Between x = columns[at.x];
#define ALONG(row) between(decoded(plane[(row) * (int)pitch + x.first]), decoded(plane[(row) * (int)pitch + x.second]), x.weight)
        Between kept = {-1, -1};
        float8 upper = 0.0f, lower = 0.0f;
        at.y *= length;
        ROLLED for (const uint stop = MIN(at.y + length, height); at.y < stop; at.y++) {
            const Between y = rows[at.y];
            if (y.first != kept.first) upper = y.first == kept.second ? lower : ALONG(y.first);
            if (y.second != kept.second) lower = ALONG(y.second);
            kept = y;
            store_pixel(w, target, at, between(upper, lower, y.weight), finishes);
        }
    }
}

// The common ops have a loop of their own, with no branch in it. `op` is then a constant.
INLINE void compute_box(const Worker *w, const uint op, const bool finishes) {
    const local Layer *layer = LAYER(w);
    const local MapOp *map = MAP_OP(w);
    const Job job = *JOB(w);
    const Box box = map->output;
    const Pooling window = map->window;
    const uint pitch = map->sources.columns, plane_size = map->sources.rows * pitch;
    const Target target = target_of(w);
    const uint slices = layer->segments, slice_size = map->sources.count;
    const local Pixel *first = staged(w, 0), *second = staged(w, layer->segments - 1);
    ROLLED for (uint i = w->id; i < box.count; i += THREADS) {
        const uint3 at = place_in(box, i);
        const local Pixel *corner = first + at.z * plane_size + at.y * window.stride_y * pitch + at.x * window.stride_x;
        float8 x;
        if (op == MAX_POOL) {
            Pixel best = *corner;
            ROLLED for (uint z = 0; z < slices; z++) best = largest(best, corner + z * slice_size, window, pitch);
            x = decoded(best);
        } else if (op == AVERAGE_POOL) {
            const int top = job.slice + at.y * window.stride_y, left = job.source_plane + at.x * window.stride_x;
            x = 0.0f;
            ROLLED for (uint z = 0; z < slices; z++) x += average(w, corner + z * slice_size, pitch, top, left);
            x *= 1.0f / slices;
        } else x = op == COPY ? decoded(first[i]) : combined(decoded(first[i]), decoded(second[i]), op);
        store_pixel(w, target, at, x, finishes);
    }
}

INLINE void map_box(Worker *w, uint2 wait) {
    const local MapOp *map = MAP_OP(w);
    const uint op = warp_uniform(map->op), sources = warp_uniform(LAYER(w)->segments);
    load_coefficients(w);
    if (op == RESIZE) {
        const uint tables = address_of(w->memory + map->tables);
        copy_units(w, tables, map->rows + JOB(w)->first * sizeof(Between), map->height);
        copy_units(w, tables + 16 * map->height, map->columns + JOB(w)->count * sizeof(Between), map->output.columns);
    }
    await_inputs(w, wait);
    ROLLED for (uint source = 0; source < sources; source++) load_box(w, source);
    ask_for_job(w);
    finish_coefficients(w);
    if (LAYER(w)->prologues) sync_threads();
    await_own_copies();
    ROLLED for (uint source = 0; source < sources; source++) prepare_box(w, source);
    sync_threads();
    const bool finishes = warp_uniform(LAYER(w)->steps);
    if (op == RESIZE) resize_box(w, finishes);
    else if (op == MAX_POOL && !finishes) compute_box(w, MAX_POOL, false);
    else if (op == ADD && !finishes) compute_box(w, ADD, false);
    else compute_box(w, op, true);
}
