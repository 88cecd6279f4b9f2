// How a portable convolution reads its operands: as if they were upsampled, put through their prologues and joined.
#include "portable/quads.cl"

// How many operands the kernels take: 2 or 6. Those at the end may have no channels.
#ifndef OPERANDS
#define OPERANDS 2
#endif
// Whether the tensors are volumes.
#ifndef VOLUMES
#define VOLUMES 0
#endif

// `upsampled` is 1 if each pixel stands for 2×2. Outside its window a tensor may hold garbage.
typedef struct { int channels, upsampled, pixels, height, width; Window window; } Extent;
typedef struct { const global stored *data; PrologueTables prologue; Extent extent; } Operand;
// Output slice z reads input slice z * stride + tap * dilation - pad. The last two count a volume's slices.
typedef struct { int taps, stride, dilation, pad, inputs, outputs; } Depth;
// The channels of each group of a grouped convolution, and how many blocks a slab of outputs reads; 0 if dense.
typedef struct { int inputs, outputs, blocks; } Grouping;

#define OPERAND_ARGUMENT(n)                                                       \
    const global stored *restrict data_##n, const global float *restrict scaling_##n, \
        const global float *restrict terms_##n, Extent extent_##n
#define OPERAND_NUMBER(n) operand_of(data_##n, scaling_##n, terms_##n, extent_##n)
#define OR_ELSE(index, n, other) either((index) == n, OPERAND_NUMBER(n), other)
#define FIRST_TWO(index) OR_ELSE(index, 1, OPERAND_NUMBER(0))

// OpenCL 1.2 has no arrays of buffers. So OPERAND(index) picks among the kernel's arguments.
#if OPERANDS == 2
#define OPERAND_ARGUMENTS OPERAND_ARGUMENT(0), OPERAND_ARGUMENT(1), Depth volume_depth, Grouping grouping
#define OPERAND(index) FIRST_TWO(index)
#elif OPERANDS == 6
#define OPERAND_ARGUMENTS                                                                                \
    OPERAND_ARGUMENT(0), OPERAND_ARGUMENT(1), OPERAND_ARGUMENT(2), OPERAND_ARGUMENT(3), OPERAND_ARGUMENT(4), \
        OPERAND_ARGUMENT(5), Depth volume_depth, Grouping grouping
#define OPERAND(index) OR_ELSE(index, 5, OR_ELSE(index, 4, OR_ELSE(index, 3, OR_ELSE(index, 2, FIRST_TWO(index)))))
#else
#error "OPERANDS must be 2 or 6"
#endif
#define DEPTH depth_of(volume_depth)

INLINE Operand operand_of(const global stored *data, const global float *scaling, const global float *terms, Extent e) {
    const Operand operand = {data, {scaling, terms}, e};
    return operand;
}

// Field by field, which keeps the result in registers.
INLINE Operand either(bool take_a, Operand a, Operand b) {
#define PICK(field) (take_a ? a.field : b.field)
    const Extent e = {PICK(extent.channels), PICK(extent.upsampled), PICK(extent.pixels),
                      PICK(extent.height), PICK(extent.width),
                      {PICK(extent.window.top), PICK(extent.window.left), PICK(extent.window.bottom),
                       PICK(extent.window.right)}};
    return operand_of(PICK(data), PICK(prologue.scaling), PICK(prologue.terms), e);
}

// Constants for images, so that the compiler drops all that concerns depth.
INLINE Depth depth_of(Depth d) {
    const Depth flat = {1, 1, 1, 0, 1, 1};
    if (VOLUMES) return d;
    return flat;
}

// The input's image that an output's image reads at a depth tap, or -1 outside the volume.
INLINE int image_at(Depth d, uint image, int tap) {
    const uint sample = image / d.outputs, z = (image - sample * d.outputs) * d.stride + tap * d.dilation - d.pad;
    return z < (uint)d.inputs ? (int)(sample * d.inputs + z) : -1;
}

// The operand's pixel for a position of the convolution's input.
INLINE Pixel pixel_at(Extent e, int image, int y, int x) {
    y >>= e.upsampled, x >>= e.upsampled;
    const bool real = (y >= e.window.top) & (y < e.window.bottom) & (x >= e.window.left) & (x < e.window.right);
    const Pixel pixel = {(image * e.height + y) * e.width + x, real & (!VOLUMES | (image >= 0))};
    return pixel;
}

INLINE const global char *plane_of(Operand o, uint quad) { return quad_plane(o.data, o.extent.pixels, quad); }
INLINE bool has_prologue(Operand o) { return SCALED && (o.prologue.scaling || o.prologue.terms); }

// The first block of the only operand that this output's slab reads, as in inputs.py.
INLINE uint first_block(Grouping g, Extent e, uint output) {
    if (!g.blocks) return 0;
    const uint wanted = output / SLAB * SLAB / g.outputs * g.inputs / LANES;
    return MIN(wanted, (uint)CEIL_DIV(e.channels, LANES) - g.blocks);
}

// The order of a sum over inputs: by operand, then by depth tap, then by `piece`, which is a quad or a block.
typedef struct { int operand, tap, piece; } Progress;

// Moves on in an operand of so many pieces, and says whether another tap or operand begins.
INLINE bool advance(Progress *p, int pieces, Depth d) {
    if (++p->piece < pieces) return false;
    p->piece = 0;
    if (++p->tap == d.taps) p->tap = 0, p->operand++;
    return true;
}
