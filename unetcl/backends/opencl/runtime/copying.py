"""How the host copies to and from pinned memory: in which pieces, and on how many cores."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from unetcl.graph.shape import Array, ceil_div

PAGE = 4096  # STREAM_HEADER and RECEIPTS in the kernels
PIECES, LEAST_PIECE = 24, 64 << 10  # on one core; bytes
FIRST_PIECE, LARGEST_PIECE = 768 << 10, 3 << 20  # on several
# Bytes that are shared where the GPU waits for them: for a transfer, and for a kernel that reads each piece.
LEAST_HURRIED, LEAST_STREAMED = 512 << 10, 1 << 20
LEAST_SHARED, LEAST_THREADS = 2 << 20, 4  # bytes

Copy = Callable[[Array, Array], None]  # to, from; both are bytes


def pieces(nbytes: int, least: int) -> list[slice]:
    """Nearly equal pieces of whole pages."""
    step = ceil_div(nbytes, PAGE * max(1, nbytes // least)) * PAGE
    return [slice(at, min(at + step, nbytes)) for at in range(0, nbytes, step)]


def copy_for(nbytes: int, least_shared: int = LEAST_SHARED) -> Copy:
    """One core copies a large image more slowly than the bus carries it."""
    return (nbytes >= least_shared and _shared_copy()) or np.copyto


def way_to_stream(nbytes: int) -> list[tuple[Copy, slice]]:
    """OpenCV wakes a thread for each 64 KB, and each takes some 10 µs to wake. So shared pieces grow."""
    copy = copy_for(nbytes, LEAST_STREAMED)
    if copy is np.copyto:
        return [(copy, at) for at in pieces(nbytes, max(nbytes // PIECES, LEAST_PIECE))]
    way, done, size = [], 0, FIRST_PIECE
    while done < nbytes:
        stop = done + size if nbytes - done >= 1.5 * size else nbytes
        way.append((copy, slice(done, stop)))
        done, size = stop, min(size * 3 // 2 // PAGE * PAGE, LARGEST_PIECE)
    return way


def _shared_copy() -> Copy | None:
    """By OpenCV's threads: Python's lose more to the GIL than they gain."""
    with suppress(ImportError):
        import cv2

        def copy(target: Array, source: Array) -> None:
            whole = len(source) // PAGE * PAGE
            # OpenCV copies on one thread, but thresholds on all. This threshold changes no byte.
            rows, into = source[:whole].reshape(-1, PAGE), target[:whole].reshape(-1, PAGE)
            cv2.threshold(rows, 0, 0, cv2.THRESH_TOZERO, into)
            if whole < len(source):
                target[whole:] = source[whole:]

        if cv2.getNumThreads() >= LEAST_THREADS:
            return copy
    return None
