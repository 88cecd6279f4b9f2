"""The pixels of a TIFF's pages, box by box, decoding only the tiles or strips that a box touches."""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from unetcl.graph.shape import Array
from unetcl.images.raster import Box, StoredArray, Unreadable, check_decodable, damaged, extent

_BAND_BYTES = 64 << 20
_MAX_SEGMENT_BYTES = 8 << 30


class Pages:
    """Pages of one layout, as an array of `outer` + (planes, depth, height, width, samples).

    A strip spans the whole width, so the pixels to the right of a box are kept for the next boxes in its row.
    """

    def __init__(self, file: BinaryIO, pages: Sequence[Any], outer: tuple[int, ...]) -> None:
        self._file, self._pages, self._outer = file, pages, outer
        self._key = pages[0].keyframe
        self._lock = threading.Lock()
        self._band: tuple[Box, Array] | None = None
        self._last_segment: tuple[Any, int, Array] | None = None
        length = file.seek(0, 2)
        for page in pages:
            if not len(page.dataoffsets) == len(page.databytecounts) >= math.prod(page.keyframe.chunked):
                raise damaged("its list of strips or tiles is incomplete")
            end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
            if end > length:
                raise damaged(f"{length:,} bytes of {end:,}")
        if not _is_raw(pages[0]):
            check_decodable(*_segment_shape(self._key)[1:], "a strip or tile")
            if math.prod(self._key.chunks) * self._key.dtype.itemsize > _MAX_SEGMENT_BYTES:
                raise Unreadable("is too large: one strip or tile is above 8 GiB. Save it in small tiles.")

    def read(self, box: Box) -> Array:
        with self._lock:
            if self._key.is_tiled or _is_raw(self._pages[0]):
                return self._read_pages(box)
            if self._band is None or not all(
                held.start <= part.start and part.stop <= held.stop
                for held, part in zip(self._band[0], box, strict=True)
            ):
                self._band = None
                column_bytes = math.prod(extent(box)) // extent(box)[-2] * self._key.dtype.itemsize
                right = min(
                    max(box[-2].stop, box[-2].start + _BAND_BYTES // column_bytes), self._key.imagewidth
                )
                wide = (*box[:-2], slice(box[-2].start, right), box[-1])
                self._band = wide, self._read_pages(wide)
            wide, band = self._band
            return band[_within(box, [part.start for part in wide])]

    def _read_pages(self, box: Box) -> Array:
        out = np.zeros(extent(box), self._key.dtype)
        for index in np.ndindex(out.shape[:-5]):
            number = 0
            for step, part, size in zip(index, box, self._outer, strict=False):
                number = number * size + part.start + step
            page = self._pages[number]
            if _is_raw(page):
                dtype = self._key.dtype.newbyteorder(page.parent.byteorder)
                out[index] = StoredArray(self._file, page.dataoffsets[0], self._key.shaped, dtype).read(
                    box[-5:]
                )
            else:
                self._decode_into(out[index], page, box[-5:])
        return out

    def _decode_into(self, out: Array, page: Any, box: Box) -> None:
        sides = (1, *_segment_shape(page.keyframe))
        grid = [-(-size // side) for size, side in zip(self._key.shaped, sides, strict=False)]
        touched = [
            range(part.start // side, -(-part.stop // side)) for part, side in zip(box, sides, strict=False)
        ]
        for cell in itertools.product(*touched):
            corner = [number * side for number, side in zip(cell, sides, strict=True)]
            shared = tuple(
                slice(max(part.start, start), min(part.stop, start + side))
                for part, start, side in zip(box, corner, sides, strict=False)
            )
            segment = self._segment(page, int(np.ravel_multi_index(cell, grid)))
            target = out[_within(shared, [part.start for part in box])]
            target[...] = (
                self._key.nodata if segment is None else segment[_within(shared, corner)][..., box[-1]]
            )

    def _segment(self, page: Any, index: int) -> Array | None:
        """None for one that a sparse file leaves out."""
        if self._last_segment and self._last_segment[0] is page and self._last_segment[1] == index:
            return self._last_segment[2]  # some files hold the whole image in one strip
        if not page.dataoffsets[index] or not page.databytecounts[index]:
            return None
        self._file.seek(page.dataoffsets[index])
        data = self._file.read(page.databytecounts[index])
        segment = page.keyframe.decode(
            data, index, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader
        )[0]
        self._last_segment = page, index, segment[None]
        return segment[None]


def _is_raw(page: Any) -> bool:
    """Whether the page's pixels lie in the file just as they would in an array."""
    return bool(page.keyframe.is_final and page.is_contiguous and all(page.databytecounts[:1]))


def _segment_shape(page: Any) -> tuple[int, int, int]:
    if page.is_tiled:
        return page.tiledepth, page.tilelength, page.tilewidth
    return 1, page.rowsperstrip, page.imagewidth


def _within(box: Box, corner: Sequence[int]) -> Box:
    return tuple(slice(part.start - at, part.stop - at) for part, at in zip(box, corner, strict=False))
