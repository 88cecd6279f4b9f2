"""Weights and parameters in the order in which the general kernel reads them."""

from functools import reduce

import numpy as np

from unetcl.backends.opencl.families.nvidia.general.lowering import Group, Lowering, Term
from unetcl.backends.opencl.families.nvidia.general.taps import NO_PLANE
from unetcl.backends.opencl.families.nvidia.numbers import split_tf32, to_bf16, to_halves
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.graph import ops
from unetcl.graph.blocks import Nonlinearity, Prologue
from unetcl.graph.shape import Array, ceil_div


def slope_of(activation: Nonlinearity | None) -> Array | float | None:
    """Below zero, if that is all there is to the activation."""
    if isinstance(activation, ops.PRelu):
        return activation.slope
    if activation is None:
        return 1.0
    return {"relu": 0.0, "leaky_relu": activation.alpha}.get(activation.kind)


def beyond_slope(activation: Nonlinearity | None) -> ops.Activation | None:
    return activation if isinstance(activation, ops.Activation) and slope_of(activation) is None else None


def slopes(activation: Nonlinearity | None) -> Array | float:
    return 1.0 if (slope := slope_of(activation)) is None else slope


def pack_convolution(lowering: Lowering) -> Array:
    """As bytes: for each group, for each tile, its parameters and then each term's weights."""
    weights = _tile_weights(lowering)
    groups = [
        [_parameters(lowering, group), *(_term(lowering, term, weights[term.source]) for term in group.terms)]
        for group in lowering.groups
    ]
    tiles = len(lowering.first_planes)
    return np.concatenate(
        [
            np.concatenate(
                [np.ascontiguousarray(part).reshape(tiles, -1).view(np.uint8) for part in parts], 1
            )
            for parts in groups
        ],
        None,
    )


def _tile_weights(lowering: Lowering) -> list[Array]:
    """For each operand: [tile][its outputs][its inputs][depth tap][row][column]."""
    block, tiles, outputs = lowering.block, len(lowering.first_planes), 8 * lowering.tile_planes
    weights = block.weights() if block.depth else block.weights()[:, :, None]
    if (groups := block.conv.groups) > 1:
        first_planes, planes = lowering.source_planes
        channels, inputs = np.arange(len(weights)), weights.shape[1]
        starts = channels // (len(weights) // groups) * inputs - 8 * first_planes[channels // outputs]
        parts = [np.zeros((len(weights), 8 * planes, *weights.shape[2:]), np.float32)]
        parts[0][channels[:, None], starts[:, None] + np.arange(inputs)] = weights
    else:
        parts = np.split(weights, np.cumsum([source.shape.channels for source in block.sources])[:-1], 1)
    if block.shortcut:
        parts.append(block.shortcut.weights()[:, :, None])
    parts = [pad_axis(part, 0, outputs).reshape(tiles, outputs, *part.shape[1:]) for part in parts]
    ones = np.eye(outputs, 8 * min(lowering.tile_planes, lowering.planes), dtype=np.float32)
    return [*parts, np.tile(ones[..., None, None, None], (tiles, 1, 1, 1, 1, 1))]


def _term(lowering: Lowering, term: Term, weights: Array) -> Array:
    """[tile][chunk][block][first or second channel of a thread][half of the chunk][slot][thread][16 bytes]"""
    piece, half, tiles = term.piece, lowering.build.half, len(weights)
    weights = reduce(np.add, (weights[:, :, :, tap] for tap in term.depth_taps))
    weights = pad_axis(weights, 2, 8 * piece.planes(lowering.build))
    # [row][column][tile][output][chunk][half of the chunk][channel]
    weights = weights.transpose(3, 4, 0, 1, 2)
    weights = weights.reshape(*weights.shape[:4], term.chunks, 2 - piece.thin, -1)
    blocks = np.zeros((len(piece.blocks), 2, tiles, 8, term.chunks, 2, weights.shape[-1]), np.float32)
    for index, block in enumerate(piece.blocks):
        for slot, entry in enumerate(block):
            for part, positions in enumerate(entry[1:] if entry else ()):
                assert entry
                rows = slice(8 * entry[0], 8 * entry[0] + 8)
                for position in positions:
                    blocks[index, slot, ..., part, :] += weights[position][
                        :, rows, :, 0 if piece.thin else part
                    ]
    blocks = blocks.reshape(-1, 2, tiles, 4, 2, *blocks.shape[-3:]).transpose(2, 5, 0, 4, 6, 1, 3, 7)
    if half:
        return to_halves(blocks)
    blocks = np.ascontiguousarray(blocks)
    if term.share != "all":
        leading = (to_bf16(blocks).astype(np.uint32) << 16).view(np.float32)
        blocks = blocks - leading if term.share == "rest" else leading
    # tf32 blocks; then bf16 ones, which meet (x, the rest of x) with (the rest of w, w).
    high, rest = split_tf32(blocks)
    return np.stack(
        [high.view(np.uint8), np.concatenate([to_bf16(rest), to_bf16(high)], -1).view(np.uint8)], 2
    )


def _parameters(lowering: Lowering, group: Group) -> Array:
    """[tile][slot][thread][bias, slope, scale, shift][channel]. Lanes past the last channel come out zero."""
    block, after = lowering.block, lowering.block.after
    table = np.zeros((4, len(lowering.first_planes) * lowering.tile_planes * 8), np.float32)
    rows = (
        block.bias() + (block.shortcut.bias() if block.shortcut else 0),
        slopes(block.prelu or block.activation),
        after.scale if after else 1,
        after.shift if after else 0,
    )
    for row, values in zip(table, rows, strict=True):
        row[: block.shape.channels] = values
    planes = np.add.outer(lowering.first_planes, [slot.plane % NO_PLANE for slot in group.slots])
    return table.reshape(4, -1, 4, 2)[:, planes].transpose(1, 2, 3, 0, 4)


def coefficient_units(channels: int) -> int:
    return ceil_div(channels, 8) * 6


def pack_prologue(prologue: Prologue, norm: ops.GroupNorm | None, channels: int) -> Array:
    """[four channels][scale, shift, bend][channel], for what follows the scaling or the statistics."""
    table = np.zeros((3, ceil_div(channels, 8) * 8), np.float32)
    scale, shift = (prologue.affine.scale, prologue.affine.shift) if prologue.affine else (1, 0)
    table[0, :channels], table[1, :channels] = (
        (norm.gamma * scale, norm.beta * scale + shift) if norm else (scale, shift)
    )
    slope = np.asarray(slopes(prologue.activation), np.float64)
    mean = np.where(slope == -1, 2.0**-30, (1 + slope) / 2)  # of the slopes above and below zero
    table[:2, :channels] *= mean
    table[2, :channels] = (1 - slope) / 2 / np.abs(mean)
    return table.reshape(3, -1, 4).transpose(1, 0, 2)
