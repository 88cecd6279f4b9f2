// Step 1 of winograd.cl: from pixels to transformed inputs. A run is transformed down its columns, which
// neighbouring tiles share, and then along the rows.
#include "cpu/winograd_batch.cl"

typedef vec Column[MAX_SPAN];
typedef WIDE(int) Bits;

INLINE void transform_line(const vec *d, vec *r, const int up, const int size) {
    if (up) transform_upsampled(d, r, size);
    else transform_input(d, r, size);
}

// A run's rows of pixels. Only the columns from `start` to `stop` are there; the others are padding.
typedef struct { const global vec *rows[MAX_SPAN]; long start, stop, stride; } Pixels;

// Returns the OR of all the pixels. The prologue may be null.
INLINE Bits transform_columns(const Pixels *pixels, const Prologue *prologue, Column *columns, const int up,
                              const int size) {
    const Pixels p = *pixels;
    Bits seen = 0;
    ROLLED for (long x = p.start; x < p.stop; x++) {
        vec d[MAX_SPAN];
        REPEAT(i, MAX_SPAN, (size >> up) + 2) {
            d[i] = prologue ? through(prologue, p.rows[i][x * p.stride]) : p.rows[i][x * p.stride];
            seen |= WIDE(as_int)(d[i]);
        }
        transform_line(d, columns[x], up, size);
    }
    return seen;
}

// They are read in place, unless they are `staged` through their prologue.
INLINE void find_pixels(const Source *s, const Operand *o, const Sheet *sheet, const Scratch *scratch, bool staged,
                        Pixels *p) {
    const Window w = s->window;
    if (staged) {
        read_sheet(s, o, sheet, scratch->pixels);
        UNROLL for (int i = 0; i < MAX_SPAN; i++) p->rows[i] = scratch->pixels + i * RUN_PITCH;
        p->start = 0, p->stop = sheet->columns, p->stride = 1;
        return;
    }
    const global vec *first = (const global vec *)o->values + sheet_index(s, sheet);
    const int stride = s->stride_x, shift = stride - 1;  // 1 or 2, on both axes
    UNROLL for (int i = 0; i < MAX_SPAN; i++) {
        const int y = sheet->y + i * stride;
        p->rows[i] = y >= w.top && y < w.bottom ? first + (long)i * stride * s->shape.width : scratch->zeros;
    }
    p->start = MAX(w.left - sheet->x + shift, 0) >> shift, p->stride = stride;
    p->stop = (uint)sheet->z < s->slices ? MIN((w.right - sheet->x + shift) >> shift, sheet->columns) : 0;
}

// `stride` is from one slot to the next, and `side` of them make a row.
INLINE void transform_rows(const Column *columns, const Run *run, global vec *to, long stride, int side, const int up,
                           const int size) {
    const long count = run->count;
    const int span = (size >> up) + 2;
    ROLLED for (int i = 0; i < (run->height >> up) + 2; i++, to += side * stride)
        ROLLED for (long t = 0; t < count; t++) {
            vec d[MAX_SPAN], r[MAX_SPAN];
            REPEAT(x, MAX_SPAN, span) d[x] = columns[t * (size >> up) + x][i];
            transform_line(d, r, up, size);
            REPEAT(j, MAX_SPAN, span) to[j * stride + t] = r[j];
        }
}

OUTLINED void transform_run(const Source *s, const Operand *o, const Sheet *sheet, const Run *run, const Scratch *scratch,
                            global vec *to, long stride, int side, Bits *seen) {
    Column columns[RUN_PITCH];
    Pixels pixels;
    // The usual run applies its prologue as it goes, which would turn rows of padding into something else.
    const bool usual = run->height == MAX_SIZE && !s->upsampled && !s->curve.kind && sheet->y >= s->window.top &&
                       sheet->y + (MAX_SPAN - 1) * s->stride_y < s->window.bottom;
    find_pixels(s, o, sheet, scratch, has_prologue(o) && !usual, &pixels);
    if (pixels.start > 0 || pixels.stop < sheet->columns)
        ROLLED for (int x = 0; x < sheet->columns; x++)
            if (x < pixels.start || x >= pixels.stop) UNROLL for (int i = 0; i < MAX_SPAN; i++) columns[x][i] = 0.0f;
    if (s->upsampled) {
        *seen |= WITH_SIZE(run->height, transform_columns, &pixels, 0, columns, 1);
        WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 1);
    } else {
        if (has_prologue(o) && usual) {
            Prologue found;
            find_prologue(s, o, sheet->block, sheet->sample, &found);
            const Prologue prologue = found;
            *seen |= transform_columns(&pixels, &prologue, columns, 0, MAX_SIZE);
        } else {
            *seen |= WITH_SIZE(run->height, transform_columns, &pixels, 0, columns, 0);
        }
        WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 0);
    }
}

