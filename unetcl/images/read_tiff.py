"""TIFF and BigTIFF: which pages are the image, and what its axes and values mean."""

import dataclasses
import logging
import math
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from unetcl.images.raster import Raster, StoredArray, Unreadable, check_decodable, damaged
from unetcl.images.read_picture import decode_with_opencv, in_memory
from unetcl.images.tiff_metadata import GEOTAGS, read_metadata
from unetcl.images.tiff_pages import Pages

_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC)  # their decoders give RGB
_PLAIN = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.SEPARATED,
)
_opening = threading.local()


def read_tiff(file: BinaryIO, name: str, channels: int | None) -> Raster:
    """`channels` settles what unlabelled axes are, where it is known."""
    with _complaints() as complaints:
        tiff = tifffile.TiffFile(file, _multifile=False)  # OME metadata may name other files
        _check_chain(tiff, file)
        if _has_stale_shape(tiff):
            tiff = tifffile.TiffFile(file, offset=0, is_shaped=False, is_imagej=False)
        group = _main_series(tiff, name)
        raster, letters = _raster(tiff, file, group, channels)
        page = group[0].keyframe
        _describe_values(raster, page, tiff.is_imagej)
    _check_losses(tiff, complaints)

    sizes = zip(letters, raster.shape, raster.axes, strict=True)
    metadata = read_metadata(
        tiff, page, tuple((letter, n) for letter, n, axis in sizes if axis == "F" and n > 1)
    )
    if page.photometric not in _PLAIN and not (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG
    ):
        return dataclasses.replace(_rendered(file, raster, page), metadata=metadata)
    raster.metadata = metadata
    if raster.alpha and _alpha_is_data(raster):
        raster.alpha, raster.colour = None, "bands"
    if not metadata.geotags and page.tags.valueof(274) in range(1, 9):  # maps are placed by their own tags
        raster.orientation = int(page.tags.valueof(274))
    return raster


def _hold_back(record: logging.LogRecord) -> bool:
    if (complaints := getattr(_opening, "complaints", None)) is not None:
        complaints.append(record.getMessage())
    return complaints is None


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """What tifffile logs in this thread: it skips what is damaged, and carries on."""
    logging.getLogger("tifffile").addFilter(_hold_back)
    _opening.complaints = []
    try:
        yield _opening.complaints
    finally:
        _opening.complaints = None


def _check_chain(tiff: Any, file: BinaryIO) -> None:
    """The last page must say that it is the last, or a stack that is cut short would just look shorter."""
    if not len(tiff.pages):
        raise damaged("its first page is missing")
    file.seek(tiff.pages.next_page_offset)
    link = file.read(tiff.tiff.offsetsize)
    if len(link) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, link)[0]:
        raise damaged(f"nothing can be read after page {len(tiff.pages)}")


def _check_losses(tiff: Any, complaints: list[str]) -> None:
    """Refuses what tifffile skipped, unless it is harmless: a vendor's tag, or a description gone stale."""
    for text in complaints:
        tag = re.search(r"TiffTag (\d+) .*invalid value offset", text)
        if tag and (int(tag[1]) < 32768 or int(tag[1]) in GEOTAGS):
            raise damaged(f"the tag {tag[1]} points outside it")
    if tiff.is_imagej and tiff.series[0].kind == "generic" and _planes_follow(tiff):
        raise damaged("it holds fewer planes than it lists")


def _planes_follow(tiff: Any) -> bool:
    """Whether the only page is followed by more pixels, which just the description accounts for."""
    page = tiff.pages[0]
    if len(tiff.pages) > 1 or not page.is_final:
        return False
    return bool(page.offset < page.dataoffsets[0] + page.nbytes < tiff.filehandle.size - 16)


def _has_stale_shape(tiff: Any) -> bool:
    """An editor that saves a part of a stack may keep the description of all of it."""
    page = tiff.pages[0]
    shape = re.match(r'{"shape": \[([\d, ]+)]', page.description)
    listed = math.prod(map(int, shape[1].split(","))) if shape else 0
    if planes := re.match(r"ImageJ=.*\nimages=(\d+)", page.description):
        listed = int(planes[1]) * page.imagelength * page.imagewidth
    return listed > len(tiff.pages) * page.size and not _planes_follow(tiff)


def _main_series(tiff: Any, name: str) -> list[Any]:
    """The largest image, and those like it: a stack written page by page is many series to tifffile."""

    def layout(series: Any) -> tuple[Any, ...]:
        shape = series.keyframe.shape if series.kind == "generic" else series.shape
        return shape, series.dtype, series.keyframe.photometric

    main = max(tiff.series, key=lambda series: series.keyframe.imagelength * series.keyframe.imagewidth)
    # Subfile types 1 and 4 are smaller copies and validity masks.
    others = [
        series
        for series in tiff.series
        if layout(series) != layout(main) and not series.keyframe.subfiletype & 5
    ]
    if main.kind in ("generic", "shaped", "ome") and others:
        logging.getLogger("unetcl").warning(
            "%s holds images of several sizes or types, and only the largest is read. Save the others as "
            "files of their own to use them.",
            name,
        )
    return [series for series in tiff.series if layout(series) == layout(main)]


