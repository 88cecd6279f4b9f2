// What the steps of winograd.cl share: the layer, and a batch of its tiles.
#include "cpu/epilogue.cl"
#include "cpu/fetches.cl"
#include "cpu/tile.cl"
#include "cpu/winograd_transforms.cl"

// As on the host.
#define MAX_BATCH 96   // tiles
#define MAX_RUN 4      // tiles
#define MAX_CHUNK 128  // channels
#define GAP 2          // vectors between the points of an array, which spread them over the cache's sets
#define SPARE_ROWS 11  // that a register tile may reach past the last tile
#define RUN_PITCH (MAX_RUN * MAX_SIZE + 2)
#define RUN_ROOM (MAX_SPAN * RUN_PITCH)

// A stride of 2 is split into phases; see winograd_phases.cl. Those of the input are four sources, row by row.
enum { NO_PHASES, INPUT_PHASES, OUTPUT_PHASES };

// On one axis: so many taps from the `first` of the three, and the input pixel that the first of the three reads for
// the first output. Without phases that is all three.
typedef struct { int first, taps, origin; } Frame;

INLINE bool is_skipped(const Frame *frame, int point) {
    return point == ZERO ? frame->first > 0 : point == INFINITE && frame->first + frame->taps < 3;
}

typedef struct {
    Source sources[MAX_SOURCES];  // those that are upsampled come last
    Output output;
    Window grid;  // that the tiles cover, which starts on even positions. With output phases it is half as large.
    Frame down[2], along[2];
    int phases, source_count;
    int taps, tap_distance, pad_front;    // in depth
    int size, last_height, last_width;    // of a tile; and of those in the last row and column, which may be smaller
    int batches, unit;                    // a batch has whole units of so many tiles
    int cuts;     // if not zero, each image is cut into so many batches, and the same cut of its next slice comes next
    int rolling;  // then a batch shares all but one of its input slices with the last, and they stay transformed
    int chunk, raw, vectors, head_channels;  // the chunk counts blocks, each with all its depth taps
    int panel_weights, panel_points;         // in vectors; and counted for each chunk
    int inputs_at, weights_at, live_at, pixels_at, scratch_size;  // a worker's scratch, in vectors; products come first
} Layer;

// Behind a ReLU, a channel is often zero all over a few neighbouring tiles. A register tile of half the height, a
// "group", and twice the width leaves those channels out.
#define GROUP (ROWS / 2)
#define WIDE_VECTORS (2 * VECTORS)
INLINE bool skips_zeros(const Layer *l) { return !SLOW_L3 && l->vectors == WIDE_VECTORS; }
INLINE int tile_rows(const Layer *l) { return l->vectors < VECTORS ? NARROW_ROWS : ROWS; }

// A chunk's channels that are not zero in one group. A place says where a channel's inputs are, and in its upper half
// where its weights are, in floats.
typedef struct { int count; uint places[MAX_CHUNK]; } Live;

// `room` holds four vectors for each weight vector of a chunk, and `live` is [source][chunk][group]. `pixels` has a
// run's inputs or outputs while they are worked on, and after RUN_ROOM a head's inputs: [block][row][tile][size] vectors.
// Where workers share a batch's `inputs`, each block of them has one of the `states` of tasks.cl. Else those are null.
typedef struct {
    global vec *products, *inputs, *room, *pixels;
    global Live *live;
    volatile global uint *states;
    const global vec *zeros;
} Scratch;

// A batch holds its tiles in this order, so that those that need any one point are always consecutive.
enum { NARROW, FULL, LOW, LOW_AND_NARROW, KINDS };

// Tiles of one kind and group that lie side by side in the image. `tile` is the first one's place in the batch.
typedef struct { int sample, z, y, x, count, tile, height, width; } Run;
typedef struct { int ends[KINDS], tiles, run_count; Run runs[MAX_BATCH]; } Batch;

// Vectors in one block and slot of transformed inputs, from one slot to the next, and from one point to the next.
INLINE int input_pitch(const Layer *l, const Batch *batch) {
    return skips_zeros(l) ? CEIL_DIV(batch->tiles, GROUP) * GROUP : (batch->tiles + 1) & ~1;
}
INLINE int slot_pitch(const Layer *l, const Source *s, int pitch) {
    return MIN(blocks_of(s->shape), l->chunk) * l->taps * pitch + GAP;
}
INLINE int product_pitch(const Layer *l, const Batch *batch) { return (batch->tiles + SPARE_ROWS) * l->vectors | GAP; }

