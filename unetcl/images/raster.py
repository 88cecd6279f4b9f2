"""What a reader finds in a file: an array that can be read box by box, and what its axes and values mean."""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal

import numpy as np

from unetcl.graph.shape import Array

MAX_SIDE = 1 << 20
MAX_PIXELS = 1 << 37  # all frames together; a large whole-slide image has about 2^34
MAX_BANDS = 4096
MAX_DECODED_PIXELS = 1 << 30  # of what can only be decoded at once: a PNG, a JPEG, one strip of a TIFF

Box = tuple[slice, ...]  # a start and a stop on every axis


class Unreadable(Exception):
    """Why a file cannot be used, worded to follow its name."""


def damaged(detail: object) -> Unreadable:
    return Unreadable(f"is damaged or cut short ({detail}). Copy or export it again.")


@dataclass(frozen=True)
class Metadata:
    """What a mask inherits from its image."""

    geotags: tuple[tuple[Any, ...], ...] = ()  # GeoTIFF tags: code, type, count, value
    pixel_size: tuple[float, float] | None = None  # width and height of a pixel, in µm
    calibrated: bool = False  # the pixel size is a measurement, not a printer's dots per inch
    stack: tuple[tuple[str, int], ...] = ()  # the axes that the frames run over, such as (("T", 2), ("Z", 5))
    z_step: float | None = None  # in µm
    dialect: Literal["plain", "imagej", "ome"] = "plain"


@dataclass
class Raster:
    shape: tuple[int, ...]
    axes: str  # a letter an axis: one Y, one X, and any number of F (frames) and C (bands)
    dtype: np.dtype
    read: Callable[[Box], Array]  # safe to call from several threads
    colour: Literal["bands", "rgb", "cmyk", "array"] = "bands"  # one band is grey; an array keeps its order
    alpha: Literal["straight", "premultiplied"] | None = None  # in the last band, or in the palette
    palette: Array | None = None  # uint8 rows of RGB or RGBA
    bits: int | None = None  # where the values fill less than their type
    white_is_zero: bool = False
    lossy: bool = False
    nodata: float | None = None
    orientation: int = 1  # as in EXIF
    metadata: Metadata = field(default_factory=Metadata)

    def size(self, letter: str) -> int:
        if self.axes.count(letter) == 1:
            return self.shape[self.axes.index(letter)]
        return math.prod(size for size, axis in zip(self.shape, self.axes, strict=True) if axis == letter)

    def check(self) -> None:
        height, width, frames, bands = map(self.size, "YXFC")
        if self.dtype.kind not in "buif":
            raise Unreadable(f"holds {self.dtype} values, but pixels must be integers or real numbers.")
        if min(self.shape) <= 0:
            raise Unreadable(f"has no pixels: its shape is {times(self.shape)}.")
        if max(height, width) > MAX_SIDE or frames * height * width > MAX_PIXELS or bands > MAX_BANDS:
            raise Unreadable(
                f"is too large: {times(self.shape)}. The limits are {MAX_SIDE:,} pixels a side, "
                f"{MAX_PIXELS:,} in all and {MAX_BANDS:,} bands. Split it."
            )


def check_decodable(height: int, width: int, what: str) -> None:
    if height * width > MAX_DECODED_PIXELS:
        raise Unreadable(
            f"is too large: {what} of {height}×{width} pixels must be decoded at once, and the limit for "
            f"that is {MAX_DECODED_PIXELS:,}. Save it as a tiled TIFF."
        )


def times(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "a single number"


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


class StoredArray:
    """An uncompressed C-order array in a file. Unlike a memory map, it keeps nothing resident."""

    def __init__(self, file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file, self._offset, self._shape, self._dtype = file, offset, shape, dtype
        self._strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        self._lock = threading.Lock()
        needed, found = offset + math.prod(shape) * dtype.itemsize, file.seek(0, 2)
        if found < needed:
            raise damaged(f"{found:,} bytes of {needed:,}")

    def read(self, box: Box) -> Array:
        # Each read is one run along `axis`. Later axes are wanted whole, or too short to be worth a seek.
        axis = len(box) - 1
        while axis and (extent(box)[axis] == self._shape[axis] or self._strides[axis - 1] <= 256):
            axis -= 1
        out = np.empty(extent(box)[: axis + 1] + self._shape[axis + 1 :], self._dtype)
        runs = out.reshape(math.prod(out.shape[:axis]), -1).view(np.uint8)
        steps = [
            range(part.start * stride, part.stop * stride, stride)
            for part, stride in zip(box[:axis], self._strides, strict=False)
        ]
        first = self._offset + box[axis].start * self._strides[axis]
        with self._lock:
            for run, offsets in zip(runs, itertools.product(*steps), strict=True):
                self._file.seek(first + sum(offsets))
                if self._file.readinto(run) != run.size:  # type: ignore[attr-defined]
                    raise damaged("it shrank while it was read")
        return out[(slice(None),) * (axis + 1) + box[axis + 1 :]]
