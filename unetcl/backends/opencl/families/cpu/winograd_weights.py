"""The weights of kernels/cpu/winograd.cl, in the layouts that its opening comment gives."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.cpu.frames import frames_of, phases_of
from unetcl.backends.opencl.families.cpu.taps import depth_of, volume_weights
from unetcl.backends.opencl.families.cpu.tile import RegisterTile
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array, ceil_div

_POINTS = (-1, 0, math.inf, 1, 2, -2, 0.5, -0.5)


class Method(NamedTuple):
    size: int  # of a tile of outputs
    raw: bool  # the kernel transforms the weights
    chunk: int  # channels multiplied at a time, each with all its depth taps
    batch: int  # tiles that a worker transforms at a time, at most


def source_order(block: ConvBlock) -> list[int]:
    """Those that are upsampled come last."""
    return sorted(range(len(block.sources)), key=lambda index: block.sources[index].upsampled)


def _transformed(taps: Array, size: int, upsampled: bool) -> Array:
    """Along the first axis, a + p b + p² c at each point; for an upsampled source, times 1 + p."""
    a, b, c = taps
    points = _POINTS[upsampled : size + 2]
    values = np.array([c if p == math.inf else a + p * p * c + p * b for p in points])
    if upsampled:
        for value, p in zip(values[2:], points[2:], strict=True):
            value *= 1 + p
    return values


def _chunks(block: ConvBlock, method: Method, tile: RegisterTile) -> Iterator[tuple[Array, bool]]:
    """Each one's [rows][columns][panel][depth tap][channel][vector][lane], and whether it is upsampled."""
    starts = np.cumsum([source.shape.channels for source in block.sources])[:-1]
    kernels = np.split(volume_weights(block), starts, axis=1)
    for index in source_order(block):
        weights = tile.split_outputs(pad_axis(kernels[index], 1, tile.lanes)).transpose(5, 6, 0, 4, 3, 1, 2)
        for first in range(0, weights.shape[4], method.chunk):
            yield weights[:, :, :, :, first : first + method.chunk], block.sources[index].upsampled


def pack_weights(block: ConvBlock, method: Method, tile: RegisterTile) -> Array:
    chunks = list(_chunks(block, method, tile))
    if phases_of(block):
        phases = product(frames_of(block, 0), frames_of(block, 1))
        parts = [chunk[np.ix_(down.taps, along.taps)] for down, along in phases for chunk, _ in chunks]
    elif method.raw:
        parts = [chunk for chunk, _ in chunks]
    else:
        along = (
            (_transformed(np.ascontiguousarray(chunk.swapaxes(0, 1)), method.size, up), up)
            for chunk, up in chunks
        )
        parts = [_transformed(chunk.swapaxes(0, 1), method.size, up) for chunk, up in along]
    parts = [np.moveaxis(part, 2, 0) for part in parts]
    ends = np.cumsum([part[0].size for part in parts])
    packed = np.empty((len(parts[0]), ends[-1]), np.float32)
    for part, place in zip(parts, np.split(packed, ends[:-1], axis=1), strict=True):
        place.reshape(part.shape)[...] = part
    return packed


def panel_vectors(block: ConvBlock, method: Method, tile: RegisterTile) -> int:
    """The size of one panel's packed weights."""
    vectors = 0
    for source in block.sources:
        planes = math.prod(block.kernel) if method.raw else (method.size + 2 - source.upsampled) ** 2
        vectors += planes * ceil_div(source.shape.channels, tile.lanes) * tile.panel
    return vectors * depth_of(block).taps


def head_weights(head: ConvBlock, lanes: int) -> Constant:
    def pack() -> Array:
        parts = head.bias()[:, None], volume_weights(head)[:, :, 0, 0, 0]
        return np.concatenate([pad_axis(part, 1, lanes) for part in parts], axis=1)

    return Constant((head.nodes, "cpu head", lanes), pack)
