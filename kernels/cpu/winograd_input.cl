// Step 1 of winograd.cl: from pixels to transformed inputs. A run is transformed down its columns, which
// neighbouring tiles share, and then along the rows.
#include "cpu/winograd_batch.cl"

typedef vec Column[MAX_SPAN];

// Whatever lies outside the source's window counts as zero.
INLINE void transform_columns(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                              Column *columns, const int size) {
    const int up = s->upsampled, top = (run->y >> up) - s->pad_top, left = (run->x >> up) - s->pad_left;
    const long count = (run->count * run->width >> up) + 2, start = s->window.left - left, stop = s->window.right - left;
    const global vec *rows[MAX_SPAN];
    REPEAT(i, MAX_SPAN, size + 2) {
        const int y = top + ((i + up) >> up);
        rows[i] = y >= s->window.top && y < s->window.bottom ? plane + (long)y * s->shape.width + left : zeros;
    }
    ROLLED for (long x = 0; x < count; x++) {
        vec d[MAX_SPAN];
        if (x >= start && x < stop) {
            REPEAT(i, MAX_SPAN, size + 2) d[i] = rows[i][x];
            transform_input(d, columns[x], size);
        } else {
            REPEAT(i, MAX_SPAN, size + 2) columns[x][i] = 0.0f;
        }
    }
}

// `stride` is from one point to the next, and `side` of them make a row.
INLINE void transform_rows(const Column *columns, const Run *run, global vec *to, long stride, int side, const int up,
                           const int size) {
    const long count = run->count;
    ROLLED for (int i = up; i < run->height + 2; i++, to += side * stride)
        ROLLED for (long t = 0; t < count; t++) {
            vec d[MAX_SPAN], r[MAX_SPAN];
            REPEAT(x, MAX_SPAN, size + 2) d[x] = columns[t * (size >> up) + ((x + up) >> up)][i];
            transform_input(d, r, size);
            REPEAT(j, MAX_SPAN, size + 2) if (j >= up) to[(j - up) * stride + t] = r[j];
        }
}

OUTLINED void transform_run(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                            global vec *to, long stride, int side) {
    Column columns[MAX_RUN * MAX_SIZE + 2];
    WITH_SIZE(run->height, transform_columns, plane, s, run, zeros, columns);
    if (s->upsampled) WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 1);
    else WITH_SIZE(run->width, transform_rows, columns, run, to, stride, side, 0);
}

// Returns the end of what it wrote.
INLINE global vec *transform_source(const Layer *l, const global vec *in, const Source *s, const Batch *batch,
                                    const global vec *zeros, global vec *to) {
    const int side = l->size + 2 - s->upsampled, pitch = input_pitch(batch);
    ROLLED for (int done = 0; done < blocks_of(s->shape); done += l->chunk) {
        const int blocks = MIN(l->chunk, blocks_of(s->shape) - done), stride = blocks * pitch + GAP;
        ROLLED for (int block = 0; block < blocks; block++)
            ROLLED for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++)
                transform_run(in + index_of(s->shape, done + block, run->image, 0, 0), s, run, zeros,
                              to + block * pitch + run->tile, stride, side);
        to += side * side * stride;
    }
    return to;
}
