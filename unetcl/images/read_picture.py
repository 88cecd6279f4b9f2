"""Formats that are decoded whole: PNG, JPEG, BMP, WebP, GIF, JPEG 2000 and PNM.

PNG and JPEG go through imagecodecs, which loads in a fraction of OpenCV's time. OpenCV reads the rest, and
stands in where imagecodecs is missing. The containers are walked here, for what both would hide.
"""

import logging
import re
import struct
from typing import Any

import numpy as np

from unetcl.graph.shape import Array
from unetcl.images import png
from unetcl.images.raster import Metadata, Raster, check_decodable, damaged

SIGNATURES = re.compile(
    rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|BM.{12}[\x0c-\x7c]\0\0\0|RIFF....WEBP|GIF8[79]a|P[1-6]\s"
    rb"|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)
_JPEG_MARKER = re.compile(rb"\xff([^\x00\xff\x01\xd0-\xd8])")
_JPEG_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def read_picture(data: bytes, name: str) -> Raster:
    if data.startswith(png.SIGNATURE):
        return _read_png(data, name)
    if data.startswith(b"\xff\xd8"):
        return _read_jpeg(data)
    pixels = decode_with_opencv(data)
    if data.startswith(b"BM") and pixels.shape[2] == 4 and not pixels[..., 3].any():
        pixels = pixels[..., :3]  # padding, not alpha
    parts = _webp_chunks(data) if data.startswith(b"RIFF") else {}
    if b"ANIM" in parts or (data.startswith(b"GIF") and data.count(b"\x21\xf9\x04") > 1):
        _note_animation(name)
    return in_memory(pixels, orientation=_exif_orientation(parts.get(b"EXIF", b"")))


def in_memory(pixels: Array, **details: Any) -> Raster:
    """Decoded grey or RGB pixels, with or without alpha."""
    pixels = np.atleast_3d(pixels)
    bands = pixels.shape[2]
    details.setdefault("alpha", "straight" if bands in (2, 4) else None)
    colour: Any = "rgb" if bands >= 3 else "bands"
    return Raster(pixels.shape, "YXC", pixels.dtype, pixels.__getitem__, colour, **details)


def decode_with_opencv(data: bytes) -> Array:
    """H×W×C in RGB order, at full depth. `imdecode`, unlike `imread`, refuses a file that is cut short."""
    import cv2

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise damaged("its header gives a size that is impossible or above the limit") from error
    if pixels is None:
        raise damaged("its pixels cannot be decoded")
    if pixels.ndim == 3 and pixels.shape[2] >= 3:
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    return np.atleast_3d(pixels)


def _decode(data: bytes, codec: str) -> Array:
    try:
        import imagecodecs
    except ImportError:
        return decode_with_opencv(data)
    return np.atleast_3d(getattr(imagecodecs, codec)(data))


def _read_png(data: bytes, name: str) -> Raster:
    parts, stream = {}, []
    for kind, whole in png.chunks(data):
        if kind == b"IDAT":
            stream.append(whole)
        elif kind in (b"IHDR", b"PLTE", b"tRNS", b"pHYs", b"eXIf", b"acTL"):
            parts[kind] = bytes(whole[8:-4])
            if png.chunk(kind, parts[kind]) != whole:
                raise damaged(f"wrong checksum of {kind.decode()}")
    width, height, bits, colour, *methods = png.HEADER.unpack(parts[b"IHDR"])
    check_decodable(height, width, "a PNG")
    if b"acTL" in parts:
        _note_animation(name)

    # The decoder sees only the pixels, and a palette's indices as grey levels, so that they survive.
    header = png.HEADER.pack(width, height, bits, png.GREY if colour == png.PALETTE else colour, *methods)
    key = png.chunk(b"tRNS", parts[b"tRNS"]) if colour == png.RGB and b"tRNS" in parts else b""
    bare = b"".join([png.SIGNATURE, png.chunk(b"IHDR", header), key, *stream, png.chunk(b"IEND")])
    pixels = _decode(bare, "png_decode")
    if colour == png.GREY_ALPHA:
        pixels = pixels[..., [0, -1]]  # OpenCV repeats the grey
    if bits < 8:
        pixels //= 255 // (2**bits - 1)

    raster = in_memory(pixels, bits=bits, orientation=_exif_orientation(parts.get(b"eXIf", b"")))
    raster.palette = _png_palette(parts, colour, bits)
    if raster.palette is not None and raster.palette.shape[1] == 4:
        raster.alpha = "straight"
    if len(parts.get(b"pHYs", b"")) == 9:
        across, down, per_metre = struct.unpack(">IIB", parts[b"pHYs"])
        if across and down and per_metre:
            raster.metadata = Metadata(pixel_size=(1e6 / across, 1e6 / down))
    return raster


def _png_palette(parts: dict[bytes, bytes], colour: int, bits: int) -> Array | None:
    table = np.full((256, 4), (0, 0, 0, 255), np.uint8)
    transparency = parts.get(b"tRNS", b"")
    if colour == png.PALETTE:
        colours = np.frombuffer(parts[b"PLTE"], np.uint8).reshape(-1, 3)
        table[: len(colours), :3] = colours
        table[: len(transparency), 3] = list(transparency)
    elif colour == png.GREY and transparency and bits <= 8:  # one grey level is transparent
        table[: 2**bits, :3] = np.arange(0, 256, 255 // (2**bits - 1))[:, None]
        table[transparency[-1], 3] = 0
    else:
        return None
    return table if transparency else table[:, :3]


def _read_jpeg(data: bytes) -> Raster:
    position, orientation, components = 2, 1, 0
    # The search skips the scans, in which no marker can occur, and lengths skip thumbnails with their own.
    while (marker := _JPEG_MARKER.search(data, position)) and (code := marker[1][0]) != 0xD9:
        start = marker.end() + 2
        position = marker.end() + int.from_bytes(data[marker.end() : start])
        if code == 0xE1 and data.startswith(b"Exif\0\0", start):
            orientation = _exif_orientation(data[start:position])
        elif code in _JPEG_FRAME_HEADERS:
            height, width, components = struct.unpack_from(">xHHB", data, start)
            check_decodable(height, width, "a JPEG")
    if not marker:
        raise damaged("the JPEG has no end marker")
    # OpenCV knows the ways in which CMYK is stored, and gives RGB.
    pixels = decode_with_opencv(data) if components == 4 else _decode(data, "jpeg8_decode")
    return in_memory(pixels, orientation=orientation, lossy=True)


def _webp_chunks(data: bytes) -> dict[bytes, bytes]:
    parts, position, end = {}, 12, 8 + int.from_bytes(data[4:8], "little")
    if end > len(data):
        raise damaged(f"{len(data):,} bytes of {end:,}")
    while position + 8 <= end:
        kind, size = struct.unpack_from("<4sI", data, position)
        parts[kind] = data[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
    return parts


def _exif_orientation(exif: bytes) -> int:
    """Like a viewer, takes a broken EXIF block to mean upright."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == 274:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, entry + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def _note_animation(name: str) -> None:
    logging.getLogger("unetcl").warning(
        "%s is animated, and only its first frame is read. Save it as a TIFF stack to use them all.", name
    )
