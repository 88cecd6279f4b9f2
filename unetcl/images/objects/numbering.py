"""Joins the parts of all tiles into objects, and numbers those.

Each tile takes in the last row, column and slice of the tiles before it. So any two neighbours share a tile,
and parts that share a pixel are of one object.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.graph.shape import Array
from unetcl.images.canvas import Canvas
from unetcl.images.objects.parts import Parts, basins, changes, connected, heights, linked
from unetcl.images.raster import Box, within

TILE, VOLUME_TILE = (1, 1024, 1024), (32, 128, 128)
REACH, VOLUME_REACH = 128, 32  # pixels: the greatest radius that the watershed tells from a larger one
# A peak is an object of its own if the neck to a higher one is lower by this share of it, and by the one
# pixel that the steps of a slanting edge can explain.
_DIP, _LEAST_DIP = 0.05, 1.0
_BYTES_A_PART = 64  # at the worst moment, which is while the objects are sorted


class Rules(NamedTuple):
    depth: int = 1  # so many planes of the mask are a volume
    min_size: int = 0
    split: bool = False
    z_step: float = 1.0  # in pixels' widths
    room: float = math.inf  # bytes for the table of objects


class Objects:
    """Numbered from 1: by frame or volume, then by class, and then from the top left.

    `mask` holds class numbers. `scratch` is an empty uint32 canvas of its shape, for the parts.
    """

    def __init__(self, mask: Canvas, scratch: Canvas, rules: Rules) -> None:
        self._mask, self._parts, self._rules = mask, scratch, rules
        self._columns: dict[str, list[Array]] = defaultdict(list)  # about the parts, a piece for each tile
        self._faces: dict[tuple[int, ...], Array] = {}  # by axis and the corner of the tile that is to come
        self._count = 1  # part 0 is the background
        for box in self._tiles():
            self._add(box)
        self._numbers, self.classes = self._numbered()  # the second is by number
        self.count = len(self.classes) - 1

    def read(self, box: Box) -> Array:
        """The number of each pixel's object, or 0."""
        return self._numbers.take(self._parts.read(box))

    def _tiles(self) -> Iterator[Box]:
        depth, (planes, height, width) = self._rules.depth, self._mask.shape
        sizes, tile = (depth, height, width), VOLUME_TILE if depth > 1 else TILE
        for first in range(0, planes, depth):
            for cell in np.ndindex(*(-(-size // side) for size, side in zip(sizes, tile, strict=True))):
                yield tuple(
                    slice(start + n * side, start + min((n + 1) * side, size))
                    for start, n, side, size in zip((first, 0, 0), cell, tile, sizes, strict=True)
                )

    def _grown(self, box: Box, before: tuple[int, ...], after: tuple[int, ...]) -> Box:
        """As far as its frame or volume goes."""
        depth = self._rules.depth
        first = box[0].start // depth * depth
        limits = (first, first + depth), (0, self._mask.shape[1]), (0, self._mask.shape[2])
        return tuple(
            slice(max(part.start - less, low), min(part.stop + more, high))
            for part, less, more, (low, high) in zip(box, before, after, limits, strict=True)
        )

    def _parts_of(self, tile: Box) -> tuple[Parts, Array]:
        """With the classes, and without a border."""
        rules, volume = self._rules, self._rules.depth > 1
        border = [(int(volume),) * 2, (1, 1), (1, 1)]
        inner = slice(1, -1) if volume else slice(None), slice(1, -1), slice(1, -1)
        classes = self._mask.read(tile)
        if not (rules.split and classes.any()):
            parts = connected(np.pad(classes, border))
        else:
            most = VOLUME_REACH * min(rules.z_step, 1) if volume else REACH
            halo = tuple(math.ceil(most / step) + 1 for step in (rules.z_step, 1, 1))
            wide = self._grown(tile, halo, halo)
            around = self._mask.read(wide)
            own = within(tile, [part.start for part in wide])
            bordered = tuple(
                slice(part.start, part.stop + 2 * n) for part, (n, _) in zip(own, border, strict=True)
            )
            height = np.pad(heights(around, rules.z_step, most), border)[bordered].copy()
            parts = basins(np.pad(around, border)[bordered].copy(), height, rules.z_step)
        return parts._replace(labels=parts.labels[inner]), classes

    def _add(self, box: Box) -> None:
        tile = self._grown(box, (1, 1, 1), (0, 0, 0))
        (labels, count, peaks, passes), classes = self._parts_of(tile)
        base, self._count = self._count - 1, self._count + count
        if self._count > min(self._rules.room // _BYTES_A_PART, 2**32 - 1):
            raise InputError(
                f"The mask has over {self._count:,} objects, and their table does not fit in the memory. "
                "Raise --max-memory, or split the image."
            )
        labels = np.where(labels, labels.view(np.uint32) + np.uint32(base), np.uint32(0))
        own, corner = within(box, [part.start for part in tile]), tuple(part.start for part in box)
        self._parts.write(labels[own], corner)
        self._measure(labels[own], classes[own], corner, base, count)
        self._keep(peak=np.zeros(count * self._rules.split, np.float32) if peaks is None else peaks)
        if passes:
            self._keep(low=passes[0] + np.int64(base), high=passes[1] + np.int64(base), saddle=passes[2])
        further = self._grown(box, (0, 0, 0), (1, 1, 1))
        for axis in range(3):
            if own[axis].start:
                before, here = self._faces.pop((axis, *corner)), labels.take(0, axis).ravel()
                shared = changes(before, here)
                self._keep(same=before[shared], same_as=here[shared])
            if further[axis].stop > box[axis].stop:
                following = (*corner[:axis], box[axis].stop, *corner[axis + 1 :])
                self._faces[axis, *following] = labels.take(-1, axis).ravel()

    def _measure(self, labels: Array, classes: Array, corner: tuple[int, ...], base: int, count: int) -> None:
        """What sorting and `min_size` need. A part that is only in the margin gets values that lose."""
        starts, lengths, numbers = runs(labels)
        index = numbers - np.uint32(base + 1)
        z, y, x = np.unravel_index(starts, labels.shape)
        kind = np.zeros(count, classes.dtype)
        kind[index] = classes[z, y, x]
        first, left = np.full(count, 2**62), np.full(count, 2**31 - 1, np.int32)
        place = z + corner[0], y + corner[1], x + corner[2]
        np.minimum.at(first, index, np.ravel_multi_index(place, self._mask.shape))
        np.minimum.at(left, index, place[2].astype(np.int32))
        self._keep(
            kind=kind, first=first, left=left, area=np.bincount(index, lengths, count).astype(np.int64)
        )

    def _keep(self, **columns: Array) -> None:
        for name, values in columns.items():
            self._columns[name].append(values)

    def _column(self, name: str, *start: int) -> Array:
        pieces = self._columns.pop(name, None) or [np.zeros(0, np.int64)]
        return np.concatenate([np.array(start, pieces[0].dtype), *pieces])

    def _numbered(self) -> tuple[Array, Array]:
        """The number of each part's object, and the class of each number."""
        roots, kept, kind, first, left = self._joined()
        _, height, width = self._mask.shape
        each = self._rules.depth * height * width
        key = first // each * (int(kind.max(initial=0)) + 1) + kind
        key *= each
        key += first % each // width * width + left
        order = np.lexsort((first, key))
        numbers = np.zeros(self._count, np.uint32)
        numbers[kept[order]] = np.arange(1, len(kept) + 1, dtype=np.uint32)
        return numbers[roots], np.insert(kind[order], 0, 0)

    def _joined(self) -> tuple[Array, ...]:
        """The first part of each part's object. Then those that are large enough, and their measures."""
        kind, first, left, area, peak = (
            self._column(name, 0) for name in ("kind", "first", "left", "area", "peak")
        )
        roots = np.arange(self._count, dtype=np.uint32)

        def merge(a: Array, b: Array) -> None:
            nodes, into = linked(a, b)
            nodes, into = nodes[nodes != into], into[nodes != into]
            for combine, values in (
                (np.maximum, kind),
                (np.minimum, first),
                (np.minimum, left),
                (np.add, area),
            ):
                combine.at(values, into, values[nodes])
            if self._rules.split:
                np.maximum.at(peak, into, peak[nodes])
            area[nodes], roots[nodes] = 0, into
            roots[:] = roots[roots]

        merge(self._column("same"), self._column("same_as"))
        if self._rules.split:
            a, b, saddles = roots[self._column("low")], roots[self._column("high")], self._column("saddle")
            order = np.lexsort((np.maximum(first[a], first[b]), np.minimum(first[a], first[b]), -saddles))
            shallow = _shallow(a[order], b[order], saddles[order].astype(np.float32), peak.copy())
            merge(a[order][shallow], b[order][shallow])

        kept = np.flatnonzero(area >= max(self._rules.min_size, 1)).astype(np.uint32)
        return roots, kept, kind[kept], first[kept], left[kept]


def runs(labels: Array) -> tuple[Array, Array, Array]:
    """The flat start, the length and the label of each run along a row, but for those of label 0."""
    new = np.ones(labels.shape, bool)
    np.not_equal(labels[..., 1:], labels[..., :-1], out=new[..., 1:])
    starts, numbers = np.flatnonzero(new), labels[new]
    own = numbers != 0
    return starts[own], np.diff(starts, append=labels.size)[own], numbers[own]


def _shallow(a: Array, b: Array, saddles: Array, peaks: Array) -> Array:
    """Which passes, taken from the highest down, are no neck. Changes `peaks`."""
    joined = np.zeros(len(a), bool)
    parent, peak = np.arange(len(peaks), dtype=np.uint32).data, peaks.data

    def root(basin: int) -> int:
        while parent[basin] != basin:
            parent[basin] = parent[parent[basin]]
            basin = parent[basin]
        return basin

    for index, (one, other, saddle) in enumerate(zip(a.data, b.data, saddles.data, strict=True)):
        lower, higher = sorted((root(one), root(other)), key=peak.__getitem__)
        if peak[lower] - saddle < max(_DIP * peak[lower], _LEAST_DIP):
            parent[lower], joined[index] = higher, True
    return joined