INLINE int slots_along(const Layer *l, const Source *s) { return (l->size >> s->upsampled) + 2; }
INLINE int chunk_pitch(const Layer *l, const Source *s, int pitch) {
    return slots_along(l, s) * slots_along(l, s) * slot_pitch(l, s, pitch);
}
INLINE int input_blocks(const Layer *l) {
    int blocks = 0;
    ROLLED for (int i = 0; i < l->source_count; i++) blocks += blocks_of(l->sources[i].shape);
    return blocks;
}

INLINE int image_of(const Layer *l, const Run *run) { return run->sample * l->output.slices + run->z; }

// The slice of a source that a run reads at a depth tap. It may lie outside the volume.
INLINE int slice_at(const Layer *l, const Run *run, int tap) {
    return run->z * l->sources[0].stride_z + tap * l->tap_distance - l->pad_front;
}

// Where a chunk's inputs hold a depth tap. They are a ring, in which a slice keeps its place while the batch rolls on.
INLINE int ring_place(const Layer *l, const Batch *batch, int tap) {
    return l->rolling ? (batch->runs[0].z + tap) % l->taps : tap;
}

INLINE Shape halved(Shape s) {
    s.height /= 2, s.width /= 2;
    return s;
}

// Past the last batch it finds an empty one.
RARELY void find_batch(const Layer *l, int index, Batch *batch) {
    const Window w = l->grid;
    const int size = l->size, across = CEIL_DIV(w.right - w.left, size), down = CEIL_DIV(w.bottom - w.top, size);
    const int slices = l->output.slices, cuts = l->cuts ? l->cuts : l->batches;
    const int cut = l->cuts ? index / slices % cuts : index;
    const int first_image = l->cuts ? index / slices / cuts * slices + index % slices : 0;
    const int total = (l->cuts ? 1 : l->output.shape.batch) * down * across, full_columns = across - (l->last_width < size);
    // Batches are as equal as whole units allow.
    const long units = CEIL_DIV(total, l->unit);
    const int start = units * cut / cuts * l->unit;
    const int stop = index < l->batches ? MIN(units * (cut + 1) / cuts * l->unit, total) : 0;
    batch->tiles = batch->run_count = 0;
    ROLLED for (int kind = 0; kind < KINDS; batch->ends[kind++] = batch->tiles)
        ROLLED for (int row = start / across; row * across < stop; row++) {
            const bool narrow = kind == NARROW || kind == LOW_AND_NARROW;
            const int height = row % down == down - 1 ? l->last_height : size;
            if ((height < size) != (kind >= LOW)) continue;
            const int image = first_image + row / down, last = MIN(stop - row * across, narrow ? across : full_columns);
            const int first = MAX(start - row * across, narrow ? full_columns : 0);
            ROLLED for (int column = first, count; column < last; column += count, batch->tiles += count) {
                count = MIN(last - column, MAX_RUN);
                if (skips_zeros(l)) count = MIN(count, GROUP - batch->tiles % GROUP);
                const Run run = {image / slices, image % slices, w.top + row % down * size, w.left + column * size, count,
                                 batch->tiles, height, narrow ? l->last_width : size};
                batch->runs[batch->run_count++] = run;
            }
        }
}

// Adds what a batch's tiles cover in a range of blocks: of a source, at its last depth tap, or else of an output.
// The tensor has so many `halves` of a pixel for each position of the grid.
OUTLINED void list_fetches(Fetches *list, const Layer *l, const Source *source, const global float *tensor,
                           const Shape *shape, const Batch *batch, int first_block, int stop_block, int halves) {
    const int margin = source != 0;
    const Shape s = *shape;
    const Run *stop_run = batch->runs + batch->run_count;
    ROLLED for (int block = first_block; block < stop_block; block++)
        ROLLED for (const Run *run = batch->runs, *after = run; run < stop_run; run = after) {
            int right = run->x;
            ROLLED for (; after < stop_run && after->x == right; after++) right += after->count * after->width;
            const int top = run->y * halves / 2 - margin, left = run->x * halves / 2 - margin;
            const int image = source ? run->sample * source->slices + slice_at(l, run, l->taps - 1) : image_of(l, run);
            add_fetches(list, tensor + index_of(s, block, image, top, left) * LANES, run->height * halves / 2 + 2 * margin,
                        (right * halves / 2 + margin - left) * LANES, s.width * LANES);
        }
}
