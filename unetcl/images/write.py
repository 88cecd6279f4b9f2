"""Masks and probabilities, written whole or piece by piece. A file appears complete or not at all.

    with mask_writer(path, (frames, height, width), classes, image.metadata) as write:
        write(piece, top, left, frame)

Pieces may have any size, must cover each pixel once, and may come from several threads. In row-major order
memory stays bounded, and with corners on multiples of BLOCK a large TIFF holds nothing back.
"""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from unetcl.errors import InputError
from unetcl.files import replacing
from unetcl.graph.shape import Array
from unetcl.images.palette import class_colours
from unetcl.images.png import PngEncoder
from unetcl.images.raster import Metadata
from unetcl.npy import npy_header

if TYPE_CHECKING:
    from unetcl.images.read import Image

BLOCK = 256  # the side of a TIFF's tiles, and the height of a strip
MAX_PNG_PIXELS, MAX_PNG_SIDE = 8192 * 8192, 32767  # viewers refuse or struggle beyond these

Place = tuple[int, int, int]  # frame, top, left


class Write(Protocol):
    def __call__(self, piece: Array, top: int = 0, left: int = 0, frame: int = 0) -> None: ...


def mask_suffix(image: "Image") -> str:
    """ ".tif" for a stack or a georeferenced, calibrated or very large image, and else ".png"."""
    large = image.height * image.width > MAX_PNG_PIXELS or max(image.height, image.width) > MAX_PNG_SIDE
    return (
        ".tif" if image.frames > 1 or image.metadata.geotags or image.metadata.calibrated or large else ".png"
    )


def write_mask(path: Path, mask: Array, classes: int, metadata: Metadata | None = None) -> None:
    """Writes H×W or frames×H×W class numbers, as `mask_writer` does."""
    frames = mask.reshape(-1, *mask.shape[-2:])
    with mask_writer(path, frames.shape, classes, metadata) as write:
        for frame, piece in enumerate(frames):
            write(piece, frame=frame)


def mask_png(mask: Array, classes: int, metadata: Metadata) -> bytes:
    """A whole H×W mask of class numbers, as the PNG file that `mask_writer` would make of it."""
    palette = class_colours()[:classes] if classes > 1 else None
    encoder = PngEncoder(file := io.BytesIO(), mask.shape, palette, metadata.pixel_size)
    encoder.add(mask if classes > 1 else mask * np.uint8(255))
    encoder.finish()
    return file.getvalue()


@contextmanager
def mask_writer(
    path: Path, shape: tuple[int, ...], classes: int, metadata: Metadata | None = None
) -> Iterator[Write]:
    """Yields `write(piece, top, left, frame)` for h×w pieces of a mask of H×W or frames×H×W.

    `classes` is the model's number of output channels. One is stored as 0 and 255, and several as class
    numbers with a palette. The suffix of `path` chooses PNG or TIFF.
    """
    if classes > 256:
        raise InputError(f"A mask holds up to 256 classes, but the model has {classes}.")
    frames, height, width = (1, *shape)[-3:]
    palette = class_colours() if classes > 1 else None
    with replacing(path) as temporary:
        if path.suffix.lower() in (".tif", ".tiff"):
            from unetcl.images.write_tiff import tiff_blocks

            across = BLOCK if max(height, width) > 4096 else width  # ImageJ reads strips only
            sink = tiff_blocks(
                temporary, (frames, height, width), (BLOCK, across), palette, metadata or Metadata()
            )
        elif frames == 1:
            across = width
            sink = _png_blocks(temporary, (height, width), palette, metadata or Metadata(), classes)
        else:
            raise ValueError(f"a PNG cannot hold {frames} frames")
        with sink as store:
            blocks = _Blocks((frames, height, width), across, store, binary=classes == 1)
            yield blocks.write
            blocks.coverage.finish()


