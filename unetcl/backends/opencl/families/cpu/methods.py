"""The methods of kernels/cpu/direct.cl: which one suits a convolution, and its panels and weights."""

from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.cpu import taps as geometry
from unetcl.backends.opencl.families.cpu.taps import Tap
from unetcl.backends.opencl.families.cpu.tile import RegisterTile
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array, ceil_div

FEW_CHANNELS = 4  # a tensor of no more is planar, since vectors of its channels would be mostly padding
# As in the kernel.
_DENSE_CHANNELS, _SPARSE_CHANNELS, _SPARSE_VECTORS = 4, 64, (6, 4)
_SPARSE_WASTE = 1.15  # the most that padding may add to the sparse method's work


class Kind(IntEnum):
    DENSE = 0
    SPARSE = 1
    DEPTHWISE = 2
    NARROW = 3


class Method(NamedTuple):
    kind: Kind
    planar: bool  # the sources are
    step_channels: int
    sheet_channels: int  # that lie side by side for each pixel
    widths: tuple[int, ...]  # each panel's outputs, with any that do not exist


def _sparse_widths(outputs: int, lanes: int) -> tuple[int, ...]:
    """As many of the wider panels as leave a multiple of the narrower."""
    (most, fewest), blocks = _SPARSE_VECTORS, max(2 * ceil_div(outputs, 2 * lanes), min(_SPARSE_VECTORS))
    wide = next(count for count in range(blocks // most, -1, -1) if (blocks - count * most) % fewest == 0)
    return (most * lanes,) * wide + (fewest * lanes,) * ((blocks - wide * most) // fewest)


def _suits_sparse(block: ConvBlock, lanes: int) -> bool:
    """Whether the sources have zeros to skip, and channels enough for its steps and panels."""
    steps = sum(ceil_div(source.shape.channels, _SPARSE_CHANNELS) for source in block.sources)
    padded = steps * _SPARSE_CHANNELS * sum(_sparse_widths(block.shape.channels, lanes))
    fits = padded <= _SPARSE_WASTE * block.input_shape.channels * block.shape.channels
    rectified = all(source.rectified for source in block.sources)
    return fits and rectified and block.conv.groups == 1 and all(geometry.phase_taps(block).values())


def is_narrow(block: ConvBlock) -> bool:
    """Whether its output is planar. Four channels also make a small U-Net's first level, which is faster in
    blocks, so there this is only for a head."""
    outputs = block.shape.channels
    return block.conv.groups == 1 and (
        outputs < FEW_CHANNELS or (outputs == FEW_CHANNELS and block.kernel == (1, 1))
    )


def choose_method(block: ConvBlock, tile: RegisterTile, planar: bool, broad: bool) -> Method:
    """With `broad` the dense method has panels of twice the tile's width too."""
    lanes, outputs, groups = tile.lanes, block.shape.channels, block.conv.groups
    blocks = ceil_div(outputs, lanes)
    if 1 < groups == outputs == block.input_shape.channels:
        return Method(Kind.DEPTHWISE, False, 1, lanes, (lanes,) * blocks)
    planar = planar and groups == 1
    if is_narrow(block):
        channels = 1 if planar else lanes
        return Method(Kind.NARROW, planar, channels, channels, (1,) * outputs)
    if _suits_sparse(block, lanes):
        return Method(Kind.SPARSE, False, _SPARSE_CHANNELS, _SPARSE_CHANNELS, _sparse_widths(outputs, lanes))
    # A panel multiplies all the inputs of its groups, with zero weights where they are another output's.
    wide = blocks // tile.vectors if groups == 1 or outputs // groups > lanes else 0
    doubles = wide // 2 if broad and groups == 1 else 0
    widths = (2 * tile.panel,) * doubles + (tile.panel,) * (wide - 2 * doubles)
    widths += (lanes,) * (blocks - wide * tile.vectors)
    return Method(Kind.DENSE, planar, *((1, 1) if planar else (_DENSE_CHANNELS, lanes)), widths)


def group_spans(block: ConvBlock, method: Method, lanes: int) -> tuple[Array, int]:
    """Each panel's first input channel, which starts a block, and how many the widest reads from there."""
    outputs, inputs = block.conv.weights.shape[:2]
    stops = np.cumsum(method.widths)
    first_groups = (stops - method.widths) // (outputs // block.conv.groups)
    last_groups = (np.minimum(stops, outputs) - 1) // (outputs // block.conv.groups)
    firsts = first_groups * inputs // lanes * lanes
    return firsts, int(((last_groups + 1) * inputs - firsts).max())


def _source_weights(block: ConvBlock, method: Method, lanes: int) -> list[Array]:
    """For each source, the weights of the channels that a panel reads."""
    weights = geometry.volume_weights(block)
    if block.conv.groups == 1 or method.kind == Kind.DEPTHWISE:
        return np.split(weights, np.cumsum([source.shape.channels for source in block.sources])[:-1], axis=1)
    (outputs, inputs), (firsts, span) = weights.shape[:2], group_spans(block, method, lanes)
    each = np.arange(outputs)
    starts = each // (outputs // block.conv.groups) * inputs - firsts.repeat(method.widths)[:outputs]
    spread = np.zeros((outputs, span, *weights.shape[2:]), np.float32)
    spread[each[:, None], starts[:, None] + np.arange(inputs)] = weights
    return [spread]


def pack_weights(block: ConvBlock, method: Method, taps: list[Tap], lanes: int) -> Array:
    by_tap = geometry.weights_by_tap(_source_weights(block, method, lanes), taps)
    matrix = np.concatenate([pad_axis(part, 1, method.step_channels) for part in by_tap], axis=1)
    matrix, parts = pad_axis(matrix, 0, sum(method.widths)), []
    for width, same in groupby(method.widths):
        rows, matrix = np.split(matrix, [width * len(list(same))])
        parts.append(rows.reshape(len(rows) // width, width, -1).swapaxes(1, 2).ravel())
    packed = np.concatenate(parts) if parts[1:] else parts[0]
    return packed.repeat(lanes) if method.kind == Kind.NARROW and method.planar else packed


def panel_table(block: ConvBlock, method: Method, firsts: Array | int, lanes: int) -> Array:
    """Panel in the kernel; and one more, which says where the weights end."""
    widths, unit = np.array(method.widths), 1 if method.kind == Kind.NARROW else lanes
    starts = np.cumsum([0, *widths])
    table = np.zeros((len(starts), 4), np.int32)
    table[:, 0] = starts // unit
    table[:-1, 1] = -(-np.minimum(widths, block.shape.channels - starts[:-1]) // unit)
    table[:-1, 2] = firsts // lanes
    table[:, 3] = starts * (lanes if method.kind == Kind.NARROW else method.step_channels)
    return table
