// A tiled matrix product, for kernels that supply the rows. A row is a pixel or a tile, with all its inputs.
// A work-group computes GROUP_ROWS rows of GROUP_OUTPUTS outputs. It multiplies a chunk of inputs from local
// memory while the next is on its way into registers. weights: [slab][input][SLAB].
#include "portable/quads.cl"

// Rows of a work-group.
#ifndef GROUP_ROWS
#define GROUP_ROWS 64
#endif
// Outputs of a work-group: whole slabs.
#ifndef GROUP_OUTPUTS
#define GROUP_OUTPUTS 64
#endif
// Rows that a work-item sums.
#ifndef ITEM_ROWS
#define ITEM_ROWS 8
#endif
// Quads of outputs that a work-item sums.
#ifndef ITEM_QUADS
#define ITEM_QUADS 1
#endif
// Quads of inputs in a chunk: 2, 4 or 8.
#ifndef CHUNK_QUADS
#define CHUNK_QUADS 4
#endif
// Chunks in local memory: 1, or 2 to save a barrier.
#ifndef BUFFERS
#define BUFFERS 1
#endif

#define ITEMS_DOWN (GROUP_ROWS / ITEM_ROWS)
#define ITEMS_ACROSS (GROUP_OUTPUTS / 4 / ITEM_QUADS)
#define ITEMS (ITEMS_DOWN * ITEMS_ACROSS)
#define ROW_LOADS CEIL_DIV(GROUP_ROWS * CHUNK_QUADS, ITEMS)
#define CHUNK_WEIGHTS (CHUNK_QUADS * GROUP_OUTPUTS)  // in float4
#define SLAB_WEIGHTS (CHUNK_QUADS * SLAB)            // the same, for one slab
#define WEIGHT_LOADS (CHUNK_WEIGHTS / ITEMS)
#define ROW_STRIDE (GROUP_ROWS + 8 / CHUNK_QUADS)  // spreads the stores over the banks
#if GROUP_ROWS % (2 * ITEM_ROWS) || GROUP_OUTPUTS % SLAB || CHUNK_WEIGHTS % ITEMS || ITEMS % CHUNK_QUADS
#error "The work-items must divide the group's rows and a chunk's weights evenly"
#endif
#if ITEMS_DOWN < 4 || 4 * ITEMS > BUFFERS * CHUNK_QUADS * (GROUP_ROWS + GROUP_OUTPUTS)
#error "Statistics need four work-items for each quad, and room for all tallies in the chunks"
#endif

typedef struct { float4 rows[CHUNK_QUADS * ROW_STRIDE], weights[CHUNK_WEIGHTS]; } Chunk;
typedef struct { float4 at[ITEM_ROWS][ITEM_QUADS]; } Sums;

// What a work-item sums. Each 4 neighbours form a square, so that they share their reads of local memory.
INLINE uint summed_row(uint item, int i) { return i * ITEMS_DOWN + item / (2 * ITEMS_ACROSS) * 2 + item % 2; }
INLINE uint summed_quad(uint item, int i) { return i * ITEMS_ACROSS + item / 2 % ITEMS_ACROSS; }
// What it loads: always the same quad of a chunk, for several rows.
INLINE uint loaded_row(uint item, int i) { return item / CHUNK_QUADS + i * (ITEMS / CHUNK_QUADS); }
INLINE uint loaded_quad(uint item) { return item % CHUNK_QUADS; }

INLINE void clear(Sums *sums) {
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        UNROLL for (int q = 0; q < ITEM_QUADS; q++) sums->at[i][q] = 0.0f;
}

// `weights` is the chunk's start in the group's first slab. A group that reaches past `last_slab` repeats it.
INLINE void load_weights(float4 *next, const global float4 *weights, uint slab_stride, uint last_slab, uint item) {
    UNROLL for (int i = 0; i < WEIGHT_LOADS; i++) {
        const uint at = item + i * ITEMS;
        next[i] = weights[MIN(at / SLAB_WEIGHTS, last_slab) * slab_stride + at % SLAB_WEIGHTS];
    }
}

// Puts the next chunk into local memory, and returns where it is. The whole group must call this.
INLINE local Chunk *stage(local Chunk *chunks, uint number, const float4 *rows, const float4 *weights, uint item) {
    local Chunk *chunk = chunks + number % BUFFERS;
    if (BUFFERS == 1) barrier(CLK_LOCAL_MEM_FENCE);
    local float4 *first_row = chunk->rows + loaded_quad(item) * ROW_STRIDE + loaded_row(item, 0);
    UNROLL for (int i = 0; i < ROW_LOADS; i++)
        if (GROUP_ROWS * CHUNK_QUADS % ITEMS == 0 || loaded_row(item, i) < GROUP_ROWS)
            first_row[i * (ITEMS / CHUNK_QUADS)] = rows[i];
    UNROLL for (int i = 0; i < WEIGHT_LOADS; i++) {
        const uint at = item + i * ITEMS, input = at % SLAB_WEIGHTS / (SLAB / 4);
        chunk->weights[input * (GROUP_OUTPUTS / 4) + at / SLAB_WEIGHTS * (SLAB / 4) + at % (SLAB / 4)] = weights[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return chunk;
}

INLINE void multiply(Sums *sums, const local Chunk *chunk, uint item) {
    // With every offset a constant, the addresses take two registers.
    const local float4 *rows = chunk->rows + summed_row(item, 0), *weights = chunk->weights + summed_quad(item, 0);
    UNROLL for (int quad = 0; quad < CHUNK_QUADS; quad++) {
        float4 x[ITEM_ROWS];
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) x[i] = rows[quad * ROW_STRIDE + i * ITEMS_DOWN];
        UNROLL for (int lane = 0; lane < 4; lane++)
            UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
                const float4 w = weights[(4 * quad + lane) * (GROUP_OUTPUTS / 4) + q * ITEMS_ACROSS];
                UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums->at[i][q] += w * component(x[i], lane);
            }
    }
}
