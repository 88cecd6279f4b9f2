"""The steps before the network: pixels are scaled, their gaps filled, and the whole resized."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.formats.recipe import Recipe
from unetcl.graph import Window
from unetcl.graph.shape import Array, Size
from unetcl.segment.pixels import Pixels
from unetcl.segment.preprocess import (
    BY_RANGE,
    Scaling,
    depth_warning,
    fill_missing,
    fixed_scaling,
    measure_scaling,
)
from unetcl.segment.tiling import crop, grid

_PIECE = 1024  # the side of the pieces that statistics are taken from
_fixed_scaling = lru_cache(16)(fixed_scaling)


class Prepared(NamedTuple):
    """Frames as an engine takes them."""

    size: Size
    read: Callable[[Window], Array]  # N×h×w×C
    scale: tuple[float, ...] | None = None  # left for the device to apply
    shift: tuple[float, ...] | None = None

    def whole(self) -> Array:
        return self.read(Window(0, 0, *self.size))

    def part(self, window: Window) -> "Prepared":
        """A window as an image of its own, with the whole image's scaling."""

        def read(inner: Window) -> Array:
            top, left = window.top + inner.top, window.left + inner.left
            return self.read(Window(top, left, top + inner.height, left + inner.width))

        return self._replace(size=(window.height, window.width), read=read)

    def holding(self, values: Array) -> "Prepared":
        return self._replace(size=values.shape[1:3], read=lambda window: crop(values, window))


def device_scaling(recipe: Recipe, dtype: np.dtype, channels: int) -> Scaling | None:
    """The scaling of pixels that need no look: it is the same for any of them, and they have no gaps."""
    as_they_are = dtype.kind == "u" and not recipe.clip
    return _fixed_scaling(recipe.preprocessing, dtype, channels) if as_they_are else None


