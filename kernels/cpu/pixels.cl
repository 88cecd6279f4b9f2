// layers/import.cl and layers/export.cl for processors: the same arguments and results, but one work-item for
// each row of the tensor, whose layout has `lanes` lanes.
#include "activation.cl"
#include "cpu/compiler.cl"

#define HEADER 64  // RESULT_HEADER on the host

enum { UINT8, UINT16, FLOAT32 };

// Where a channel's row starts, in floats.
INLINE size_t row_start(Shape s, int lanes, int channel, int image, int y) {
    return index_of(s, channel / lanes, image, y, 0) * lanes + channel % lanes;
}

INLINE float pixel_value(const global uchar *pixels, int type, size_t at) {
    if (type == FLOAT32) return ((const global float *)pixels)[at];
    return type == UINT8 ? pixels[at] : ((const global ushort *)pixels)[at];
}

OUTLINED void import_row(const global uchar *pixels, int type, size_t first, long channels, int width, int left,
                         float scale, float shift, global float *out, long lanes, int out_width) {
    long x = 0;
    if (type == UINT8 && !left)  // the usual cases, with nothing to mirror
        ROLLED for (; x < MIN(width, out_width); x++) out[x * lanes] = pixels[first + x * channels] * scale + shift;
    if (type == FLOAT32 && !left)
        ROLLED for (; x < MIN(width, out_width); x++)
            out[x * lanes] = pixel_value(pixels, FLOAT32, first + x * channels) * scale + shift;
    ROLLED for (; x < out_width; x++)
        out[x * lanes] = pixel_value(pixels, type, first + mirror(x - left, width, 0) * channels) * scale + shift;
}

WORKER void import_pixels(const global uchar *pixels, int type, int height, int width, int top, int left,
                          const global float *scaling, global int *not_finite, global float *out, Shape to, int lanes) {
    const int image = get_global_id(0) / to.height, y = get_global_id(0) % to.height;
    if (not_finite && get_global_id(0) == 0) *not_finite = 0;
    const size_t first = ((size_t)image * height + mirror(y - top, height, 0)) * width * to.channels;
    if (to.channels % lanes) {  // the padding lanes
        global vec *last = (global vec *)out + index_of(to, to.channels / lanes, image, y, 0);
        ROLLED for (int x = 0; x < to.width; x++) last[x] = 0.0f;
    }
    ROLLED for (int c = 0; c < to.channels; c++) {
        const global float *scale = scaling + c / lanes * 2 * lanes + c % lanes;
        import_row(pixels, type, first + c, to.channels, width, left, scale[0], scale[lanes],
                   out + row_start(to, lanes, c, image, y), lanes, to.width);
    }
}

WORKER void clear_flag(global int *not_finite) { *not_finite = 0; }

// How a row becomes a part of the result.
typedef struct { long channels, lanes, plane; int sigmoid, mask; float threshold; } Export;

// Up to LANES neighbours, one in each lane. Returns NaN where any of them is not finite, else zero.
INLINE vec export_strip(const global float *in, const Export *e, global uchar *result, size_t at, const int count) {
    Lanes best = {(vec)-INFINITY}, best_class = {(vec)0.0f};
    vec check = 0.0f;
    ROLLED for (long c = 0, lane = 0; c < e->channels; c++) {
        Lanes value;
        if (e->lanes == 1 && count == LANES) value.all = *(const global loose_vec *)in;
        else UNROLL for (int i = 0; i < LANES; i++) value.lane[i] = in[MIN(i, count - 1) * e->lanes + lane];
        if (++lane == e->lanes) lane = 0, in += e->plane;
        check += taint(value.all);
        if (e->sigmoid) value.all = logistic(value.all);
        best_class.all = value.all > best.all ? (vec)c : best_class.all;
        best.all = value.all > best.all ? value.all : best.all;
        if (e->mask) continue;
        global float *to = (global float *)result + at * e->channels + c;
        if (e->channels == 1 && count == LANES) *(global loose_vec *)to = value.all;
        else REPEAT(i, LANES, count) to[i * e->channels] = value.lane[i];
    }
    if (e->channels == 1) best_class.all = best.all > e->threshold ? (vec)1.0f : (vec)0.0f;
    if (e->mask) REPEAT(i, LANES, count) result[at + i] = (int)best_class.lane[i];
    return check;
}

OUTLINED float export_row(const global float *in, const Export *how, int width, global uchar *result, size_t at) {
    const Export e = *how;
    vec check = 0.0f;
    long x = 0;
    ROLLED for (; x + LANES <= width; x += LANES) check += export_strip(in + x * e.lanes, &e, result, at + x, LANES);
    ROLLED for (; x < width; x++) check += export_strip(in + x * e.lanes, &e, result, at + x, 1);
    return sum_of_lanes(check);
}

WORKER void export_result(const global float *in, Shape from, Window window, int sigmoid, int mask, float threshold,
                          global uchar *result, int lanes) {
    const int image = get_global_id(0) / from.height, y = get_global_id(0) % from.height;
    if (y < window.top || y >= window.bottom) return;
    const Shape to = {from.batch, 1, window.bottom - window.top, window.right - window.left};
    const Export how = {from.channels, lanes, pixels_of(from) * lanes, sigmoid, mask, threshold};
    const float check = export_row(in + index_of(from, 0, image, y, window.left) * lanes, &how, to.width, result + HEADER,
                                   index_of(to, 0, image, y - window.top, 0));
    if (check != 0.0f) atomic_or((volatile global int *)result, 1);
}
