// 3x3 convolution, keeping the size, of a source in which a ReLU has left many zeros. It may be read through a nearest
// 2x upsample. Each value that is not zero is multiplied by all nine taps, at the source's resolution, and each output
// pixel then adds up nine of those sums.
//
// A task is one patch of the output and one panel. The source's pixels that the patch reads are numbered along rows,
// and taken in pairs: a register tile is one pair by one row of taps. It goes through a chunk of channels in rounds.
//
// rounds:  [chunk][pair][as many as its values that are not zero need], in the worker's scratch
// sums:    [3 rows][pixel][3 columns][VECTORS] vectors, likewise, and then two rows of pixels to work in
// weights: [panel][chunk][3 rows][channel][3 columns][VECTORS] vectors
#include "cpu/epilogue.cl"

#define TAPS (3 * VECTORS)  // vectors of a row of taps
#define MAX_CHUNK 256       // channels
#define EACH_SUM(t, v) UNROLL for (int v = 0; v < TAPS; v++) UNROLL for (int t = 0; t < 2; t++)

typedef struct {
    Source source;
    Output output;
    int patch_rows, patch_columns, chunk;    // the chunk counts blocks
    int starts_at, rounds_at, scratch_size;  // a worker's scratch, in vectors; sums come first
} Layer;

// Three steps of a register tile. In two of them both pixels take the same channel, and in the third each takes its
// own. That step loads twice the weights, which the other two leave time for. Offsets are the weights', in bytes.
typedef struct {
    struct { float values[2]; uint offset; } joint[2];
    struct { float value; uint offset; } own[2];
} Round;

typedef struct {
    int image, width, pairs;  // the width in the source
    Window output, source;
    global vec *sums;
    global int *starts;  // of each chunk's and pair's rounds
    global Round *rounds;
} Patch;

RARELY void find_patch(const Layer *l, int index, Patch *p) {
    const Window w = l->output.window, limit = l->source.window;
    const int across = CEIL_DIV(w.right - w.left, l->patch_columns), down = CEIL_DIV(w.bottom - w.top, l->patch_rows);
    const int top = w.top + index / across % down * l->patch_rows, left = w.left + index % across * l->patch_columns;
    const int bottom = MIN(top + l->patch_rows, w.bottom), right = MIN(left + l->patch_columns, w.right), up = l->source.upsampled;
    const Window output = {top, left, bottom, right};
    // The order of a sum depends on the pixel's partner. Rows are taken by twos, so that no cut changes the pairs.
    const int above = MAX(((top - 1) >> up) - limit.top, 0) & ~1, down_to = ((bottom >> up) + 2 - limit.top) & ~1;
    const Window source = {limit.top + above, MAX((left - 1) >> up, limit.left), MIN(limit.top + down_to, limit.bottom),
                           MIN((right >> up) + 1, limit.right)};
    p->image = index / across / down, p->output = output, p->source = source, p->width = source.right - source.left;
    p->pairs = CEIL_DIV((source.bottom - source.top) * p->width, 2);
}

// One chunk of a pair. Its channels are listed by the pixels in which they are not zero.
enum { NEITHER, FIRST, SECOND, BOTH, KINDS };
#define PADDING MAX_CHUNK  // a channel whose values are zero
#define LIST (MAX_CHUNK + 2)
typedef struct {
    union { vec blocks[MAX_CHUNK / LANES]; float at[PADDING + 1]; } values[2];
    ushort channels[KINDS][LIST];
    int counts[KINDS];
} Pair;

INLINE void sort_channels(const global vec *first, const global vec *second, long stride, int blocks, Pair *pair) {
    ulong ends = LIST * 0x0003000200010000;  // of the lists, in 16 bits each: that keeps them in a register
    ROLLED for (long block = 0; block < blocks; block++) {
        const vec a = first[block * stride], b = second[block * stride];
        const WIDE(int) shifts = (a != 0.0f & 16 * FIRST) | (b != 0.0f & 16 * SECOND);
        pair->values[0].blocks[block] = a, pair->values[1].blocks[block] = b;
        UNROLL for (int k = 0; k < LANES; k++) {
            const int shift = ((const int *)&shifts)[k];
            ((ushort *)pair->channels)[(ushort)(ends >> shift)] = block * LANES + k;
            ends += 1UL << shift;
        }
    }
    pair->values[0].at[PADDING] = pair->values[1].at[PADDING] = 0.0f;
    UNROLL for (int kind = 0; kind < KINDS; kind++) pair->counts[kind] = (ushort)(ends >> 16 * kind) - kind * LIST;
}

