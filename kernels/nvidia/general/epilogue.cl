// From a warp group's sums to memory: split-K partials, activation, scale and shift, pool, statistics.
//
// sums[4 * row + 2 * channel + column]: a thread has two columns of each row of the tile, and two channels. The host
// orders the weights so that those are neighbours, and each half of a warp has one plane of one phase: a slot.
//
// Few warps share a multiprocessor, so a branch is dear. Each step here runs through all of a tile's sums in place.
#include "nvidia/general/activations.cl"
#include "nvidia/general/statistics.cl"

#define SUMS (4 * MOST_ROWS)
#define ROW(row) (float4)(sums[4 * (row)], sums[4 * (row) + 1], sums[4 * (row) + 2], sums[4 * (row) + 3])
#define OF_CHANNEL(pair, i) ((i) & 2 ? (pair).y : (pair).x)

// Does this for each `row` of a tile that has `rows`. It must have no comma outside brackets.
#define EACH_ROW(body) \
    { \
        UNROLL for (int row = 0; row < 4; row++) { body; } \
        if (rows > 4) { \
            UNROLL for (int row = 4; row < 8; row++) { body; } \
            if (rows > 8) UNROLL for (int row = 8; row < MOST_ROWS; row++) { body; } \
        } \
    }
#define EACH_SUM(body) EACH_ROW(EACH(n, 4) { const int i = 4 * row + n; body; })

#define PARAMETERS(w) ((w)->context->parameters + (w)->id / 4 * 2)

INLINE void start_sums(const Worker *w, float *sums, bool with_bias) {
    const float2 bias = with_bias ? PARAMETERS(w)->xy : (float2)0.0f;
    EACH(i, SUMS) sums[i] = OF_CHANNEL(bias, i);
}

INLINE void swap_rows(const Worker *w, float *sums, const int rows) {
    local float4 *buffer = (local float4 *)(w->memory + LAYER(w)->ring.start);
    const bool lower = w->id >= WARP_GROUP;
    EACH(row, rows) {
        const float4 above = ROW(row), below = ROW(rows + row);
        buffer[row * CONSUMERS + (w->id ^ WARP_GROUP)] = lower ? above : below;
        EACH(i, 4) sums[4 * row + i] = lower ? below[i] : above[i];
    }
    sync_consumers();
    EACH(row, rows) {
        const float4 other = buffer[row * CONSUMERS + w->id];
        EACH(i, 4) sums[4 * row + i] += other[i];
    }
}

// After alternate stages, each warp group gets the other's sums of the `rows` that it finishes. The job has one tile,
// so the ring is idle.
INLINE void swap_halves(const Worker *w, float *sums, uint rows) {
    sync_consumers();
    if (rows == 4) swap_rows(w, sums, 4);
    else swap_rows(w, sums, 8);
}

// [split][row][thread]
INLINE global float4 *partials_of(const Worker *w, uint split, uint rows) {
    return (global float4 *)LAYOUT(w)->partials + (JOB(w)->partials + split * rows * CONSUMERS + w->id);
}

// Where several jobs share a tile, all but the last store their sums, and the last adds them in a fixed order.
INLINE void store_partials(const Worker *w, const float *sums, uint rows) {
    global float4 *to = partials_of(w, LAYER(w)->split, rows);
    EACH_ROW(to[row * CONSUMERS] = ROW(row));
}

// They come through the ring, which is idle by now, so that many are on their way at once.
INLINE void add_partials(const Worker *w, float *sums, uint rows) {
    const uint start = LAYER(w)->ring.start, size = rows * CONSUMERS;
    local uint4 *const buffer = w->memory + start + w->id;
    ulong from = (ulong)partials_of(w, 0, rows);
    ROLLED for (uint left = LAYER(w)->split; left;) {
        uint end = 0;
        ROLLED for (; left && start + end + size <= LOCAL_BYTES / 16; left--, end += size, from += 16 * size)
            EACH_ROW(copy_async(address_of(buffer + end + row * CONSUMERS), from + 16 * row * CONSUMERS));
        await_own_copies();
        ROLLED for (uint at = 0; at < end; at += size)
            EACH_ROW(const float4 other = as_float4(buffer[at + row * CONSUMERS]); EACH(i, 4) sums[4 * row + i] += other[i]);
    }
}

