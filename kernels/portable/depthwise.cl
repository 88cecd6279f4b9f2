// Convolution of each channel with a kernel of its own. weights: [quad][depth tap][column][row] float4.
// A work-item computes one quad of a strip of ITEM_ROWS pixels below each other, which share what it loads.
// A work-group takes strips of one block of one sample; each block and sample has `parts` groups.
#include "portable/epilogue.cl"
#include "portable/operands.cl"

// Rows that a work-item sums: at most 8.
#ifndef ITEM_ROWS
#define ITEM_ROWS 8
#endif
// Work-items of a group.
#ifndef ITEMS
#define ITEMS 64
#endif

// The host also defines KERNEL_ROWS, STRIDE_Y and DILATION_Y, so that rows stay in registers.
// PROLOGUE says whether the operand has one.
#define INPUT_ROWS ((ITEM_ROWS - 1) * STRIDE_Y + (KERNEL_ROWS - 1) * DILATION_Y + 1)

kernel GROUP_OF(ITEMS) void conv_depthwise(int first_group, OPERAND_ARGUMENTS, const global float4 *restrict weights,
                                           Sliding k, EPILOGUE_ARGUMENTS) {
    const Operand source = OPERAND(0);
    const Depth depth = DEPTH;
    const Shape work = {1, 1, to.batch / slices, parts}, strips = {slices, 1, CEIL_DIV(to.height, ITEM_ROWS), to.width};
    const Place mine = place_of(work, first_group + get_group_id(0));
    const uint item = own_item(), sample = mine.y, quad = 2 * mine.block + item % 2;
    const Place p = place_of(strips, mine.x * (ITEMS / 2) + item / 2);
    const int image = sample * slices + p.image, top = p.y * ITEM_ROWS;
    const Prologue prologue = prologue_at(source.prologue, to.channels, sample, 4 * quad, false);
    weights += quad * depth.taps * k.columns * KERNEL_ROWS;

    float4 sums[ITEM_ROWS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums[i] = 0.0f;
    ROLLED for (int tap = 0; tap < depth.taps; tap++) {
        const int slice = image_at(depth, image, tap);
        ROLLED for (int column = 0; column < k.columns; column++, weights += KERNEL_ROWS) {
            const int x = p.x * k.stride_x + column * k.dilation_x - k.left;
            float4 values[INPUT_ROWS];
            UNROLL for (int i = 0; i < INPUT_ROWS; i++) {
                const Pixel pixel = pixel_at(source.extent, slice, top * STRIDE_Y - k.top + i, x);
                values[i] = prepared(widen(read_quad(plane_of(source, quad), pixel)), prologue, PROLOGUE && pixel.real);
            }
            UNROLL for (int row = 0; row < KERNEL_ROWS; row++)
                UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                    sums[i] += weights[row] * values[i * STRIDE_Y + row * DILATION_Y];
        }
    }

    const Epilogue e = EPILOGUE;
    Pixel pixels[ITEM_ROWS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        pixels[i].index = index_of(to, 0, image, top + i, p.x), pixels[i].real = (p.block == 0) & (top + i < to.height);
    QuadTally tally = NO_QUAD_TALLY;
    write_quads(e, sample, quad, ITEM_ROWS, pixels, sums, &tally);
#if SCALED
    local float4 shared[4 * (ITEMS + 1)];
    write_block_partials(e, &tally, shared, ITEMS, item, sample, mine.block, mine.x);
#endif
}
