"""An engine's pinned host memory: some for the run under way, and some in which callers hold results."""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.runtime.copying import PAGE
from unetcl.graph.shape import Array

MOST_LOANS, LARGEST_LOAN = 3, 32 << 20  # results; bytes
_MAP_FIXED = 0x10


def _pinned(queue: Any, nbytes: int) -> Array:
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(queue, buffer, access, 0, nbytes, np.uint8)[0]


class Outbox:
    """Where a kernel delivers: a page of receipts, and then the result."""

    def __init__(self, memory: Array) -> None:
        self.address, self.receipts, self.result = memory.ctypes.data, memory[:PAGE].data, memory[PAGE:]
        self.loan: Callable[[], Array | None] = lambda: None  # the array that a caller still holds

    def lend(self, nbytes: int) -> Array:
        """Every view of this array keeps it alive: NumPy does not look past a memoryview for their owner."""
        loan = np.frombuffer(self.result.data, np.uint8, nbytes)
        self.loan = weakref.ref(loan)
        return loan


class Staging:
    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._memory: Array = np.empty(0, np.uint8)
        self._outboxes: list[Outbox] = []

    def take(self, nbytes: int) -> Array:
        """For one run at a time, of any plan."""
        if nbytes > len(self._memory):
            self._memory = _pinned(self._queue, 1 << (nbytes - 1).bit_length())
        return self._memory[:nbytes]

    def lendable(self, nbytes: int) -> Outbox | None:
        """An outbox that the caller may keep, which saves a copy; or none, while callers hold them all."""
        for outbox in self._outboxes:
            if outbox.loan() is None and nbytes <= len(outbox.result):
                return outbox
        held = [outbox for outbox in self._outboxes if outbox.loan() is not None]
        if nbytes > LARGEST_LOAN or len(held) >= MOST_LOANS:
            return None
        size = PAGE + max(PAGE, 1 << (nbytes - 1).bit_length())
        memory = _pinned(self._queue, size + PAGE)
        _lendable[memory.ctypes.data] = memory
        self._outboxes = [*held, Outbox(_whole_pages(memory))]
        return self._outboxes[-1]


# A forked process would share pinned memory with its parent, or have none of it. So it gets ordinary
# memory at the same addresses, with the same contents.
_lendable: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_forking = threading.local()


def _whole_pages(memory: Array) -> Array:
    start = -memory.ctypes.data % PAGE
    return memory[start : start + (len(memory) - start) // PAGE * PAGE]


def _before_fork() -> None:
    _forking.copies = [(pages, pages.copy()) for pages in map(_whole_pages, list(_lendable.values()))]


def _in_parent() -> None:
    _forking.copies = []


def _in_child() -> None:
    access, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    for pages, copy in _forking.copies:
        place = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages))
        ctypes.CDLL(None).mmap(*place, access, private | _MAP_FIXED, -1, ctypes.c_long(0))
        pages[:] = copy
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))  # freeing them would call the driver, and hang
    _forking.copies = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
