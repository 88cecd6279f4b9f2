"""An engine's device memory: packed weights, uploaded once, and a pool that all its plans share."""

import ctypes
import mmap
import os
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl import cache
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.plan import Constant, Plan
from unetcl.backends.opencl.runtime import quirks
from unetcl.errors import DeviceError
from unetcl.graph import Graph
from unetcl.graph.shape import Array
from unetcl.heap import return_free_memory

_WORTH_CACHING = 1 << 16  # bytes
_HUGE_PAGE = 2 << 20
_TOUCHED_AHEAD = 64 << 20  # bytes, which one thread faults in about as soon as the host is ready


def upload(queue: Any, values: Array) -> Any:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(queue.context, flags, hostbuf=np.ascontiguousarray(values).view(np.uint8))


class Constants:
    def __init__(self, graph: Graph, hardware: Hardware) -> None:
        self._graph, self._hardware = graph, hardware
        self.folder = None
        if graph.fingerprint:
            self.folder = cache.folder("weights", graph.fingerprint, cache.code_of("backends", "graph"))
        self._buffers: dict[tuple[Any, ...], Any] = {}
        self._packer: threading.Thread | None = None

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    def start_packing(self, plan: Plan) -> None:
        """On a model's first run, fill the disk cache in the background while the kernels are built."""

        def pack() -> None:
            with suppress(Exception):  # `get` meets the same error, and reports it
                for constant in plan.constants:
                    self._load(constant)
            return_free_memory()

        if self.folder and not (self._packer or os.path.exists(self.folder)):
            self._packer = threading.Thread(target=pack, name="unetcl-packer")
            self._packer.start()

    def get(self, constant: Constant, queue: Any) -> Any:
        if self._packer:
            self._packer.join()
        if constant.key not in self._buffers:
            data = self._load(constant)
            if isinstance(data, mmap.mmap) and self._hardware.kind == "cpu":  # used in place, never copied
                flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
                self._buffers[constant.key] = cl.Buffer(queue.context, flags, hostbuf=data)
            else:
                self._buffers[constant.key] = upload(queue, np.frombuffer(data, np.uint8))
        return self._buffers[constant.key]

    def has_file(self, constant: Constant) -> bool:
        """For one that has been uploaded: whether it is large enough for an entry of its own."""
        return self._buffers[constant.key].size >= _WORTH_CACHING

    def _load(self, constant: Constant) -> Any:
        if self.folder is None:
            return np.ascontiguousarray(constant.make())
        path = self.folder / cache.name_for(constant.key)
        if stored := cache.read(path):
            return stored
        values = np.ascontiguousarray(constant.make())
        if values.nbytes < _WORTH_CACHING:
            return values
        _release_weights(self._graph)
        cache.write(path, values.data)
        return cache.read(path) or values


def _release_weights(graph: Graph) -> None:
    """Weights that are mapped from files need not stay resident once they are packed."""
    for node in graph:
        owner = getattr(node.op, "weights", None)
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
            with suppress(AttributeError, OSError):  # Windows has no such call
                owner.obj.madvise(mmap.MADV_DONTNEED)


def _ask_for_huge_pages(queue: Any, buffers: list[Any]) -> None:
    """They are quicker to look up, and to fault in."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for buffer in (buffer for buffer in buffers if buffer.size > _HUGE_PAGE):
        view, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8)
        with view.base:  # on PoCL, the buffer's own memory
            skipped = -view.ctypes.data % mmap.PAGESIZE
            start, length = view.ctypes.data + skipped, (buffer.size - skipped) & -mmap.PAGESIZE
        madvise(start, length, mmap.MADV_HUGEPAGE)


def _touch_ahead(queue: Any, buffers: list[Any]) -> None:
    """The system clears each page at its first use. A driver's thread has that done while the host binds."""
    left = _TOUCHED_AHEAD
    for buffer in buffers:
        if size := min(buffer.size, left) // mmap.PAGESIZE * mmap.PAGESIZE:
            cl.enqueue_fill_buffer(queue, buffer, np.zeros(8), 0, size)
            left -= size


class Pool:
    """Buffers by slot. They only grow, so changing shapes leave memory flat."""

    def __init__(self, queue: Any) -> None:
        self.queue = queue
        self.buffers: list[Any] = []

    def holds(self, sizes: list[int]) -> bool:
        return len(sizes) <= len(self.buffers) and all(
            b.size >= n for b, n in zip(self.buffers, sizes, strict=False)
        )

    def reserve(self, sizes: list[int], limit: int) -> None:
        """Make each slot at least this large. Drop the plans bound to the old buffers first."""
        old = [buffer.size for buffer in self.buffers]
        grown = [
            max(pair)
            for pair in zip(old + [0] * len(sizes), sizes + [0] * len(old), strict=True)
            if any(pair)
        ]
        self.buffers = []
        self.buffers = [self._allocate(size) for size in (grown if sum(grown) <= limit else sizes)]
        if hasattr(mmap, "MADV_HUGEPAGE") and quirks.is_pocl_cpu(self.queue.device):
            _ask_for_huge_pages(self.queue, self.buffers)
            _touch_ahead(self.queue, self.buffers)

    def _allocate(self, size: int) -> Any:
        return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)

    def before_run(self) -> None:
        pass

    def after_run(self) -> None:
        pass


class GuardedPool(Pool):
    """For tests of kernels: buffers fit exactly, start each run as NaN, and have sentinels round them."""

    MARGIN = 4096
    POISON = np.uint8(0xFF)  # NaN in fp32 and fp16
    SENTINEL = np.uint8(0xFE)

    def __init__(self, queue: Any) -> None:
        super().__init__(queue)
        self._parents: list[Any] = []

    def holds(self, sizes: list[int]) -> bool:
        return sizes == [buffer.size for buffer in self.buffers]

    def reserve(self, sizes: list[int], limit: int) -> None:
        self._parents = [upload(self.queue, np.full(size + 2 * self.MARGIN, self.SENTINEL)) for size in sizes]
        self.buffers = [parent[self.MARGIN : -self.MARGIN] for parent in self._parents]

    def before_run(self) -> None:
        for buffer in self.buffers:
            cl.enqueue_copy(self.queue, buffer, np.full(buffer.size, self.POISON))

    def after_run(self) -> None:
        margin = np.empty(self.MARGIN, np.uint8)
        for parent in self._parents:
            for side, offset in ("before", 0), ("past", parent.size - self.MARGIN):
                cl.enqueue_copy(self.queue, margin, parent, src_offset=offset)
                if (margin != self.SENTINEL).any():
                    raise DeviceError(f"A kernel wrote {side} its buffer.")
