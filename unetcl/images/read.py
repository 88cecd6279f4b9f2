"""Opening any image file: by its content, upright, in a model's channels, and a window at a time."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images import read_picture
from unetcl.images.colour import Converter
from unetcl.images.raster import Raster, Unreadable, damaged

_SUFFIXES = "png apng jpg jpeg jpe jfif bmp dib webp gif jp2 j2k pbm pgm ppm pnm tif tiff btf tf8 svs npy"
_PIECE_VALUES = 1 << 22
_SMALL_FILE = 120 << 10  # bytes


def is_image_name(path: Path | str) -> bool:
    """Whether a file met in a folder is meant to be an image. Its content decides how it is read."""
    return os.path.splitext(path)[1][1:].lower() in _SUFFIXES.split()


class Image:
    """An open image file. `read` may be called from several threads.

    `frames`, `height` and `width` are as a viewer shows them. `dtype` is what `read` gives, and `metadata`
    is for the writers. Whatever is wrong with the file, now or at a later read, raises InputError.
    """

    def __init__(self, path: Path, file: BinaryIO, raster: Raster, convert: Converter | None) -> None:
        self.path, self.raster, self._file = path, raster, file
        self._convert: Callable[[Array], Array] = convert or np.asarray
        self.dtype = convert.dtype if convert else raster.dtype
        self.frames, self.height, self.width = map(raster.size, "FYX")
        self.metadata = raster.metadata
        if raster.orientation > 4:
            self.height, self.width = self.width, self.height
            if size := self.metadata.pixel_size:
                self.metadata = dataclasses.replace(self.metadata, pixel_size=(size[1], size[0]))

    def read(self, frame: int = 0, window: Window | None = None) -> Array:
        """A new H×W×C array. TIFF and .npy files read only what the window needs."""
        top, left, bottom, right = window or (0, 0, self.height, self.width)
        if not (
            0 <= frame < self.frames and 0 <= top < bottom <= self.height and 0 <= left < right <= self.width
        ):
            raise ValueError(f"frame {frame}, {window} is outside {self.frames}×{self.height}×{self.width}")
        orientation = self.raster.orientation
        upside_down, mirrored = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
        rows = slice(self.height - bottom, self.height - top) if upside_down else slice(top, bottom)
        columns = slice(self.width - right, self.width - left) if mirrored else slice(left, right)
        with _explained(self.path):
            if orientation > 4:
                stored = self._stored(frame, columns, rows).swapaxes(0, 1)
            else:
                stored = self._stored(frame, rows, columns)
        return self._convert(stored[:: -1 if upside_down else 1, :: -1 if mirrored else 1])

    def windows(self) -> Iterator[Window]:
        """Windows of a few megabytes that cover a frame, row by row."""
        pixels = _PIECE_VALUES // max(4, self.raster.size("C"))  # the same for any mask, grey or in colour
        across = min(self.width, 4096)
        down = 1 << max(1, pixels // across).bit_length() - 1
        for top in range(0, self.height, down):
            for left in range(0, self.width, across):
                yield Window(top, left, min(top + down, self.height), min(left + across, self.width))

    def pieces(self, frame: int = 0) -> Iterator[Array]:
        """Every pixel of a frame once, in bounded memory: what `measure_scaling` takes."""
        return (self.read(frame, window) for window in self.windows())

    def _stored(self, frame: int, rows: slice, columns: slice) -> Array:
        raster = self.raster
        if raster.axes == "YXC":
            return raster.read((rows, columns, slice(0, raster.shape[2])))
        box = []
        for axis, size in zip(raster.axes[::-1], raster.shape[::-1], strict=True):
            if axis == "F":
                frame, index = divmod(frame, size)
                box.append(slice(index, index + 1))
            else:
                box.append({"Y": rows, "X": columns, "C": slice(0, size)}[axis])
        stored = np.moveaxis(
            raster.read(tuple(box[::-1])), [raster.axes.index(axis) for axis in "YX"], [0, 1]
        )
        return stored.reshape(*stored.shape[:2], -1)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_image(
    path: Path | str, channels: int, order: str = "rgb", pick: Sequence[int] | None = None
) -> Image:
    """An image for a model that takes `channels` in `order`, "rgb" or "bgr". Reads uint8, uint16 or float32.

    `pick` chooses among the file's bands, counted from 0; three stand for red, green and blue. A .npy is
    never reordered. PNG, JPEG and the like are decoded here, TIFF and .npy at each `read`.
    """
    path = path if isinstance(path, Path) else Path(path)
    with _explained(path), ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("rb", buffering=8192))  # spares a system call
        raster = _read_raster(file, str(path), channels if pick is None else None)
        image = Image(path, file, raster, Converter(raster, str(path), channels, order, pick))
        if image.dtype.kind == "f" and not _has_finite_pixel(image):
            raise Unreadable("has no finite pixel: every value is NaN, infinite or marked as missing.")
        on_failure.pop_all()
    return image


def open_stored(path: Path) -> Image:
    """An image whose `read` gives the values as they are stored, such as a palette's indices."""
    with _explained(path), ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("rb"))
        image = Image(path, file, _read_raster(file, str(path), 1), None)
        on_failure.pop_all()
    return image


def _read_raster(file: BinaryIO, name: str, channels: int | None) -> Raster:
    start = file.read(32)
    file.seek(0)
    if read_picture.SIGNATURES.match(start):
        raster = read_picture.read_picture(_contents(file), name)
    elif start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        from unetcl.images.read_tiff import read_tiff

        raster = read_tiff(file, name, channels)
    elif start.startswith(b"\x93NUMPY"):
        from unetcl.images.read_npy import read_npy

        raster = read_npy(file, channels)
    elif not start:
        raise Unreadable("is empty. Copy or export it again.")
    else:
        found = "is HEIC, AVIF or video" if start[4:8] == b"ftyp" else "is not an image that unetcl knows"
        raise Unreadable(f"{found}. Save it as PNG, JPEG, TIFF, BMP, WebP, GIF, JPEG 2000, PNM or .npy.")
    raster.check()
    return raster


def _contents(file: BinaryIO) -> bytes:
    """Of a small file, with fewer system calls than a plain `read`."""
    if len(data := file.read(_SMALL_FILE)) < _SMALL_FILE:
        return data
    file.seek(0)
    return file.read()


def _has_finite_pixel(image: Image) -> bool:
    if np.isfinite(image.read(0, Window(0, 0, 1, 1))).any():
        return True
    return any(np.isfinite(piece).any() for frame in range(image.frames) for piece in image.pieces(frame))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Unreadable as error:
        raise InputError(f"{path} {error}") from None
    except MemoryError:
        raise InputError(f"{path} is too large for the free memory. Save it as a tiled TIFF.") from None
    except Exception as error:  # the decoders raise every kind of exception on a damaged file
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        raise InputError(f"{path} {damaged(str(error) or type(error).__name__)}") from error
