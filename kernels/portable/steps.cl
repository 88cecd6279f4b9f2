// Any convolution, transposed or not, as a matrix product whose rows are gathered from the operands.
//
// The host lists the steps of the sum: each is one quad of an operand, at one offset. A transposed convolution is
// an ordinary one for each phase, which is an output's position modulo the stride. Each pass has its own steps,
// from bounds[pass].x to .y. A pass is one phase; or there is one pass, whose outputs are those of all phases side
// by side, which then share their loads. weights: [slab][step][4][SLAB].
#include "portable/operands.cl"

// A row stands for position p of a grid in each sample. It reads round p * stride - pad, and writes to
// p * phases + its phase.
typedef struct { int z, y, x; } Axes;
typedef struct { Axes grid, stride, pad, phases; int passes; } Geometry;
#define STEP_ARGUMENTS                                                                                     \
    const global float4 *restrict weights, const global int4 *restrict steps, const global int2 *restrict bounds, \
        int all_steps, Geometry g

// A step is (row offset, column offset, quad, 8 * slice offset + operand). Images use all four numbers too: a GPU
// would use a spare one's register again, and for that wait for the load. Steps that only fill a chunk read nothing.
#define NO_OPERAND 7
INLINE int operand_at(int4 step) { return step.w & 7; }

typedef struct { int first_image, z, y, x; } Position;  // the first image is that of the sample

INLINE Position position_of(Geometry g, uint row, int slices) {
    const Shape grid = {VOLUMES ? g.grid.z : 1, 1, g.grid.y, g.grid.x};
    const Place p = place_of(grid, row);
    const Position at = {p.block * slices, p.image, p.y, p.x};
    return at;
}

// Where a row reads at no offset.
INLINE Position origin_of(Geometry g, Depth depth, uint row) {
    const Position p = position_of(g, row, depth.inputs);
    const Position origin = {p.first_image, p.z * g.stride.z - g.pad.z, p.y * g.stride.y - g.pad.y,
                             p.x * g.stride.x - g.pad.x};
    return origin;
}

INLINE Pixel input_pixel(Extent e, Depth depth, Position origin, int4 step) {
    const uint z = VOLUMES ? origin.z + (step.w >> 3) : 0;
    Pixel pixel = pixel_at(e, origin.first_image + z, origin.y + step.x, origin.x + step.y);
    pixel.real &= (z < (uint)depth.inputs) & (operand_at(step) != NO_OPERAND);
    return pixel;
}

// The output's pixel for a row and a phase, which may have none.
INLINE Pixel output_pixel(Geometry g, Shape to, int slices, uint row, uint phase) {
    const Shape phases = {1, 1, g.phases.y, g.phases.x};
    const Place offset = place_of(phases, phase);
    const Position p = position_of(g, row, slices);
    const int z = p.z * g.phases.z + offset.block, y = p.y * g.phases.y + offset.y, x = p.x * g.phases.x + offset.x;
    const Pixel pixel = {((p.first_image + z) * to.height + y) * to.width + x, (z < slices) & inside(to, y, x)};
    return pixel;
}

INLINE uint phases_of(Geometry g) { return g.phases.z * g.phases.y * g.phases.x; }

// The same for a work-item's ITEM_ROWS rows, which lie `apart`. Those from `stop` on have none.
INLINE void output_pixels(Pixel *pixels, Geometry g, Shape to, int slices, uint first, uint apart, uint stop,
                          uint phase) {
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) pixels[i].index = first + i * apart, pixels[i].real = true;
    if (phases_of(g) > 1)
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) pixels[i] = output_pixel(g, to, slices, first + i * apart, phase);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) pixels[i].real &= first + i * apart < stop;
}
