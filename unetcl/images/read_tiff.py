"""TIFF and BigTIFF: which pages are the image, and what its axes and values mean."""

import io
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

from unetcl.graph.shape import Array
from unetcl.images.chunks import Cell, ChunkedArray
from unetcl.images.colour import settle_alpha
from unetcl.images.raster import (
    Raster,
    Request,
    StoredArray,
    Unreadable,
    check_decodable,
    check_level,
    damaged,
    unread,
)
from unetcl.images.read_picture import pillow_reader
from unetcl.images.tiff_metadata import GEOTAGS, SMALLER_COPY, VALIDITY, read_metadata, read_nodata
from unetcl.images.tiff_pages import Pages

_GIVE_RGB = (COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC)
_PLAIN = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.SEPARATED,
)
_ALPHAS: dict[int, Any] = {EXTRASAMPLE.UNASSALPHA: "straight", EXTRASAMPLE.ASSOCALPHA: "premultiplied"}
_PILLOWS = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, COMPRESSION.OJPEG)
_opening = threading.local()


def read_tiff(file: BinaryIO, name: str, request: Request) -> Raster:
    lock = threading.Lock()
    with _complaints() as complaints:
        tiff = tifffile.TiffFile(file, _multifile=False)  # OME metadata may name other files
        _check_chain(tiff, file)
        if _has_stale_shape(tiff):
            tiff = tifffile.TiffFile(file, offset=0, is_shaped=False, is_imagej=False)
        group = _main_series(tiff, name)
        sizes = [(each.keyframe.imagelength, each.keyframe.imagewidth) for each in group[0].levels]
        sizes = sizes[: min(len(series.levels) for series in group)]
        check_level(request.level, sizes)
        chosen = [series.levels[request.level] for series in group]
        raster, letters = _raster(tiff, file, lock, chosen, request)
        raster.valid = _validity(tiff, file, lock, raster)
    _check_losses(tiff, complaints)

    page = group[0].keyframe
    long = [axis for axis, size in enumerate(raster.shape) if size > 1]
    stack = tuple((letters[n], raster.shape[n]) for kind in "FZ" for n in long if raster.axes[n] == kind)
    (height, width), raster.levels = sizes[request.level], tuple(sizes)
    metadata = read_metadata(tiff, group, stack, name)
    raster.metadata = metadata.coarser(sizes[0][1] / width, sizes[0][0] / height)
    raster.nodata = read_nodata(page)
    raster.maybe_slices = _maybe_slices(chosen[0]) and raster.colour == "rgb"
    settle_alpha(raster)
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

    if not tiff.series:
        raise damaged("no page holds an image")
    main = max(tiff.series, key=lambda series: series.keyframe.imagelength * series.keyframe.imagewidth)
    others = [
        series
        for series in tiff.series
        if layout(series) != layout(main) and not series.keyframe.subfiletype & (SMALLER_COPY | VALIDITY)
    ]
    if main.kind in ("generic", "shaped", "ome") and others:
        logging.getLogger("unetcl").warning(
            "%s holds images of several sizes or types, and only the largest is read. Save the others as "
            "files of their own to use them.",
            name,
        )
    return [series for series in tiff.series if layout(series) == layout(main)]


def _raster(tiff: Any, file: BinaryIO, lock: Any, group: list[Any], request: Request) -> tuple[Raster, str]:
    """The array, and tifffile's letter for each of its axes."""
    series, page = group[0], group[0].keyframe
    if page.dtype is None:
        raise Unreadable(f"has {page.bitspersample}-bit values of a kind that unetcl cannot read.")
    split = next(n for n in range(series.ndim + 1) if math.prod(series.shape[n:]) == page.size)
    outer, letters = series.shape[:split], series.axes[:split]
    if series.kind == "generic":
        outer, letters = (sum(len(member) for member in group),), "I"
    elif len(group) > 1:
        outer, letters = (len(group), *outer), "I" + letters
    shape = (*outer, *page.shaped)
    letters = _letters(series, shape, letters + "SZYXS", request)
    raster = Raster(shape, _axes(letters, shape, request.volume), page.dtype, unread)
    raster.check()

    if len(group) == 1 and series.is_truncated and series.dataoffset:  # ImageJ's way past 4 GB: one page
        dtype = page.dtype.newbyteorder(tiff.byteorder)
        raster.read = StoredArray(file, series.dataoffset, shape, dtype, lock).read
    else:
        pages = [member for each in group for member in each]
        if len(pages) != math.prod(outer) or any(member is None for member in pages):
            raise Unreadable(
                "lacks some of the planes that it lists. If they are in other files, save them as one."
            )
        if series.kind == "generic":
            pages.sort(key=lambda member: member.index)
        if any(_needs_pillow(member.keyframe) for member in pages):
            return _rendered(file, lock, pages), "IYXS"
        _check_codec(page)
        stored = Pages(file, lock, pages, outer)
        raster.read, raster.keep, raster.chunk_frames = stored.read, stored.keep, page.tiledepth
    _describe_values(raster, page, tiff.is_imagej)
    return raster, letters


def _axes(letters: str, shape: tuple[int, ...], volume: bool) -> str:
    """Z is the last of a stack's axes if it says so. For a 3-D network it is Z anywhere, or else the last."""
    axes = [letter if letter in "YX" else "C" if letter in "CS" else "F" for letter in letters]
    stack = [axis for axis, size in enumerate(shape) if size > 1 and axes[axis] == "F"]
    named = [axis for axis in (stack if volume else stack[-1:]) if letters[axis] == "Z"]
    for axis in (named or stack * volume)[-1:]:
        axes[axis] = "Z"
    return "".join(axes)


