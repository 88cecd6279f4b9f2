// 3×3 convolution by Winograd's F(4×4) in one launch, for layers of many pixels and few channels, where the
// points would cost more to store than to multiply.
//
// A work-group computes 4×4 tiles, or 16×16 pixels, of GROUP_OUTPUTS channels. For each block of 8 inputs it
// stages the pixels in local memory, spreads them into points there, and multiplies those into registers.
// 36 points do not divide among a power of two of work-items. So each item takes one of the first 32, for all
// 16 tiles and a few outputs, and an eighth as much again of the 4 spare points.
//
// weights: [slice of GROUP_OUTPUTS][input], each being [ITEM_QUADS][32 points][POINT_ITEMS] float4 and then
// [ITEM_QUADS][4 points][2 * POINT_ITEMS] float2. An upsampled source comes before one that is not.
// head: [class][bias, then SLAB weights] of a 1×1 convolution, whose planar fp32 output replaces `out`.
#include "gpu/portable/winograd.cl"

// Output channels of a work-group: 32 or 64. More of them share each input transform.
#ifndef GROUP_OUTPUTS
#define GROUP_OUTPUTS 32
#endif
// Quads of outputs that a work-item sums: 1 or 2. Each takes 72 registers.
#ifndef ITEM_QUADS
#define ITEM_QUADS 1
#endif
// How many inputs ahead of their use the weights are loaded: 1 to 8.
#ifndef AHEAD
#define AHEAD 2
#endif

#define POINT_ITEMS (GROUP_OUTPUTS / 4 / ITEM_QUADS)  // work-items that share a point
#define ITEMS (32 * POINT_ITEMS)
#define TEAMS (ITEMS / 128)  // a transform is 128 jobs; two teams take half of each job's rows
#define INPUT_WEIGHTS (POINTS * GROUP_OUTPUTS / 4)  // float4 for each input channel
#if TILE != 4 || (ITEMS != 128 && ITEMS != 256)
#error "A work-group must have 128 or 256 items, and tiles of 4"
#endif

// Local memory, in floats. The odd strides and the skew keep neighbouring work-items on different banks.
#define SIDE 18  // of the staged pixels: [row][column][8]
#define PIXEL_AT(y, x) (((y) * SIDE + (x) + (y) / 4) * LANES)
#define PIXEL_LOADS CEIL_DIV(2 * SIDE * SIDE, ITEMS)
#define POINT_STRIDE 132  // points: [slot][tile column][input][tile row]
#define PRODUCT_STRIDE 144  // products of one row of tiles: [slot][tile column][SLAB outputs]
#define HEAD_STRIDE (SLAB + 1)  // finished outputs of that row, for the head: [4×16 pixels][SLAB]

typedef struct { float4 own[ITEM_QUADS]; float2 spare[ITEM_QUADS]; } Weights;
typedef struct { float4 own[16][ITEM_QUADS]; float2 spare[4][ITEM_QUADS]; } Sums;
// A work-item's share: a point and a quad, and a spare point, column of tiles and pair of outputs.
typedef struct { uint slot, quad, spare_slot, spare_column, spare_pair; } Share;

INLINE void locate_pixels(int *pixels, Source s, Place corner, uint item) {
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
        const uint at = (item + i * ITEMS) / 2;
        const int pixel = pixel_at(s, corner.image, corner.y - 1 + (int)(at / SIDE), corner.x - 1 + (int)(at % SIDE));
        pixels[i] = at < SIDE * SIDE ? pixel : -1;
    }
}

// Spreads one tile of one input, and stores this team's rows of points. The compiler drops the rest.
INLINE void spread_rows(const local float *pixels, local float *points, const int team, const bool upsampled) {
    float tile[POINTS];
    UNROLL for (int y = 0; y < SPAN; y++)
        UNROLL for (int x = 0; x < SPAN; x++)
            tile[y * SPAN + x] = upsampled ? pixels[PIXEL_AT(y ? (y - 1) | 1 : 0, x ? (x - 1) | 1 : 0)] : pixels[PIXEL_AT(y, x)];
    spread_tile(tile);
    UNROLL for (int y = 0; y < SPAN; y++)
        UNROLL for (int x = 0; x < SPAN; x++)
            if (y * TEAMS / SPAN == team && !(upsampled && slot_of(y, x) >= LIVE_POINTS))
                points[slot_of(y, x) * POINT_STRIDE] = tile[y * SPAN + x];
}

