// 3×3 convolution by Winograd's F(4×4) in one launch, for layers of many pixels and few channels, where the
// points would cost more to store than to multiply.
//
// A work-group computes 4×4 tiles, or 16×16 pixels, of GROUP_OUTPUTS outputs. For each block of 8 inputs it
// stages the pixels in local memory, spreads them into points there, and multiplies those into registers.
// 36 points do not divide evenly among 128 or 256 work-items. So each item has one of the first 32 points as
// its own, for all 16 tiles and a few outputs, and also takes a small share of the 4 spare points.
//
// weights: [slab of GROUP_OUTPUTS][input], each being [ITEM_QUADS][32 points][POINT_ITEMS] float4 and then
// [ITEM_QUADS][4 points][2 * POINT_ITEMS] float2; 8 more inputs at the end are loaded but never used.
// The inputs are in the order of Progress, in so many `blocks`. The upsampled ones come first.
// head: [class][bias, then SLAB weights] of a 1×1 convolution, whose planar fp32 output replaces `out`.
#include "portable/winograd.cl"

// Outputs of a work-group: 32, or 16 with one quad for each work-item.
#ifndef GROUP_OUTPUTS
#define GROUP_OUTPUTS 32
#endif
// Quads of outputs that a work-item sums: 1 or 2. Each takes 72 registers.
#ifndef ITEM_QUADS
#define ITEM_QUADS 2
#endif
// How many inputs ahead of their use the weights are loaded: 1, 2, 4 or 8.
#ifndef AHEAD
#define AHEAD 2
#endif

#define POINT_ITEMS (GROUP_OUTPUTS / 4 / ITEM_QUADS)  // work-items that share a point
#define ITEMS (32 * POINT_ITEMS)
// A transform has a task for each tile and channel. Where there are twice as many work-items, two share each
// task, and take half of its rows each.
#define SPREAD_TASKS (16 * LANES)
#define SPREAD_SHARES (ITEMS / SPREAD_TASKS)
#define COLLECT_TASKS (4 * GROUP_OUTPUTS)
#define COLLECT_SHARES (ITEMS / COLLECT_TASKS)
#define INPUT_WEIGHTS (POINTS * GROUP_OUTPUTS / 4)  // float4 for each input channel
#if TILE != 4 || (ITEMS != 128 && ITEMS != 256) || LANES % AHEAD
#error "TILE must be 4, a group 128 or 256 work-items, and AHEAD must divide 8"
#endif

// Local memory, in floats. The odd strides and the skew keep neighbouring work-items on different banks.
#define SIDE 18  // of the staged pixels: [row][column][8]
#define PIXEL_AT(y, x) (((y) * SIDE + (x) + (y) / 4) * LANES)
#define LOAD_ROWS (3 * SPREAD_SHARES)  // that the group loads at once, a quad for each work-item
#define PIXEL_LOADS (SIDE / LOAD_ROWS)
#define POINT_STRIDE 132  // points: [slot][tile column][input][tile row]
#define PRODUCT_STRIDE (4 * GROUP_OUTPUTS + 16)  // products of one row of tiles: [slot][tile column][output]
#define HEAD_STRIDE (GROUP_OUTPUTS + 1)  // finished outputs of that row, for the head: [4×16 pixels][output]

typedef struct { float4 own[ITEM_QUADS]; float2 spare[ITEM_QUADS]; } Weights;
typedef struct { float4 own[16][ITEM_QUADS]; float2 spare[4][ITEM_QUADS]; } Sums;
// What a work-item multiplies: a point and a quad, and a spare point, column of tiles and pair of outputs.
typedef struct { uint slot, quad, spare_slot, spare_column, spare_pair; } Assignment;

INLINE Assignment assignment_of(uint item) {
    const uint spare_items = 2 * POINT_ITEMS;
    const Assignment mine = {item / POINT_ITEMS, item % POINT_ITEMS, 32 + item / spare_items % 4,
                        item / spare_items / 4, item % spare_items};
    return mine;
}

// Brings the group's pixels in a block at a time, through registers, so that they travel during the arithmetic.
// The pixels are kept as numbers, with -1 for padding, which takes fewer registers.
typedef struct {
    Operand source;
    const global char *plane;
    uint quad;
    int at[PIXEL_LOADS];
    RawQuad next[PIXEL_LOADS];
} Reader;