def _raster(tiff: Any, file: BinaryIO, group: list[Any], channels: int | None) -> tuple[Raster, str]:
    """The array, and tifffile's letter for each of its axes."""
    series, page = group[0], group[0].keyframe
    if page.dtype is None:
        raise Unreadable(f"has {page.bitspersample}-bit values of a kind that unetcl cannot read.")
    _check_codec(page)
    split = next(n for n in range(series.ndim + 1) if math.prod(series.shape[n:]) == page.size)
    outer, letters = series.shape[:split], series.axes[:split]
    if series.kind == "generic":
        outer, letters = (sum(len(member) for member in group),), "I"
    elif len(group) > 1:
        outer, letters = (len(group), *outer), "I" + letters
    shape = (*outer, *page.shaped)
    letters = _letters(series, shape, letters + "SZYXS", channels)
    axes = "".join(letter if letter in "YX" else "C" if letter in "CS" else "F" for letter in letters)
    raster = Raster(shape, axes, page.dtype, np.empty(0).__getitem__)
    raster.check()

    if (
        len(group) == 1 and series.is_truncated and series.dataoffset
    ):  # ImageJ's way past 4 GB: one page for all
        raster.read = StoredArray(
            file, series.dataoffset, shape, page.dtype.newbyteorder(tiff.byteorder)
        ).read
        return raster, letters
    pages = [member for each in group for member in each]
    if len(pages) != math.prod(outer) or any(member is None for member in pages):
        raise Unreadable(
            "lacks some of the planes that it lists. If they are in other files, save them as one."
        )
    if series.kind == "generic":
        pages.sort(key=lambda member: member.index)
    raster.read = Pages(file, pages, outer).read
    return raster, letters


def _letters(series: Any, shape: tuple[int, ...], letters: str, channels: int | None) -> str:
    """Corrects the pages' own axes by what the series says, and names the bands of a bare array."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    sizes = [shape[axis] for axis in long]
    named = "".join(letter for letter, size in zip(series.axes, series.shape, strict=True) if size > 1)
    if sizes != [size for size in series.shape if size > 1] or not named.count("Y") == named.count("X") == 1:
        return letters
    if named in ("QYX", "IYX"):
        many = None if channels in (1, 3) else channels  # a model that could not take the pages one by one
        if sizes[0] == many:
            named = "CYX"
        elif named == "QYX" and (sizes[2] == many or (sizes[2] <= 32 and sizes[2] < min(sizes[:2]))):
            named = "YXC"  # tifffile stores an H×W×20 array as H pages of W×20
    return "".join(named[long.index(axis)] if axis in long else "Q" for axis in range(len(shape)))


def _check_codec(page: Any) -> None:
    try:
        tifffile.TIFF.DECOMPRESSORS[page.compression]
    except KeyError as error:
        remedy = "Install imagecodecs" if "imagecodecs" in str(error) else "Save it with LZW or Deflate"
        kind = getattr(page.compression, "name", page.compression)
        raise Unreadable(f"uses the compression {kind}, which cannot be decoded here. {remedy}.") from None


def _describe_values(raster: Raster, page: Any, imagej: bool) -> None:
    samples, extra = page.samplesperpixel, page.extrasamples
    if page.dtype.kind == "u" and isinstance(page.bitspersample, int):
        raster.bits = page.bitspersample
    if 42113 in page.tags:  # GDAL's mark for missing values
        try:
            raster.nodata = float(page.tags.valueof(42113))
        except ValueError:
            raster.nodata = None
    raster.white_is_zero = page.photometric == PHOTOMETRIC.MINISWHITE and samples <= 2
    if raster.size("C") != samples:
        raster.white_is_zero = False
        return
    shown = 1
    if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        raster.colour, shown = "rgb", 3
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        raster.colour, shown = "cmyk", 4
    elif page.photometric == PHOTOMETRIC.PALETTE and not imagej:  # ImageJ's table only tints measurements
        table = np.asarray(page.colormap).T
        raster.palette = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
    if samples == shown + 1 and len(extra) == 1 and raster.palette is None:
        raster.alpha = {EXTRASAMPLE.UNASSALPHA: "straight", EXTRASAMPLE.ASSOCALPHA: "premultiplied"}.get(
            extra[0]
        )  # type: ignore[assignment]
    if samples != shown + (raster.alpha is not None):
        raster.colour = "bands"


def _alpha_is_data(raster: Raster) -> bool:
    """GDAL and tifffile mark any fourth band as alpha, near infrared too. Real alpha is mostly on or off."""
    middle = [
        slice(max(size // 2 - 64, 0), min(size // 2 + 64, size)) if axis in "YX" else slice(size - 1, size)
        for axis, size in zip(raster.axes, raster.shape, strict=True)
    ]
    alpha = raster.read(tuple(middle))
    picture = alpha.dtype.kind == "u" and (alpha.itemsize == 1 or not (alpha % 257).any())
    if (picture and not raster.metadata.geotags) or alpha.min() == alpha.max():
        return False
    opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    return bool(np.isin(alpha, (0, opaque)).mean() < 0.5)


def _rendered(file: BinaryIO, raster: Raster, page: Any) -> Raster:
    """Lab and raw YCbCr, which OpenCV's libtiff turns into upright RGB."""
    if page.photometric not in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB) or raster.size("F") > 1 or page.index:
        kind = getattr(page.photometric, "name", page.photometric)
        raise Unreadable(
            f"has colours of the kind {kind}, which unetcl cannot read here. Save it as RGB or grey."
        )
    check_decodable(page.imagelength, page.imagewidth, "an image")
    file.seek(0)
    return in_memory(decode_with_opencv(file.read()))
