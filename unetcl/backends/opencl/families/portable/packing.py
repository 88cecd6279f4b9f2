"""A block's weights and terms, in the orders that the kernels in kernels/portable read them."""

from collections.abc import Callable
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, Operand
from unetcl.graph.shape import Array, ceil_div

SLAB = 32  # outputs whose weights lie together
STEP_MULTIPLE = 8  # of a phase's steps in the general kernel: whole chunks for every tiling
NO_SOURCE = 2

# Winograd's weight transforms, by tile size, for the points 0, 1, -1, (2, -2) and infinity.
_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def constant(block: ConvBlock, pack: Callable[..., Array], *options: int) -> Constant:
    """What one of this module's functions makes of a block. It is the same for every image size."""
    sources = tuple((source.shape.channels, source.upsampled) for source in block.sources)
    return Constant(("portable", pack.__name__, block.nodes, sources, options), lambda: pack(block, *options))


def ordered_sources(block: ConvBlock) -> list[tuple[Operand, slice]]:
    """The sources as kernels read them, the upsampled first, each with its inputs of the weights."""
    stops = accumulate(source.shape.channels for source in block.sources)
    parts = [(s, slice(stop - s.shape.channels, stop)) for s, stop in zip(block.sources, stops, strict=True)]
    return sorted(parts, key=lambda part: not part[0].upsampled)


def padded_inputs(block: ConvBlock, multiple: int, *, upsampled_only: bool = False) -> int:
    """The input channels, with each source padded to a multiple."""
    sources = [source for source in block.sources if source.upsampled or not upsampled_only]
    return sum(ceil_div(source.shape.channels, multiple) * multiple for source in sources)


def _slabs(block: ConvBlock, multiple: int) -> Array:
    """[tap][slab][input][SLAB], with the sources in order and each padded to a multiple."""
    weights = block.weights()
    parts = [pad_axis(weights[:, inputs], 1, multiple) for _, inputs in ordered_sources(block)]
    weights = pad_axis(np.concatenate(parts, 1) if len(parts) > 1 else parts[0], 0, SLAB)
    return weights.reshape(len(weights) // SLAB, SLAB, weights.shape[1], -1).transpose(3, 0, 2, 1)


def slots(tile: int) -> list[tuple[int, int]]:
    """Winograd's points as (row, column), in the order of slot_of in winograd.cl."""
    points = product(range(tile + 2), repeat=2)
    return sorted(((row, column) for row, column in points), key=lambda p: (2 in p, 2 in p and p[0] != 2))


def _winograd(taps: Array, tile: int) -> Array:
    """From [tap]... to [slot]..."""
    transform = _WEIGHT_TRANSFORMS[tile]
    matrix = np.array([np.outer(transform[row], transform[column]).ravel() for row, column in slots(tile)])
    return (matrix.astype(np.float32) @ taps.reshape(9, -1)).reshape(-1, *taps.shape[1:])


def staged_weights(block: ConvBlock, tile: int) -> Array:
    return _winograd(_slabs(block, SLAB), tile)


def fused_weights(block: ConvBlock, item_quads: int) -> Array:
    points = _winograd(_slabs(block, 8), 4)
    _, slabs, inputs, _ = points.shape
    points = points.reshape(36, slabs, inputs, item_quads, -1).transpose(1, 2, 3, 0, 4)
    packed = np.concatenate([part.reshape(slabs * inputs, -1) for part in np.split(points, [32], 3)], 1)
    return np.pad(packed, [(0, 8), (0, 0)])


def direct_weights(block: ConvBlock) -> Array:
    return _slabs(block, 4).transpose(1, 2, 0, 3)


def depthwise_weights(block: ConvBlock) -> Array:
    weights = pad_axis(block.weights(), 0, 8)
    return weights.reshape(len(weights) // 4, 4, -1).transpose(0, 2, 1)


class Tap(NamedTuple):
    number: int  # in the kernel, row by row
    down: int  # from the position that a row of the product reads round
    right: int


def phases(block: ConvBlock) -> list[list[Tap]]:
    """The taps that reach an output, for each of its positions modulo a transposed convolution's stride."""
    conv = block.conv
    offsets = [(y * conv.dilation[0], x * conv.dilation[1]) for y, x in product(*map(range, block.kernel))]
    if isinstance(conv, ops.Conv):
        return [[Tap(number, y, x) for number, (y, x) in enumerate(offsets)]]
    (step_y, step_x), found = conv.stride, []
    for phase_y, phase_x in product(*map(range, conv.stride)):
        moved = [(phase_y + conv.crop[0] - y, phase_x + conv.crop[1] - x) for y, x in offsets]
        found.append(
            [
                Tap(n, y // step_y, x // step_x)
                for n, (y, x) in enumerate(moved)
                if not (y % step_y or x % step_x)
            ]
        )
    return found


def general_grid(block: ConvBlock) -> tuple[int, int, ops.Pair]:
    """The rows and columns of one phase's outputs, and the phases along each axis."""
    step_y, step_x = block.conv.stride if isinstance(block.conv, ops.ConvTranspose) else (1, 1)
    return ceil_div(block.shape.height, step_y), ceil_div(block.shape.width, step_x), (step_y, step_x)


def general_bounds(block: ConvBlock) -> Array:
    """Each phase's first step, and then the number of steps."""
    quads = padded_inputs(block, 4) // 4
    counts = [ceil_div(len(taps) * quads, STEP_MULTIPLE) * STEP_MULTIPLE for taps in phases(block)]
    return np.cumsum([0, *counts], dtype=np.int32)


def general_steps(block: ConvBlock) -> Array:
    """[step](row offset, column offset, quad, source), with a spare chunk at the end."""
    bounds = general_bounds(block)
    quads = [
        (quad, number)
        for number, (source, _) in enumerate(ordered_sources(block))
        for quad in range(ceil_div(source.shape.channels, 4))
    ]
    steps = np.tile(np.array([0, 0, 0, NO_SOURCE], np.int32), (bounds[-1] + STEP_MULTIPLE, 1))
    for start, taps in zip(bounds, phases(block), strict=False):
        real = [(tap.down, tap.right, *quad) for tap in taps for quad in quads]
        steps[start : start + len(real)] = np.reshape(real, (-1, 4))
    return steps


def general_weights(block: ConvBlock) -> Array:
    slabs, bounds = _slabs(block, 4), general_bounds(block)
    _, count, inputs, _ = slabs.shape
    packed = np.zeros((count, max(4 * bounds[-1], 1), SLAB), np.float32)
    for start, taps in zip(4 * bounds, phases(block), strict=False):
        for index, tap in enumerate(taps):
            packed[:, start + index * inputs : start + (index + 1) * inputs] = slabs[tap.number]
    return packed


def epilogue_terms(block: ConvBlock) -> Array:
    bias = block.bias()
    scale, shift = (
        (block.after.scale, block.after.shift) if block.after else (np.ones_like(bias), np.zeros_like(bias))
    )
    terms = pad_axis(np.array([bias, scale, shift], np.float32), 1, 8)
    return terms.reshape(3, -1, 4).transpose(1, 0, 2)


def head_weights(head: ConvBlock) -> Array:
    return np.column_stack([head.bias(), pad_axis(head.weights()[:, :, 0, 0], 1, SLAB)]).astype(np.float32)
