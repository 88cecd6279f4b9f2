"""A layer is computed in bands of rows. Each has a counter, on which the jobs that read it wait."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.only3x3.layer import Conv
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import interleaved, period, tall_rows
from unetcl.backends.opencl.planning.plan import Memory
from unetcl.graph.blocks import Operand
from unetcl.graph.shape import Array

MANY_BANDS = 20  # so that one more costs little


class Writer(NamedTuple):
    """What writes a tensor, in bands of rows that each have a counter."""

    first_counter: int
    expected: int  # a finished band's count
    period: int  # its rows from one image to the next
    band: int  # its rows in a band
    lift: int  # rows of the first band that lie above the image
    scale: int  # its rows for each of the tensor's
    layer: int  # -1 for the import


def band_tops(conv: Conv, writers: Mapping[Memory | None, Writer], units: int) -> Array:
    """Each band's first row. Where it is cheap, bands are lifted to end just above those of the layer
    before. A band then waits for one band less, so deep layers can start before the image is all there."""
    block, tile = conv.block, conv.tile
    rows, (down, across, deep) = tall_rows(block), tile.grid(block)
    inputs = [(writers[m], s) for m, s in zip(conv.reads, block.sources, strict=False) if m in writers]
    lift = 0
    if inputs and not block.head and tile.height % period(block) and down * across * deep > units:
        writer, source = max(inputs, key=lambda each: each[0].layer)
        lift = writer.lift // writer.scale + 1 << source.upsampled
        if block.pool or interleaved(block):  # these take rows in pairs
            lift += lift % 2
        lift %= tile.height
    cheap = rows + lift <= down * tile.height or (down > MANY_BANDS and block.shape.batch == 1)
    lift = lift if cheap else 0
    return np.arange(-(max(lift - 1, 1) if conv.paired and interleaved(block) else lift), rows, tile.height)


def bands_needed(conv: Conv, tops: Array, index: int, writer: Writer) -> tuple[Array, Array]:
    """For each band: the first and the last of the writer's that its real rows read.

    What the rows between two images read may be unfinished, since their sums are thrown away.
    """
    block = conv.block
    source = block.sources[index] if index < 2 else Operand("", block.shape, False)
    (batch, _, height, _), halo = block.shape, int(index < 2)

    def band(image: Array, y: Array) -> Array:
        there = image * writer.period + (y.clip(0, height - 1) >> source.upsampled) * writer.scale
        return (there + writer.lift) // writer.band

    image, y = np.divmod(tops.clip(0), period(block))
    first = np.where(y < height, band(image, y - halo), band(image + 1, 0 * y))
    image, y = np.divmod(np.minimum(tops + conv.tile.height, batch * period(block)) - 1, period(block))
    return first, band(image, y + halo)
