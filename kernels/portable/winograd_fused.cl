// 3×3 convolution by Winograd's F(4×4) in one launch, for layers of many pixels and few channels, where the
// points would cost more to store than to multiply.
//
// A work-group computes 4×4 tiles, or 16×16 pixels, of one slab of outputs. For each block of 8 inputs it
// stages the pixels in local memory, spreads them into points there, and multiplies those into registers.
// 36 points do not divide evenly among 128 or 256 work-items. So each item has one of the first 32 points as
// its own, for all 16 tiles and a few outputs, and also takes a small share of the 4 spare points.
//
// weights: [slab][input], each being [ITEM_QUADS][32 points][POINT_ITEMS] float4 and then
// [ITEM_QUADS][4 points][2 * POINT_ITEMS] float2; 8 more inputs at the end are loaded but never used.
// An upsampled source comes before one that is not.
// head: [class][bias, then SLAB weights] of a 1×1 convolution, whose planar fp32 output replaces `out`.
#include "portable/winograd.cl"

// Quads of outputs that a work-item sums: 1 or 2. Each takes 72 registers.
#ifndef ITEM_QUADS
#define ITEM_QUADS 2
#endif
// How many inputs ahead of their use the weights are loaded: 1, 2, 4 or 8.
#ifndef AHEAD
#define AHEAD 2
#endif

#define POINT_ITEMS (SLAB / 4 / ITEM_QUADS)  // work-items that share a point
#define ITEMS (32 * POINT_ITEMS)
// Each transform is 128 jobs, of one tile in one channel. With 256 items, two teams take half of its rows each.
#define TEAMS (ITEMS / 128)
#define INPUT_WEIGHTS (POINTS * SLAB / 4)  // float4 for each input channel
#if TILE != 4 || (ITEMS != 128 && ITEMS != 256) || LANES % AHEAD
#error "TILE must be 4, ITEM_QUADS 1 or 2, and AHEAD must divide 8"
#endif

// Local memory, in floats. The odd strides and the skew keep neighbouring work-items on different banks.
#define SIDE 18  // of the staged pixels: [row][column][8]
#define PIXEL_AT(y, x) (((y) * SIDE + (x) + (y) / 4) * LANES)
#define LOAD_ROWS (3 * TEAMS)  // that the group loads at once, a quad for each work-item
#define PIXEL_LOADS (SIDE / LOAD_ROWS)
#define POINT_STRIDE 132  // points: [slot][tile column][input][tile row]
#define PRODUCT_STRIDE 144  // products of one row of tiles: [slot][tile column][SLAB outputs]
#define HEAD_STRIDE (SLAB + 1)  // finished outputs of that row, for the head: [4×16 pixels][SLAB]

typedef struct { float4 own[ITEM_QUADS]; float2 spare[ITEM_QUADS]; } Weights;
typedef struct { float4 own[16][ITEM_QUADS]; float2 spare[4][ITEM_QUADS]; } Sums;
// A work-item's share: a point and a quad, and a spare point, column of tiles and pair of outputs.
typedef struct { uint slot, quad, spare_slot, spare_column, spare_pair; } Share;

INLINE Share share_of(uint item) {
    const uint spare_items = 2 * POINT_ITEMS;
    const Share mine = {item / POINT_ITEMS, item % POINT_ITEMS, 32 + item / spare_items % 4,
                        item / spare_items / 4, item % spare_items};
    return mine;
}

// Brings the group's pixels in a block at a time, through registers, so that they travel during the arithmetic.
typedef struct { const global RawQuad *plane; int at[PIXEL_LOADS]; RawQuad next[PIXEL_LOADS]; } Reader;

INLINE void open_source(Reader *r, const global stored *data, Source s, Place corner, uint item) {
    const int row = item / (2 * SIDE), x = corner.x - 1 + (int)(item / 2 % SIDE);
    r->plane = (const global RawQuad *)data + item % 2;
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++)
        r->at[i] = pixel_at(s, corner.image, corner.y - 1 + row + i * LOAD_ROWS, row < LOAD_ROWS ? x : -1);
}

INLINE void fetch(Reader *r, Source s) {
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) r->next[i] = read_quad(r->plane, r->at[i]);
    r->plane += 2 * (size_t)s.pixels;
}

INLINE void stage(const Reader *r, local float4 *pixels, uint item) {
    if (item >= 2 * SIDE * LOAD_ROWS) return;
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
        const uint skew = (item / (2 * SIDE) + i * LOAD_ROWS) / 4 * 2;  // as in PIXEL_AT
        (pixels + item + skew)[i * 2 * SIDE * LOAD_ROWS] = widen(r->next[i]);
    }
}

// In an upsampled tile, rows and columns 2 and 4 repeat those before them.
INLINE int distinct(int i, const bool upsampled) { return upsampled && (i == 2 || i == 4) ? i - 1 : i; }

