"""The pixels of a TIFF's pages, box by box, decoding only the tiles or strips that a box touches."""

import math
import os
import threading
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION

from unetcl.files import read_at
from unetcl.graph.shape import Array
from unetcl.images.chunks import KEPT_BYTES, Cell, ChunkedArray
from unetcl.images.raster import Box, StoredArray, Unreadable, check_decodable, damaged, extent, within

_BAND_BYTES = 64 << 20
_MAX_SEGMENT_BYTES = 8 << 30


class Pages:
    """Pages of one layout, as an array of `outer` + (planes, depth, height, width, samples).

    A strip spans the whole width, so the pixels to the right of a box are kept for the next boxes in its row.
    `lock` guards the file's position.
    """

    def __init__(self, file: BinaryIO, lock: Any, pages: Sequence[Any], outer: tuple[int, ...]) -> None:
        self._file, self._file_lock, self._pages, self._outer = file, lock, pages, outer
        self._key = key = pages[0].keyframe
        length = os.fstat(file.fileno()).st_size
        for page in pages:
            if not len(page.dataoffsets) == len(page.databytecounts) >= math.prod(page.keyframe.chunked):
                raise damaged("its list of strips or tiles is incomplete")
            end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
            if end > length:
                raise damaged(f"{length:,} bytes of {end:,}")
        # Pages that were appended one by one may each be cut up in a way of their own.
        self._chunked: dict[tuple[int, ...], ChunkedArray] = {}
        for page in pages:
            if not _is_raw(page) and (chunk := _segment_shape(page.keyframe)) not in self._chunked:
                check_decodable(chunk[2:4], "a strip or tile")
                if math.prod(chunk) * key.dtype.itemsize > _MAX_SEGMENT_BYTES:
                    raise Unreadable(
                        "is too large: one strip or tile is above 8 GiB. Save it in small tiles."
                    )
                self._chunked[chunk] = ChunkedArray((1, *chunk), key.dtype, self._segment)
        self._band: tuple[Box, Array] | None = None
        self._band_lock = threading.Lock()
        self.keep(KEPT_BYTES)

    def keep(self, size: int) -> None:
        self._band_bytes = max(size, _BAND_BYTES)
        for array in self._chunked.values():
            array.keep(size // len(self._chunked) if self._key.is_tiled else 0)

    def read(self, box: Box) -> Array:
        if self._key.is_tiled or not self._chunked or extent(box)[-2] == self._key.imagewidth:
            return self._read_pages(box)
        with self._band_lock:
            if self._band is None or not all(
                held.start <= part.start and part.stop <= held.stop
                for held, part in zip(self._band[0], box, strict=True)
            ):
                self._band = None
                column_bytes = math.prod(extent(box)) // extent(box)[-2] * self._key.dtype.itemsize
                right = max(box[-2].stop, box[-2].start + self._band_bytes // column_bytes)
                wide = (*box[:-2], slice(box[-2].start, min(right, self._key.imagewidth)), box[-1])
                self._band = wide, self._read_pages(wide)
            wide, band = self._band
        return band[within(box, [part.start for part in wide])].copy()

    def _read_pages(self, box: Box) -> Array:
        numbers = np.ravel_multi_index(tuple(np.mgrid[box[:-5]]), self._outer).flat if self._outer else [0]
        if len(numbers) == 1:
            return self._read_page(int(numbers[0]), box[-5:]).reshape(extent(box))
        out = np.empty((len(numbers), *extent(box[-5:])), self._key.dtype)
        for target, number in zip(out, numbers, strict=True):
            target[...] = self._read_page(int(number), box[-5:])
        return out.reshape(extent(box))

    def _read_page(self, number: int, box: Box) -> Array:
        page = self._pages[number]
        if not _is_raw(page):
            return self._chunked[_segment_shape(page.keyframe)].read((slice(number, number + 1), *box))[0]
        dtype = self._key.dtype.newbyteorder(page.parent.byteorder)
        stored = StoredArray(self._file, page.dataoffsets[0], self._key.shaped, dtype, self._file_lock)
        return stored.read(box).astype(self._key.dtype, copy=False)

    def _segment(self, cell: Cell) -> Array:
        page = self._pages[cell[0]]
        chunk, index = _segment_shape(page.keyframe), 0
        for number, size, side in zip(cell[1:], self._key.shaped, chunk, strict=True):
            index = index * -(-size // side) + number
        if index >= len(page.dataoffsets):
            raise damaged("its list of strips or tiles is incomplete")
        if not page.dataoffsets[index] or not page.databytecounts[index]:  # a sparse file leaves it out
            return np.broadcast_to(np.array(self._key.nodata).astype(self._key.dtype), (1, *chunk))
        data = read_at(self._file, page.dataoffsets[index], page.databytecounts[index], self._file_lock)
        key = page.keyframe
        values = key.decode(data, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
        if key.compression == COMPRESSION.LERC and values.dtype.kind == "f":
            values = _with_lerc_gaps(values, data)
        return values[None, None]


def _with_lerc_gaps(values: Array, data: bytes) -> Array:
    """LERC keeps NaN in a mask of its own. tifffile leaves that out, and gives zeros there."""
    import imagecodecs

    stored, known = imagecodecs.lerc_decode(data, masks=True)
    if known is None:
        return values
    if known.ndim == 3:  # samples whose gaps differ are stored as planes
        return np.moveaxis(np.where(known, stored, np.nan), 0, -1)[None]
    return np.where(known[..., None], values, np.nan)


def _is_raw(page: Any) -> bool:
    """Whether the page's pixels lie in the file just as they would in an array."""
    return bool(page.keyframe.is_final and page.is_contiguous and all(page.databytecounts[:1]))


def _segment_shape(page: Any) -> tuple[int, ...]:
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4]
    return 1, 1, page.rowsperstrip, page.imagewidth, page.shaped[4]
