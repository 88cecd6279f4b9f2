"""Weights and parameters in the order in which the tensor cores read them."""

from collections.abc import Sequence

import numpy as np

from unetcl.backends.opencl.families.nvidia.numbers import split_tf32, to_bf16, to_halves
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import (
    Build,
    is_thin,
    padded_outputs,
    parameter_rows,
)
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.graph.blocks import ConvBlock, Operand
from unetcl.graph.shape import Array


def sections(block: ConvBlock, build: Build) -> list[tuple[int, bool]]:
    """A source's number, and whether for paired rows. Weights serve all sizes, so they hold both forms."""
    forms = (False, True) if build.can_pair(block) else (False,)
    return [(index, paired) for paired in forms for index in range(len(block.sources))]


def section_sizes(block: ConvBlock, build: Build) -> list[int]:
    """The bytes of each section of weights, then of the parameters."""
    outputs, sources = padded_outputs(block), block.sources
    sizes = [
        build.chunks(sources[index]) * build.weight_bytes(sources[index], outputs, paired)
        for index, paired in sections(block, build)
    ]
    return [*sizes, 4 * outputs * parameter_rows(block)]


def constant(blocks: Sequence[ConvBlock], build: Build) -> Constant:
    """The sections of all the blocks of a launch, end to end."""
    key = [
        (
            block.nodes,
            *((s.shape.channels, s.upsampled) for s in block.sources),
            block.head and block.head.nodes,
            *section_sizes(block, build),
        )
        for block in blocks
    ]
    return Constant(
        ("tensor", build, *key),
        lambda: np.concatenate([part for block in blocks for part in pack(block, build)]),
    )


def pack(block: ConvBlock, build: Build) -> list[Array]:
    """The sections, as bytes."""
    # A lane holds columns 2t and 2t + 1 of every 8. With column 8j + 2t + e as channel
    # 8t + 2j + e, it has a whole plane.
    order = np.arange(padded_outputs(block)).reshape(-1, 4, 4, 2).transpose(0, 2, 1, 3).ravel()
    ends = np.cumsum([source.shape.channels for source in block.sources])
    parts, packed = np.split(pad_axis(block.weights(), 0, 32)[order], ends[:-1], 1), []
    for index, paired in sections(block, build):
        source, part = block.sources[index], parts[index]
        if paired:
            part = pair_rows(part, source)
        elif source.upsampled:
            part = fold_rows(part)
        taps = pad_axis(part, 1, build.chunk)
        packed.append(_fp16(taps) if build.half else _fp32(taps))
    return [np.ascontiguousarray(part).ravel().view(np.uint8) for part in (*packed, _parameters(block))]


def fold_rows(weights: Array) -> Array:
    """Four rows of taps on the source of a 2× upsample: two for even output rows, then two for odd ones."""
    top, middle, bottom = np.moveaxis(weights, 2, 0)
    return np.stack([top, middle + bottom, top + middle, bottom], 2)


def pair_rows(weights: Array, source: Operand) -> Array:
    """For each 32 outputs, those of a row, then those of the row below, on all the rows that either meets."""
    if source.upsampled:
        rows = np.split(fold_rows(weights), 2, 2)[::-1]
    else:
        rows = [np.pad(weights, [(0, 0), (0, 0), (n, 1 - n), (0, 0)]) for n in (0, 1)]
    shape = rows[0].shape[1:]
    both = np.stack([row.reshape(-1, 32, *shape) for row in rows], 1).reshape(-1, *shape)
    if is_thin(source):
        return np.concatenate([pad_axis(both[:, :, row::2], 1, 8) for row in (0, 1)], 1)
    return both


def _matrices(weights: Array, per_row: int) -> Array:
    """[chunk][8 outputs][tap][half of the chunk][output][per_row channels, which take 16 bytes]"""
    outputs, inputs = weights.shape[:2]
    return weights.reshape(outputs // 8, 8, inputs // (2 * per_row), 2, per_row, -1).transpose(
        2, 0, 5, 3, 1, 4
    )


def _fp16(weights: Array) -> Array:
    return _matrices(to_halves(weights), 8)


def _fp32(weights: Array) -> Array:
    """For each 8 outputs, bf16 taps that meet (x, the rest of x) with (the rest of w, w); then tf32 taps."""
    outputs, inputs = weights.shape[:2]
    high, rest = split_tf32(np.ascontiguousarray(weights, np.float32))
    small = np.stack([to_bf16(part).reshape(outputs, inputs // 8, 8, -1) for part in (rest, high)], 2)
    parts = _matrices(small.reshape(outputs, 2 * inputs, -1), 8), _matrices(high, 4)
    return np.stack([np.ascontiguousarray(part).view(np.uint8) for part in parts], 2)


def _parameters(block: ConvBlock) -> Array:
    """[32 outputs][row][32]"""
    rows = [block.bias(), *([block.after.scale, block.after.shift] if block.after else [])]
    rows += list(block.head.weights()[:, :, 0, 0]) if block.head else []
    table = np.zeros((parameter_rows(block), padded_outputs(block)), np.float32)
    table[: len(rows), : block.shape.channels] = rows
    if block.head:
        table[-1, : block.head.shape.channels] = block.head.bias()
    return table.reshape(len(table), -1, 32).transpose(1, 0, 2)
