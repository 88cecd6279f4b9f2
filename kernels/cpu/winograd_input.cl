// Step 1 of winograd.cl: from pixels to transformed inputs. A run is transformed down its columns, which
// neighbouring tiles share, and then along the rows.
#include "cpu/winograd_batch.cl"

typedef vec Column[MAX_SPAN];
typedef WIDE(int) Bits;

INLINE void transform_line(const vec *d, vec *r, const int up, const int size) {
    if (up) transform_upsampled(d, r, size);
    else transform_input(d, r, size);
}

// Rows outside the source's window count as zero, and columns outside it are left. Returns the OR of all the pixels.
INLINE Bits transform_columns(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                              Column *columns, const int up, const int size) {
    const int top = (run->y >> up) - s->pad_top, left = (run->x >> up) - s->pad_left, span = (size >> up) + 2;
    const long count = (run->count * run->width >> up) + 2;
    const long start = MAX(s->window.left - left, 0), stop = MIN(s->window.right - left, count);
    const global vec *rows[MAX_SPAN];
    REPEAT(i, MAX_SPAN, span) {
        const int y = top + i;
        rows[i] = y >= s->window.top && y < s->window.bottom ? plane + (long)y * s->shape.width + left : zeros;
    }
    Bits seen = 0;
    ROLLED for (long x = start; x < stop; x++) {
        vec d[MAX_SPAN];
        REPEAT(i, MAX_SPAN, span) d[i] = rows[i][x], seen |= WIDE(as_int)(d[i]);
        transform_line(d, columns[x], up, size);
    }
    return seen;
}

INLINE void clear_outside(const Source *s, const Run *run, Column *columns) {
    const int left = (run->x >> s->upsampled) - s->pad_left, count = (run->count * run->width >> s->upsampled) + 2;
    if (left >= s->window.left && left + count <= s->window.right) return;
    ROLLED for (int x = 0; x < count; x++)
        if (left + x < s->window.left || left + x >= s->window.right)
            UNROLL for (int i = 0; i < MAX_SPAN; i++) columns[x][i] = 0.0f;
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

OUTLINED void transform_run(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                            global vec *to, long stride, int side, Bits *seen) {
    Column columns[MAX_RUN * MAX_SIZE + 2];
    clear_outside(s, run, columns);
    if (s->upsampled) {
        *seen |= WITH_SIZE(run->height, transform_columns, plane, s, run, zeros, columns, 1);
        WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 1);
    } else {
        *seen |= WITH_SIZE(run->height, transform_columns, plane, s, run, zeros, columns, 0);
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

// One block of channels, counted through both sources.
OUTLINED void transform_block(const Layer *l, const Batch *batch, const global vec *const *tensors, int block,
                              const Scratch *scratch) {
    const int pitch = input_pitch(l, batch), groups = CEIL_DIV(batch->tiles, GROUP);
    const Source *s = l->sources;
    global vec *to = scratch->inputs;
    global Live *live = scratch->live;
    if (block >= blocks_of(s->shape)) {
        const int chunks = CEIL_DIV(blocks_of(s->shape), l->chunk);
        to += chunks * chunk_pitch(l, s, pitch), live += chunks * groups;
        block -= blocks_of(s->shape), s++, tensors++;
    }
    const int chunk = block / l->chunk, within = block % l->chunk;
    const int blocks = MIN(l->chunk, blocks_of(s->shape) - chunk * l->chunk);
    to += chunk * chunk_pitch(l, s, pitch), live += chunk * groups;
    Bits seen[MAX_BATCH / GROUP];
    ROLLED for (int group = 0; group < groups; group++) seen[group] = 0;
    ROLLED for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        const uint group = (uint)run->tile / GROUP, in_group = (uint)run->tile % GROUP;
        const int at = skips_zeros(l) ? (group * blocks + within) * GROUP + in_group : within * pitch + run->tile;
        transform_run(*tensors + index_of(s->shape, block, run->image, 0, 0), s, run, scratch->zeros, to + at,
                      slot_pitch(l, s, pitch), slots_along(l, s), seen + group);
    }
    if (skips_zeros(l)) list_live(seen, groups, within, live);
}

// Workers that share the batch start on different blocks.
INLINE void transform_batch(const Layer *l, const Batch *batch, const global vec *const *tensors, const Scratch *scratch,
                            const Queue *queue) {
    volatile global uint *states = scratch->states;
    const int blocks = input_blocks(l), first = states ? blocks * queue->worker / queue->workers : 0;
    ROLLED for (int i = 0; i < (states ? 2 : 1) * blocks; i++) {
        const int block = (first + i) % blocks;
        if (states && !take_piece(queue, states + block, i >= blocks)) continue;
        transform_block(l, batch, tensors, block, scratch);
        if (states) finish_piece(queue, states + block);
    }
}
