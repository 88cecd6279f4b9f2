"""A block's weights and terms, in the orders that the kernels in kernels/portable read them."""

from collections.abc import Callable
from itertools import product
from math import prod

import numpy as np

from unetcl.backends.opencl.families.portable import inputs
from unetcl.backends.opencl.families.portable.inputs import SLAB, Grouping
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.backends.opencl.planning.terms import slopes_of
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array, ceil_div

STEP_MULTIPLE = 8  # of a pass's steps in the general kernel: whole chunks for every shape of work-group
NO_OPERAND = 7

# Winograd's weight transforms, by tile size, for the points 0, 1, -1, (2, -2) and infinity.
_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def constant(block: ConvBlock, pack: Callable[..., Array], *options: int) -> Constant:
    """What one of this module's functions makes of a block. It is the same for every image size."""
    sources = tuple((source.shape.channels, source.upsampled) for source in block.sources)
    return Constant(("portable", pack.__name__, block.nodes, sources, options), lambda: pack(block, *options))


def _by_operand(block: ConvBlock, multiple: int) -> list[Array]:
    """For each operand in order: [output][input, padded to a multiple][depth tap][tap]."""
    weights = block.weights()
    weights = weights.reshape(*weights.shape[:2], -1, prod(block.kernel))
    if block.conv.groups == 1:
        return [pad_axis(weights[:, part], 1, multiple) for _, part in inputs.ordered_operands(block)]
    grouping = Grouping.of(block)
    spread = np.zeros((len(weights), *inputs.widths(block, multiple), *weights.shape[2:]), np.float32)
    for output, own in enumerate(weights):
        first = 8 * grouping.first_block(output, block.input_shape.channels)
        spread[output, output // grouping.outputs * grouping.inputs - first :][: grouping.inputs] = own
    return [spread]


def _slabs(block: ConvBlock, multiple: int, outputs: int = SLAB) -> Array:
    """[tap][slab][input][so many outputs]. Inputs count operands, then depth taps, then channels."""
    parts = [part[:, :, tap] for part in _by_operand(block, multiple) for tap in range(part.shape[2])]
    weights = pad_axis(np.concatenate(parts, 1) if len(parts) > 1 else parts[0], 0, outputs)
    return weights.reshape(-1, outputs, *weights.shape[1:]).transpose(3, 0, 2, 1)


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


def fused_weights(block: ConvBlock, group_outputs: int, item_quads: int) -> Array:
    points = _winograd(_slabs(block, 8, group_outputs), 4)
    _, slabs, channels, _ = points.shape
    points = points.reshape(36, slabs, channels, item_quads, -1).transpose(1, 2, 3, 0, 4)
    packed = np.concatenate([part.reshape(slabs * channels, -1) for part in np.split(points, [32], 3)], 1)
    return np.pad(packed, [(0, 8), (0, 0)])


def direct_weights(block: ConvBlock) -> Array:
    return _slabs(block, 4).transpose(1, 2, 0, 3)


def depthwise_weights(block: ConvBlock) -> Array:
    weights = pad_axis(block.weights(), 0, 8)
    return weights.reshape(len(weights) // 4, 4, -1, *block.kernel).transpose(0, 2, 4, 3, 1)


def general_bounds(block: ConvBlock, joined: int) -> Array:
    """[pass](first step, stop), and then both at the end of all steps."""
    quads = sum(inputs.widths(block, 4)) // 4
    counts = [len(each) * quads for each in inputs.passes(block, joined)]
    starts = np.cumsum([0, *(ceil_div(count, STEP_MULTIPLE) * STEP_MULTIPLE for count in counts)])
    return np.column_stack([starts, starts + np.array([*counts, 0])]).astype(np.int32)


def general_steps(block: ConvBlock, joined: int) -> Array:
    """As steps.cl has them, with a spare chunk at the end."""
    bounds = general_bounds(block, joined)
    quads = [(quad, n) for n, width in enumerate(inputs.widths(block, 4)) for quad in range(width // 4)]
    steps = np.tile(np.array([0, 0, 0, NO_OPERAND], np.int32), (bounds[-1, 0] + STEP_MULTIPLE, 1))
    for (start, stop), offsets in zip(bounds, inputs.passes(block, joined), strict=False):
        own = [(y, x, quad, 8 * z + operand) for z, y, x in offsets for quad, operand in quads]
        steps[start:stop] = np.reshape(own, (-1, 4))
    return steps


def general_weights(block: ConvBlock, joined: int) -> Array:
    weights = pad_axis(np.concatenate(_by_operand(block, 4), 1), 0, 8)
    (outputs, channels, *_), bounds = weights.shape, general_bounds(block, joined)
    weights = weights.reshape(outputs, channels, -1)
    phases = prod(inputs.phases(block)) if joined else 1
    packed = np.zeros((phases, outputs, max(4 * bounds[-1, 0], 1)), np.float32)
    for start, offsets in zip(4 * bounds[:, 0], inputs.passes(block, joined), strict=False):
        for index, taps in enumerate(offsets.values()):
            for phase, number in taps:
                packed[phase, :, start + index * channels :][:, :channels] = weights[..., number]
    slabs = pad_axis(packed.reshape(phases * outputs, -1), 0, SLAB)
    return slabs.reshape(-1, SLAB, slabs.shape[1]).transpose(0, 2, 1)


def epilogue_terms(block: ConvBlock) -> Array:
    bias, after = block.bias(), block.after
    slopes = slopes_of(block.prelu or block.activation, len(bias))
    scale, shift = (after.scale, after.shift) if after else (np.ones_like(bias), np.zeros_like(bias))
    terms = pad_axis(np.array([bias, slopes, scale, shift], np.float32), 1, 8)
    return terms.reshape(4, -1, 4).transpose(1, 0, 2)


def head_weights(head: ConvBlock) -> Array:
    weights = head.weights().reshape(head.shape.channels, -1)
    return np.column_stack([head.bias(), pad_axis(weights, 1, SLAB)]).astype(np.float32)