INLINE void open_operand(Reader *r, Operand source, int image, Place corner, uint block, uint item) {
    const int row = item / (2 * SIDE), x = corner.x - 1 + (int)(item / 2 % SIDE);
    r->source = source, r->quad = 2 * block + item % 2, r->plane = plane_of(source, r->quad);
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
        const Pixel pixel = pixel_at(source.extent, image, corner.y - 1 + row + i * LOAD_ROWS, x);
        r->at[i] = pixel.real & (row < LOAD_ROWS) ? (int)pixel.index : -1;
    }
}

INLINE void fetch(Reader *r) {
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
        const Pixel pixel = {r->at[i], r->at[i] >= 0};
        r->next[i] = read_quad(r->plane, pixel);
    }
    r->plane += (size_t)r->source.extent.pixels * (2 * sizeof(RawQuad));
}

INLINE void stage(const Reader *r, local float4 *pixels, uint sample, uint item) {
    if (item >= 2 * SIDE * LOAD_ROWS) return;
    const Prologue prologue = prologue_at(r->source.prologue, r->source.extent.channels, sample, 4 * r->quad, false);
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
        const uint skew = (item / (2 * SIDE) + i * LOAD_ROWS) / 4 * 2;  // as in PIXEL_AT
        (pixels + item + skew)[i * 2 * SIDE * LOAD_ROWS] = prepared(widen(r->next[i]), prologue, r->at[i] >= 0);
    }
}

// In an upsampled tile, rows and columns 2 and 4 repeat those before them.
INLINE int distinct(int i, const bool upsampled) { return upsampled && (i == 2 || i == 4) ? i - 1 : i; }

// Spreads one tile of one input, and stores one share of its rows of points. The compiler drops the rest.
INLINE void spread_rows(const local float *pixels, local float *points, const int share, const bool upsampled) {
    float tile[POINTS];
    UNROLL for (int y = 0; y < SPAN; y++)
        UNROLL for (int x = 0; x < SPAN; x++)
            tile[y * SPAN + x] = pixels[PIXEL_AT(distinct(y, upsampled), distinct(x, upsampled))];
    spread_tile(tile);
    UNROLL for (int y = 0; y < SPAN; y++)
        UNROLL for (int x = 0; x < SPAN; x++)
            if (y * SPREAD_SHARES / SPAN == share && !(upsampled && slot_of(y, x) >= LIVE_POINTS))
                points[slot_of(y, x) * POINT_STRIDE] = tile[y * SPAN + x];
}

// Where a work-item's next weights are.
typedef struct { const global float4 *own; const global float2 *spare; } Cursor;