// Spreads one tile of one input, and stores this team's rows of points. The compiler drops the rest.
INLINE void spread_rows(const local float *pixels, local float *points, const int team, const bool upsampled) {
    float tile[POINTS];
    UNROLL for (int y = 0; y < SPAN; y++)
        UNROLL for (int x = 0; x < SPAN; x++)
            tile[y * SPAN + x] = pixels[PIXEL_AT(distinct(y, upsampled), distinct(x, upsampled))];
    spread_tile(tile);
    UNROLL for (int y = 0; y < SPAN; y++)
        UNROLL for (int x = 0; x < SPAN; x++)
            if (y * TEAMS / SPAN == team && !(upsampled && slot_of(y, x) >= LIVE_POINTS))
                points[slot_of(y, x) * POINT_STRIDE] = tile[y * SPAN + x];
}

// Where a work-item's next weights are.
typedef struct { const global float4 *own; const global float2 *spare; } Cursor;

INLINE Cursor cursor_at(const global float4 *weights, uint item) {
    const Cursor at = {weights + item, (const global float2 *)(weights + 8 * SLAB) + item % (8 * POINT_ITEMS)};
    return at;
}

INLINE Weights next_weights(Cursor *at, const bool upsampled) {
    Weights w;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        w.own[q] = at->own[q * ITEMS];
        w.spare[q] = upsampled ? (float2)0.0f : at->spare[q * 8 * POINT_ITEMS];
    }
    at->own += INPUT_WEIGHTS, at->spare += 2 * INPUT_WEIGHTS;
    return w;
}

// Adds the products of one input. The spare points of an upsampled one are all zero.
INLINE void multiply(Sums *sums, const local float4 *own, const local float4 *spare, Weights w, const bool upsampled) {
    UNROLL for (int column = 0; column < 4; column++) {
        const float4 x = own[column * LANES];
        UNROLL for (int row = 0; row < 4; row++)
            UNROLL for (int q = 0; q < ITEM_QUADS; q++) sums->own[4 * row + column][q] += w.own[q] * component(x, row);
    }
    if (upsampled) return;
    const float4 x = *spare;
    UNROLL for (int row = 0; row < 4; row++)
        UNROLL for (int q = 0; q < ITEM_QUADS; q++) sums->spare[row][q] += w.spare[q] * component(x, row);
}

// Adds a block of inputs. `queue` holds the first weights, and is left with those of the next block.
INLINE void multiply_block(Sums *sums, const local float4 *points, Share mine, Weights *queue, Cursor *cursor,
                           const bool upsampled) {
    const local float4 *own = points + mine.slot * (POINT_STRIDE / 4);
    const local float4 *spare = points + mine.spare_slot * (POINT_STRIDE / 4) + mine.spare_column * LANES;
    UNROLL for (int input = 0; input < LANES; input++) {
        multiply(sums, own + input, spare + input, queue[input % AHEAD], upsampled);
        queue[input % AHEAD] = next_weights(cursor, upsampled);
    }
}

// Stores the products of the first row of tiles, and moves the others up. A row chosen by a variable
// would take the sums out of registers.
INLINE void share_row(Sums *sums, local float *products, Share mine) {
    local float4 *own = (local float4 *)(products + mine.slot * PRODUCT_STRIDE) + mine.quad;
    local float2 *spare =
        (local float2 *)(products + mine.spare_slot * PRODUCT_STRIDE + mine.spare_column * SLAB) + mine.spare_pair;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        UNROLL for (int column = 0; column < 4; column++)
            own[column * (SLAB / 4) + q * POINT_ITEMS] = sums->own[column][q];
        spare[q * 2 * POINT_ITEMS] = sums->spare[0][q];
        UNROLL for (int i = 0; i < 12; i++) sums->own[i][q] = sums->own[i + 4][q];
        UNROLL for (int row = 0; row < 3; row++) sums->spare[row][q] = sums->spare[row + 1][q];
    }
}

// The upper (0) or lower (1) two rows of one tile's outputs in one channel.
INLINE void collect_rows(const local float *products, float4 *rows, const int lower) {
    float m[POINTS];
    float4 columns[SPAN];
    UNROLL for (int i = 0; i < POINTS; i++) m[i] = products[slot_of(i / SPAN, i % SPAN) * PRODUCT_STRIDE];
    UNROLL for (int x = 0; x < SPAN; x++) columns[x] = collect(m + x, SPAN);
    UNROLL for (int row = 0; row < 2; row++) rows[row] = collect_row(columns, 2 * lower + row);
}

// The head, for the 4×16 finished pixels whose corner is `p`.
INLINE void write_head(const local float *finished, const global float *head, int classes, global float *logits,
                       Shape to, Place p, uint item) {
    const int pixel = item % 64, y = p.y + pixel / 16, x = p.x + pixel % 16;
    if (!inside(to, y, x)) return;
    finished += pixel * HEAD_STRIDE;
    ROLLED for (int c = item / 64; c < classes; c += ITEMS / 64) {
        const global float *w = head + c * (1 + SLAB);
        float sum = w[0];
        UNROLL for (int i = 0; i < SLAB; i++) sum += finished[i] * w[1 + i];
        logits[index_of(to, c, p.image, y, x)] = sum;
    }
}