// The code of most activations is long, so the sums take turns at one copy of it.
INLINE void activate_sums(float *sums, uint rows, Activation activation) {
    if (activation.kind == SWISH) EACH_SUM(sums[i] = quick_swish(sums[i]))
    else if (activation.kind == CLIP) EACH_SUM(sums[i] = clipped(sums[i], activation.alpha, activation.beta))
    else if (activation.kind == HARD_SWISH) EACH_SUM(sums[i] *= clipped(activation.alpha * sums[i] + activation.beta, 0.0f, 1.0f))
    else ROLLED for (uint row = 0; row < rows; row += 2) {
        Plane x;
        EACH(n, MOST_ROWS / 2) EACH(i, 8) x.at[i] = n == 0 || row == 2 * n ? sums[8 * n + i] : x.at[i];
        x.all = activated(x.all, activation);
        EACH(n, MOST_ROWS / 2) EACH(i, 8) sums[8 * n + i] = row == 2 * n ? x.at[i] : sums[8 * n + i];
    }
}

// The pixels of the output that a thread has.
typedef struct {
    uint plane, y, x;
    int rows_left, columns_left;  // from there to the edges, in pixels
    int row_step, column_step;
} Corner;

INLINE void store_sums(const Worker *w, const float *sums, uint rows, Corner c, const bool rectifies) {
    const local Layer *layer = LAYER(w);
    const uint row_bytes = c.row_step * layer->width * PIXEL_BYTES, column_bytes = c.column_step * PIXEL_BYTES;
    ulong to = layer->output + w->id / 4 % 4 * (PIXEL_BYTES / 4)
        + ((ulong)c.plane * layer->pixels + ((JOB(w)->image * layer->height + c.y) * layer->width + c.x)) * PIXEL_BYTES;
#if HALF  // Two threads swap, so that each has four channels of one column.
    const uint odd = w->id & 4;
    const int rows_left = c.columns_left > (odd ? c.column_step : 0) ? c.rows_left : 0;
    to += odd ? column_bytes - 4 : 0;
    EACH_ROW(
        const float4 v = ROW(row);
        const uint left = rectifies ? to_rectified_halves(v.x, v.z) : to_halves(v.x, v.z);
        const uint right = rectifies ? to_rectified_halves(v.y, v.w) : to_halves(v.y, v.w);
        const uint other = swap_lanes(odd ? left : right, 4);
        store_pair_if(row * c.row_step < rows_left, to + (ulong)row_bytes * row, odd ? other : left, odd ? right : other));
#else
    const int rows_left[2] = {c.columns_left > 0 ? c.rows_left : 0, c.columns_left > c.column_step ? c.rows_left : 0};
    EACH_ROW(EACH(i, 2)
        store_pair_if(row * c.row_step < rows_left[i], to + i * column_bytes + (ulong)row_bytes * row,
                      as_uint(sums[4 * row + i]), as_uint(sums[4 * row + i + 2])));
#endif
}

// The layer has one phase; or two `phases` of rows, which are the halves of each warp. Those then swap, so that the
// first pools the tile's even rows, and the second its odd ones.
INLINE void store_pooled(const Worker *w, const float *sums, uint rows, Corner c, bool rectifies, const int phases) {
    const local Layer *layer = LAYER(w);
    const bool odd = phases == 2 && w->id & 16;
    const uint width = layer->width / 2, pixel = ((JOB(w)->image * layer->height + c.y) / 2 + odd) * width + c.x / 2;
    const ulong first = layer->pooled + w->id / 4 % 4 * (PIXEL_BYTES / 4)
        + ((ulong)c.plane * (layer->pixels / 4) + pixel) * PIXEL_BYTES;
    const int rows_left = c.columns_left > 0 ? c.rows_left - 2 * odd : 0;
    EACH_ROW(if (row % 2 == 0) {
        float best[2];
        EACH(i, 2) {
            const float *s = sums + 4 * row + 2 * i;
            const float upper = max_or_nan(s[0], s[1]);
            const float lower = max_or_nan(s[4], s[5]);
            const float other = phases == 2 ? as_float(swap_lanes(as_uint(odd ? upper : lower), 16)) : lower;
            best[i] = max_or_nan(odd ? lower : upper, other);
        }
        const ulong to = first + (ulong)width * (phases * row / 2 * PIXEL_BYTES);
        const bool real = phases * row < rows_left;
        if (HALF) store_word_if(real, to, rectifies ? to_rectified_halves(best[0], best[1]) : to_halves(best[0], best[1]));
        else store_pair_if(real, to, as_uint(best[0]), as_uint(best[1]));
    });
}

