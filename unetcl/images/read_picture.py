"""Formats that are decoded whole, each by one library in one call.

Pillow reads them, but for what it would cut to 8 bits or 4 bands: JPEG 2000, deep JPEG and colour PNG go
to imagecodecs, and PNM to OpenCV.
"""

import importlib
import io
import logging
import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from unetcl.graph.shape import Array
from unetcl.images.colour import settle_alpha
from unetcl.images.raster import Decoded, Metadata, Raster, Unreadable, check_decodable, damaged

_ORIENTATION = 274  # EXIF's tag
_PNG_NOTES = re.compile(b"tRNS|pHYs|eXIf|acTL")
_PNG_BANDS = {2: 3, 4: 2, 6: 4}  # by colour type
_LIBPNG_SIDE = 1_000_000
_JP2_CMYK = b"colr\x01\0\0\0\0\0\x0c"  # the box that names the colour space
_PNM_WHITE = re.compile(rb"P[56](?:(?:\s|#.*\n)+(\d+)){3}")
_DEEP_JPEG = re.compile(rb"\xff[\xc1\xc3]\x00[\x0b\x11][\x09-\x10](....)[\x01\x03]", re.DOTALL)


def _raster(shape: tuple[int, ...], dtype: DTypeLike, decode: Callable[[], Array]) -> Raster:
    """Grey or RGB pixels, with or without alpha, or more bands than a picture has."""
    dtype, bands = np.dtype(dtype), shape[2]
    raster = Raster(shape, "YXC", dtype, Decoded(lambda: decode().reshape(shape)).read)
    raster.colour, raster.held = "rgb" if bands in (3, 4) else "bands", math.prod(shape) * dtype.itemsize
    raster.alpha = "straight" if bands in (2, 4) else None
    return raster


def _in_memory(pixels: Array) -> Raster:
    return _raster(np.atleast_3d(pixels).shape, pixels.dtype, lambda: pixels)


