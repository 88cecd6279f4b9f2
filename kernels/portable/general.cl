// Any dense convolution, transposed or not, as a matrix product whose rows are gathered from the sources.
//
// The host lists the steps of the sum: each is one quad of a source, at one offset. A transposed convolution is
// an ordinary one for each phase, which is an output's position modulo the stride. Phase p owns the steps from
// bounds[p] to bounds[p + 1], in whole chunks. weights: [slab][step][4][SLAB].
//
// Where there are too few rows to fill the device, `splits` groups share each sum. They write to `partial`,
// [split] fp32 tensors, and `add_splits` ends the work.
#include "portable/product.cl"

// A row stands for position (y, x) of a rows × columns grid in each image. It reads round (y, x) * stride - (top,
// left), and writes to (y, x) * phases + its phase.
typedef struct { int rows, columns, stride_y, stride_x, top, left, phases_y, phases_x; } Geometry;

// Steps are (row offset, column offset, quad, source). Those that only fill a chunk have this source.
#define NO_SOURCE 2

kernel GROUP_OF(ITEMS) void conv_general(int first_group, SOURCE_ARGUMENTS, const global float4 *restrict weights,
                                         const global int4 *restrict steps, const global int *restrict bounds,
                                         Geometry g, int splits, global float4 *restrict partial, EPILOGUE_ARGUMENTS) {
    local Chunk chunks[BUFFERS];
    const local Chunk *chunk = chunks;
    const uint item = own_item(), slabs = CEIL_DIV(to.channels, SLAB), phases = g.phases_y * g.phases_x;
    // Groups count slices of outputs first, then phases, splits and rows.
    const Shape work = {splits, 1, phases, CEIL_DIV(to.channels, GROUP_OUTPUTS)};
    const Shape grid = {to.batch, 1, g.rows, g.columns};
    const Place mine = place_of(work, first_group + get_group_id(0));
    const uint first_slab = mine.x * (GROUP_OUTPUTS / SLAB), phase = mine.y, split = mine.image;
    const uint first_row = mine.block * GROUP_ROWS, rows = pixels_of(grid);
    const uint count = (bounds[phase + 1] - bounds[phase]) / CHUNK_QUADS, slab_stride = bounds[phases] * SLAB;
    const uint start = bounds[phase] + count * split / splits * CHUNK_QUADS;
    const uint stop = bounds[phase] + count * (split + 1) / splits * CHUNK_QUADS;
    weights += (size_t)first_slab * slab_stride + start * SLAB;

    Place origin[ROW_LOADS];
    UNROLL for (int i = 0; i < ROW_LOADS; i++) {
        origin[i] = place_of(grid, MIN(first_row + loaded_row(item, i), rows - 1));
        origin[i].y = origin[i].y * g.stride_y - g.top, origin[i].x = origin[i].x * g.stride_x - g.left;
    }
    RawQuad next_rows[ROW_LOADS];
    float4 next_weights[WEIGHT_LOADS];
    int4 coming = steps[start + loaded_quad(item)];  // read a chunk ahead: the list ends in a spare one
    Sums sums;
    clear(&sums);
    ROLLED for (uint at = start;; at += CHUNK_QUADS) {
        if (at < stop) {
            const Source s = either(coming.w == 0, first, second);
            const global RawQuad *plane = (const global RawQuad *)(coming.w == 0 ? first_data : second_data);
            UNROLL for (int i = 0; i < ROW_LOADS; i++) {
                const int pixel = pixel_at(s, origin[i].image, origin[i].y + coming.x, origin[i].x + coming.y);
                next_rows[i] = read_quad(plane + quad_index(s.pixels, coming.z, 0), coming.w == NO_SOURCE ? -1 : pixel);
            }
            load_weights(next_weights, weights, slab_stride, slabs - 1 - first_slab, item);
            weights += SLAB_WEIGHTS, coming = steps[at + CHUNK_QUADS + loaded_quad(item)];
        }
        if (at > start) multiply(&sums, chunk, item);
        if (at >= stop) break;
        float4 widened[ROW_LOADS];
        UNROLL for (int i = 0; i < ROW_LOADS; i++) widened[i] = widen(next_rows[i]);
        chunk = stage(chunks, at / CHUNK_QUADS, widened, next_weights, item);
    }

    int pixels[ITEM_ROWS];  // -1 for a row that has no output
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        pixels[i] = first_row + summed_row(item, i) < rows ? first_row + summed_row(item, i) : -1;
    if (phases > 1)
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
            const Place p = place_of(grid, first_row + summed_row(item, i));
            const int y = p.y * g.phases_y + phase / g.phases_x, x = p.x * g.phases_x + phase % g.phases_x;
            pixels[i] = p.block == 0 && inside(to, y, x) ? (p.image * to.height + y) * to.width + x : -1;
        }
    const Epilogue e = EPILOGUE;
    UNROLL for (int q = 0; q < ITEM_QUADS; q++) {
        const uint quad = first_slab * (SLAB / 4) + summed_quad(item, q);
        if (quad >= quads_of(to)) continue;
        const Terms t = terms_of_quad(e, quad);
        const size_t plane = quad_index(pixels_of(to), quad, 0);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
            if (pixels[i] < 0) continue;
            const size_t at = plane + 2 * (size_t)pixels[i];
            if (splits > 1) partial[split * 2 * vectors_of(to) + at] = sums.at[i][q];
            else write_quad(e, t, at, sums.at[i][q]);
        }
    }
}

// One work-item per output quad. The order of the sum is fixed, so results repeat bit for bit.
kernel void add_splits(const global float4 *restrict partial, int splits, EPILOGUE_ARGUMENTS) {
    const size_t at = get_global_id(0), count = 2 * vectors_of(to);
    if (at >= count) return;
    float4 sum = 0.0f;
    for (int split = 0; split < splits; split++) sum += partial[split * count + at];
    const Epilogue e = EPILOGUE;
    write_quad(e, terms_of_quad(e, 2 * block_of(to, at / 2) + at % 2), at, sum);
}
