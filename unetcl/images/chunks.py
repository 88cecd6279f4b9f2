"""Arrays that are stored in compressed chunks, which all cores work on: the codecs release the GIL."""

import itertools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from unetcl.cores import usable_cores
from unetcl.graph.shape import Array
from unetcl.images.raster import Box, Decoded, extent, within

T = TypeVar("T")
R = TypeVar("R")
Cell = tuple[int, ...]  # a chunk's number along each axis

KEPT_BYTES = 16 << 20
_TASK_BYTES = 1 << 20  # less work than this is not worth another thread
_cores = cache(usable_cores)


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
    tasks = min(tasks, _cores())
    futures = [_pool().submit(run, items[task::tasks]) for task in range(tasks)]
    for future in reversed(futures):  # the last is likely to end last, so this thread wakes once
        future.exception()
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
        self._kept: OrderedDict[Cell, Decoded] = OrderedDict()
        self._lock = threading.Lock()
        self.keep(KEPT_BYTES)

    def keep(self, size: int) -> None:
        # At least one, as some files hold the whole image in one strip. Keeping one takes 1 kB itself.
        self._most = max(1, size // (self._chunk_bytes + 1024))

    def read(self, box: Box) -> Array:
        out = np.empty(extent(box), self._dtype)

        def paste(overlap: tuple[Cell, Box, Box]) -> None:
            cell, in_chunk, in_box = overlap
            out[in_box] = self._decoded(cell).read(in_chunk)

        touched = list(overlaps(box, self._chunk))
        on_all_cores(paste, touched, len(touched) * self._chunk_bytes)
        return out

    def _decoded(self, cell: Cell) -> Decoded:
        with self._lock:
            chunk = self._kept.setdefault(cell, Decoded(partial(self._decode, cell)))
            self._kept.move_to_end(cell)
            while len(self._kept) > self._most:
                self._kept.popitem(last=False)
        return chunk
