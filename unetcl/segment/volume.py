"""A volume that is read box by box, and the ways to see it: cropped, and along the network's axes."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from unetcl.cores import usable_cores
from unetcl.graph.shape import Array, Size, Window
from unetcl.segment.threads import ordered_map

T = TypeVar("T")
_PART = 1 << 19  # values handled at once, which stay in a core's cache from one step to the next
_THREADS = 8  # more only wait for memory


def whole(size: Size) -> Window:
    return Window(0, 0, 0, *size)


def moved(box: Window, by: Size) -> Window:
    return Window(*np.add(box, (*by, *by)).tolist())


def parts(box: Window, voxels: int) -> Iterator[Window]:
    """Boxes of about so many voxels that cover a box in order: whole slices, or else whole rows."""
    depth, height, width = box.size
    rows = max(voxels // max(width, 1), 1)
    slices = max(rows // max(height, 1), 1)
    for z, y in product(range(0, depth, slices), range(0, height if width else 0, rows)):
        yield moved(Window(z, y, 0, min(z + slices, depth), min(y + rows, height), width), box.starts)


class Volume(NamedTuple):
    size: Size
    channels: int
    read: Callable[[Window], Array]  # D×H×W×C; several threads call it

    @classmethod
    def of(cls, values: Array) -> "Volume":
        return cls(values.shape[:3], values.shape[3], lambda box: values[box.slices])

    def each(self, work: Callable[[Window, Array], T], box: Window | None = None) -> Iterator[T]:
        """The work's result for every part of a box and its values, in order, from several cores."""
        box = box or whole(self.size)
        threads = min(_THREADS, math.prod(box.size) * self.channels // (4 * _PART))
        threads = min(threads, usable_cores()) if threads > 1 else 1
        return ordered_map(
            lambda part: work(part, self.read(part)), parts(box, _PART // self.channels), threads
        )

    def gather(self, box: Window, out: Array | None = None) -> Array:
        """A box of any size as float32."""
        values = np.empty((*box.size, self.channels), np.float32) if out is None else out

        def place(part: Window, found: Array) -> None:
            values[moved(part, tuple(-start for start in box.starts)).slices] = found

        for _ in self.each(place, box):
            pass
        return values

    def changed(self, change: Callable[[Window, Array], Array]) -> "Volume":
        return self._replace(read=lambda box: change(box, self.read(box)))

    def cropped(self, box: Window) -> "Volume":
        return Volume(box.size, self.channels, lambda inner: self.read(moved(inner, box.starts)))


class Orientation(NamedTuple):
    """The network's axis k is the volume's `axes[k]`, backwards if k is in `flipped`."""

    axes: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[int, ...] = ()

    def then(self, order: tuple[int, ...]) -> "Orientation":
        """With its axes transposed."""
        flipped = tuple(new for new, old in enumerate(order) if old in self.flipped)
        return Orientation(tuple(self.axes[old] for old in order), flipped)

    def of(self, values: tuple[T, ...]) -> tuple[T, ...]:
        """From a value for each of the volume's axes to one for each of the network's."""
        return tuple(values[axis] for axis in self.axes)

    def box_back(self, box: Window, size: Size) -> Window:
        """A box of the network's `size`, on the volume's axes."""
        spans = [
            (length - stop, length - start) if axis in self.flipped else (start, stop)
            for axis, (length, (start, stop)) in enumerate(zip(size, box.spans, strict=True))
        ]
        return Window.of(spans[self.axes.index(axis)] for axis in range(3))

    def turned_back(self, values: Array) -> Array:
        """A view of values on the network's axes, on the volume's."""
        return np.flip(values, self.flipped).transpose(
            *map(self.axes.index, range(3)), *range(3, values.ndim)
        )

    def gather(self, volume: Volume, box: Window) -> Array:
        """A box on the network's axes. The volume is read in its own order, which is far quicker."""
        values = np.empty((*box.size, volume.channels), np.float32)
        volume.gather(self.box_back(box, self.of(volume.size)), self.turned_back(values))
        return values


def orientation_to(code: str, affine: Array) -> Orientation:
    """Turns a NIfTI's z, y, x so that x, y and z point where the three letters say, as RAS does."""
    from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

    moves = ornt_transform(io_orientation(affine), axcodes2ornt(code))[::-1]  # the new axis, and the sign
    new_axes = 2 - moves[:, 0].astype(int)
    return Orientation(tuple(np.argsort(new_axes).tolist()), tuple(new_axes[moves[:, 1] < 0].tolist()))
