"""Resampling to a spacing and back, as taps on each axis, by MONAI's rules or nnU-Net's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unetcl.backends.canvas import Pass, Taps
from unetcl.formats.recipe import Resampling
from unetcl.graph.shape import Array, Size, Window
from unetcl.segment.volume import Orientation, Volume

Spacing = tuple[float, ...]
_POLE = math.sqrt(3) - 2  # of the cubic B-spline's prefilter
_SPLINE_REACH = 10  # samples on each side, past which the prefilter's tail is below 2e-6
_ANISOTROPY = 3
_SAME_SPACING = 1e-3  # MONAI leaves an axis alone within this


def _banded(indices: Array, weights: Array, length: int) -> Taps:
    """Indices past the ends are the end's."""
    width = min(indices.shape[1], length)
    first = indices[:, 0].clip(0, length - width)
    band = np.zeros((len(first), width))
    np.add.at(band, (np.arange(len(first))[:, None], indices.clip(0, length - 1) - first[:, None]), weights)
    return Taps(first.astype(np.int32), (band / band.sum(1, keepdims=True)).astype(np.float32))


def _spline(distance: Array) -> Array:
    """The prefilter and the cubic B-spline as one kernel, so that a slab needs no pass over the volume."""
    knots = np.floor(distance)[..., None] + np.arange(-1, 3)
    x = np.abs(distance[..., None] - knots)
    basis = np.where(x < 1, 2 / 3 - x**2 + x**3 / 2, (2 - x) ** 3 / 6)
    return math.sqrt(3) * (_POLE ** np.abs(knots).astype(int) * basis).sum(-1)


def interpolation(positions: Array, length: int, order: int) -> Taps:
    """Nearest (0), linear (1) or cubic spline (3), with the edge repeated, as scipy.ndimage has them."""
    if order == 0:
        return _banded(np.floor(positions + 0.5).astype(int)[:, None], np.ones((len(positions), 1)), length)
    reach = 1 if order == 1 else _SPLINE_REACH
    indices = np.floor(positions).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = positions[:, None] - indices
    return _banded(indices, 1 - np.abs(distance) if order == 1 else _spline(distance), length)


def _averaging(before: int, after: int) -> Taps:
    """Each output is the mean of the area that it covers."""
    edges = np.arange(after + 1)[:, None] * before / after
    indices = np.floor(edges[:-1]).astype(int) + np.arange(math.ceil(before / after) + 1)
    covered = np.minimum(indices + 1, edges[1:]) - np.maximum(indices, edges[:-1])
    return _banded(indices, covered.clip(0), before)


def _centres(before: int, after: int) -> Array:
    """Where each new voxel's centre lies among the old, if both cover the same extent."""
    return before / after * (np.arange(after) + 0.5) - 0.5


class Resampled(NamedTuple):
    """The grid that the network runs on. Every tuple has an entry for each of its three axes."""

    size: Size
    there: tuple[Taps | None, ...]  # None leaves the axis alone
    back: tuple[Array, ...]  # where each of the volume's voxels lies on this grid
    back_orders: tuple[int, ...] = (1, 1, 1)
    clipped: bool = False  # a spline overshoots, and is clipped to the range of what it was made from
    coarse_axis: int | None = None  # is resampled last, and the clip before it is each slice's own

    @property
    def changes(self) -> bool:
        return any(taps is not None for taps in self.there)

    def source(self, box: Window) -> Window:
        """What a box of this grid is made from."""
        reaches = (
            taps.part(range(*span)).reach if taps else range(*span)
            for taps, span in zip(self.there, box.spans, strict=True)
        )
        return Window.of((reach.start, reach.stop) for reach in reaches)

    def passes(self, box: Window, bounds: Array | None) -> list[Pass]:
        """From `source(box)` to the box. The axis that shrinks most goes first."""
        source = self.source(box)
        passes = [
            Pass(axis, taps.part(range(*box.spans[axis]), source.starts[axis]))
            for axis, taps in enumerate(self.there)
            if taps
        ]
        passes.sort(
            key=lambda one: (one.axis == self.coarse_axis, box.size[one.axis] / source.size[one.axis])
        )
        if bounds is not None:
            if (axis := self.coarse_axis) is not None:
                bounds = bounds.take(range(*source.spans[axis]), 1 + axis)
            last = sum(one.axis != axis for one in passes) - 1
            passes[last] = passes[last]._replace(bounds=bounds)
        return passes

    def bounds(self, volume: Volume, orientation: Orientation) -> Array | None:
        """The least and the largest value that the clip allows, on the network's axes."""
        if not self.clipped:
            return None
        kept = None if self.coarse_axis is None else orientation.axes[self.coarse_axis]
        over = tuple(axis for axis in range(3) if axis != kept)
        shape = (*(1 if axis in over else length for axis, length in enumerate(volume.size)), volume.channels)
        low, high = np.full(shape, np.inf, np.float32), np.full(shape, -np.inf, np.float32)
        ranges = volume.each(lambda box, x: (box, x.min(over, keepdims=True), x.max(over, keepdims=True)))
        for box, least, largest in ranges:
            at = tuple(span if axis == kept else slice(None) for axis, span in enumerate(box.slices))
            low[at], high[at] = np.minimum(low[at], least), np.maximum(high[at], largest)
        return np.stack(
            [np.flip(x.transpose(*orientation.axes, 3), orientation.flipped) for x in (low, high)]
        )