INLINE float over_columns(float value) {
    value += as_float(swap_lanes(as_uint(value), 1));
    return value + as_float(swap_lanes(as_uint(value), 2));
}

// Adds the tile's part to this thread's total; see add_totals.
INLINE void sum_tile(const Worker *w, float *sums, uint rows, Corner c) {
    float2 pivot = 0.0f;  // in fp16 a large mean costs the stored values far more than it does these sums
    if (!HALF) EACH(i, 2) pivot[i] = as_float(from_lane(as_uint(sums[2 * i]), w->id & 28));
    float count = 2 * rows;
    if (any_lane(c.columns_left <= c.column_step || c.rows_left <= ((int)rows - 1) * c.row_step)) {
        const int rows_left[2] = {c.columns_left > 0 ? c.rows_left : 0, c.columns_left > c.column_step ? c.rows_left : 0};
        count = 0.0f;
        EACH_SUM(
            const bool real = row * c.row_step < rows_left[i % 2];
            sums[i] = real ? sums[i] : OF_CHANNEL(pivot, i);
            count += i & 2 ? 0.0f : real);
    }
    float sum[4] = {0.0f}, squares[4] = {0.0f};
    EACH_SUM(
        const float distance = sums[i] - OF_CHANNEL(pivot, i);
        sum[i % 4] += distance;
        squares[i % 4] += distance * distance);
    EACH(i, 2) sum[i] = over_columns(sum[2 * i] + sum[2 * i + 1]), squares[i] = over_columns(squares[2 * i] + squares[2 * i + 1]);
    const bool high = w->id & 2;
    ((local double *)(w->memory + TOTALS))[w->id] +=
        about_zero(high ? sum[1] : sum[0], high ? squares[1] : squares[0], OF_CHANNEL(pivot, w->id), HALF ? 1.0f : over_columns(count), w->id & 1);
}

INLINE void finish_tile(const Worker *w, float *sums, uint rows, int2 origin) {
    const local Layer *layer = LAYER(w);
    const uint id = w->id, second = id / WARP_GROUP, steps = warp_uniform(layer->steps);
    const Slot slot = LAYOUT(w)->slots[id / 16];
    Corner c = {
        .plane = JOB(w)->plane + slot.plane,
        .y = (origin.y + second * layer->second_y) * layer->phases_y + slot.y,
        .x = (origin.x + second * layer->second_x + id % 4 * 2) * layer->phases_x + slot.x,
        .row_step = layer->phases_y,
        .column_step = layer->phases_x,
    };
    c.rows_left = c.plane < layer->planes ? layer->height - c.y : 0, c.columns_left = layer->width - c.x;

    const bool rectifies = HALF && steps & RECTIFIES;
    if (rectifies) {
        // The conversion makes zero of minus infinity. But an input that is not finite spoils all channels of a pixel,
        // so it is enough for every second channel to turn that into a NaN.
        EACH_SUM(if (!(i & 2)) sums[i] += taint(sums[i]));
        store_sums(w, sums, rows, c, true);
    } else {
        if (steps & SLOPES) {
            const float2 slope = PARAMETERS(w)->zw;
            EACH_SUM(sums[i] = leaky(sums[i], OF_CHANNEL(slope, i)));
        }
        if (steps & ACTIVATES) activate_sums(sums, rows, activation_at(&layer->activation));
        if (steps & RESCALES) {
            const float4 scale_and_shift = PARAMETERS(w)[1];
            EACH_SUM(sums[i] = sums[i] * OF_CHANNEL(scale_and_shift.xy, i) + OF_CHANNEL(scale_and_shift.zw, i));
        }
        store_sums(w, sums, rows, c, false);
    }
    if (steps & POOLS) {
        if (warp_uniform(c.row_step) == 1) store_pooled(w, sums, rows, c, rectifies, 1);
        else store_pooled(w, sums, rows, c, rectifies, 2);
    }
    if (steps & SUMS_UP) sum_tile(w, sums, rows, c);
}
