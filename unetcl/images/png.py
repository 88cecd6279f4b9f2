"""Writes a PNG a few rows at a time, which no codec of ours can."""

import struct
from typing import BinaryIO

import numpy as np
from zlib_ng import zlib_ng

from unetcl.graph.shape import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
HEADER = struct.Struct(">IIBBBBB")  # width, height, bits, colour type, compression, filter, interlace
GREY, RGB, PALETTE = 0, 2, 3


def chunk(kind: bytes, body: bytes = b"") -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib_ng.crc32(kind + body))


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