// Adds to each group's list those of a block's channels in which it has seen more than a zero's sign.
INLINE void list_live(const Bits *seen, int groups, int block, global Live *live) {
    const uint next = 1 + (WIDE_VECTORS * LANES << 16), first = block * LANES * (next + GROUP - 1);
    ROLLED for (int group = 0; group < groups; group++, live++) {
        const Bits alive = seen[group] << 1 != 0;  // -1 if so
        long count = block ? live->count : 0;
        UNROLL for (int k = 0; k < LANES; k++) live->places[count] = first + k * next, count -= ((const int *)&alive)[k];
        live->count = count;
    }
}

// One block of channels, counted through all sources, at one depth tap.
OUTLINED void transform_block(const Layer *l, const Batch *batch, const Operand *o, int block, int tap,
                              const Scratch *scratch) {
    const int pitch = input_pitch(l, batch), groups = CEIL_DIV(batch->tiles, GROUP);
    const Source *s = l->sources;
    global vec *to = scratch->inputs;
    global Live *live = scratch->live;
    ROLLED for (; block >= blocks_of(s->shape); s++, o++) {
        const int chunks = CEIL_DIV(blocks_of(s->shape), l->chunk);
        to += chunks * chunk_pitch(l, s, pitch), live += chunks * groups, block -= blocks_of(s->shape);
    }
    const int chunk = block / l->chunk, blocks = MIN(l->chunk, blocks_of(s->shape) - chunk * l->chunk);
    const int within = ring_place(l, batch, tap) * blocks + block % l->chunk, up = s->upsampled;
    to += chunk * chunk_pitch(l, s, pitch), live += chunk * groups;
    const int phase = l->phases == INPUT_PHASES ? s - l->sources : 0;
    Bits seen[MAX_BATCH / GROUP];
    ROLLED for (int group = 0; group < groups; group++) seen[group] = 0;
    ROLLED for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        const uint group = (uint)run->tile / GROUP, in_group = (uint)run->tile % GROUP;
        const int at = skips_zeros(l) ? (group * blocks + within) * GROUP + in_group : within * pitch + run->tile;
        const Sheet sheet = {block, run->sample, slice_at(l, run, tap),
                             (run->y >> up) * s->stride_y + l->down[phase / 2].origin,
                             (run->x >> up) * s->stride_x + l->along[phase % 2].origin,
                             (run->height >> up) + 2, (run->count * run->width >> up) + 2, RUN_PITCH * LANES, LANES};
        transform_run(s, o, &sheet, run, scratch, to + at, slot_pitch(l, s, pitch), slots_along(l, s), seen + group);
    }
    if (skips_zeros(l)) list_live(seen, groups, within, live);
}

// The depth taps from `first_tap` to `stop_tap`. Workers that share the batch start on different blocks.
INLINE void transform_batch(const Layer *l, const Batch *batch, const Operand *operands, int first_tap, int stop_tap,
                            const Scratch *scratch, const Queue *queue) {
    volatile global uint *states = scratch->states;
    const int blocks = input_blocks(l), first = states ? blocks * queue->worker / queue->workers : 0;
    ROLLED for (int i = 0; i < (states ? 2 : 1) * blocks; i++) {
        const int block = (first + i) % blocks;
        if (states && !take_piece(queue, states + block, i >= blocks)) continue;
        ROLLED for (int tap = first_tap; tap < stop_tap; tap++) transform_block(l, batch, operands, block, tap, scratch);
        if (states) finish_piece(queue, states + block);
    }
}
