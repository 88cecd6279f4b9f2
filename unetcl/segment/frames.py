"""Pixels as the engine takes them: read by window, gaps filled, and scaled here or on the device."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.formats.source import Preprocessing
from unetcl.graph import Window
from unetcl.graph.ops import Pair
from unetcl.graph.shape import Array
from unetcl.segment.preprocess import depth_warning, fill_missing, fixed_scaling, measure_scaling
from unetcl.segment.tiling import crop, grid

_PIECE = 1024  # the side of the pieces that statistics are taken from
_fixed_scaling = lru_cache(16)(fixed_scaling)


class Frames(NamedTuple):
    """One image, or several of one size."""

    size: Pair
    read: Callable[[Window], Array]  # N×H×W×C
    scale: tuple[float, ...] | None  # still to be applied
    shift: tuple[float, ...] | None
    mask_size: Pair  # differs from `size` after resizing
    warning: str | None = None  # about the values

    def pixels(self) -> Array:
        return self.read(Window(0, 0, *self.size))

    def part(self, window: Window) -> "Frames":
        """A window as an image of its own, with the whole image's scaling."""

        def read(inner: Window) -> Array:
            top, left = window.top + inner.top, window.left + inner.left
            return self.read(Window(top, left, top + inner.height, left + inner.width))

        size = window.height, window.width
        return self._replace(size=size, read=read, mask_size=size)

    def holding(self, pixels: Array) -> "Frames":
        return self._replace(read=lambda window: crop(pixels, window))


def joined(parts: Sequence[Frames]) -> Frames:
    """Frames that agree in size, type and scaling, as one batch."""
    return parts[0].holding(np.concatenate([part.pixels() for part in parts])) if parts[1:] else parts[0]


def frames_of(
    read: Callable[[Window], Array],
    shape: tuple[int, int, int],
    dtype: np.dtype[np.generic],
    preprocessing: Preprocessing,
    resize_to: Pair | None = None,
) -> Frames:
    """From an H×W×C image that is read by window. Its statistics come from all of it."""
    height, width, channels = shape

    def pieces() -> Iterator[Array]:
        return map(read, grid(height, width, _PIECE))

    fixed = _fixed_scaling(preprocessing, dtype, channels)
    scale, shift = fixed or measure_scaling(preprocessing, pieces)
    missing, warning = 0, None
    if dtype.kind == "f" and (missing := sum(fill_missing(piece, scale, shift)[1] for piece in pieces())):
        if not any(np.isfinite(piece).any() for piece in pieces()):
            raise InputError("The image has no finite pixel: every value is NaN or infinite.")
        warning = f"NaN or infinity in {missing} of its pixels is left out of the statistics, and filled."
    elif depth_warning(preprocessing, dtype, 1):  # these values could be too dark
        peak = 0
        for piece in pieces():
            if (peak := max(peak, int(piece.max()))) and not depth_warning(preprocessing, dtype, peak):
                break
        warning = depth_warning(preprocessing, dtype, peak)

    def ready(window: Window) -> Array:
        pixels = fill_missing(read(window), scale, shift)[0] if missing else read(window)
        if not fixed:  # an engine keeps a plan for each scaling
            pixels = pixels * np.array(scale, np.float32)
            pixels += np.array(shift, np.float32)
        return pixels[None]

    size = height, width
    frames = Frames(size, ready, scale if fixed else None, shift if fixed else None, size, warning)
    if resize_to is None or resize_to == size:
        return frames
    return frames._replace(size=resize_to).holding(resized(frames.pixels(), resize_to))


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
