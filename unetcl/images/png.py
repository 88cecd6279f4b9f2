"""A PNG's chunks: written a few rows at a time, which no codec of ours can, and inflated for a decoder."""

import struct
from typing import BinaryIO

import numpy as np
from zlib_ng import zlib_ng

from unetcl.graph.shape import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
HEADER = struct.Struct(">IIBBBBB")  # width, height, bits, colour type, compression, filter, interlace
GREY, RGB, PALETTE = 0, 2, 3
_FRAME = 12  # bytes round a chunk's body: its length, its kind and a checksum


def _framed(kind: bytes, body: bytes) -> tuple[bytes, ...]:
    return len(body).to_bytes(4), kind, body, zlib_ng.crc32(body, zlib_ng.crc32(kind)).to_bytes(4)


def chunk(kind: bytes, body: bytes = b"") -> bytes:
    return b"".join(_framed(kind, body))


class PngEncoder:
    """Writes 8-bit rows, top to bottom. `pixel_size` is in µm."""

    def __init__(
        self,
        file: BinaryIO,
        shape: tuple[int, ...],
        palette: Array | None = None,
        pixel_size: tuple[float, float] | None = None,
    ) -> None:
        self._file = file
        self._deflate = zlib_ng.compressobj(1, strategy=zlib_ng.Z_RLE)
        colour = RGB if len(shape) == 3 else GREY if palette is None else PALETTE
        file.write(SIGNATURE + chunk(b"IHDR", HEADER.pack(shape[1], shape[0], 8, colour, 0, 0, 0)))
        if palette is not None:
            file.write(chunk(b"PLTE", palette.tobytes()))
        if pixel_size and all(1 <= 1e6 / size < 2**31 for size in pixel_size):
            file.write(chunk(b"pHYs", struct.pack(">IIB", *(round(1e6 / size) for size in pixel_size), 1)))

    def add(self, rows: Array) -> None:
        flat = rows.reshape(len(rows), -1)
        lines = np.zeros((len(flat), 1 + flat.shape[1]), np.uint8)  # each starts with its filter's number
        lines[:, 1:] = flat
        if rows.ndim == 3:  # a picture packs better as differences from the pixel to the left
            lines[:, 0] = 1
            lines[:, 4:] -= flat[:, :-3]
        if packed := self._deflate.compress(lines.data):
            self._file.write(chunk(b"IDAT", packed))

    def finish(self) -> None:
        self._file.write(chunk(b"IDAT", self._deflate.flush()) + chunk(b"IEND"))


def uncompressed(png: bytes, size: int) -> bytes:
    """The same PNG with its `size` bytes of rows stored as they are. One with any oddity is left alone.

    imagecodecs' PNG decoders spend most of their time in the original zlib, which libdeflate outruns by
    more than the copies cost.
    """
    import imagecodecs

    view, first, packed = memoryview(png), 0, []
    at = len(SIGNATURE)
    while at + _FRAME <= len(png):
        end = at + _FRAME + int.from_bytes(view[at : at + 4])
        if view[at + 4 : at + 8] == b"IDAT":
            if zlib_ng.crc32(view[at + 4 : end - 4]).to_bytes(4) != view[end - 4 : end]:
                return png
            first = first or at
            packed.append(view[at + 8 : end - 4])
        elif first:
            break
        at = end
    try:
        rows = imagecodecs.deflate_decode(b"".join(packed), out=size)
    except (imagecodecs.DeflateError, ValueError):
        return png
    if len(rows) != size:
        return png
    return b"".join([view[:first], *_framed(b"IDAT", zlib_ng.compress(rows, 0)), view[at:]])
