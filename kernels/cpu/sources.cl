// The tensors that a kernel reads, and how a part of one is copied into a worker's scratch: through its prologue, with
// zeros for padding and with any stride taken out. What follows then needs no bounds checks.
//
// A tensor of few channels may be planar: [channel][image][row][column] floats. Its "blocks" are single channels, and
// a vector of it holds neighbouring pixels.
#include "cpu/curves.cl"

#define MAX_SOURCES 6  // as on the host

typedef struct {
    Shape shape;
    Window window;  // what lies outside counts as padding
    int slices;     // images in a sample
    int planar, upsampled;
    int padded;  // the length of a row in `scaling` and `terms`
    int stride_z, stride_y, stride_x;
    Activation curve;  // of the prologue; a slope is among the terms
} Source;

// scaling: [sample][scale, shift][padded], and terms: [scale, shift, slope][padded]. Either may be null.
typedef struct { const global float *values, *scaling, *terms; } Operand;

typedef struct { vec scale, shift, slope; } Prologue;

// From a row with a number for each channel, those that go with the vectors of a block.
INLINE vec of_block(const global float *row, long block, int planar) {
    return planar ? (vec)row[block] : ((const global vec *)row)[block];
}

INLINE bool has_prologue(const Operand *o) { return o->scaling || o->terms; }

OUTLINED void find_prologue(const Source *s, const Operand *o, int block, int sample, Prologue *p) {
    p->scale = p->slope = 1.0f, p->shift = 0.0f;
    if (o->scaling) {
        const global float *rows = o->scaling + 2L * sample * s->padded;
        p->scale = of_block(rows, block, s->planar), p->shift = of_block(rows + s->padded, block, s->planar);
    }
    if (o->terms) {
        const vec scale = of_block(o->terms, block, s->planar);
        p->scale *= scale, p->shift = p->shift * scale + of_block(o->terms + s->padded, block, s->planar);
        if (!s->curve.kind) p->slope = of_block(o->terms + 2 * s->padded, block, s->planar);
    }
}

INLINE vec through(const Prologue *p, vec x) { return leaky(x * p->scale + p->shift, p->slope); }

// A sheet is so many rows and columns of one block and slice, from a first pixel on and by the source's strides.
// In its copy, `pitch` floats lie from row to row, and `step` from pixel to pixel.
typedef struct { int block, sample, z, y, x, rows, columns; long pitch, step; } Sheet;

// How many of the positions `first`, `first + stride`... are below a limit.
INLINE int count_below(int limit, int first, int stride, int most) {
    return MIN(CEIL_DIV((uint)MAX(limit - first, 0), (uint)stride), most);
}

// The sheet's rows and columns that are not padding.
INLINE Window real_part(const Source *s, const Sheet *sheet) {
    const Window w = s->window;
    const bool exists = (uint)sheet->z < s->slices && sheet->block * (s->planar ? 1 : LANES) < s->shape.channels;
    const Window real = {count_below(w.top, sheet->y, s->stride_y, sheet->rows),
                         count_below(w.left, sheet->x, s->stride_x, sheet->columns),
                         exists ? count_below(w.bottom, sheet->y, s->stride_y, sheet->rows) : 0,
                         count_below(w.right, sheet->x, s->stride_x, sheet->columns)};
    return real;
}

// Of its first pixel, which may lie outside the tensor.
INLINE long sheet_index(const Source *s, const Sheet *sheet) {
    return index_of(s->shape, sheet->block, sheet->sample * s->slices + sheet->z, sheet->y, sheet->x);
}

// Not for a planar source. With a curve the step is one vector.
OUTLINED void read_sheet(const Source *s, const Operand *o, const Sheet *sheet, global vec *to) {
    const Window real = real_part(s, sheet);
    const long stride = s->stride_x, step = sheet->step / LANES, columns = sheet->columns;
    const global vec *from = (const global vec *)o->values + sheet_index(s, sheet);
    const bool plain = !has_prologue(o);
    Prologue found;
    if (!plain && real.bottom) find_prologue(s, o, sheet->block, sheet->sample, &found);
    const Prologue p = found;
    ROLLED for (int row = 0; row < sheet->rows; row++, from += s->stride_y * s->shape.width, to += sheet->pitch / LANES) {
        long x = 0;
        if (row >= real.top && row < real.bottom) {
            ROLLED for (; x < real.left; x++) to[x * step] = 0.0f;
            if (plain) ROLLED for (; x < real.right; x++) to[x * step] = from[x * stride];
            else ROLLED for (; x < real.right; x++) to[x * step] = through(&p, from[x * stride]);
            if (s->curve.kind) curve_row(to + real.left, real.right - real.left, &s->curve);
        }
        ROLLED for (; x < columns; x++) to[x * step] = 0.0f;
    }
}

OUTLINED void copy_floats(global float *to, long step, const global float *from, long stride, long count) {
    long i = 0;
    if (step == 1 && stride == 1)
        ROLLED for (; i + LANES <= count; i += LANES) *(global loose_vec *)(to + i) = *(const global loose_vec *)(from + i);
    if (step == 1 && stride == 2)  // the last pair's second value must exist
        ROLLED for (; i + LANES < count; i += LANES) {
            const vec first = *(const global loose_vec *)(from + 2 * i);
            const vec second = *(const global loose_vec *)(from + 2 * i + LANES);
            *(global loose_vec *)(to + i) = (vec)(first.even, second.even);
        }
    ROLLED for (; i + 4 <= count; i += 4) UNROLL for (int k = 0; k < 4; k++) to[(i + k) * step] = from[(i + k) * stride];
    ROLLED for (; i < count; i++) to[i * step] = from[i * stride];
}

// The step is one float, and the pitch is whole vectors.
OUTLINED void read_planar_sheet(const Source *s, const Operand *o, const Sheet *sheet, global float *to) {
    const Window real = real_part(s, sheet);
    const long vectors = CEIL_DIV(sheet->columns, LANES);
    const global float *from = o->values + sheet_index(s, sheet) + real.left * s->stride_x;
    Prologue p;
    if (real.bottom) find_prologue(s, o, sheet->block, sheet->sample, &p);
    ROLLED for (int row = 0; row < sheet->rows; row++, from += s->stride_y * s->shape.width, to += sheet->pitch) {
        global vec *whole = (global vec *)to;
        ROLLED for (long i = 0; i < vectors; i++) whole[i] = 0.0f;
        if (row < real.top || row >= real.bottom) continue;
        copy_floats(to + real.left, 1, from, s->stride_x, real.right - real.left);
        if (!has_prologue(o)) continue;
        ROLLED for (long i = 0; i < vectors; i++) whole[i] = through(&p, whole[i]);
        if (s->curve.kind) curve_row(whole, vectors, &s->curve);
        ROLLED for (long x = 0; x < real.left; x++) to[x] = 0.0f;
        ROLLED for (long x = real.right; x < sheet->columns; x++) to[x] = 0.0f;
    }
}
