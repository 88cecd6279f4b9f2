"""Cuts an image into tiles whose outputs join to the whole image's, or are blended where they cannot."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np

from unetcl.graph.geometry import Axis, Geometry
from unetcl.graph.ops import Pads, Pair
from unetcl.graph.placement import Place
from unetcl.graph.shape import Array, Size, Window, ceil_div

OVERLAP = 0.25  # of a blended tile's side
_NEARLY = 0.75  # of the common length, from which a tile grows to it
_SIGMA = 0.125  # of a blended tile's side


class Tile(NamedTuple):
    source: Window  # the pixels to read
    pads: Pads  # reflected round them
    window: Window | None  # the part of the network's output to keep; None is all of it
    place: Place | None  # only where it matters, since tiles without one share their plans


class Cut(NamedTuple):
    """A tile along one axis."""

    source: Pair
    pads: Pair
    window: Pair
    begin: int  # in the padded image
    length: int  # of the network's input
    crops: bool


def crop(values: Array, window: Window) -> Array:
    """A view of a window of N×H×W or N×H×W×C values."""
    return values[:, window.top : window.bottom, window.left : window.right]


def middle(size: Size, most: Size) -> Window:
    """A window of at most this size, in the middle of an image."""
    starts = [max(length - side, 0) // 2 for length, side in zip(size, most, strict=True)]
    return Window(*starts, *map(min, map(add, starts, most), size))


def grid(height: int, width: int, side: int) -> Iterator[Window]:
    """Windows that cover an image, row by row."""
    for top, left in product(range(0, height, side), range(0, width, side)):
        yield Window(top, left, min(top + side, height), min(left + side, width))


class Tiling:
    """The tiles of one image or volume. Each gives a target: a window of the output, of `side` image pixels.

    Without a side the image is one tile, unless the model takes only one size. With `alike`, tiles at the
    edges take in more of the image, where little more gives them the size of those in the middle.
    """

    def __init__(self, geometry: Geometry, *size: int, side: int | None = None, alike: bool = False) -> None:
        self.geometry, self.size = geometry, size
        self.output_size = geometry.output_size(*size)
        sides = geometry.fixed_size or [side or length for length in size]
        self.sides = geometry.output_size(*map(min, sides, size))
        self.is_whole = self.sides == self.output_size
        self.blended = geometry.is_global and not self.is_whole
        self.pads = geometry.fit(*size)
        self.padded_size = tuple(n + sum(self.pads[axis :: len(size)]) for axis, n in enumerate(size))
        self._shapes = geometry.shapes(*(geometry.fixed_size or self.padded_size))
        self.drifts = not (self.is_whole or self.blended) and geometry.drifts(self._shapes)
        self._cuts: dict[tuple[int, int, int], Cut] = {}
        self._common = (0,) * len(size)  # the lengths that tiles grow to
        self.alike = alike and not (self.is_whole or self.blended or self.drifts)
        if self.alike:
            self._common, self._cuts = self.largest_input(), {}

    @cached_property
    def spans(self) -> list[list[Pair]]:
        """Where the targets lie on each axis."""
        return [self._spans(axis) for axis in range(len(self.size))]

    def _spans(self, axis: int) -> list[Pair]:
        size, side = self.output_size[axis], self.sides[axis]
        if not self.blended or size == side:
            return [(start, min(start + side, size)) for start in range(0, size, side)]
        gaps = ceil_div(size - side, max(int(side * (1 - OVERLAP)), 1))
        starts = (index * (size - side) // gaps for index in range(gaps + 1))
        return [(start, start + side) for start in starts]

    def __len__(self) -> int:
        return math.prod(map(len, self.spans))

    def targets(self) -> Iterator[Window]:
        return map(Window.of, product(*self.spans))

    def tile(self, target: Window) -> Tile:
        """What to run for any window of the output."""
        cuts = [self.cut(axis, *span) for axis, span in enumerate(target.spans)]
        window = Window.of(cut.window for cut in cuts) if any(cut.crops for cut in cuts) else None
        pads = tuple(Window.of(cut.pads for cut in cuts))
        place = Place(tuple(cut.begin for cut in cuts), self.padded_size) if self.drifts else None
        return Tile(Window.of(cut.source for cut in cuts), pads, window, place)

    def largest_input(self) -> Size:
        """The size of a tile from the middle, which has its halo on every side."""
        size = tuple(
            max(self.cut(axis, *span).length for span in [spans[0], *spans[(len(spans) - 1) // 2 :][:2]])
            for axis, spans in enumerate(self.spans)
        )
        if self.drifts:  # a tile elsewhere may need a stride more
            return tuple(map(min, map(add, size, self.geometry.stride), self.padded_size))
        return size

    def cut_all(self) -> None:
        """Before threads ask for tiles: each would work out the same cuts, and all wait for the GIL."""
        for axis, spans in enumerate(self.spans):
            for span in spans:
                self.cut(axis, *span)

    def cut(self, axis: int, start: int, stop: int) -> Cut:
        if (axis, start, stop) not in self._cuts:
            self._cuts[axis, start, stop] = self._new_cut(axis, start, stop)
        return self._cuts[axis, start, stop]

    def _new_cut(self, axis: int, start: int, stop: int) -> Cut:
        along, size, before = self.geometry.axes[axis], self.size[axis], self.pads[axis]
        skipped = int((before - along.margin) / along.step)  # outputs that lie before the image
        if self.blended:
            begin = math.floor(start * along.step)
            least = math.ceil((stop - start) * along.step) + max(along.lost, 0)
            smallest = self.geometry.smallest[axis]
            end = begin + (smallest if self.geometry.fixed_size else along.regular(max(least, smallest)))
            first = skipped
        else:
            whole = stop - start == self.output_size[axis]
            begin, end = (
                (0, self.padded_size[axis]) if whole else self._context(axis, start + skipped, stop + skipped)
            )
            first = start + skipped - int(begin / along.step)
        inputs, outputs = (self._shapes[name][2 + axis] for name in self._ends)
        crops = (first, stop - start) != (0, outputs - (inputs - (end - begin)) / along.step)
        source = max(begin - before, 0), min(end - before, size)
        pads = max(before - begin, 0), max(end - before - size, 0)
        return Cut(source, pads, (first, first + stop - start), begin, end - begin, crops)

    @property
    def _ends(self) -> tuple[str, str]:
        return self.geometry.graph.input, self.geometry.graph.outputs[0]

    def _context(self, axis: int, start: int, stop: int) -> Pair:
        """The part of the padded input for these outputs. It lies a whole number of strides from both ends,
        so every layer pads, pools and rounds as it does in the whole image."""
        stride, padded = self.geometry.stride[axis], self.padded_size[axis]
        first, last = self.pads[axis], self.pads[axis] + self.size[axis]  # the image, within its padding
        wanted = Window.of((start, stop) if other == axis else (0, 1) for other in range(len(self.size)))
        begin, end = self.geometry.context(self._shapes, wanted).spans[axis]

        def aligned(begin: int, end: int) -> Pair:
            return max(begin - begin % stride, 0), min(end + (padded - end) % stride, padded)

        def mirrored(begin: int, end: int) -> Pair:
            """With the pixels that the padding mirrors."""
            return aligned(min(begin, 2 * last - 1 - end), max(end, 2 * first + 1 - begin))

        smallest = self.geometry.smallest[axis]
        begin, end = aligned(begin, end)
        begin, end = aligned(begin, max(end, begin + smallest))
        begin, end = aligned(min(begin, end - smallest), end)
        begin, end = mirrored(begin, end)
        if _NEARLY * (common := self._common[axis]) <= end - begin < common:
            begin = min(begin, padded - common)
            return mirrored(begin, begin + common)
        return begin, end

    def blend(self, outputs: Iterable[Array]) -> Iterator[tuple[Window, Array]]:
        """From each target's N×H×W×C output, in order, to windows that no longer overlap."""
        if not self.blended:
            yield from zip(self.targets(), outputs, strict=True)
            return
        rows, columns = (
            _shares(spans, size) for spans, size in zip(self.spans, self.output_size, strict=True)
        )
        beside: Array | None = None  # what earlier tiles add to the next in its row
        below: dict[int, Array] = {}  # and to the next in each column
        for (row, column), output in zip(product(rows, columns), outputs, strict=True):
            values = output * np.outer(row.weights, column.weights)[..., None]
            if beside is not None:
                values[:, :, : beside.shape[2]] += beside
            values, beside = np.split(values, [column.stop - column.start], axis=2)
            if (above := below.get(column.start)) is not None:
                values[:, : above.shape[1]] += above
            values, rest = np.split(values, [row.stop - row.start], axis=1)
            below[column.start] = rest.copy()
            yield Window(row.start, column.start, row.stop, column.stop), values

    def to_image_scale(self, target: Window, mask: Array) -> tuple[Window, Array]:
        """A target's N×H×W mask at the image's resolution: each pixel takes the output that it lies in."""
        return to_image_scale(self.geometry.axes, self.size, target, mask)


