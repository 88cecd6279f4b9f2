"""What a reader finds in a file: an array that can be read box by box, and what its axes and values mean."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Literal

import numpy as np

from unetcl.graph.shape import Array

MAX_SIDE = 1 << 20
MAX_PIXELS = 1 << 37  # all frames together; a large whole-slide image has about 2^34
MAX_BANDS = 4096
MAX_DECODED_PIXELS = 1 << 30  # of what can only be decoded at once: a PNG, a JPEG, one strip of a TIFF

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
UNKNOWN = (
    "is not an image that unetcl knows. Save it as PNG, JPEG, TIFF, BMP, WebP, GIF, AVIF, JPEG 2000, PNM, "
    "NIfTI or .npy."
)

Box = tuple[slice, ...]  # a start and a stop on every axis


class Unreadable(Exception):
    """Why a file cannot be used, worded to follow its name."""


def damaged(detail: object) -> Unreadable:
    return Unreadable(f"is damaged or cut short ({detail}). Copy or export it again.")


def needs_extra(what: str, extra: str) -> str:
    return f'{what} needs the {extra} extra: pip install "unetcl[{extra}]".'


@dataclass(frozen=True)
class Request:
    """What the caller knows that helps a reader."""

    channels: int | None = None  # the number of bands to look for; None where the user picks among them
    volume: bool = False  # for a 3-D network
    labels: bool = False  # a mask, whose one value a pixel leaves no doubt about its axes
    layout: str | None = None  # the axes of a .npy, such as "bczyx"
    level: int = 0  # of a pyramid
    sidecars: bool = True  # False where its folder is known to hold none


@dataclass(frozen=True)
class Metadata:
    """What results inherit from their image."""

    geotags: tuple[tuple[Any, ...], ...] = ()  # GeoTIFF tags: code, type, count, value
    pixel_size: tuple[float, float] | None = None  # width and height of a pixel, in µm
    calibrated: bool = False  # the pixel size is a measurement, not a printer's dots per inch
    stack: tuple[tuple[str, int], ...] = ()  # the axes that the frames run over, such as (("T", 2), ("Z", 5))
    z_step: float | None = None  # in µm
    dialect: Literal["plain", "imagej", "ome", "nifti", "zarr"] = "plain"
    unit: str = "µm"  # the one that the file states its lengths in; a key of MICROMETRES
    interval: float | None = None  # between frames in time, in seconds
    nodata: bool = False  # the file marks pixels as having no data
    band_names: tuple[str, ...] = ()
    downsample: tuple[float, float] = (1.0, 1.0)  # a pixel's width and height, in pixels of level 0
    affine: Array | None = field(default=None, compare=False)  # a NIfTI's, from x, y, z to the world
    header: Any = field(default=None, compare=False)  # the format's own, for a result in that format

    def same_grid(self, other: "Metadata") -> bool:
        """False for two NIfTIs whose voxels lie differently in the world, by more than rounding."""
        if self.affine is None or other.affine is None:
            return True
        voxel = np.abs(self.affine[:3, :3]).max()
        return bool((np.abs(self.affine - other.affine)[:3] <= voxel * np.array([1e-3] * 3 + [0.1])).all())

    def coarser(self, across: float, down: float) -> "Metadata":
        """For pixels that are so many times as wide and as high. The geotags are left to `maps`."""
        size = self.pixel_size and (self.pixel_size[0] * across, self.pixel_size[1] * down)
        return replace(
            self, pixel_size=size, downsample=(self.downsample[0] * across, self.downsample[1] * down)
        )


_NOTHING_KNOWN = Metadata()


@dataclass
class Raster:
    """`axes` has a letter an axis: one Y, one X, at most one Z, and any number of F (frames) and C (bands).

    Frames are counted over the F axes, and then fastest over Z.
    """

    shape: tuple[int, ...]
    axes: str
    dtype: np.dtype
    read: Callable[[Box], Array]  # safe to call from several threads
    colour: Literal["bands", "rgb", "cmyk", "array"] = "bands"  # one band is grey; an array keeps its order
    alpha: Literal["straight", "premultiplied"] | None = None  # in the last band, or in the palette
    palette: Array | None = None  # uint8 rows of RGB or RGBA
    bits: int | None = None  # where the values fill less than their type
    white_is_zero: bool = False
    lossy: bool = False
    maybe_slices: bool = False  # the bands are marked as colours only by a writer's default
    nodata: tuple[float | None, ...] = ()  # one value for all bands, or one a band
    valid: "Raster | None" = None  # 0 where there is no data
    orientation: int = 1  # as in EXIF
    metadata: Metadata = _NOTHING_KNOWN
    levels: tuple[tuple[int, int], ...] = ()  # the height and width at each level of a pyramid
    held: int = 0  # bytes of pixels that were decoded at once; `read` then gives views of them
    keep: Callable[[int], None] | None = None  # sets how many bytes of decoded chunks are kept
    chunk_frames: int = 1  # how many frames one chunk spans

    def __post_init__(self) -> None:
        self._sizes = dict.fromkeys("FZYXC", 1)
        for axis, size in zip(self.axes, self.shape, strict=True):
            self._sizes[axis] *= size

    def size(self, letter: str) -> int:
        return self._sizes[letter]

    def gather(self, frame: int, count: int, rows: slice, columns: slice) -> Array:
        """count×H×W×bands. Several frames must lie within one volume."""
        if self.axes == "YXC":
            return self.read((rows, columns, slice(0, self.shape[2])))[None]
        frame, z = divmod(frame, self.size("Z"))
        box = []
        for axis, size in zip(self.axes[::-1], self.shape[::-1], strict=True):
            if axis == "F":
                frame, index = divmod(frame, size)
                box.append(slice(index, index + 1))
            else:
                box.append({"Z": slice(z, z + count), "Y": rows, "X": columns, "C": slice(0, size)}[axis])
        spatial = [self.axes.index(axis) for axis in "ZYX" if axis in self.axes]
        stored = np.moveaxis(self.read(tuple(box[::-1])), spatial, range(len(spatial)))
        return stored.reshape(count, *extent((rows, columns)), -1)

    def check(self) -> None:
        height, width, bands = map(self.size, "YXC")
        frames = self.size("F") * self.size("Z")
        if self.dtype.kind not in "buif":
            raise Unreadable(f"holds {self.dtype} values, but pixels must be integers or real numbers.")
        if min(self.shape) <= 0:
            raise Unreadable(f"has no pixels: its shape is {times(self.shape)}.")
        if max(height, width) > MAX_SIDE or frames * height * width > MAX_PIXELS or bands > MAX_BANDS:
            raise Unreadable(
                f"is too large: {times(self.shape)}. The limits are {MAX_SIDE:,} pixels a side, "
                f"{MAX_PIXELS:,} in all and {MAX_BANDS:,} bands. Split it."
            )


def check_decodable(size: Sequence[int], what: str) -> None:
    if math.prod(size) > MAX_DECODED_PIXELS:
        raise Unreadable(
            f"is too large: {what} of {times(size)} pixels must be decoded at once, and the limit for "
            f"that is {MAX_DECODED_PIXELS:,}. Save it as a tiled TIFF."
        )


def check_level(level: int, sizes: Sequence[tuple[int, int]]) -> None:
    if not 0 <= level < len(sizes):
        listed = ", ".join(f"{number} ({times(size)})" for number, size in enumerate(sizes))
        raise Unreadable(f"has no level {level}, only {listed}. Choose one with --level, or use --spacing.")


def times(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def box_at(corner: tuple[int, ...], size: tuple[int, ...], whole: tuple[int, ...]) -> Box:
    """Where a piece lies, which must be within the whole."""
    if not all(0 <= at <= side - length for at, length, side in zip(corner, size, whole, strict=True)):
        raise ValueError(f"a piece of {size} at {corner} is outside {whole}")
    return tuple(slice(at, at + length) for at, length in zip(corner, size, strict=True))


def within(box: Box, corner: Sequence[int]) -> Box:
    """The box, counted from a corner."""
    return tuple(slice(part.start - at, part.stop - at) for part, at in zip(box, corner, strict=True))


def unread(box: Box) -> Array:
    """Stands for `Raster.read` while a header is being checked."""
    raise NotImplementedError


class Decoded:
    """Pixels that can only be decoded at once. That waits for the first read, so a caller can make room."""

    def __init__(self, decode: Callable[[], Array]) -> None:
        self._pixels: Array | Callable[[], Array] = decode
        self._lock = threading.Lock()

    @property
    def ready(self) -> bool:
        return not callable(self._pixels)

    def read(self, box: Box) -> Array:
        with self._lock:
            if callable(self._pixels):
                self._pixels = self._pixels()
            return self._pixels[box]


class StoredArray:
    """An uncompressed C-order array in a file. Unlike a memory map, it keeps nothing resident."""

    def __init__(
        self, file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype, lock: Any = None
    ) -> None:
        self._file, self._offset, self._shape, self._dtype = file, offset, shape, dtype
        self._strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        self._lock = lock or threading.Lock()
        needed, found = offset + math.prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size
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
