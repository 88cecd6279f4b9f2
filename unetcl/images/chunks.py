"""Arrays that are stored in compressed chunks, which all cores work on: the codecs release the GIL."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from unetcl.cores import usable_cores
from unetcl.graph.shape import Array
from unetcl.images.colour import worth_opencv
from unetcl.images.raster import Box, Decoded, extent, within

T = TypeVar("T")
R = TypeVar("R")
Cell = tuple[int, ...]  # a chunk's number along each axis

KEPT_BYTES = 16 << 20
_TASK_BYTES = 1 << 20  # less work than this is not worth another thread
_HELD_BYTES = 32 << 20  # of the chunks that one read decodes before it copies them
_OF_OPENCV = np.uint8, np.uint16, np.int16, np.float32
_cores = cache(usable_cores)
_callers: list[None] = []  # one for each thread that is in `on_all_cores`


@cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_cores(), thread_name_prefix="unetcl-codec")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def on_all_cores(function: Callable[[T], R], items: Sequence[T], total_bytes: int) -> list[R]:
    """The function's result for each item. Returns or raises once no call is under way."""
    tasks = min(len(items), total_bytes // _TASK_BYTES)

    def run(share: Sequence[T]) -> list[R]:
        return [function(item) for item in share]

    if tasks < 2 or threading.current_thread().name.startswith("unetcl-codec"):
        return run(items)
    _callers.append(None)
    try:
        # Where several threads are at such work, yet more would only queue for the GIL.
        if (tasks := min(tasks, _cores() // (2 * len(_callers) - 1))) < 2:
            return run(items)
        futures = [_pool().submit(run, items[task::tasks]) for task in range(tasks)]
        for future in reversed(futures):  # the last is likely to end last, so this thread wakes once
            future.exception()
    finally:
        _callers.pop()
    return [futures[index % tasks].result()[index // tasks] for index in range(len(items))]


def overlaps(box: Box, chunk: Sequence[int]) -> Iterator[tuple[Cell, Box, Box]]:
    """Each chunk that a box touches, and the part that they share: within the chunk, and within the box."""
    axes = []
    for part, side in zip(box, chunk, strict=True):
        spans = []
        for number in range(part.start // side, -(-part.stop // side)):
            shared = (slice(max(part.start, number * side), min(part.stop, (number + 1) * side)),)
            spans.append((number, *within(shared, [number * side]), *within(shared, [part.start])))
        axes.append(spans)
    for spans_of_cell in itertools.product(*axes):
        cell, in_chunk, in_box = zip(*spans_of_cell, strict=True)
        yield cell, in_chunk, in_box


class ChunkedArray:
    """Reads boxes from chunks. The latest chunks are kept, as the next box's margin needs them again."""

    def __init__(self, chunk: Sequence[int], dtype: np.dtype, decode: Callable[[Cell], Array]) -> None:
        self._chunk, self._dtype, self._decode = chunk, dtype, decode
        self._chunk_bytes = math.prod(chunk) * dtype.itemsize
        self._kept: dict[Cell, Decoded] = {}  # the oldest first
        self._lock = threading.Lock()
        self.keep(KEPT_BYTES)

    def keep(self, size: int) -> None:
        # At least one, as some files hold the whole image in one strip. Keeping one takes 1 kB itself.
        self._most = max(1, size // (self._chunk_bytes + 1024))

    def read(self, box: Box) -> Array:
        out, touched = np.empty(extent(box), self._dtype), list(overlaps(box, self._chunk))
        count = max(min(2 * out.nbytes, _HELD_BYTES) // self._chunk_bytes, _cores())
        for start in range(0, len(touched), count):
            some = touched[start : start + count]
            chunks = self._chunks([cell for cell, _, _ in some])
            new = [chunk for chunk in chunks if not chunk.ready]
            on_all_cores(lambda chunk: chunk.read(()), new, len(new) * self._chunk_bytes)
            _paste(
                out, [(place, chunk.read(own)) for (_, own, place), chunk in zip(some, chunks, strict=True)]
            )
        return out

    def _chunks(self, cells: list[Cell]) -> list[Decoded]:
        with self._lock:
            chunks = []
            for cell in cells:
                chunk = self._kept.pop(cell) if cell in self._kept else Decoded(partial(self._decode, cell))
                chunks.append(self._kept.setdefault(cell, chunk))
            for cell in list(itertools.islice(self._kept, max(len(self._kept) - self._most, 0))):
                del self._kept[cell]
        return chunks


def _paste(out: Array, parts: list[tuple[Box, Array]]) -> None:
    """NumPy gives up the GIL for each part, and waits to get it back. OpenCV joins a row in one call."""
    across = max((axis for axis, side in enumerate(extent(parts[0][0])) if side < out.shape[axis]), default=0)
    for band, found in itertools.groupby(parts, lambda part: part[0][:across]):
        row, target = list(found), out[band]
        fills = sum(math.prod(extent(place)) for place, _ in row) == target.size
        plain = target.flags.c_contiguous and all(values.dtype == out.dtype for _, values in row)
        if row[2:] and fills and plain and out.dtype in _OF_OPENCV and worth_opencv(target.size):
            import cv2

            height = math.prod(target.shape[:across])
            flat = [values.reshape(height, math.prod(extent(place)) // height) for place, values in row]
            cv2.hconcat(flat, target.reshape(height, -1))
        else:
            for place, values in row:
                out[place] = values