INLINE Cursor cursor_at(const global float4 *weights, uint item) {
    const Cursor at = {weights + item, (const global float2 *)(weights + 8 * GROUP_OUTPUTS) + item % (8 * POINT_ITEMS)};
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
INLINE void multiply_block(Sums *sums, const local float4 *points, Assignment mine, Weights *queue, Cursor *cursor,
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
INLINE void store_products(Sums *sums, local float *products, Assignment mine) {
    local float4 *own = (local float4 *)(products + mine.slot * PRODUCT_STRIDE) + mine.quad;
    local float2 *spare =
        (local float2 *)(products + mine.spare_slot * PRODUCT_STRIDE + mine.spare_column * GROUP_OUTPUTS) +
        mine.spare_pair;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        UNROLL for (int column = 0; column < 4; column++)
            own[column * (GROUP_OUTPUTS / 4) + q * POINT_ITEMS] = sums->own[column][q];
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
        UNROLL for (int i = 0; i < GROUP_OUTPUTS; i++) sum += finished[i] * w[1 + i];
        logits[index_of(to, c, p.image, y, x)] = sum;
    }
}

kernel GROUP_OF(ITEMS) void winograd_fused(int first_group, OPERAND_ARGUMENTS, const global float4 *restrict weights,
                                           int blocks, int upsampled_blocks, Grid grid,
                                           const global float *restrict head, int classes,
                                           global float *restrict logits, EPILOGUE_ARGUMENTS) {
    local float4 pixel_quads[PIXEL_AT(SIDE - 1, SIDE) / 4], point_quads[POINTS * MAX(POINT_STRIDE, PRODUCT_STRIDE) / 4];
    local float *pixels = (local float *)pixel_quads, *points = (local float *)point_quads;
    const Depth depth = DEPTH;
    const uint item = own_item(), group = first_group + get_group_id(0);
    // Groups count slabs of outputs first, so that those which read the same pixels run together.
    const uint slabs = CEIL_DIV(to.channels, GROUP_OUTPUTS), cell = group / slabs, slab = group % slabs;
    const Place corner = cell_of(grid, to.batch, cell, 16, 16);
    const uint sample = (uint)corner.image / depth.outputs;
    const uint start = first_block(grouping, extent_0, slab * GROUP_OUTPUTS);

    weights += (size_t)slab * blocks * LANES * INPUT_WEIGHTS;
    Progress progress = {0, 0, 0};
    Reader reader;
    open_operand(&reader, OPERAND(0), image_at(depth, corner.image, 0), corner, start, item);
    fetch(&reader);
    Sums sums;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++)
        UNROLL for (int i = 0; i < 16; i++) sums.own[i][q] = 0.0f, sums.spare[i / 4][q] = 0.0f;

    const Assignment mine = assignment_of(item);
    const uint spread_share = SPREAD_SHARES == 1 ? 0 : item / SPREAD_TASKS;
    const uint lane = item % LANES, tile_row = item / LANES % 4, tile_column = item % SPREAD_TASKS / 32;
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
        stage(&reader, pixel_quads, sample, item);
        // Loads arrive in order: the next pixels set out now, so that the weights do not wait behind them.
        if (block + 1 < blocks) {
            reader.quad += 2;
            const int pieces = grouping.blocks ? grouping.blocks : CEIL_DIV(reader.source.extent.channels, LANES);
            if (advance(&progress, pieces, depth))
                open_operand(&reader, OPERAND(progress.operand), image_at(depth, corner.image, progress.tap), corner,
                             start, item);
            fetch(&reader);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int share = 0; share < SPREAD_SHARES; share++) {
            if (spread_share == share && upsampled) spread_rows(tile, tile_points, share, true);
            if (spread_share == share && !upsampled) spread_rows(tile, tile_points, share, false);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (!upsampled) multiply_block(&sums, point_quads, mine, queue, &cursor, false);
        else if (mine.slot < LIVE_POINTS) multiply_block(&sums, point_quads, mine, queue, &cursor, true);
    } while (++block < blocks);
    barrier(CLK_LOCAL_MEM_FENCE);

    // The products of a tile lie with 36 work-items. They meet in local memory, a row of tiles at a time.
    const Epilogue e = EPILOGUE;
    const uint task = item % COLLECT_TASKS;
    const int channel = slab * GROUP_OUTPUTS + task % GROUP_OUTPUTS, left = 4 * (task / GROUP_OUTPUTS);
    const Terms channel_terms = terms_at(e, sample, MIN(channel, 4 * quads_of(to) - 1), true);
    Tally tally = NO_TALLY;
    ROLLED for (int row = 0; row < 4; row++) {
        const Place strip = {0, corner.image, corner.y + 4 * row, corner.x};
        const int first_half = COLLECT_SHARES == 2 ? item / COLLECT_TASKS : 0;
        float4 residuals[2 / COLLECT_SHARES][2];
        UNROLL for (int i = 0; i < 2 / COLLECT_SHARES; i++) {
            const Place p = {0, strip.image, strip.y + 2 * (first_half + i), strip.x + left};
            read_residual(e, channel, p, residuals[i]);
        }
        store_products(&sums, points, mine);
        barrier(CLK_LOCAL_MEM_FENCE);

        UNROLL for (int i = 0; i < 2 / COLLECT_SHARES; i++) {
            const int lower = first_half + i;
            const Place p = {0, strip.image, strip.y + 2 * lower, strip.x + left};
            float4 rows[2];
            if (lower) collect_rows(points + task, rows, 1);
            else collect_rows(points + task, rows, 0);
            write_rows(e, channel_terms, channel, p, rows, residuals[i], &tally);
            local float *finished = pixels + (2 * lower * 16 + left) * HEAD_STRIDE + task % GROUP_OUTPUTS;
            UNROLL for (int j = 0; j < 8; j++)
                if (classes) finished[(j / 4 * 16 + j % 4) * HEAD_STRIDE] = component(rows[j / 4], j % 4);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (classes) write_head(pixels, head, classes, logits, to, strip, item);
    }
#if SCALED
    point_quads[item] = as_partial(tally);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (partials && item < GROUP_OUTPUTS)
        write_partial(e, sample, channel, cell % parts,
                      merged_partials(point_quads + item, ITEMS / GROUP_OUTPUTS, GROUP_OUTPUTS));
#endif
}
