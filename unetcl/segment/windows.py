"""Where the network's windows lie on each axis of a volume, and what they weigh. It knows no pixels."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from unetcl.formats.recipe import Recipe
from unetcl.graph.geometry import Axis, Geometry
from unetcl.graph.shape import Array, Size, ceil_div
from unetcl.segment.tiling import Tiling

_SIGMA = 0.125  # of a patch's side


class Side(NamedTuple):
    """What one run takes and gives along one axis."""

    source: Array  # the voxel for each input position; -1 is zero
    kept: range  # the outputs that make up the span
    begin: int = 0  # in the padded volume, for a network that must know its place


class Span(NamedTuple):
    """A window's outputs along one axis. A padded patch's start before the volume does."""

    start: int
    sides: tuple[Side, Side]  # as it is, and mirrored

    @property
    def stop(self) -> int:
        return self.start + len(self.sides[0].kept)


class Windows(NamedTuple):
    """Every combination of a span from each axis is a window."""

    spans: list[list[Span]]
    weights: Callable[[], Array] | None = None  # makes those of a window's outputs, where windows overlap
    whole: Size | None = None  # the padded size, for a network that must know its place

    @property
    def largest_input(self) -> Size:
        return tuple(max(len(side.source) for span in axis for side in span.sides) for axis in self.spans)

    def stacked(self, depth: int, batch: int) -> "Windows":
        """A 2-D network's windows on every slice of a volume, `batch` slices at a time."""
        spans = []
        for start in range(0, depth, batch):
            first = min(start, depth - batch)  # the last batch is as large as the others, to share their plan
            side = Side(np.arange(first, first + batch), range(start - first, batch))
            spans.append(Span(start, (side, side)))
        return self._replace(spans=[spans, *self.spans])


def exact_tiles(tiling: Tiling) -> Windows:
    def span(axis: int, start: int, stop: int) -> Span:
        outputs = tiling.output_size[axis]
        sides = []
        for cut in tiling.cut(axis, start, stop), tiling.cut(axis, outputs - stop, outputs - start):
            sides.append(
                Side(np.pad(np.arange(*cut.source), cut.pads, "reflect"), range(*cut.window), cut.begin)
            )
        source, kept, begin = sides[1]
        return Span(start, (sides[0], Side(tiling.size[axis] - 1 - source, kept[::-1], begin)))

    spans = [[span(axis, *ends) for ends in along] for axis, along in enumerate(tiling.spans)]
    return Windows(spans, None, tiling.padded_size if tiling.drifts else None)


def patches(geometry: Geometry, size: Size, patch: Size, recipe: Recipe) -> Windows:
    """Overlapping windows with Gaussian weights. A volume that is smaller is centred in zeros."""
    overlap = 0.5 if recipe.overlap is None else recipe.overlap
    sides, spans = _output_sides(geometry, patch), []
    for axis, length, inputs, side in zip(geometry.axes, size, patch, sides, strict=True):
        unit = axis.step.denominator  # outputs from one whole input position to the next
        room = ceil_div(axis.outputs(length) - side, unit)
        place = _spread_starts if recipe.windows == "nnunet" else _even_starts
        starts = place(room, side / unit * (1 - overlap)) if room > 0 else [-(-room // 2)]
        pad = "reflect" if axis.lost else "constant"
        spans.append([_patch(axis, length, inputs, start * unit, side, range(side), pad) for start in starts])
    return Windows(spans, partial(_nnunet_weights if recipe.windows == "nnunet" else _monai_weights, sides))


def halo_tiles(geometry: Geometry, size: Size, patch: Size, halo: Size) -> Windows:
    """Windows that each give their middle, without the halo on any side that faces another."""
    spans = []
    axes = zip(geometry.axes, size, patch, _output_sides(geometry, patch), halo, strict=True)
    for axis, length, inputs, side, margin in axes:
        unit, outputs = axis.step.denominator, axis.outputs(length)
        margin = min(margin, 3 * side // 8)  # so that a quarter of each side is left
        starts = _even_starts(max(ceil_div(outputs - side, unit), 0), (side - 2 * margin) / unit)
        edges = [0, *(start * unit + side - margin for start in starts[:-1]), outputs]
        kept = (
            range(a - start * unit, b - start * unit)
            for start, (a, b) in zip(starts, pairwise(edges), strict=True)
        )
        pairs = zip(starts, kept, strict=True)
        spans.append(
            [_patch(axis, length, inputs, start * unit, side, part, "reflect") for start, part in pairs]
        )
    return Windows(spans)


def _output_sides(geometry: Geometry, patch: Size) -> Size:
    """Outputs past the patch's end, as a stride may leave, do not count."""
    return tuple(
        map(min, geometry.shapes(*patch)[geometry.graph.outputs[0]].size, geometry.output_size(*patch))
    )


def _patch(axis: Axis, length: int, inputs: int, start: int, side: int, kept: range, pad: str) -> Span:
    """The window whose `side` outputs begin at `start`."""

    def voxels(positions: Array) -> Array:
        if pad == "constant":
            return np.where((positions >= 0) & (positions < length), positions, -1)
        period = max(2 * length - 2, 1)
        return np.minimum(positions % period, -positions % period)

    offsets = np.arange(inputs) - axis.margin
    forwards = Side(voxels(int(start * axis.step) + offsets), kept)
    backwards = Side(
        voxels(int((start + side) * axis.step) - 1 - offsets), range(side)[::-1][kept.start : kept.stop]
    )
    return Span(start + kept.start, (forwards, backwards))


def _even_starts(room: int, step: float) -> list[int]:
    """MONAI's: a whole step apart, and the last moved back to end with the volume."""
    return [*range(0, room, max(int(step), 1)), room]


def _spread_starts(room: int, step: float) -> list[int]:
    """nnU-Net's: as few as are at most a step apart, spread evenly."""
    gaps = min(math.ceil(room / step), room)
    return [round(room / gaps * index) for index in range(gaps + 1)]


def _bell(sides: Size, centres: list[float]) -> Array:
    axes = (
        np.exp(-0.5 * ((np.arange(n) - at) / (_SIGMA * n)) ** 2) for n, at in zip(sides, centres, strict=True)
    )
    return reduce(np.multiply.outer, axes)


def _monai_weights(sides: Size) -> Array:
    return np.maximum(_bell(sides, [(side - 1) / 2 for side in sides]), 1e-3).astype(np.float32)


def _nnunet_weights(sides: Size) -> Array:
    weights = (10 * _bell(sides, [side // 2 for side in sides])).astype(np.float16).astype(np.float32)
    return np.maximum(weights, weights[weights > 0].min())