@cache
def pillow_reader(kind: str) -> Any:
    """Pillow's class for one format. `Image.open` would load several, and guess among them."""
    from PIL import Image, PngImagePlugin

    Image.MAX_IMAGE_PIXELS = None  # check_decodable has the limit
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of notes
    return getattr(importlib.import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")


def _opened(kind: str, data: bytes, name: str) -> Any:
    picture = pillow_reader(kind)(io.BytesIO(data))
    check_decodable((picture.height, picture.width), "a picture")
    if getattr(picture, "is_animated", False):
        logging.getLogger("unetcl").warning(
            "%s is animated, and only its first frame is read. Save it as a TIFF stack to use them all.", name
        )
    return picture


def _orientation(notes: dict[str, Any]) -> int:
    """Like a viewer, takes a broken EXIF block to mean upright."""
    if "exif" in notes:
        from PIL import Image

        with suppress(Exception):
            (exif := Image.Exif()).load(notes["exif"])
            return range(9).index(exif[_ORIENTATION]) or 1
    return 1


def _by_pillow(picture: Any, unstretch: int = 1) -> Raster:
    """A palette's indices survive, as they are a mask's classes."""
    from PIL import Image, ImageMode

    mode = ImageMode.getmode({"CMYK": "RGB", "1": "L"}.get(picture.mode, picture.mode))

    def decode() -> Array:
        with picture:
            pixels = np.asarray(picture if picture.mode == mode.mode else picture.convert(mode.mode))
        return pixels // unstretch if unstretch > 1 else pixels

    raster = _raster((picture.height, picture.width, len(mode.bands)), mode.typestr, decode)
    clear = picture.info.get("transparency")
    if mode.mode == "P" or (mode.mode == "L" and clear is not None):
        # What Pillow makes of each value, with the file's transparency.
        ramp = Image.frombytes(mode.mode, (256, 1), bytes(n * unstretch % 256 for n in range(256)))
        if mode.mode == "P" and picture.palette:
            ramp.putpalette(picture.palette)
        ramp.info = {} if clear is None else {"transparency": clear * unstretch}
        raster.palette = np.asarray(ramp.convert("RGB" if clear is None else "RGBA"))[0]
        raster.alpha = None if clear is None else "straight"
    raster.orientation = _orientation(picture.info)
    return raster


def _read_with_pillow(kind: str, data: bytes, name: str) -> Raster:
    return _by_pillow(_opened(kind, data, name))


def _read_png(data: bytes, name: str) -> Raster:
    if len(data) < 33 or data[12:16] != b"IHDR":
        raise damaged("its header is missing")
    width, height, bits, colour = struct.unpack_from(">IIBB", data, 16)
    check_decodable((height, width), "a picture")
    by_pillow = colour in (0, 3) or (colour, bits) == (4, 8)
    # Reading the notes takes Pillow a fifth of the time that a small picture's pixels need.
    has_notes = by_pillow or _PNG_NOTES.search(data, 0, data.find(b"IDAT"))
    picture = _opened("Png", data, name) if has_notes else None
    notes = picture.info if picture else {}
    if by_pillow:
        pillow_reader("Png")(io.BytesIO(data)).verify()  # decoding alone skips the checksums
        few = colour == 0 and bits in (2, 4)  # Pillow stretches these to 255
        raster = _by_pillow(picture, 255 // (2**bits - 1) if few else 1)
        raster.bits = bits if few else None
    elif colour in _PNG_BANDS and bits in (8, 16):
        huge = max(height, width) > _LIBPNG_SIDE
        if bits == 16 and huge:
            raise Unreadable(
                f"is too large: 16-bit colour PNG is limited to {_LIBPNG_SIDE:,} a side. Save it as TIFF."
            )
        key = notes.get("transparency")
        shape = height, width, _PNG_BANDS[colour] + (key is not None)
        decode = partial(_huge_colour_png, data, key) if huge else partial(_colour_png, data)
        raster = _raster(shape, f"u{bits // 8}", decode)
        raster.orientation = _orientation(notes)
    else:
        raise damaged("its header names no kind of pixel")
    if all(dpi := notes.get("dpi", (0, 0))):
        raster.metadata = Metadata(pixel_size=(25400 / dpi[0], 25400 / dpi[1]))
    return raster


def _colour_png(data: bytes) -> Array:
    import imagecodecs

    logging.getLogger("imagecodecs").disabled = True  # libpng's remarks on files that it reads well
    return imagecodecs.png_decode(data)  # in two thirds of Pillow's time


def _huge_colour_png(data: bytes, key: tuple[int, ...] | None) -> Array:
    """For sides that libpng refuses. `key` is the colour that stands for transparent."""
    import imagecodecs

    pillow_reader("Png")(io.BytesIO(data)).verify()  # spng skips the last chunk's checksum
    pixels = imagecodecs.spng_decode(data)
    if key is None:
        return pixels
    return np.dstack([pixels[..., :3], (pixels[..., :3] != key).any(-1) * np.uint8(255)])


def _read_jpeg(data: bytes, name: str) -> Raster:
    if header := _DEEP_JPEG.search(data, 0, 1 << 16):
        import imagecodecs

        check_decodable(struct.unpack(">HH", header[1]), "a JPEG")
        if b"\xff\xd9" not in data[header.end() :]:
            raise damaged("the JPEG has no end marker")
        raster = _in_memory(imagecodecs.jpeg8_decode(data))
    else:
        raster = _read_with_pillow("Jpeg", data, name)
    raster.lossy = True
    return raster


def _read_webp(data: bytes, name: str) -> Raster:
    raster = _read_with_pillow("WebP", data, name)
    raster.lossy = re.search(rb"(?s)VP8 .{7}\x9d\x01\x2a", data) is not None
    return raster


def _read_bmp(data: bytes, name: str) -> Raster:
    raster = _read_with_pillow("Bmp", data, name)
    if raster.alpha and not (pixels := raster.read((slice(None),)))[..., 3].any():
        return _in_memory(pixels[..., :3])  # padding, not alpha
    return raster


def _read_jpeg_2000(data: bytes, name: str) -> Raster:
    import imagecodecs

    if size := re.search(rb"\xff\x4f\xff\x51....(.{16})", data, re.DOTALL):
        right, bottom, left, top = struct.unpack(">4I", size[1])
        check_decodable((bottom - top, right - left), "a JPEG 2000")
    raster = _in_memory(imagecodecs.jpeg2k_decode(data, planar=False))
    if raster.size("C") == 4 and _JP2_CMYK in data[:4096]:
        raster.colour, raster.alpha = "cmyk", None
    settle_alpha(raster)
    return raster


def _read_pnm(data: bytes, name: str) -> Raster:
    import cv2

    check_decodable(pillow_reader("Ppm")(io.BytesIO(data)).size[::-1], "a picture")
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise damaged("its pixels cannot be decoded")
    raster = _in_memory(np.atleast_3d(pixels)[..., ::-1])
    # OpenCV stretches few levels to 255 only where they are written as text.
    if (white := _PNM_WHITE.match(data)) and int(white[1]) < 128:
        raster.bits = int(white[1]).bit_length()
    return raster


_READERS: dict[bytes, Callable[[bytes, str], Raster]] = {
    rb"\x89PNG\r\n\x1a\n": _read_png,
    rb"\xff\xd8\xff": _read_jpeg,
    rb"BM.{12}[\x0c-\x7c]\0\0\0": _read_bmp,
    rb"RIFF....WEBP": _read_webp,
    rb"GIF8[79]a": partial(_read_with_pillow, "Gif"),
    rb"....ftyp(?:....){0,6}avi[fs]": partial(_read_with_pillow, "Avif"),
    rb"P[1-6]\s": _read_pnm,
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": _read_jpeg_2000,
}
_SIGNATURES = [(re.compile(mark, re.DOTALL), read) for mark, read in _READERS.items()]


def picture_reader(start: bytes) -> Callable[[bytes, str], Raster] | None:
    """What reads a file that starts so, from its contents and its name."""
    return next((read for mark, read in _SIGNATURES if mark.match(start)), None)
