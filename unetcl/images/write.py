"""Masks, label images and probabilities, written piece by piece. A result appears complete or not at all.

    with mask_writer(path, (frames, height, width), classes, image.metadata) as write:
        write(piece, top, left, frame)

A piece is h×w, or d×h×w from that frame on. Pieces may have any size, must cover each pixel once, and may
come in any order and from several threads. The path's suffix chooses the format.
"""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import DTypeLike

from unetcl.errors import InputError
from unetcl.files import replacing
from unetcl.graph.shape import Array
from unetcl.images.palette import class_colours
from unetcl.images.png import PngEncoder
from unetcl.images.raster import Metadata, box_at, needs_extra
from unetcl.npy import npy_header

if TYPE_CHECKING:
    from unetcl.images.read import Image

TILE, STRIP = 512, 256  # the side of a large TIFF's tiles, and the height of a small one's strips
MAX_PNG_PIXELS, MAX_PNG_SIDE = 8192 * 8192, 32767  # viewers refuse or struggle beyond these
_SMALL = 1 << 22  # pixels of a PNG that is gathered in memory
_LARGE = 4096  # a longer side makes a pyramid. ImageJ reads strips only, but a map gets one from TILE on


class Write(Protocol):
    def __call__(
        self, piece: Array, top: int = 0, left: int = 0, frame: int = 0, valid: Array | None = None
    ) -> None:
        """`valid` is False where the image has no data. A TIFF of labels marks that."""


def mask_suffix(image: "Image", classes: int = 1, chosen: str | None = None) -> str:
    """That of the format that was chosen, or else of the one that keeps what the image's file says."""
    metadata = image.metadata
    if chosen == "zarr" and not find_spec("zarr"):
        raise InputError(needs_extra("--format zarr", "zarr"))
    if chosen == "png" and (image.frames > 1 or classes > 256):
        many = f"the {image.frames} frames of {image.path}" if image.frames > 1 else f"{classes} classes"
        raise InputError(f"A PNG cannot hold {many}. Use --format tif.")
    if chosen:
        return f".{chosen}"
    if metadata.dialect in ("nifti", "zarr"):
        return ".nii.gz" if metadata.dialect == "nifti" else ".zarr"
    large = image.height * image.width > MAX_PNG_PIXELS or max(image.height, image.width) > MAX_PNG_SIDE
    described = metadata.geotags or metadata.calibrated or metadata.nodata
    return ".tif" if image.frames > 1 or described or large or classes > 256 else ".png"


def write_mask(path: Path, mask: Array, classes: int, metadata: Metadata | None = None) -> None:
    """Writes H×W or frames×H×W class numbers, as `mask_writer` does."""
    with mask_writer(path, mask.shape, classes, metadata) as write:
        write(mask)


@contextmanager
def mask_writer(
    path: Path, shape: tuple[int, ...], classes: int, metadata: Metadata | None = None
) -> Iterator[Write]:
    """For a mask of H×W or frames×H×W. `classes` is the model's number of output channels.

    Several are stored as class numbers, with a palette. One is stored as 0 and 255, to be seen in any viewer,
    but as 0 and 1 in NIfTI and Zarr, whose viewers take labels.
    """
    shape, metadata, kind = (1, *shape)[-3:], metadata or Metadata(), path.suffix.lower()
    if kind == ".png" and (shape[0] > 1 or classes > 256):
        raise ValueError(f"a PNG cannot hold {shape[0]} frames of {classes} classes")
    on = np.uint8(1 if kind in (".gz", ".zarr") else 255)
    if kind == ".png" and shape[1] * shape[2] <= _SMALL:
        writer = _small_png_writer(path, shape, classes, metadata)
    else:
        writer = _plane_writer(path, shape, np.uint8 if classes <= 256 else np.uint16, metadata, classes)
    with writer as write:

        def write_binary(
            piece: Array, top: int = 0, left: int = 0, frame: int = 0, valid: Array | None = None
        ) -> None:
            write((piece != 0).view(np.uint8) * on, top, left, frame, valid)

        yield write if classes > 1 else write_binary


def label_writer(
    path: Path, shape: tuple[int, ...], count: int, metadata: Metadata, channels: int = 1
) -> AbstractContextManager[Write]:
    """For a TIFF of planes×H×W that holds the numbers of so many objects. A frame has `channels` planes."""
    return _plane_writer(
        path, shape, np.uint16 if count < 1 << 16 else np.uint32, metadata, channels=channels
    )