INLINE Weights load_weights(const global float4 *own, const global float2 *spare, int input, bool upsampled) {
    Weights w;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        w.own[q] = own[input * INPUT_WEIGHTS + q * ITEMS];
        w.spare[q] = upsampled ? (float2)0.0f : spare[2 * input * INPUT_WEIGHTS + q * 8 * POINT_ITEMS];
    }
    return w;
}

// Adds the products of a block of inputs. `queue` holds the first weights, loaded before the barrier.
INLINE void multiply(Sums *sums, const local float4 *points, Share mine, Weights *queue, const global float4 *own,
                     const global float2 *spare, const bool upsampled) {
    UNROLL for (int input = 0; input < LANES; input++) {
        const Weights w = queue[input % AHEAD];
        if (input + AHEAD < LANES) queue[input % AHEAD] = load_weights(own, spare, input + AHEAD, upsampled);
        UNROLL for (int column = 0; column < 4; column++) {
            const float4 x = points[mine.slot * (POINT_STRIDE / 4) + column * LANES + input];
            UNROLL for (int row = 0; row < 4; row++)
                UNROLL for (int q = 0; q < ITEM_QUADS; q++) sums->own[4 * row + column][q] += w.own[q] * component(x, row);
        }
        if (upsampled) continue;
        const float4 x = points[mine.spare_slot * (POINT_STRIDE / 4) + mine.spare_column * LANES + input];
        UNROLL for (int row = 0; row < 4; row++)
            UNROLL for (int q = 0; q < ITEM_QUADS; q++) sums->spare[row][q] += w.spare[q] * component(x, row);
    }
}

// Stores the products of one row of tiles and one slab of outputs.
INLINE void share_products(const Sums *sums, local float *products, Share mine, const int row, const int slab) {
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        if (4 * q * POINT_ITEMS / SLAB != slab) continue;
        local float *start = products + 4 * q * POINT_ITEMS % SLAB;
        UNROLL for (int column = 0; column < 4; column++)
            ((local float4 *)(start + mine.slot * PRODUCT_STRIDE + column * SLAB))[mine.quad] = sums->own[4 * row + column][q];
        ((local float2 *)(start + mine.spare_slot * PRODUCT_STRIDE + mine.spare_column * SLAB))[mine.spare_pair] = sums->spare[row][q];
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
    for (int c = item / 64; c < classes; c += ITEMS / 64) {
        const global float *w = head + c * (1 + SLAB);
        float sum = w[0];
        UNROLL for (int i = 0; i < SLAB; i++) sum += finished[pixel * HEAD_STRIDE + i] * w[1 + i];
        logits[index_of(to, c, p.image, y, x)] = sum;
    }
}

