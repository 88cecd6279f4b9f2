// Step 1 of winograd.cl: from pixels to transformed inputs.
#include "cpu/winograd_batch.cl"

// One block of one run: down the columns, which neighbouring tiles share, and then along the rows.
// Whatever lies outside the source's window counts as zero. `stride` is from one point to the next.
INLINE void transform_run(const global vec *plane, const Source *s, const Run *run, const global vec *zeros,
                          global vec *to, long stride, const int up) {
    const int step = TILE >> up, top = (run->y >> up) - 1, left = (run->x >> up) - 1, width = run->count * step + 2;
    const int start = MAX(s->window.left - left, 0), stop = MIN(s->window.right - left, width);
    const global vec *rows[SPAN];
    REPEAT(y, SPAN, step + 2) {
        const bool real = top + y >= s->window.top && top + y < s->window.bottom;
        rows[y] = real ? plane + (long)(top + y) * s->shape.width + left : zeros;
    }
    vec columns[ROWS * TILE + 2][SPAN], d[SPAN], r[SPAN];
    ROLLED for (long x = 0; x < width; x++) {
        if (x >= start && x < stop) {
            UNROLL for (int y = 0; y < SPAN; y++) d[y] = rows[(y + up) >> up][x];
            transform_input(d, r);
            REPEAT(i, SPAN, SPAN - up) columns[x][i] = r[i];
        } else {
            REPEAT(i, SPAN, SPAN - up) columns[x][i] = 0.0f;
        }
    }
    ROLLED for (int i = 0; i < SPAN - up; i++, to += (SPAN - up) * stride)
        ROLLED for (long t = 0; t < run->count; t++) {
            UNROLL for (int x = 0; x < SPAN; x++) d[x] = columns[t * step + ((x + up) >> up)][i];
            transform_input(d, r);
            REPEAT(j, SPAN, SPAN - up) to[j * stride + t] = r[j];
        }
}

// Returns the end of what it wrote.
OUTLINED global vec *transform_source(const global vec *in, const Source *s, const Batch *batch,
                                    const global vec *zeros, global vec *to) {
    const int side = SPAN - s->upsampled;
    for (int done = 0; done < blocks_of(s->shape); done += s->chunk) {
        const int blocks = MIN(s->chunk, blocks_of(s->shape) - done), stride = blocks * batch->rows + GAP;
        for (int block = 0; block < blocks; block++)
            for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
                const global vec *plane = in + index_of(s->shape, done + block, run->image, 0, 0);
                global vec *first = to + run->first * blocks + block * run->height + run->tile - run->first;
                if (s->upsampled) transform_run(plane, s, run, zeros, first, stride, 1);
                else transform_run(plane, s, run, zeros, first, stride, 0);
            }
        to += side * side * stride;
    }
    return to;
}