class Preparation:
    """Prepares the frames of some pixels for a network that runs at `size`. `say` takes notices.

    The frames of a volume are checked together, and measured together unless the recipe says otherwise.
    `of_file` is the `file_scaling` of the file that they are a part of.
    """

    def __init__(
        self,
        pixels: Pixels,
        recipe: Recipe,
        size: Size,
        say: Callable[[str, str], None],
        volume: bool = False,
        of_file: Scaling | None = None,
    ) -> None:
        self._pixels, self._recipe, self._size, self._say = pixels, recipe, size, say
        self._preprocessing = recipe.preprocessing
        self._stored = pixels.dtype if pixels.nodata_in is None else pixels.nodata_in
        self._fixed = of_file or _fixed_scaling(recipe.preprocessing, self._stored, pixels.shape[-1])
        # Whether floats run to 1 or to 255 is always one decision for a file.
        together = recipe.statistics == "stack" or recipe.preprocessing.method in BY_RANGE
        self._together = pixels.is_stack and (together or (volume and not recipe.statistics))
        self._scalings: dict[range, Scaling] = {}
        if (code := recipe.orient) and pixels.affine is None:
            say(f"{pixels.name(0)} has no orientation, so it is taken to be {code} already.", "orient")

    def file_scaling(self) -> Scaling | None:
        """The scaling that all of a file's volumes must share, if there is one."""
        return self._scaling(0) if self._pixels.is_stack and self._preprocessing.method in BY_RANGE else None

    def frames(self, start: int, stop: int) -> Prepared:
        """These frames as one batch."""
        pixels = self._pixels
        if scaling := device_scaling(self._recipe, pixels.dtype, pixels.shape[-1]):
            for frame in range(start, stop):
                self._check_depth([frame])
            size = pixels.shape[1], pixels.shape[2]
            prepared = Prepared(size, lambda window: pixels.read(slice(start, stop), window), *scaling)
        else:
            prepared, *others = map(self._frame, range(start, stop))
            if others:
                prepared = prepared.holding(np.concatenate([one.whole() for one in (prepared, *others)]))
        if prepared.size == self._size:
            return prepared
        return prepared.holding(resized(prepared.whole(), self._size))

    def volume(self) -> tuple[Callable[[Window], Array], bool]:
        """What reads a box of all the frames, as new, scaled float32 values; and whether they have gaps."""
        frames = range(self._pixels.shape[0])
        gaps = self._check(frames)
        scalings = np.array([self._scaling(frame) for frame in frames], np.float32)[:, :, None, None]
        scale, shift = scalings[:, 0], scalings[:, 1]
        unscaled = (scale == 1).all() and not shift.any()

        def read(box: Window) -> Array:
            slices = box.slices[0]
            values = self._read(slices, box.plane).astype(np.float32)
            if not unscaled:
                values *= scale[slices]
                values += shift[slices]
            return values

        return read, gaps

    def _read(self, frames: slice, window: Window) -> Array:
        values, clip = self._pixels.read(frames, window), self._recipe.clip
        return values.astype(np.float32, copy=False).clip(*clip) if clip else values

    def _frame(self, frame: int) -> Prepared:
        """One frame. A scaling of its own is applied here, since an engine keeps a plan for each."""
        gaps, (scale, shift) = self._check([frame]), self._scaling(frame)

        def read(window: Window) -> Array:
            values = self._read(slice(frame, frame + 1), window)
            if gaps:
                values = fill_missing(values, scale, shift)[0]
            if not self._fixed:
                values = values * np.array(scale, np.float32)
                values += np.array(shift, np.float32)
            return values

        return Prepared(self._pixels.shape[1:3], read, *(self._fixed or (None, None)))

    def _scaling(self, frame: int) -> Scaling:
        frames = range(self._pixels.shape[0]) if self._together else range(frame, frame + 1)
        if not (scaling := self._fixed or self._scalings.get(frames)):
            if any(np.isfinite(values).any() for values in self._values(frames)):
                scaling = measure_scaling(self._preprocessing, lambda: self._values(frames))
            else:  # all of it is filled, whatever the scaling
                scaling = Scaling(*((value,) * self._pixels.shape[-1] for value in (1.0, 0.0)))
            self._scalings = {frames: scaling}
        return scaling

    def _values(self, frames: Sequence[int]) -> Iterator[Array]:
        """Every pixel of these frames once, in bounded memory."""
        for frame in frames:
            for window in grid(self._pixels.shape[1], self._pixels.shape[2], _PIECE):
                yield self._read(slice(frame, frame + 1), window)[0]

    def _check(self, frames: Sequence[int]) -> bool:
        """Say what is odd about the values. Returns whether they may have gaps."""
        self._check_depth(frames)
        pixels = self._pixels
        if pixels.nodata_in is not None or pixels.dtype.kind != "f":
            return pixels.nodata_in is not None
        gaps, any_finite, name = 0, False, pixels.name(frames[0])
        for values in self._values(frames):
            finite = np.isfinite(values)
            gaps += 0 if finite.all() else int(np.count_nonzero(~finite.all(-1)))
            any_finite = any_finite or bool(finite.any())
        if not any_finite:
            raise InputError(f"{name} has no finite pixel: every value is NaN or infinite.")
        if gaps:
            notice = f"NaN or infinity in {gaps} of its pixels is left out of the statistics, and filled."
            self._say(f"{name}: {notice}", "gaps")
        return gaps > 0

    def _check_depth(self, frames: Sequence[int]) -> None:
        """Say where 16-bit values fill so little of their range that the model sees nearly black."""
        dtype, peak = self._stored, 0
        if self._recipe.before or not depth_warning(self._preprocessing, dtype, 256):
            return
        for values in self._values(frames):
            peak = max(peak, int(np.fmax.reduce(values, None, initial=0)))
            if peak > 255 and not depth_warning(self._preprocessing, dtype, peak):
                return
        if notice := depth_warning(self._preprocessing, dtype, peak):
            self._say(f"{self._pixels.name(frames[0])}: {notice}", "depth")


def resized(values: Array, size: Size) -> Array:
    """N×H×W×C values as float32 of another size: averaged along an axis that shrinks, else interpolated."""
    import cv2

    result = np.empty((len(values), *size, values.shape[3]), np.float32)
    for image, channel in np.ndindex(len(values), values.shape[3]):
        plane = np.ascontiguousarray(values[image, :, :, channel], np.float32)
        for height, width in (size[0], plane.shape[1]), size:
            method = cv2.INTER_AREA if height * width < plane.size else cv2.INTER_LINEAR
            plane = cv2.resize(plane, (width, height), interpolation=method)
        result[image, :, :, channel] = plane
    return result
