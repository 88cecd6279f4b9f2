"""Tells glibc when to hand freed memory back to the system. With another C library nothing is done."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_IN_HEAP = 32 << 20  # the most that glibc allows


def share_one_heap() -> None:
    """Before threads start. A thread's own heap keeps up to 64 MB that `return_free_memory` cannot reach."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory(nbytes: int = 2 * _LARGEST_IN_HEAP) -> None:
    """For work that takes like arrays again and again, whose pages would each time be faulted in."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, nbytes)


def return_free_memory() -> None:
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