def _maybe_slices(series: Any) -> bool:
    """tifffile marks a bare array of 3×H×W or 4×H×W as planes of colour."""
    return bool(
        series.kind == "shaped" and series.axes.endswith("SYX") and "axes" not in series.keyframe.description
    )


def _letters(series: Any, shape: tuple[int, ...], letters: str, request: Request) -> str:
    """Corrects the pages' own axes by what the series says, and names the bands of a bare array."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    sizes = [shape[axis] for axis in long]
    named = "".join(letter for letter, size in zip(series.axes, series.shape, strict=True) if size > 1)
    if sizes != [size for size in series.shape if size > 1] or not named.count("Y") == named.count("X") == 1:
        return letters
    # The bands of a model that could not take the pages one by one.
    many = None if request.channels in ((1,) if request.volume else (1, 3)) else request.channels
    if (
        (request.volume or request.labels)
        and _maybe_slices(series)
        and (len(sizes) == 3 or sizes[-3] != many)
    ):
        named = named.replace("S", "Q")
    if request.volume:
        if named in ("QQYX", "QQQYX") and many in (sizes[-4], sizes[-3], sizes[-1]):
            ends = "CQYX" if sizes[-4] == many else "QCYX" if sizes[-3] == many else "QYXC"
            named = named[:-4] + ends
    elif named in ("QYX", "IYX") and not request.labels:
        if sizes[0] == many:
            named = "CYX"
        elif named == "QYX" and (sizes[2] == many or (sizes[2] <= 32 and sizes[2] < min(sizes[:2]))):
            named = "YXC"  # tifffile stores an H×W×20 array as H pages of W×20
    return "".join(named[long.index(axis)] if axis in long else "Q" for axis in range(len(shape)))


def _validity(tiff: Any, file: BinaryIO, lock: Any, raster: Raster) -> Raster | None:
    """GDAL's internal mask: a page of the image's size for each frame."""
    frames, size = raster.size("F") * raster.size("Z"), (raster.size("Y"), raster.size("X"))
    if len(tiff.pages) == 1 or (frames > 1 and not tiff.pages[-1].keyframe.subfiletype & VALIDITY):
        return None
    masks = [page for page in tiff.pages if page.keyframe.subfiletype & VALIDITY and page.shape[:2] == size]
    if len(masks) != frames:
        return None
    outer = raster.size("F"), raster.size("Z")
    key = masks[0].keyframe
    return Raster((*outer, *key.shaped), "FZCFYXC", key.dtype, Pages(file, lock, masks, outer).read)


def _check_codec(page: Any) -> None:
    try:
        tifffile.TIFF.DECOMPRESSORS[page.compression]
    except KeyError:
        kind = getattr(page.compression, "name", page.compression)
        raise Unreadable(
            f"uses the compression {kind}, which cannot be decoded here. Save it with LZW."
        ) from None


def _describe_values(raster: Raster, page: Any, imagej: bool) -> None:
    samples, extra = page.samplesperpixel, page.extrasamples
    if page.dtype.kind == "u" and isinstance(page.bitspersample, int):
        raster.bits = page.bitspersample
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
    # gdalwarp adds alpha after any number of bands.
    on_map = any(code in page.tags for code in GEOTAGS)
    if raster.colour == "rgb" and samples == 4 and not len(extra):  # OpenCV does not mark its alpha
        extra = (EXTRASAMPLE.UNASSALPHA,)
    if len(extra) and (samples == shown + 1 or (on_map and samples > shown)) and raster.palette is None:
        raster.alpha = _ALPHAS.get(extra[-1])
    if samples != shown + (raster.alpha is not None):
        raster.colour = "bands"


def _needs_pillow(page: Any) -> bool:
    """Fax, old-style JPEG, Lab and raw YCbCr, which tifffile misreads or hands over as stored."""
    if page.photometric in _PLAIN or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in _GIVE_RGB
    ):
        return page.compression in _PILLOWS
    if page.photometric not in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB):
        kind = getattr(page.photometric, "name", page.photometric)
        raise Unreadable(f"has colours of the kind {kind}, which unetcl cannot read. Save it as RGB or grey.")
    return True


def _rendered(file: BinaryIO, lock: Any, pages: list[Any]) -> Raster:
    """Pages that Pillow decodes whole, as grey or RGB."""
    key = pages[0].keyframe
    check_decodable((key.imagelength, key.imagewidth), "a page of this kind")
    shape = len(pages), key.imagelength, key.imagewidth, 1 if key.samplesperpixel == 1 else 3

    def decode(cell: Cell) -> Array:
        with lock:
            file.seek(0)
            picture = pillow_reader("Tiff")(io.BytesIO(file.read()))
        picture.seek(pages[cell[0]].index)
        picture.getexif().pop(274, None)  # the orientation is applied later, as for any page
        return np.asarray(picture.convert("L" if shape[3] == 1 else "RGB")).reshape(1, *shape[1:])

    stored = ChunkedArray((1, *shape[1:]), np.dtype(np.uint8), decode)
    colour: Any = "bands" if shape[3] == 1 else "rgb"
    return Raster(shape, "FYXC", np.dtype(np.uint8), stored.read, colour, held=4 * math.prod(shape[1:]))