kernel GROUP_OF(ITEMS) void winograd_fused(int first_group, SOURCE_ARGUMENTS, const global float4 *restrict weights,
                                           Grid grid, const global float *restrict head, int classes,
                                           global float *restrict logits, EPILOGUE_ARGUMENTS) {
    local float4 pixel_quads[PIXEL_AT(SIDE - 1, SIDE) / 4], point_quads[POINTS * PRODUCT_STRIDE / 4];
    local float *pixels = (local float *)pixel_quads, *points = (local float *)point_quads;
    const uint item = get_local_id(0), job = item % 128, team = item / 128;
    const Share mine = {item / POINT_ITEMS, item % POINT_ITEMS, 32 + item / (2 * POINT_ITEMS) % 4,
                        item / (8 * POINT_ITEMS), item % (2 * POINT_ITEMS)};
    const Place corner = cell_of(grid, to.batch, first_group + get_group_id(0), 16, 16);
    const int first_blocks = CEIL_DIV(first.channels, LANES), blocks = first_blocks + CEIL_DIV(second.channels, LANES);
    const int upsampled_blocks = second.upsampled ? blocks : first.upsampled * first_blocks;

    weights += (size_t)corner.block * blocks * LANES * INPUT_WEIGHTS;
    const global float4 *own = weights + item;
    const global float2 *spare = (const global float2 *)(weights + 8 * GROUP_OUTPUTS) + item % (8 * POINT_ITEMS);
    Sums sums;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++)
        UNROLL for (int i = 0; i < 16; i++) sums.own[i][q] = 0.0f, sums.spare[i / 4][q] = 0.0f;

    int at[PIXEL_LOADS];
    RawQuad next[PIXEL_LOADS];
    const global RawQuad *plane = (const global RawQuad *)first_data + item % 2;
    locate_pixels(at, first, corner, item);
    UNROLL for (int i = 0; i < PIXEL_LOADS; i++) next[i] = read_quad(plane, at[i]);

    ROLLED for (int block = 0; block < blocks; block++) {
        const bool upsampled = block < upsampled_blocks;
        UNROLL for (int i = 0; i < PIXEL_LOADS; i++) {
            const uint quad = item + i * ITEMS;  // PIXEL_AT skews each fourth row by two quads
            if (quad < 2 * SIDE * SIDE) pixel_quads[quad + quad / (8 * SIDE) * 2] = widen(next[i]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        const uint input = job % LANES, tile_row = job / LANES % 4, tile_column = job / 32;
        const local float *tile = pixels + PIXEL_AT(4 * tile_row, 4 * tile_column) + input;
        local float *tile_points = points + (tile_column * LANES + input) * 4 + tile_row;
        UNROLL for (int t = 0; t < TEAMS; t++) {
            if (team == t && upsampled) spread_rows(tile, tile_points, t, true);
            if (team == t && !upsampled) spread_rows(tile, tile_points, t, false);
        }
        Weights queue[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) queue[i] = load_weights(own, spare, i, false);
        barrier(CLK_LOCAL_MEM_FENCE);

        // The next block's pixels travel while this one is multiplied.
        plane += 2 * (size_t)(block < first_blocks ? first.pixels : second.pixels);
        if (block + 1 < blocks) {
            if (block + 1 == first_blocks) {
                plane = (const global RawQuad *)second_data + item % 2;
                locate_pixels(at, second, corner, item);
            }
            UNROLL for (int i = 0; i < PIXEL_LOADS; i++) next[i] = read_quad(plane, at[i]);
        }
        if (!upsampled) multiply(&sums, point_quads, mine, queue, own, spare, false);
        else if (mine.slot < LIVE_POINTS) multiply(&sums, point_quads, mine, queue, own, spare, true);
        own += LANES * INPUT_WEIGHTS, spare += 2 * LANES * INPUT_WEIGHTS;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // The products of a tile lie with 36 work-items. They meet in local memory, a part at a time.
    const Epilogue e = EPILOGUE;
    ROLLED for (int part = 0; part < 4 * GROUP_OUTPUTS / SLAB; part++) {
        UNROLL for (int i = 0; i < 4 * GROUP_OUTPUTS / SLAB; i++)
            if (i == part) share_products(&sums, points, mine, i % 4, i / 4);
        barrier(CLK_LOCAL_MEM_FENCE);

        const int channel = corner.block * GROUP_OUTPUTS + part / 4 * SLAB + job % SLAB, left = 4 * (job / SLAB);
        const Place strip = {0, corner.image, corner.y + part % 4 * 4, corner.x};
        UNROLL for (int i = 0; i < 2 / TEAMS; i++) {
            const int lower = TEAMS == 2 ? team : i;
            const Place p = {0, strip.image, strip.y + 2 * lower, strip.x + left};
            float4 rows[2];
            if (lower) collect_rows(points + job, rows, 1);
            else collect_rows(points + job, rows, 0);
            write_rows(e, channel, p, rows);
            if (GROUP_OUTPUTS == SLAB && classes)
                UNROLL for (int j = 0; j < 8; j++)
                    pixels[((2 * lower + j / 4) * 16 + left + j % 4) * HEAD_STRIDE + channel] = component(rows[j / 4], j % 4);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (GROUP_OUTPUTS == SLAB && classes) write_head(pixels, head, classes, logits, to, strip, item);
    }
}