def to_image_scale(axes: Sequence[Axis], size: Size, target: Window, mask: Array) -> tuple[Window, Array]:
    """The mask's second axis is the target's first."""
    spans = []
    for axis, (along, length, span) in enumerate(zip(axes, size, target.spans, strict=True)):
        start, stop = (min(math.ceil(at * along.step - Fraction(1, 2)), length) for at in span)
        if along.step != 1:
            centres = (2 * np.arange(start, stop) + 1) * along.step.denominator
            mask = mask.take(centres // (2 * along.step.numerator) - span[0], 1 + axis)
        spans.append((start, stop))
    return Window.of(spans), mask


class _Share(NamedTuple):
    start: int
    stop: int  # where the next tile starts, so that no later tile adds to what lies before
    weights: Array


def _shares(spans: list[Pair], size: int) -> list[_Share]:
    """Gaussian weights for overlapping spans of one length. They sum to one at every position."""
    side = spans[0][1] - spans[0][0]
    bell = np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (_SIGMA * side)) ** 2)
    total = np.zeros(size)
    for start, stop in spans:
        total[start:stop] += bell
    nexts = [start for start, _ in spans[1:]] + [size]
    return [
        _Share(start, following, (bell / total[start:stop]).astype(np.float32))
        for (start, stop), following in zip(spans, nexts, strict=True)
    ]
