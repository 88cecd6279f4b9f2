"""A convolution of stride 2 as four of stride 1, for kernels/cpu/winograd_phases.cl.

A plain one has a phase for the even and for the odd pixels of its input on each axis, and a transposed one
for those of its output. Each phase's taps lie within the three of a Winograd kernel.
"""

from enum import IntEnum
from typing import NamedTuple

from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock


class Phases(IntEnum):
    NONE = 0
    OF_INPUT = 1
    OF_OUTPUT = 2


class Frame(NamedTuple):
    """One phase on one axis."""

    first: int  # the place of its first tap among the three
    taps: tuple[int, ...]  # of the whole kernel
    origin: int  # the input pixel that the first of the three reads for the first output

    @property
    def fields(self) -> tuple[int, int, int]:
        return self.first, len(self.taps), self.origin


def phases_of(block: ConvBlock) -> Phases:
    """NONE for any block that cannot be split so, or whose kernel is too small to gain by it."""
    conv = block.conv
    halves = (conv.stride, conv.dilation, conv.groups) == ((2, 2), (1, 1), 1) and set(block.kernel) <= {3, 4}
    if not halves or block.pool or block.head or any(source.upsampled for source in block.sources):
        return Phases.NONE
    if isinstance(conv, ops.Conv):
        return Phases.OF_INPUT if len(block.sources) == 1 else Phases.NONE
    fits = all(0 <= crop <= 1 for crop in block.pads[:2])
    return Phases.OF_OUTPUT if fits and not block.depth else Phases.NONE


def frames_of(block: ConvBlock, axis: int) -> list[Frame]:
    size, pad, frames = block.kernel[axis], block.pads[axis], []
    for phase in 0, 1:
        if isinstance(block.conv, ops.Conv):
            taps = tuple(range(phase, size, 2))
            first = int(len(taps) == 1)  # in the middle, a lone tap needs neither 0 nor infinity
            frames.append(Frame(first, taps, phase - pad - 2 * first))
        else:
            taps = tuple(range((phase + pad) % 2, size, 2))[::-1]
            frames.append(Frame(1 + (phase + pad - taps[0]) // 2, taps, -1))
    return frames