INLINE uint offset_of(uint channel) { return channel % PADDING * TAPS * sizeof(vec); }

// The rounds for one chunk of a pair, whose blocks lie `stride` apart. Returns their count.
OUTLINED int list_rounds(const global vec *first, const global vec *second, long stride, int blocks, global Round *round) {
    Pair pair;
    sort_channels(first, second, stride, blocks, &pair);
    ushort *joint = pair.channels[BOTH], (*own)[LIST] = pair.channels + FIRST;
    // So many rounds have four channels. What they leave of either pixel's own is taken as joint, three to a round.
    const int all = blocks * LANES - pair.counts[NEITHER], full = MIN(MIN(pair.counts[FIRST], pair.counts[SECOND]), all / 4);
    const int count = CEIL_DIV(all - full, 3);
    ushort *end = joint + pair.counts[BOTH];
    UNROLL for (int t = 0; t < 2; t++) ROLLED for (long i = full; i < pair.counts[FIRST + t]; i++) *end++ = own[t][i];
    end[0] = end[1] = PADDING;
    ROLLED for (long i = full; i < count; i++) own[0][i] = own[1][i] = joint[2 * count + i - full];
    ROLLED for (long i = 0; i < count; i++, round++)
        UNROLL for (int k = 0; k < 2; k++) {
            const uint both = joint[2 * i + k], one = own[k][i];
            UNROLL for (int t = 0; t < 2; t++) round->joint[k].values[t] = pair.values[t].at[both];
            round->own[k].value = pair.values[k].at[one];
            round->joint[k].offset = offset_of(both), round->own[k].offset = offset_of(one);
        }
    return count;
}

RARELY void list_patch(const Layer *l, const Patch *p, const global vec *in) {
    const Shape shape = l->source.shape;
    const int last = (p->source.bottom - p->source.top) * p->width - 1;
    global int *starts = p->starts;
    *starts = 0;
    ROLLED for (int done = 0; done < blocks_of(shape); done += l->chunk)
        ROLLED for (int pair = 0; pair < p->pairs; pair++, starts++) {
            const global vec *from[2];
            UNROLL for (int t = 0; t < 2; t++) {
                const int i = MIN(2 * pair + t, last);
                from[t] = in + index_of(shape, done, p->image, p->source.top + i / p->width, p->source.left + i % p->width);
            }
            const int blocks = MIN(l->chunk, blocks_of(shape) - done);
            starts[1] = *starts + list_rounds(from[0], from[1], pixels_of(shape), blocks, p->rounds + *starts);
        }
}

#define WEIGHTS_AT(offset) ((const global vec *)(weights + (offset)))

// One chunk and one row of taps, whose weights have so many bytes. Meanwhile it prefetches the next ones: twice in each
// round, and the `rest` of their lines, if there are few rounds, after each pair.
OUTLINED void multiply_pairs(const global Round *rounds, const global int *starts, int pairs,
                             const global char *weights, int bytes, global vec *to) {
    const global char *coming = weights + bytes;
    const int fetches = 2 * (starts[pairs] - starts[0]);
    const int rest = (bytes / CACHE_LINE - fetches + pairs - 1) / MAX(pairs, 1);
    const long step = MIN(bytes / (fetches + 1) + 1, CACHE_LINE);
    const global Round *round = rounds + starts[0];
    ROLLED for (int pair = 0; pair < pairs; pair++, to += 2 * TAPS) {
        vec sums[2][TAPS];
        EACH_SUM(t, v) sums[t][v] = to[t * TAPS + v];
        ROLLED for (const global Round *stop = rounds + starts[pair + 1]; round < stop; round++)
            UNROLL for (int k = 0; k < 2; k++) {
                PREFETCH(coming), coming += step;
                EACH_SUM(t, v) sums[t][v] += round->joint[k].values[t] * WEIGHTS_AT(round->joint[k].offset)[v];
                UNROLL for (int v = 0; v < TAPS; v++) sums[k][v] += round->own[k].value * WEIGHTS_AT(round->own[k].offset)[v];
            }
        ROLLED for (int i = 0; i < rest; i++) PREFETCH(coming), coming += CACHE_LINE;
        EACH_SUM(t, v) to[t * TAPS + v] = sums[t][v];
    }
}

