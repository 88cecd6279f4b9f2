"""Where a result waits while its pieces arrive, in any order: compressed blocks in a nameless file."""

import io
import math
import tempfile
import threading
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from zlib_ng import zlib_ng

from unetcl.files import TEMPORARY
from unetcl.graph.shape import Array
from unetcl.images.chunks import Cell, on_all_cores, overlaps
from unetcl.images.raster import Box, box_at, extent

T = TypeVar("T")
CANVAS_BYTES = 4 << 20  # about what one holds in memory
_IN_MEMORY = 1 << 20  # a small result needs no file
_MOST_PARTS = 32  # of one block; so many are merged into one
_ROWS_BYTES = 16 << 20  # enough to keep all cores unpacking


class _Part(NamedTuple):
    """Of a block that is not yet full."""

    place: Box
    written: int  # values; the others in its place are zero
    offset: int
    length: int


def scratch(shape: tuple[int, ...], dtype: DTypeLike, folder: Path, side: int = 512) -> "Canvas":
    """For values that are only read back."""
    return Canvas(shape, dtype, (min(side, shape[1]), min(side, shape[2])), folder)


class Canvas:
    """frames×H×W values, which must each be written once. Any thread may write and read.

    A block is packed as a TIFF's Deflate tile or strip is. `halvings` adds smaller copies, which take every
    second row and column. `at_once` of them are made as pieces come, and the others by `finish`, since
    a piece is a mere scrap there.

    No pixels are copied under a lock, and the file's is taken once for a whole piece:
    threads that queue for one lock and for the GIL would do no more than one thread does.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        block: tuple[int, int],
        folder: Path,
        halvings: int = 0,
        at_once: int = 2,
    ) -> None:
        frames, height, width = self.shape = shape
        self.dtype, self.block, self.folder = np.dtype(dtype), block, folder
        self._block_bytes = math.prod(block) * self.dtype.itemsize
        grid = frames, -(-height // block[0]), -(-width // block[1])
        self._spans = np.zeros((*grid, 2), np.int64)  # offset and length
        self._parts: dict[Cell, list[_Part]] = {}
        self._written = 0  # values
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder), prefix=TEMPORARY)  # noqa: SIM115
        self._lock, self._parts_lock = threading.Lock(), threading.Lock()
        half = frames, -(-height // 2), -(-width // 2)
        self._smaller = (
            Canvas(half, dtype, block, folder, halvings - 1, abs(at_once - 1)) if halvings else None
        )
        self._at_once = at_once > 0

    @property
    def levels(self) -> list["Canvas"]:
        return [self, *(self._smaller.levels if self._smaller else ())]

    @property
    def packed_bytes(self) -> int:
        """With room for a table of the blocks."""
        return int(self._spans[..., 1].sum()) + self._spans.nbytes

    def write(self, values: Array, corner: tuple[int, ...]) -> None:
        touched = list(overlaps(box_at(corner, values.shape, self.shape), (1, *self.block)))
        parts = [(cell, place[1:], values[own][0]) for cell, place, own in touched]
        if values.nbytes <= _ROWS_BYTES and parts and all(part.shape == self.block for _, _, part in parts):
            # In one copy, since each gives up the GIL.
            grid = values.reshape(
                len(values), -1, self.block[0], values.shape[2] // self.block[1], self.block[1]
            )
            blocks = grid.swapaxes(2, 3).reshape(-1, *self.block)
            parts = [(cell, place, block) for (cell, place, _), block in zip(parts, blocks, strict=True)]
        self._store([(cell, place, part.size, part) for cell, place, part in parts], values.nbytes)
        with self._parts_lock:
            self._written += values.size
        if self._at_once:
            self._halve(values, *corner)

    def _halve(self, values: Array, frame: int, top: int, left: int) -> None:
        if self._smaller and (half := values[:, top % 2 :: 2, left % 2 :: 2]).size:
            self._smaller.write(half, (frame, (top + 1) // 2, (left + 1) // 2))

    def read(self, box: Box) -> Array:
        out = np.empty(extent(box), self.dtype)

        def paste(packed: tuple[tuple[Cell, Box, Box], bytes]) -> None:
            (_, in_block, in_out), data = packed
            out[in_out] = self._unpack(data, self.block)[in_block[1:]]

        touched = list(overlaps(box, (1, *self.block)))
        for some in self._handfuls(touched):
            packed = self._fetch([self._spans[cell].tolist() for cell, _, _ in some])
            on_all_cores(paste, list(zip(some, packed, strict=True)), len(some) * self._block_bytes)
        return out

    def rows(self, nbytes: int = _ROWS_BYTES) -> Iterator[Array]:
        """All values in order, as whole rows of about so many bytes."""
        frames, height, width = self.shape
        wanted = nbytes // (width * self.dtype.itemsize)
        deep, down = max(wanted // height, 1), max(wanted // self.block[0], 1) * self.block[0]
        for frame, top in product(range(0, frames, deep), range(0, height, down)):
            box = (
                slice(frame, min(frame + deep, frames)),
                slice(top, min(top + down, height)),
                slice(0, width),
            )
            yield self.read(box).reshape(-1, width)

    def packed(self, strips: bool) -> Iterator[bytes]:
        """The blocks in order. A tile is whole at the edge of the image, but the last strip is cut."""
        for cell in np.ndindex(self._spans.shape[:3]):
            (data,), rows = self._fetch([self._spans[cell].tolist()]), self._used(cell)[0]
            yield (
                self._pack(self._unpack(data, self.block)[:rows]) if strips and rows < self.block[0] else data
            )

    def finish(self) -> None:
        """Completes the smaller copies, and keeps a file with holes from being published."""
        if self._parts or self._written != math.prod(self.shape) or not self._spans[..., 1].all():
            raise ValueError(f"the pieces do not cover {self.shape} once")
        if self._smaller:
            whole = tuple(slice(0, side) for side in self.shape)
            for _, _, box in (
                () if self._at_once else overlaps(whole, (1, 4 * self.block[0], 4 * self.block[1]))
            ):
                self._halve(self.read(box), *(part.start for part in box))
            self._smaller.finish()

    def _used(self, cell: Cell) -> tuple[int, int]:
        """The rows and columns of a block that lie within the image."""
        (height, width), (_, row, column) = self.block, cell
        return min(height, self.shape[1] - row * height), min(width, self.shape[2] - column * width)

    def _handfuls(self, blocks: list[T]) -> Iterator[list[T]]:
        count = max(_ROWS_BYTES // self._block_bytes, 1)
        return (blocks[start : start + count] for start in range(0, len(blocks), count))

    def _store(self, parts: list[tuple[Cell, Box, int, Array]], nbytes: int) -> None:
        """Each is of a block: its place there, how many values it brings, and those."""

        def pack(part: tuple[Cell, Box, int, Array]) -> bytes:
            cell, place, written, values = part
            if written == math.prod(self._used(cell)) and values.shape != self.block:
                (block := np.zeros(self.block, self.dtype))[place] = values
                return self._pack(block)
            return self._pack(values)

        packed, due = on_all_cores(pack, parts, nbytes), []
        with self._lock:
            offset = self._file.seek(0, io.SEEK_END)
            self._file.write(b"".join(packed))
        with self._parts_lock:
            for (cell, place, written, _), data in zip(parts, packed, strict=True):
                if written == (needed := math.prod(self._used(cell))):
                    self._spans[cell] = offset, len(data)
                else:
                    (waiting := self._parts.setdefault(cell, [])).append(
                        _Part(place, written, offset, len(data))
                    )
                    if len(waiting) == _MOST_PARTS or sum(part.written for part in waiting) == needed:
                        due.append((cell, self._parts.pop(cell)))
                offset += len(data)
        for some in self._handfuls(due):
            nbytes = len(some) * self._block_bytes
            self._store(on_all_cores(lambda block: self._merged(*block), some, nbytes), nbytes)

    def _merged(self, cell: Cell, parts: list[_Part]) -> tuple[Cell, Box, int, Array]:
        block = np.zeros(self.block, self.dtype)
        bits = block.view(f"u{block.itemsize}")
        for part, data in zip(parts, self._fetch([part[2:] for part in parts]), strict=True):
            bits[part.place] |= self._unpack(data, extent(part.place)).view(bits.dtype)
        return cell, tuple(slice(0, side) for side in self.block), sum(part.written for part in parts), block

    def _pack(self, values: Array) -> bytes:
        values = np.ascontiguousarray(values, self.dtype)
        return zlib_ng.compress(np.packbits(values, axis=1) if self.dtype.kind == "b" else values, 2)

    def _unpack(self, data: bytes, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        rows = np.frombuffer(zlib_ng.decompress(data, bufsize=size), np.uint8).reshape(shape[0], -1)
        return (np.unpackbits(rows, axis=1, count=shape[1]) if self.dtype.kind == "b" else rows).view(
            self.dtype
        )

    def _fetch(self, spans: list[tuple[int, ...]]) -> list[bytes]:
        found = []
        with self._lock:
            for offset, length in spans:
                self._file.seek(offset)
                found.append(self._file.read(length))
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for level in self.levels:
            level._file.close()
