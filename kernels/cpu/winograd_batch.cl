// What the steps of winograd.cl share: the layer, and a batch of its tiles.
#include "cpu/epilogue.cl"
#include "cpu/tile.cl"
#include "cpu/winograd_transforms.cl"

#define MAX_BATCH 96  // as on the host
#define GAP 2         // vectors between the points of an array, which spread them over the cache's sets

typedef struct { Shape shape; Window window; int upsampled, chunk; } Source;  // the chunk counts blocks

typedef struct {
    Source sources[2];  // one that is not upsampled comes first; the second may have no channels
    Region output;      // the window starts on even positions
    int batches, raw, rescale, head_channels;
    int inputs_at, weights_at, pixels_at, scratch_size;  // a worker's scratch, in vectors; products come first
} Layer;

// Tiles that lie side by side in the image and in one register tile, which has `height` rows from `first` on.
typedef struct { int image, y, x, count, tile, first, height; } Run;
typedef struct {
    int groups, heights[MAX_BATCH];  // its register tiles
    int rows;                        // of them all, unused ones included
    int run_count;
    Run runs[MAX_BATCH];
} Batch;

// Past the last batch it finds an empty one.
OUTLINED void find_batch(const Layer *l, int index, Batch *batch) {
    const Window w = l->output.window;
    const int across = CEIL_DIV(w.right - w.left, TILE), down = CEIL_DIV(w.bottom - w.top, TILE);
    const int total = l->output.shape.batch * down * across;
    // Batches are whole register tiles, and as equal as that allows.
    const long units = CEIL_DIV(total, ROWS);
    const int start = units * index / l->batches * ROWS;
    const int tiles = MIN((int)(units * (index + 1) / l->batches * ROWS), total) - start;
    int image = start / across / down, row = start / across % down, column = start % across, runs = 0, first = 0;
    batch->groups = 0;
    for (int height; first < tiles; first += height) {
        height = l->raw && !first ? FEWEST_ROWS : next_height(tiles - first);  // leaves registers for the weights
        batch->heights[batch->groups++] = height;
        for (int tile = first, stop = MIN(first + height, tiles); tile < stop;) {
            const int count = MIN(stop - tile, across - column);
            const Run run = {image, w.top + row * TILE, w.left + column * TILE, count, tile, first, height};
            batch->runs[runs++] = run;
            tile += count, column += count;
            if (column == across) column = 0, row++;
            if (row == down) row = 0, image++;
        }
    }
    batch->rows = first, batch->run_count = runs;
}

// Rows of tensors, to be brought into the cache while the products keep the processor busy.
#define MAX_FETCHES 256
typedef struct { const global char *start, *stop; } Fetch;
typedef struct { int count; Fetch rows[MAX_FETCHES]; } Fetches;

// Adds what a batch's tiles cover in a range of blocks, with a `margin`. A prefetch may point outside the tensor.
OUTLINED void list_fetches(Fetches *list, const global vec *tensor, const Shape *shape, const Batch *batch,
                           int first_block, int stop_block, int halved, int margin) {
    const int step = TILE >> halved;
    int count = list->count;
    ROLLED for (int block = first_block; block < stop_block; block++)
        ROLLED for (const Run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
            const global vec *row = tensor + index_of(*shape, block, run->image, 0, 0);
            row += (long)((run->y >> halved) - margin) * shape->width + (run->x >> halved) - margin;
            ROLLED for (int y = 0; y < step + 2 * margin && count < MAX_FETCHES; y++, row += shape->width) {
                const Fetch fetch = {(const global char *)row, (const global char *)(row + run->count * step + 2 * margin)};
                list->rows[count++] = fetch;
            }
        }
    list->count = count;
}
