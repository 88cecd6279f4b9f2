// Winograd's F(TILE×TILE, 3×3). An input tile of SPAN×SPAN pixels is spread into as many points. Each point is
// multiplied by its own matrix of weights, and the products are collected into TILE×TILE outputs.
#include "portable/epilogue.cl"
#include "portable/operands.cl"

// Outputs along a tile's side. 4 takes a quarter of the direct multiplications, with 4 times the weights;
// 2 takes 4/9, with 16/9 times the weights.
#ifndef TILE
#define TILE 4
#endif
#if TILE != 2 && TILE != 4
#error "TILE must be 2 or 4"
#endif

#define SPAN (TILE + 2)
#define POINTS (SPAN * SPAN)

// In an upsampled tile the points of row 2 and of column 2 are zero. The others are live, and are stored first.
#define LIVE_POINTS ((SPAN - 1) * (SPAN - 1))
INLINE int slot_of(int row, int column) {
    const int live_row = row - (row > 2), live_column = column - (column > 2);
    if (row == 2) return LIVE_POINTS + column;
    return column == 2 ? LIVE_POINTS + SPAN + live_row : live_row * (SPAN - 1) + live_column;
}

// The input transform along one axis, in place on values `gap` apart, for the points 0, 1, -1, (2, -2) and infinity.
INLINE void spread(float *d, int gap) {
#if TILE == 4
    const float d1 = d[gap], d2 = d[2 * gap], d3 = d[3 * gap], d4 = d[4 * gap];
    const float even_1 = d4 - 4 * d2, odd_1 = d3 - 4 * d1, even_2 = d4 - d2, odd_2 = d3 - d1;
    d[0] = 4 * (d[0] - d2) + even_2;
    d[gap] = even_1 + odd_1, d[2 * gap] = even_1 - odd_1;
    d[3 * gap] = even_2 + 2 * odd_2, d[4 * gap] = even_2 - 2 * odd_2;
    d[5 * gap] = d[5 * gap] - d3 - 4 * odd_2;
#else
    const float d1 = d[gap], d2 = d[2 * gap];
    d[0] -= d2, d[gap] = d1 + d2, d[2 * gap] = d2 - d1, d[3 * gap] -= d1;
#endif
}

INLINE void spread_tile(float *tile) {
    UNROLL for (int column = 0; column < SPAN; column++) spread(tile + column, SPAN);
    UNROLL for (int row = 0; row < SPAN; row++) spread(tile + row * SPAN, 1);
}

// The output transform along one axis. With TILE 2 the last two values are zero.
INLINE float4 collect(const float *m, int gap) {
    const float even_1 = m[gap] + m[2 * gap], odd_1 = m[gap] - m[2 * gap];
#if TILE == 4
    const float even_2 = m[3 * gap] + m[4 * gap], odd_2 = m[3 * gap] - m[4 * gap];
    return (float4)(m[0] + even_1 + even_2, odd_1 + 2 * odd_2, even_1 + 4 * even_2, odd_1 + 8 * odd_2 + m[5 * gap]);
#else
    return (float4)(m[0] + even_1, odd_1 + m[3 * gap], 0.0f, 0.0f);
#endif
}

// One row of outputs, from the results of `collect` down each column of points.
INLINE float4 collect_row(const float4 *columns, int row) {
    float m[SPAN];
    UNROLL for (int i = 0; i < SPAN; i++) m[i] = component(columns[i], row);
    return collect(m, 1);
}

// The residual for two rows of a tile in one channel, whose corner is `p`. Past an edge it repeats the last pixel.
// Kernels read it early, so that it travels while they collect.
INLINE void read_residual(Epilogue e, int channel, Place p, float4 *rows) {
    rows[0] = rows[1] = 0.0f;
    if (!e.residual) return;
    const global stored *plane = e.residual + value_index(e.to, MIN(channel, 4 * quads_of(e.to) - 1), 0);
    UNROLL for (int row = 0; row < 2; row++) {
        const uint start = (p.image * e.to.height + MIN(p.y + row, e.to.height - 1)) * e.to.width;
        float r[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        UNROLL for (int i = 0; i < TILE; i++)
            r[i] = load_value(plane, (size_t)(start + MIN(p.x + i, e.to.width - 1)) * LANES);
        rows[row] = (float4)(r[0], r[1], r[2], r[3]);
    }
}

// The epilogue for those rows, in place. `e.out` may be null.
INLINE void write_rows(Epilogue e, Terms t, int channel, Place p, float4 *rows, const float4 *residual, Tally *tally) {
    if (channel >= 4 * quads_of(e.to) || p.y >= e.to.height || p.x >= e.to.width) return;
    const size_t corner = value_index(e.to, channel, index_of(e.to, 0, p.image, p.y, p.x));
    const int columns = e.to.width - p.x;
    UNROLL for (int row = 0; row < 2; row++) {
        if (p.y + row >= e.to.height) break;
        const size_t at = corner + row * e.to.width * LANES;
        if (e.residual) rows[row] += prepared(residual[row], t.residual, true);
        rows[row] = finish(e.activation, t, rows[row]);
        UNROLL for (int i = 0; i < TILE; i++)
            if (e.out && i < columns) store_value(e.out + at, i * LANES, component(rows[row], i));
        UNROLL for (int i = 0; i < TILE * SCALED; i++)
            if (i < columns) add_values(tally, 1.0f, component(rows[row], i));
    }
    if (e.pooled) {
        const Shape small = halved(e.to);
        const size_t at = value_index(small, channel, index_of(small, 0, p.image, p.y / 2, p.x / 2));
        const float4 tall = larger_quad(rows[0], rows[1]), best = larger_quad(tall.xzxz, tall.ywyw);
        store_value(e.pooled + at, 0, best.x);
        if (TILE == 4 && columns > 2) store_value(e.pooled + at, LANES, best.y);
    }
}
