// Step 1 of winograd.cl: from pixels to transformed inputs. A run is transformed down its columns, which
// neighbouring tiles share, and then along the rows.
#include "cpu/winograd_batch.cl"

typedef vec Column[MAX_SPAN];
typedef WIDE(int) Bits;

INLINE void transform_line(const vec *d, vec *r, const int up, const int size) {
    if (up) transform_upsampled(d, r, size);
    else transform_input(d, r, size);
}

// Whatever lies outside the source's window counts as zero. Returns the OR of all the pixels.
INLINE Bits transform_columns(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                              Column *columns, const int up, const int size) {
    const int top = (run->y >> up) - s->pad_top, left = (run->x >> up) - s->pad_left, span = (size >> up) + 2;
    const long count = (run->count * run->width >> up) + 2, start = s->window.left - left, stop = s->window.right - left;
    const global vec *rows[MAX_SPAN];
    REPEAT(i, MAX_SPAN, span) {
        const int y = top + i;
        rows[i] = y >= s->window.top && y < s->window.bottom ? plane + (long)y * s->shape.width + left : zeros;
    }
    Bits seen = 0;
    ROLLED for (long x = 0; x < count; x++) {
        vec d[MAX_SPAN];
        if (x >= start && x < stop) {
            REPEAT(i, MAX_SPAN, span) d[i] = rows[i][x], seen |= WIDE(as_int)(d[i]);
            transform_line(d, columns[x], up, size);
        } else {
            REPEAT(i, MAX_SPAN, span) columns[x][i] = 0.0f;
        }
    }
    return seen;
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
    if (s->upsampled) {
        *seen |= WITH_SIZE(run->height, transform_columns, plane, s, run, zeros, columns, 1);
        WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 1);
    } else {
        *seen |= WITH_SIZE(run->height, transform_columns, plane, s, run, zeros, columns, 0);
        WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 0);
    }
}

// Adds to each group's list those of a block's channels in which it has seen more than a zero's sign.
OUTLINED void list_live(const Bits *seen, int groups, int block, int pitch, global Live *live) {
    ROLLED for (int group = 0; group < groups; group++, live++) {
        long count = block ? live->count : 0;
        UNROLL for (int k = 0; k < LANES; k++) {
            live->inputs[count] = block * pitch * LANES + k;
            live->weights[count] = (block * LANES + k) * WIDE_VECTORS * LANES;
            count += ((const uint *)(seen + group))[k] << 1 != 0;
        }
        live->count = count;
    }
}

INLINE void transform_batch(const Layer *l, const Batch *batch, const global vec *const *tensors, const Scratch *scratch) {
    const int pitch = input_pitch(batch), groups = CEIL_DIV(batch->tiles, GROUP);
    global vec *to = scratch->inputs;
    global Live *live = scratch->live;
    ROLLED for (const Source *s = l->sources; s < l->sources + 2; s++, tensors++)
        ROLLED for (int done = 0; done < blocks_of(s->shape); done += l->chunk, live += groups) {
            const int blocks = MIN(l->chunk, blocks_of(s->shape) - done), stride = blocks * pitch + GAP;
            const int side = (l->size >> s->upsampled) + 2;
            ROLLED for (int block = 0; block < blocks; block++) {
                Bits seen[MAX_BATCH / GROUP];
                ROLLED for (int group = 0; group < groups; group++) seen[group] = 0;
                ROLLED for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
                    transform_run(*tensors + index_of(s->shape, done + block, run->image, 0, 0), s, run, scratch->zeros,
                                  to + block * pitch + run->tile, stride, side, seen + (uint)run->tile / GROUP);
                if (skips_zeros(l)) list_live(seen, groups, block, pitch, live);
            }
            to += side * side * stride;
        }
}
