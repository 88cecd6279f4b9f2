// A convolution's taps across slices, which lie in the batch. An image is a volume of one slice, with one tap.
#include "common.cl"

typedef struct { int taps, stride, dilation, pad, inputs, outputs; } DepthTaps;  // inputs, outputs: slices in a volume

// The input image that a tap of this output image reads; -1 in the padding.
INLINE int image_read(DepthTaps d, int image, int tap) {
    const int z = image % d.outputs * d.stride + tap * d.dilation - d.pad;
    return (uint)z < (uint)d.inputs ? image / d.outputs * d.inputs + z : -1;
}

// The same for a transposed convolution, whose taps may also fall between two slices.
INLINE int image_spread(DepthTaps d, int image, int tap) {
    const int z = image % d.outputs + d.pad - tap * d.dilation;
    return z % d.stride == 0 && (uint)(z / d.stride) < (uint)d.inputs ? image / d.outputs * d.inputs + z / d.stride : -1;
}
