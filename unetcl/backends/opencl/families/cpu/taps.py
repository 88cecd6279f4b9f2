"""A convolution as kernels/cpu/direct.cl sees it: phases on a grid, whose taps read sheets.

Axes are always slices, rows and columns here.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, Depth
from unetcl.graph.shape import Array, Size

_MAX_SHIFT = 8  # taps further apart than this get sheets of their own
_FLAT = Depth(taps=1, stride=1, dilation=1, pad=0, inputs=1, outputs=1)


class Tap(NamedTuple):
    """One pixel of a source that a phase reads at the grid's first position."""

    source: int
    position: Size
    weights: tuple[slice, ...]  # of the kernel: several places where an upsample makes them read the same


class Sheets(NamedTuple):
    """Those of all of a source's blocks that start at one pixel."""

    source: int
    origin: Size


def depth_of(block: ConvBlock) -> Depth:
    return block.depth or _FLAT


def volume_weights(block: ConvBlock) -> Array:
    """[out][in / groups][slices][rows][columns], also for an image."""
    return block.weights() if block.depth else block.weights()[:, :, None]


def output_strides(block: ConvBlock) -> Size:
    """Output pixels from one grid position to the next, which is also the number of phases on each axis."""
    if isinstance(block.conv, ops.ConvTranspose):
        return depth_of(block).stride, *block.conv.stride
    return (1, 2, 2) if any(source.upsampled for source in block.sources) else (1, 1, 1)


def source_strides(block: ConvBlock, source: int) -> Size:
    if isinstance(block.conv, ops.ConvTranspose):
        return 1, 1, 1
    if output_strides(block) == (1, 1, 1):
        return depth_of(block).stride, *block.conv.stride
    return depth_of(block).stride, *((1, 1) if block.sources[source].upsampled else (2, 2))


def _axis_taps(block: ConvBlock, source: int, axis: int, phase: int) -> dict[int, slice]:
    """The source positions that a phase reads on one axis, each with the kernel positions that weigh it."""
    depth, taps = depth_of(block), dict[int, slice]()
    size, dilation = (depth.taps, *block.kernel)[axis], (depth.dilation, *block.conv.dilation)[axis]
    pad, stride = (depth.pad, *block.pads)[axis], output_strides(block)[axis]
    for index in range(size):
        reach = index * dilation - pad
        if isinstance(block.conv, ops.Conv):
            position = (phase + reach) >> (axis > 0 and block.sources[source].upsampled)
            taps[position] = slice(taps[position].start if position in taps else index, index + 1)
        elif (phase - reach) % stride == 0:
            taps[(phase - reach) // stride] = slice(index, index + 1)
    return dict(sorted(taps.items()))


def phase_taps(block: ConvBlock) -> dict[Size, list[Tap]]:
    """Each phase's first output pixel, and its taps."""
    return {
        phase: [
            Tap(source, *zip(*axes, strict=True))
            for source in range(len(block.sources))
            for axes in product(*(_axis_taps(block, source, *at).items() for at in enumerate(phase)))
        ]
        for phase in product(*map(range, output_strides(block)))
    }


def _shifts(positions: set[int], stride: int, most: int) -> dict[int, tuple[int, int]]:
    """For each position on an axis: where its sheet starts, and so many strides before it that is."""
    origins: dict[int, int] = {}  # the latest for each remainder
    found = {}
    for position in sorted(positions):
        if position - origins.setdefault(position % stride, position) > most * stride:
            origins[position % stride] = position
        found[position] = origins[position % stride], (position - origins[position % stride]) // stride
    return found


def find_sheets(block: ConvBlock, taps: list[Tap]) -> list[tuple[Sheets, Size]]:
    """For each tap: the sheets that it reads, and so many rows and columns into them."""
    axes = {
        source: [
            _shifts(
                {tap.position[axis] for tap in taps if tap.source == source}, stride, _MAX_SHIFT * bool(axis)
            )
            for axis, stride in enumerate(source_strides(block, source))
        ]
        for source in range(len(block.sources))
    }
    found = []
    for tap in taps:
        origin, shift = zip(*map(dict.__getitem__, axes[tap.source], tap.position), strict=True)
        found.append((Sheets(tap.source, origin), shift[1:]))
    return found


def weights_by_tap(weights: list[Array], taps: list[Tap]) -> list[Array]:
    """Each tap's [out][in], from each source's weights."""
    parts = [weights[source][:, :, z, y, x] for source, _, (z, y, x) in taps]
    return [part[:, :, 0, 0, 0] if part[0, 0].size == 1 else np.sum(part, (2, 3, 4)) for part in parts]
