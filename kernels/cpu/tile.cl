// The register tile of the matrix products: up to ROWS pixels, or Winograd tiles, by VECTORS vectors of outputs.
// Those VECTORS * LANES output channels are a "panel". The host defines ROWS, and two smaller heights,
// FEWER_ROWS and FEWEST_ROWS, that spare it computing rows that do not exist.
#include "cpu/tasks.cl"

#if FEWEST_ROWS > FEWER_ROWS || FEWER_ROWS > ROWS
#error "The register tile's heights are out of order"
#endif

// A layer of few outputs has panels of half the width, in a tile of only one height.
#define NARROW_VECTORS (VECTORS / 2)
#define NARROW_ROWS 12

// Channels from one prefetch to the next: 4, 2 or 1. A larger tile gets through more memory with each channel.
#define PREFETCH_EVERY (384 / (ROWS * VECTORS * LANES))

// The height of the next register tile, such that `left` rows are cut evenly. It may exceed `left`.
INLINE int next_height(int left) {
    if (left > ROWS * ROWS) return ROWS;
    const int tiles = CEIL_DIV(left, ROWS);
    return left > tiles * FEWER_ROWS ? ROWS : left > tiles * FEWEST_ROWS ? FEWER_ROWS : FEWEST_ROWS;
}

// Calls a function with its last argument, the height, as a constant, so that its sums stay in registers.
#define WITH_HEIGHT(height, function, ...)                      \
    (height == ROWS         ? function(__VA_ARGS__, ROWS)       \
     : height == FEWER_ROWS ? function(__VA_ARGS__, FEWER_ROWS) \
                            : function(__VA_ARGS__, FEWEST_ROWS))

#define EACH_SUM(t, v) REPEAT(t, NARROW_ROWS, height) REPEAT(v, VECTORS, vectors)