INLINE void multiply_patch(const Layer *l, const Patch *p, const global vec *weights) {
    const int blocks = blocks_of(l->source.shape);
    const global int *starts = p->starts;
    ROLLED for (int done = 0; done < blocks; done += l->chunk, starts += p->pairs)
        ROLLED for (int i = 0; i < 3; i++) {
            // The pairs that this row of taps carries into the patch.
            const int top = MAX((p->output.top + i - 1) >> l->source.upsampled, p->source.top) - p->source.top;
            const int bottom = MIN(((p->output.bottom + i - 2) >> l->source.upsampled) + 1, p->source.bottom) - p->source.top;
            const int first = top * p->width / 2, stop = CEIL_DIV(bottom * p->width, 2);
            const int count = MIN(l->chunk, blocks - done) * LANES * TAPS;
            multiply_pairs(p->rounds, starts + first, stop - first, (const global char *)weights, count * sizeof(vec),
                           p->sums + (i * p->pairs + first) * 2 * TAPS);
            weights += count;
        }
}

// One row of the output: the sums are added down the taps, and then along them.
OUTLINED void write_row(const Layer *l, const Patch *p, int y, int first_block, const Target *target) {
    const int up = l->source.upsampled, count = p->width * TAPS, left = p->source.left;
    // What follows the sums starts as zero, and the line's two neighbours stay so.
    global vec *zeros = p->sums + 3 * p->pairs * 2 * TAPS, *line = zeros + count + TAPS;
    const global vec *rows[3];
    UNROLL for (int i = 0; i < 3; i++) {
        const int row = (y + i - 1) >> up;
        const bool exists = row >= p->source.top && row < p->source.bottom;
        rows[i] = exists ? p->sums + i * p->pairs * 2 * TAPS + (row - p->source.top) * count : zeros;
    }
    ROLLED for (long k = 0; k < count; k++) line[k] = rows[0][k] + rows[1][k] + rows[2][k];
    const Window window = {y, p->output.left, y + 1, p->output.right};
    ROLLED for (int block = first_block; block < MIN(first_block + VECTORS, blocks_of(l->output.shape)); block++, line++) {
        const Rectangle r = rectangle_at(target, block, p->image, window);
        const vec bias = parameter(target, BIAS, block), slope = early_slope(target, block);
        ROLLED for (int x = window.left; x < window.right; x++) {
            vec sum = bias;
            UNROLL for (int j = 0; j < 3; j++) sum += line[(((x + j - 1) >> up) - left) * TAPS + j * VECTORS];
            r.to[x - window.left] = leaky(sum, slope);
        }
        if (needs_finish(target)) finish(target, &r);
    }
}

RARELY void run_tasks(const Layer *l, const global vec *in, const global vec *weights, const Target *target,
                      global vec *own, Queue *queue) {
    const Window w = l->output.window;
    const int patches = CEIL_DIV(w.right - w.left, l->patch_columns) * CEIL_DIV(w.bottom - w.top, l->patch_rows);
    const int panels = CEIL_DIV(blocks_of(l->output.shape), VECTORS);
    Patch p;
    p.sums = own, p.starts = (global int *)(own + l->starts_at), p.rounds = (global Round *)(own + l->rounds_at);
    for (int task, held = -1; (task = next_task(queue, l->output.shape.batch * patches * panels)) >= 0;) {
        const int panel = task % panels;
        if (held != task / panels) {
            held = task / panels;
            find_patch(l, held, &p);
            list_patch(l, &p, in);
        }
        ROLLED for (int i = 0; i < (3 * p.pairs + p.width + 1) * 2 * TAPS; i++) own[i] = 0.0f;
        multiply_patch(l, &p, weights + (size_t)panel * blocks_of(l->source.shape) * LANES * 3 * TAPS);
        ROLLED for (int y = p.output.top; y < p.output.bottom; y++) write_row(l, &p, y, panel * VECTORS, target);
    }
}

typedef struct { global vec *scratch; const global vec *in; Target target; const global vec *weights; } Arguments;

INLINE void run_layer(const Layer *l, Arguments *b, Queue *queue) {
    run_tasks(l, b->in, b->weights, &b->target, b->scratch + (size_t)queue->worker * l->scratch_size, queue);
}

#include "cpu/chain.cl"
CHAIN(scatter)
