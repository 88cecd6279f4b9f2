"""Where a result waits while its pieces arrive, in any order: compressed blocks in a nameless file."""

import math
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from zlib_ng import zlib_ng

from unetcl.files import TEMPORARY
from unetcl.graph.shape import Array
from unetcl.images.chunks import Cell, on_all_cores, overlaps
from unetcl.images.raster import Box, box_at, extent

UNFINISHED_BYTES = 4 << 20  # of blocks that are partly written; the oldest beyond that wait in the file
_IN_MEMORY = 1 << 20  # a small result needs no file


def scratch(shape: tuple[int, ...], dtype: DTypeLike, folder: Path, side: int = 512) -> "Canvas":
    """For values that are only read back."""
    return Canvas(shape, dtype, (min(side, shape[1]), min(side, shape[2])), folder)


class Canvas:
    """frames×H×W values, which must each be written once. Any thread may write and read.

    A block is packed as a TIFF's Deflate tile or strip is. `halvings` adds smaller copies, which take every
    second row and column.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        block: tuple[int, int],
        folder: Path,
        halvings: int = 0,
    ) -> None:
        frames, height, width = self.shape = shape
        self.dtype, self.block, self.folder = np.dtype(dtype), block, folder
        self._block_bytes = math.prod(block) * self.dtype.itemsize
        grid = frames, -(-height // block[0]), -(-width // block[1])
        self._spans = np.zeros((*grid, 2), np.int64)  # offset and length
        self._filled = np.zeros(grid, np.int32)
        self._unfinished: dict[Cell, Array] = {}
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder), prefix=TEMPORARY)  # noqa: SIM115
        self._lock = threading.RLock()
        half = frames, -(-height // 2), -(-width // 2)
        self._smaller = Canvas(half, dtype, block, folder, halvings - 1) if halvings else None

    @property
    def levels(self) -> list["Canvas"]:
        return [self, *(self._smaller.levels if self._smaller else ())]

    @property
    def packed_bytes(self) -> int:
        """With room for a table of the blocks."""
        return int(self._spans[..., 1].sum()) + self._spans.nbytes

    def write(self, values: Array, corner: tuple[int, ...]) -> None:
        box = box_at(corner, values.shape, self.shape)

        def put(overlap: tuple[Cell, Box, Box]) -> None:
            cell, in_block, in_values = overlap
            if (block := self._put(cell, in_block[1:], values[in_values][0])) is not None:
                self._store(cell, block)
                if self._smaller:
                    top, left = cell[1] * self.block[0], cell[2] * self.block[1]
                    own = block[: self.shape[1] - top : 2, : self.shape[2] - left : 2]
                    self._smaller.write(own[None], (cell[0], top // 2, left // 2))

        on_all_cores(put, list(overlaps(box, (1, *self.block))), values.nbytes)

    def read(self, box: Box) -> Array:
        out = np.empty(extent(box), self.dtype)

        def paste(overlap: tuple[Cell, Box, Box]) -> None:
            cell, in_block, in_out = overlap
            out[in_out] = self._load(cell)[in_block[1:]]

        on_all_cores(paste, list(overlaps(box, (1, *self.block))), out.nbytes)
        return out

    def rows(self) -> Iterator[Array]:
        """All values in order, a few whole rows at a time."""
        frames, height, width = self.shape
        for frame in range(frames):
            for top in range(0, height, self.block[0]):
                rows = slice(top, min(top + self.block[0], height))
                yield self.read((slice(frame, frame + 1), rows, slice(0, width)))[0]

    def packed(self, strips: bool) -> Iterator[bytes]:
        """The blocks in order. A tile is whole at the edge of the image, but the last strip is cut."""
        for cell in np.ndindex(self._filled.shape):
            rows = self.shape[1] - cell[1] * self.block[0]
            yield (
                self._pack(self._load(cell)[:rows]) if strips and rows < self.block[0] else self._fetch(cell)
            )

    def finish(self) -> None:
        """Keeps a file with holes from being published."""
        if self._unfinished or self._filled.sum(dtype=np.int64) != math.prod(self.shape):
            raise ValueError(f"the pieces do not cover {self.shape} once")

    def _put(self, cell: Cell, place: Box, part: Array) -> Array | None:
        """The block, once it is full."""
        top, left = cell[1] * self.block[0], cell[2] * self.block[1]
        needed = min(self.block[0], self.shape[1] - top) * min(self.block[1], self.shape[2] - left)
        with self._lock:
            self._filled[cell] += part.size
            if part.shape != self.block:
                block = self._unfinished.pop(cell) if cell in self._unfinished else self._load(cell).copy()
                block[place] = part
                if self._filled[cell] == needed:
                    return block
                self._unfinished[cell] = block
                if len(self._unfinished) > max(4, UNFINISHED_BYTES // self._block_bytes):
                    self._store(oldest := next(iter(self._unfinished)), self._unfinished.pop(oldest))
                return None
        return np.ascontiguousarray(part, self.dtype)

    def _pack(self, block: Array) -> bytes:
        return zlib_ng.compress(np.packbits(block, axis=1) if self.dtype.kind == "b" else block, 2)

    def _store(self, cell: Cell, block: Array) -> None:
        data = self._pack(block)
        with self._lock:
            self._spans[cell] = self._file.seek(0, 2), self._file.write(data)

    def _fetch(self, cell: Cell) -> bytes:
        with self._lock:
            offset, length = self._spans[cell].tolist()
            self._file.seek(offset)
            return self._file.read(length)

    def _load(self, cell: Cell) -> Array:
        if not self._spans[cell][1]:
            return np.zeros(self.block, self.dtype)
        rows = np.frombuffer(zlib_ng.decompress(self._fetch(cell), bufsize=self._block_bytes), np.uint8)
        rows = rows.reshape(self.block[0], -1)
        return (np.unpackbits(rows, axis=1, count=self.block[1]) if self.dtype.kind == "b" else rows).view(
            self.dtype
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for level in self.levels:
            level._file.close()
