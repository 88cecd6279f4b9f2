"""The ops, for images and for volumes. Each owns its geometry; see `Op`.

Kernels, strides and sizes have a number for each spatial axis. Paddings have the amounts before each axis,
then those after each: (top, left, bottom, right) in an image. Arrays are float32.
Class and field names are part of the stored manifest, and so of the fingerprint in resume records: never
rename one, and give a new kind of op a class of its own.
"""

from unetcl.graph.ops.base import NO_PADS, Op, Pads, Pair, Pointwise, Scale, Whole
from unetcl.graph.ops.pointwise import (
    Activation,
    ActivationKind,
    Affine,
    BatchNorm,
    Binary,
    ChannelNorm,
    Channels,
    Concat,
    Identity,
    Input,
    PRelu,
    Softmax,
    VolumeInput,
)
from unetcl.graph.ops.resampling import CubicResize, Pad, PixelShuffle, PixelUnshuffle, Resize
from unetcl.graph.ops.sliding import Conv, ConvTranspose, Padding, Pool, Sliding
from unetcl.graph.ops.whole import AdaptivePool, GlobalPool, GroupNorm

__all__ = [
    "NO_PADS", "Activation", "ActivationKind", "AdaptivePool", "Affine", "BatchNorm", "Binary", "ChannelNorm",
    "Channels", "Concat", "Conv", "ConvTranspose", "CubicResize", "GlobalPool", "GroupNorm", "Identity",
    "Input", "Op", "PRelu", "Pad", "Padding", "Pads", "Pair", "PixelShuffle", "PixelUnshuffle", "Pointwise",
    "Pool", "Resize", "Scale", "Sliding", "Softmax", "VolumeInput", "Whole",
]  # fmt: skip