def write_probabilities(path: Path, values: Array) -> None:
    """Writes H×W×C or frames×H×W×C values as a float32 .npy."""
    with probability_writer(path, values.shape) as write:
        for frame, piece in enumerate(values.reshape(-1, *values.shape[-3:])):
            write(piece, frame=frame)


@contextmanager
def probability_writer(path: Path, shape: tuple[int, ...]) -> Iterator[Write]:
    """Yields `write(piece, top, left, frame)` for h×w×C pieces of a float32 .npy of H×W×C or frames×H×W×C."""
    frames, height, width, channels = (1, *shape)[-4:]
    coverage, lock = _Coverage((frames, height, width)), threading.Lock()
    with replacing(path) as temporary, temporary.open("wb") as file:
        start = file.write(npy_header(shape, "<f4"))

        def write(piece: Array, top: int = 0, left: int = 0, frame: int = 0) -> None:
            rows = np.ascontiguousarray(piece, "<f4").reshape(*piece.shape[:2], channels)
            with lock:
                coverage.add(rows, (frame, top, left))
                for row, run in enumerate([rows] if rows.shape[1] == width else rows, frame * height + top):
                    file.seek(start + (row * width + left) * channels * 4)
                    file.write(run.data)

        yield write
        coverage.finish()


class _Coverage:
    """Keeps a file with holes from being published."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._shape, self._missing = shape, shape[0] * shape[1] * shape[2]

    def add(self, piece: Array, place: Place) -> None:
        sizes = (1, *piece.shape[:2])
        if not all(
            0 <= at <= whole - size for at, size, whole in zip(place, sizes, self._shape, strict=True)
        ):
            raise ValueError(f"a piece of {piece.shape} at {place} is outside {self._shape}")
        self._missing -= sizes[1] * sizes[2]

    def finish(self) -> None:
        if self._missing:
            raise ValueError(f"the pieces do not cover {self._shape} once")


class _Blocks:
    """Cuts pieces into the file's own blocks, BLOCK rows by `across`, and stores each once it is full."""

    def __init__(
        self, shape: tuple[int, int, int], across: int, store: Callable[[Place, Array], None], binary: bool
    ) -> None:
        self._shape, self._across, self._store, self._binary = shape, across, store, binary
        self._partial: dict[Place, tuple[Array, int]] = {}  # a block, and how many of its pixels are set
        self._lock = threading.Lock()
        self.coverage = _Coverage(shape)

    def write(self, piece: Array, top: int = 0, left: int = 0, frame: int = 0) -> None:
        _, height, width = self._shape
        with self._lock:
            self.coverage.add(piece, (frame, top, left))
            for y in range(top - top % BLOCK, top + piece.shape[0], BLOCK):
                for x in range(left - left % self._across, left + piece.shape[1], self._across):
                    part = piece[
                        max(y - top, 0) : y + BLOCK - top, max(x - left, 0) : x + self._across - left
                    ]
                    size = min(BLOCK, height - y), min(self._across, width - x)
                    block, filled = self._partial.pop((frame, y, x), (np.zeros(size, np.uint8), 0))
                    target = block[max(top - y, 0) :, max(left - x, 0) :][: part.shape[0], : part.shape[1]]
                    target[:] = (part != 0) * np.uint8(255) if self._binary else part
                    if filled + part.size == block.size:
                        self._store((frame, y, x), block)
                    else:
                        self._partial[frame, y, x] = block, filled + part.size


@contextmanager
def _png_blocks(
    path: Path, shape: tuple[int, int], palette: Array | None, metadata: Metadata, classes: int
) -> Iterator[Callable[[Place, Array], None]]:
    waiting: dict[int, Array] = {}
    next_top = 0

    def store(place: Place, block: Array) -> None:
        nonlocal next_top
        waiting[place[1]] = block
        while next_top in waiting:
            encoder.add(waiting.pop(next_top))
            next_top += BLOCK

    with path.open("wb") as file:
        encoder = PngEncoder(file, shape, None if palette is None else palette[:classes], metadata.pixel_size)
        yield store
        encoder.finish()