def unchanged(size: Size) -> Resampled:
    return Resampled(size, (None,) * 3, tuple(map(np.arange, size)))


def resizing(before: int, after: int) -> Taps:
    """Averaged if the axis shrinks, else interpolated."""
    if after < before:
        return _averaging(before, after)
    return interpolation(_centres(before, after), before, int(after > before))


def to_size(size: Size, wanted: Size) -> Resampled:
    there = tuple(None if old == new else resizing(old, new) for old, new in zip(size, wanted, strict=True))
    return Resampled(wanted, there, tuple(map(_centres, wanted, size)))


def spaced_size(size: Size, spacing: Spacing, wanted: Spacing, rule: Resampling) -> Size:
    if rule.convention == "nnunet":
        return tuple(max(round(old / new * n), 1) for n, old, new in zip(size, spacing, wanted, strict=True))
    return tuple(round((n - 1) * ratio + 1) for n, ratio in zip(size, _ratios(spacing, wanted), strict=True))


def _ratios(spacing: Spacing, wanted: Spacing) -> list[float]:
    pairs = zip(spacing, wanted, strict=True)
    return [1 if abs(old - new) <= _SAME_SPACING * min(old, 1) else old / new for old, new in pairs]


def to_spacing(size: Size, spacing: Spacing, wanted: Spacing, rule: Resampling) -> Resampled:
    """MONAI keeps the first voxel's centre and the exact spacing. nnU-Net keeps the extent."""
    new = spaced_size(size, spacing, wanted, rule)
    if rule.convention == "monai":
        axes = list(zip(size, new, _ratios(spacing, wanted), strict=True))
        there = [None if ratio == 1 else interpolation(np.arange(m) / ratio, n, 1) for n, m, ratio in axes]
        return Resampled(new, tuple(there), tuple(np.arange(n) * ratio for n, _, ratio in axes))
    coarse = _coarse_axis((spacing, wanted), rule.separate)
    orders = [rule.orders[axis == coarse] for axis in range(3)]
    there = [
        None if n == m else interpolation(_centres(n, m), n, order)
        for n, m, order in zip(size, new, orders, strict=True)
    ]
    coarse_back = _coarse_axis((wanted, spacing), rule.separate_back)
    return Resampled(
        new,
        tuple(there),
        tuple(map(_centres, new, size)),
        tuple(rule.orders_back[axis == coarse_back] for axis in range(3)),
        any(taps and orders[axis] == 3 and axis != coarse for axis, taps in enumerate(there)),
        coarse,
    )


def _coarse_axis(spacings: Sequence[Spacing], forced: bool | None) -> int | None:
    """The one axis whose spacing is far the largest, in the first of the spacings that is anisotropic."""
    for spacing in spacings:
        if forced or (forced is None and max(spacing) / min(spacing) > _ANISOTROPY):
            return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
    return None
