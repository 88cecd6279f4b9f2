"""The steps before the network: pixels are scaled, their gaps filled, and the whole resized."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.formats.recipe import Preprocessing
from unetcl.graph import Window
from unetcl.graph.ops import Pair
from unetcl.graph.shape import Array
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

    size: Pair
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


def device_scaling(preprocessing: Preprocessing, dtype: np.dtype, channels: int) -> Scaling | None:
    """The scaling of pixels that need no look: it is the same for any of them, and they have no gaps."""
    return _fixed_scaling(preprocessing, dtype, channels) if dtype.kind == "u" else None


class Preparation:
    """Prepares the frames of some pixels for a network that runs at `size`. `say` takes notices."""

    def __init__(
        self, pixels: Pixels, preprocessing: Preprocessing, size: Pair, say: Callable[[str, str], None]
    ) -> None:
        self._pixels, self._preprocessing, self._size, self._say = pixels, preprocessing, size, say
        self._stored = pixels.dtype if pixels.nodata_in is None else pixels.nodata_in
        self._fixed = _fixed_scaling(preprocessing, self._stored, pixels.shape[-1])

    def frames(self, start: int, stop: int) -> Prepared:
        """These frames as one batch."""
        pixels = self._pixels
        if self._fixed and pixels.dtype.kind == "u":
            self._check_depth(range(start, stop))
            size = pixels.shape[1], pixels.shape[2]
            prepared = Prepared(size, lambda window: pixels.read(slice(start, stop), window), *self._fixed)
        else:
            prepared, *others = map(self._frame, range(start, stop))
            if others:
                prepared = prepared.holding(np.concatenate([one.whole() for one in (prepared, *others)]))
        if prepared.size == self._size:
            return prepared
        return prepared.holding(resized(prepared.whole(), self._size))

    def _frame(self, frame: int) -> Prepared:
        """One frame. A scaling of its own is applied here, since an engine keeps a plan for each."""
        pixels = self._pixels
        try:
            scale, shift = self._scaling(frame)
            gaps = pixels.nodata_in is not None or (pixels.dtype.kind == "f" and self._has_gaps(frame))
        except InputError as error:
            name = pixels.name(frame)
            raise InputError(str(error) if name[:9] in str(error) else f"{name}: {error}") from None
        self._check_depth([frame])

        def read(window: Window) -> Array:
            values = pixels.read(slice(frame, frame + 1), window)
            if gaps:
                values = fill_missing(values, scale, shift)[0]
            if not self._fixed:
                values = values * np.array(scale, np.float32)
                values += np.array(shift, np.float32)
            return values

        return Prepared((pixels.shape[1], pixels.shape[2]), read, *(self._fixed or (None, None)))

    def _scaling(self, frame: int) -> Scaling:
        if self._fixed:
            return self._fixed
        if self._pixels.nodata_in is not None and not any(
            np.isfinite(v).any() for v in self._values([frame])
        ):
            return Scaling((1.0,), (0.0,))  # all of it is no-data, and so are its results
        if self._pixels.is_stack and self._preprocessing.method in BY_RANGE:
            return self._stack_scaling  # whether floats run to 1 or to 255 is one decision for a file
        return measure_scaling(self._preprocessing, lambda: self._values([frame]))

    @cached_property
    def _stack_scaling(self) -> Scaling:
        return measure_scaling(self._preprocessing, lambda: self._values(range(self._pixels.shape[0])))

    def _values(self, frames: Sequence[int]) -> Iterator[Array]:
        """Every pixel of these frames once, in bounded memory."""
        pixels = self._pixels
        for frame in frames:
            for window in grid(pixels.shape[1], pixels.shape[2], _PIECE):
                yield pixels.read(slice(frame, frame + 1), window)[0]

    def _has_gaps(self, frame: int) -> bool:
        gaps, any_finite = 0, False
        for values in self._values([frame]):
            finite = np.isfinite(values)
            gaps += 0 if finite.all() else int(np.count_nonzero(~finite.all(-1)))
            any_finite = any_finite or bool(finite.any())
        if gaps and not any_finite:
            raise InputError("The image has no finite pixel: every value is NaN or infinite.")
        if gaps:
            notice = f"NaN or infinity in {gaps} of its pixels is left out of the statistics, and filled."
            self._say(f"{self._pixels.name(frame)}: {notice}", "gaps")
        return gaps > 0

    def _check_depth(self, frames: Sequence[int]) -> None:
        """Say where 16-bit values fill so little of their range that the model sees nearly black."""
        dtype = self._stored
        for frame in frames if depth_warning(self._preprocessing, dtype, 1) else ():
            peak = 0
            for values in self._values([frame]):
                peak = max(peak, int(np.fmax.reduce(values, None, initial=0)))
                if peak and not depth_warning(self._preprocessing, dtype, peak):
                    break
            if notice := depth_warning(self._preprocessing, dtype, peak):
                self._say(f"{self._pixels.name(frame)}: {notice}", "depth")


def resized(values: Array, size: Pair) -> Array:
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