@contextmanager
def probability_writer(
    path: Path, shape: tuple[int, ...], metadata: Metadata | None = None
) -> Iterator[Write]:
    """For float32 values of ...×H×W×C, whose leading axes are counted as frames. Pieces end in C too.

    A .npy has that shape. A TIFF has a band or a plane for each channel.
    """
    frames, height, width, channels = math.prod(shape[:-3]), *shape[-3:]
    if path.suffix == ".npy":
        writer = _npy_writer(path, shape)
    else:
        planes = frames * channels, height, width
        writer = _plane_writer(path, planes, np.float32, metadata or Metadata(), channels=channels)
    with writer as write:

        def write_values(
            piece: Array, top: int = 0, left: int = 0, frame: int = 0, valid: Array | None = None
        ) -> None:
            if valid is not None:
                piece = np.where(valid[..., None], piece, np.float32("nan"))
            for number, values in enumerate(piece if piece.ndim == 4 else [np.atleast_3d(piece)], frame):
                if path.suffix == ".npy":
                    write(values, top, left, number)
                else:
                    write(np.moveaxis(values, 2, 0), top, left, number * channels)

        yield write_values


@contextmanager
def _npy_writer(path: Path, shape: tuple[int, ...]) -> Iterator[Write]:
    whole = math.prod(shape[:-3]), *shape[-3:]
    _, height, width, channels = whole
    lock, missing = threading.Lock(), math.prod(shape)
    with replacing(path) as temporary, temporary.open("wb") as file:
        start = file.write(npy_header(shape, "<f4"))

        def write(
            piece: Array, top: int = 0, left: int = 0, frame: int = 0, valid: Array | None = None
        ) -> None:
            nonlocal missing
            box_at((frame, top, left, 0), (1, *piece.shape), whole)
            rows = np.ascontiguousarray(piece, "<f4")
            with lock:
                missing -= rows.size
                for row, run in enumerate([rows] if rows.shape[1] == width else rows, frame * height + top):
                    file.seek(start + (row * width + left) * channels * 4)
                    file.write(run.data)

        yield write
        if missing:
            raise ValueError(f"the pieces do not cover {shape} once")


@contextmanager
def _plane_writer(
    path: Path,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    metadata: Metadata,
    classes: int = 1,
    channels: int = 1,
) -> Iterator[Write]:
    """Gathers planes×H×W on a canvas, and makes the file of that."""
    from unetcl.images.canvas import Canvas

    kind = path.suffix.lower()
    tiff, side = kind in (".tif", ".tiff"), max(shape[1:])
    tiled = kind == ".zarr" or (tiff and side > (TILE if metadata.geotags else _LARGE))
    block = (TILE, TILE) if tiled else (min(STRIP, shape[1]), shape[2])
    halvings = ((side - 1) // TILE).bit_length() if tiled else 0
    if kind == ".zarr" and metadata.dialect == "zarr" and metadata.header.levels > 1:
        halvings = metadata.header.levels - 1  # as a label image within the store would need
    with replacing(path) as temporary, ExitStack() as stack:
        canvas = stack.enter_context(Canvas(shape, dtype, block, temporary.parent, halvings))
        validity = None
        if tiff and metadata.nodata and canvas.dtype.kind != "f":
            validity = stack.enter_context(Canvas(shape, bool, block, temporary.parent, halvings))

        def write(
            piece: Array, top: int = 0, left: int = 0, frame: int = 0, valid: Array | None = None
        ) -> None:
            piece = piece.reshape(-1, *piece.shape[-2:]) if piece.ndim != 3 else piece
            canvas.write(piece, (frame, top, left))
            if validity:
                validity.write(
                    np.broadcast_to(True if valid is None else valid, piece.shape), (frame, top, left)
                )

        yield write
        for each in filter(None, (canvas, validity)):
            each.finish()
        if tiff:
            from unetcl.images.write_tiff import write_tiff

            palette = class_colours() if 1 < classes <= 256 else None
            write_tiff(temporary, canvas, validity, channels, palette, metadata)
        elif kind == ".zarr":
            from unetcl.images.write_zarr import write_zarr

            write_zarr(temporary, canvas, class_colours()[: max(classes, 2)], metadata)
        elif kind == ".gz":
            from unetcl.images.nifti import write_nifti

            write_nifti(temporary, canvas.rows(), shape, canvas.dtype, metadata)
        else:
            _write_png(temporary, canvas.rows(2 << 20), shape, classes, metadata)


@contextmanager
def _small_png_writer(
    path: Path, shape: tuple[int, ...], classes: int, metadata: Metadata
) -> Iterator[Write]:
    """Spares a folder of small images the canvas."""
    whole, sizes = np.empty(shape[1:], np.uint8), []

    def write(piece: Array, top: int = 0, left: int = 0, frame: int = 0, valid: Array | None = None) -> None:
        whole[box_at((top, left), piece.shape[-2:], whole.shape)] = piece
        sizes.append(piece.size)

    yield write
    if sum(sizes) != whole.size:
        raise ValueError(f"the pieces do not cover {shape} once")
    with replacing(path) as temporary:
        _write_png(temporary, [whole], shape, classes, metadata)


def _write_png(
    path: Path, rows: Iterable[Array], shape: tuple[int, ...], classes: int, metadata: Metadata
) -> None:
    with open(path, "wb", buffering=1 << 16) as file:
        encoder = PngEncoder(
            file, shape[1:], class_colours()[:classes] if classes > 1 else None, metadata.pixel_size
        )
        for some in rows:
            encoder.add(some)
        encoder.finish()