kernel GROUP_OF(ITEMS) void winograd_fused(int first_group, SOURCE_ARGUMENTS, const global float4 *restrict weights,
                                           Grid grid, const global float *restrict head, int classes,
                                           global float *restrict logits, EPILOGUE_ARGUMENTS) {
    local float4 pixel_quads[PIXEL_AT(SIDE - 1, SIDE) / 4], point_quads[POINTS * PRODUCT_STRIDE / 4];
    local float *pixels = (local float *)pixel_quads, *points = (local float *)point_quads;
    const uint item = own_item(), job = item % 128, team = TEAMS == 1 ? 0 : item / 128;
    const Place corner = cell_of(grid, to.batch, first_group + get_group_id(0), 16, 16);
    const int first_blocks = CEIL_DIV(first.channels, LANES), blocks = first_blocks + CEIL_DIV(second.channels, LANES);
    const int upsampled_blocks = second.upsampled ? blocks : first.upsampled * first_blocks;

    weights += (size_t)corner.block * blocks * LANES * INPUT_WEIGHTS;
    Reader reader;
    open_source(&reader, first_data, first, corner, item);
    fetch(&reader, first);
    Sums sums;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++)
        UNROLL for (int i = 0; i < 16; i++) sums.own[i][q] = 0.0f, sums.spare[i / 4][q] = 0.0f;

    const Share mine = share_of(item);
    const uint lane = job % LANES, tile_row = job / LANES % 4, tile_column = job / 32;
    const local float *tile = pixels + PIXEL_AT(4 * tile_row, 4 * tile_column) + lane;
    local float *tile_points = points + (tile_column * LANES + lane) * 4 + tile_row;
    Cursor cursor;
    Weights queue[AHEAD];

    // A loop with barriers must be seen to run at least once. If there is a way round it, PoCL 5 and 6 give
    // every work-item the last one's value of a sum.
    int block = 0;
    ROLLED do {
        const bool upsampled = block < upsampled_blocks;
        if (block == 0 || block == upsampled_blocks) {  // upsampled blocks leave gaps in the queue
            cursor = cursor_at(weights + block * LANES * INPUT_WEIGHTS, item);
            UNROLL for (int i = 0; i < AHEAD; i++) queue[i] = next_weights(&cursor, false);
        }
        stage(&reader, pixel_quads, item);
        // Loads arrive in order: the next pixels set out now, so that the weights do not wait behind them.
        if (block + 1 == first_blocks && block + 1 < blocks) open_source(&reader, second_data, second, corner, item);
        if (block + 1 < blocks) fetch(&reader, either(block + 1 < first_blocks, first, second));
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int t = 0; t < TEAMS; t++) {
            if (team == t && upsampled) spread_rows(tile, tile_points, t, true);
            if (team == t && !upsampled) spread_rows(tile, tile_points, t, false);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (!upsampled) multiply_block(&sums, point_quads, mine, queue, &cursor, false);
        else if (mine.slot < LIVE_POINTS) multiply_block(&sums, point_quads, mine, queue, &cursor, true);
    } while (++block < blocks);
    barrier(CLK_LOCAL_MEM_FENCE);

    // The products of a tile lie with 36 work-items. They meet in local memory, a row of tiles at a time.
    const Epilogue e = EPILOGUE;
    const int channel = corner.block * SLAB + job % SLAB, left = 4 * (job / SLAB);
    const Terms channel_terms = terms_of_channel(e, MIN(channel, 4 * quads_of(to) - 1));
    ROLLED for (int row = 0; row < 4; row++) {
        share_row(&sums, points, mine);
        barrier(CLK_LOCAL_MEM_FENCE);

        const Place strip = {0, corner.image, corner.y + 4 * row, corner.x};
        UNROLL for (int i = 0; i < 2 / TEAMS; i++) {
            const int lower = TEAMS == 2 ? team : i;
            const Place p = {0, strip.image, strip.y + 2 * lower, strip.x + left};
            float4 rows[2];
            if (lower) collect_rows(points + job, rows, 1);
            else collect_rows(points + job, rows, 0);
            write_rows(e, channel_terms, channel, p, rows);
            local float *finished = pixels + (2 * lower * 16 + left) * HEAD_STRIDE + job % SLAB;
            UNROLL for (int j = 0; j < 8; j++)
                if (classes) finished[(j / 4 * 16 + j % 4) * HEAD_STRIDE] = component(rows[j / 4], j % 4);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (classes) write_head(pixels, head, classes, logits, to, strip, item);
    }
}
