// Convolution of each channel with a kernel of its own. weights: [quad][depth tap][column][row] float4.
// A work-item computes one quad of a strip of ITEM_ROWS pixels below each other, which share what it loads.
// A work-group takes strips of one block of one sample; each block and sample has `parts` groups.
#include "portable/epilogue.cl"
#include "portable/operands.cl"

// Rows that a work-item sums.
#ifndef ITEM_ROWS
#define ITEM_ROWS 4
#endif
// Work-items of a group.
#ifndef ITEMS
#define ITEMS 64
#endif

// The host also defines the kernel's KERNEL_ROWS, STRIDE_Y and DILATION_Y, so that rows stay in registers.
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
    const global RawQuad *plane = plane_of(source, quad);
    const Prologue prologue = prologue_at(source.prologue, to.channels, sample, 4 * quad, false);
    const bool scaled = source.prologue.scaling || source.prologue.terms;
    weights += quad * depth.taps * k.columns * KERNEL_ROWS;

    float4 sums[ITEM_ROWS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums[i] = 0.0f;
    ROLLED for (int tap = 0; tap < depth.taps; tap++) {
        int rows[INPUT_ROWS];  // the first pixel of each in the window
        UNROLL for (int i = 0; i < INPUT_ROWS; i++)
            rows[i] = pixel_at(source.extent, image_at(depth, image, tap), top * STRIDE_Y - k.top + i,
                               source.extent.window.left << source.extent.upsampled);
        ROLLED for (int column = 0; column < k.columns; column++, weights += KERNEL_ROWS) {
            const Window w = source.extent.window;
            const uint x = ((p.x * k.stride_x + column * k.dilation_x - k.left) >> source.extent.upsampled) - w.left;
            if (x >= (uint)(w.right - w.left)) continue;
            float4 values[INPUT_ROWS];
            UNROLL for (int i = 0; i < INPUT_ROWS; i++) values[i] = widen(read_quad(plane + 2 * x, rows[i]));
            if (scaled)
                UNROLL for (int i = 0; i < INPUT_ROWS; i++) values[i] = prepared(values[i], prologue, rows[i] >= 0);
            UNROLL for (int row = 0; row < KERNEL_ROWS; row++)
                UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                    sums[i] += weights[row] * values[i * STRIDE_Y + row * DILATION_Y];
        }
    }

    const Epilogue e = EPILOGUE;
    const Terms t = terms_at(e, sample, 4 * quad, false);
    QuadTally tally = NO_QUAD_TALLY;
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        if (p.block == 0 && top + i < to.height)
            write_quad(e, t, quad_index(pixels_of(to), quad, index_of(to, 0, image, top + i, p.x)), sums[i], &tally);
#if SCALED
    local float4 shared[4 * (ITEMS + 1)];
    write_block_partials(e, &tally, shared, ITEMS, item, sample, mine.block, mine.x);
#endif
}
