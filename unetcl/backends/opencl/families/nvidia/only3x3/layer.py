"""One convolution of a launch, and the record that tells the kernel all about it."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.only3x3 import packing
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import (
    Build,
    TileShape,
    interleaved,
    is_thin,
    padded_outputs,
    parameter_rows,
    period,
    tap_rows,
)
from unetcl.backends.opencl.planning.plan import Memory, Tensor
from unetcl.graph.blocks import ConvBlock, Operand
from unetcl.graph.shape import Shape, ceil_div


class Order(NamedTuple):
    """How a plane's pixels lie in memory."""

    period: int  # rows from one image to the next
    pitch: int  # pixels from one row to the next
    strip: int  # from one strip of `pitch` columns to the next; or 0, if the rows are whole
    pixels: int  # from one plane to the next

    @classmethod
    def plain(cls, shape: Shape) -> "Order":
        return cls(shape.height, shape.width, 0, shape.batch * shape.height * shape.width)


class Conv(NamedTuple):
    """A block with its tile shape and its tensors."""

    block: ConvBlock
    build: Build
    tile: TileShape
    sources: tuple[Tensor, ...]
    residual: Tensor | None
    output: Tensor
    pooled: Tensor | None

    @property
    def reads(self) -> list[Memory | None]:
        first, second = (*self.sources, None)[:2]
        return [tensor.memory if tensor else None for tensor in (first, second, self.residual)]

    @property
    def writes(self) -> list[Memory | None]:
        return [self.output.memory, self.pooled.memory if self.pooled else None]

    @property
    def paired(self) -> bool:
        return self.tile.paired(self.build)

    @property
    def only_relu(self) -> bool:
        """Whether nothing follows the sums but a ReLU, and perhaps a pool."""
        block = self.block
        return slope_of(block) == 0 and not (block.residual or block.after or block.head)

    @property
    def consumer_rows(self) -> int:
        """From the first consumer's first row to the second's."""
        return 1 if interleaved(self.block) and not self.paired else self.tile.height // 2


def slope_of(block: ConvBlock) -> float | None:
    """The activation as max(x, slope * x), if it is one."""
    if block.activation is None:
        return 1.0
    slope = {"relu": 0.0, "leaky_relu": block.activation.alpha}.get(block.activation.kind, -1.0)
    return slope if 0 <= slope <= 1 else None


def _rows(height: int, width: int, rows: int) -> tuple[int, ...]:
    return height, width, rows, ceil_div(1 << 32, rows)


def _patch_steps(tile: TileShape, spacing: int) -> list[tuple[int, int]]:
    """Columns and rows from a consumer's patch 0 to its patches 1 and 2."""
    return [(8 * n, 0) if tile.across > n else (0, 8 * spacing * n // tile.across) for n in (1, 2)]


def _operands(conv: Conv, source: Operand) -> tuple[Any, Any]:
    """Each consumer's start in a stage, and the steps from there. See operands.cl."""
    block, build, tile = conv[:3]
    pitch, spacing = tile.width + 2, 1 + ((interleaved(block) or conv.paired) and not source.upsampled)
    taps, weights = tap_rows(source, conv.paired), tile.halo_bytes(source, build) // 16
    rows, own_weights = (0, conv.consumer_rows), 0
    if source.upsampled and conv.paired:
        rows = 1, 1 + conv.consumer_rows // 2  # the tile starts on an odd row, which needs none above its own
    elif source.upsampled:
        own_weights = 16 * 3 * taps
    stage, plane = tile.stage_bytes(source, build), tile.halo_pixels(source)
    starts = [
        (row * pitch, weights + consumer * own_weights, stage, taps) for consumer, row in enumerate(rows)
    ]
    patches = [y * pitch + x for x, y in _patch_steps(tile, spacing)]
    strides = (pitch, 2 * pitch) if conv.paired and is_thin(source) else (plane, pitch)
    group = build.group_bytes(source, conv.paired) // 16
    return starts, (patches, spacing * pitch, *strides, group, plane, pitch)


def _staging_steps(conv: Conv, warp_rows: int, spacing: int, patches: list[tuple[int, int]]) -> list[Any]:
    """Each consumer's steps in the staging buffer."""

    def step(x: int, y: int) -> int:
        return y * conv.tile.width + x + (y * conv.tile.width // 4 + x // 2 << 16)

    rest = step(0, warp_rows), step(0, spacing), [step(*patch) for patch in patches]
    return [(1 + bool(conv.pooled), step(0, consumer * conv.consumer_rows), *rest) for consumer in (0, 1)]


def describe(layer: np.void, conv: Conv, offset: int, strips: Mapping[Memory | None, Order]) -> int:
    """Fill in a layer whose weights start at this offset, and return where they end."""
    block, build, tile = conv[:3]
    *starts, parameters, end = accumulate(packing.section_sizes(block, build), initial=offset)
    weights = dict(zip(packing.sections(block, build), starts, strict=True))
    for index, source in enumerate(block.sources):
        layer["source"][index] = (
            *_operands(conv, source),
            _rows(source.shape.height, source.shape.width, period(block) >> source.upsampled),
            strips.get(conv.reads[index], Order.plain(source.shape)),
            source.upsampled,
            ceil_div(source.shape.channels, 8),
            build.chunks(source),
            weights[index, conv.paired] // 16,
        )
    batch, channels, height, width = block.shape
    spacing = 1 + (interleaved(block) and not conv.paired)
    order = strips.get(conv.output.memory, Order.plain(block.shape))
    warp_rows, patches = (4, [(0, 2), (8, 0)]) if conv.paired else (2 * spacing, _patch_steps(tile, spacing))
    if order.strip:
        layer["staging"] = _staging_steps(conv, warp_rows, spacing, patches)
    fields: dict[str, Any] = {
        "grid": (
            _rows(height, width, period(block)),
            batch,
            ceil_div(channels, 8),
            order.pixels,
            order.strip,
            conv.consumer_rows,
            spacing,
            warp_rows,
            tile.width,
            patches,
        ),
        "groups": (1 + conv.paired) * padded_outputs(block) // 8,
        "only_relu": conv.only_relu,
        "columns": 1 + conv.paired,
        "outputs": tile.outputs,
        "per_pitch": ceil_div(1 << 16, tile.width + 2),
        "splits": tile.splits,
        "parameters": parameters // 16,
        "parameter_rows": parameter_rows(block),
        "after": bool(block.after),
        "heads": block.head.shape.channels if block.head else 0,
        "slope": slope_of(block),
    }
    for name, value in fields.items():
        layer[name] = value
    return end
