// Convolution of each channel with a kernel of its own, and the epilogue. weights: [quad][row][column] float4.
// A work-item computes one quad of ITEM_ROWS pixels below each other, which share each weight that it loads.
#include "portable/block.cl"

// Rows that a work-item sums.
#ifndef ITEM_ROWS
#define ITEM_ROWS 4
#endif
// Work-items of a group.
#ifndef ITEMS
#define ITEMS 64
#endif

kernel GROUP_OF(ITEMS) void conv_depthwise(int first_group, SOURCE_ARGUMENTS, const global float4 *restrict weights,
                                           Sliding k, EPILOGUE_ARGUMENTS) {
    const size_t id = (size_t)first_group * ITEMS + get_global_id(0);
    Shape strips = to;
    strips.height = CEIL_DIV(to.height, ITEM_ROWS);
    if (id >= 2 * vectors_of(strips)) return;
    const Place p = place_of(strips, id / 2);
    const int quad = 2 * p.block + id % 2, top = p.y * ITEM_ROWS;
    const global RawQuad *plane = (const global RawQuad *)first_data + quad_index(first.pixels, quad, 0);
    weights += quad * k.rows * k.columns;

    float4 sums[ITEM_ROWS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums[i] = 0.0f;
    for (int row = 0; row < k.rows; row++)
        for (int column = 0; column < k.columns; column++) {
            const float4 w = *weights++;
            const int y = top * k.stride_y + row * k.dilation_y - k.top;
            const int x = p.x * k.stride_x + column * k.dilation_x - k.left;
            UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                sums[i] += w * widen(read_quad(plane, pixel_at(first, p.image, y + i * k.stride_y, x)));
        }

    const Epilogue e = EPILOGUE;
    const Terms t = terms_of_quad(e, quad);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        if (top + i < to.height)
            write_quad(e, t, quad_index(pixels_of(to), quad, index_of(to, 0, p.image, top + i, p.x)), sums[i]);
}
