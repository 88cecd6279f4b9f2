"""Runs a plan whose first kernel reads the image from pinned memory while the host is still filling it.

If that kernel is the whole network, it sends the result back in the same way. See pixels.cl and deliver.cl
in kernels/nvidia/only3x3, and transfers.cl in kernels/nvidia/general.
"""

import ctypes
import platform
import sys
import time
from collections.abc import Callable

import numpy as np

from unetcl.backends.opencl.planning.plan import OUTBOX, STREAM
from unetcl.backends.opencl.runtime.copying import PAGE, copy_for, way_to_stream
from unetcl.backends.opencl.runtime.executable import Executable
from unetcl.backends.opencl.runtime.staging import MOST_PINNED, StagedRun, Staging
from unetcl.errors import DeviceError
from unetcl.graph.shape import Array, ceil_div

LEAST_COPY = 16 << 10  # pixels of the result
# Bytes. A result this large comes in so many pieces that the other cores stay awake, and share smaller ones.
LARGE_RESULT, SHARED_PIECE = 1 << 20, 128 << 10
NOT_FINITE = 2  # a parcel's receipt
MOST_RECLAIMED, READ_SECONDS = 512 << 10, 40e-6  # bytes of pixels; from their copy until the GPU has them
LONGEST_WATCH = 0.02  # seconds; after that the driver does the waiting, and reports any fault


class StreamedRun(StagedRun):
    """The first word of the pinned memory tells the kernel how many bytes of the image are there."""

    @staticmethod
    def suits(executable: Executable) -> bool:
        """Here NVIDIA's kernels see pinned memory at its host address, and the host's writes in order."""
        possible = sys.platform == "linux" and platform.machine() == "x86_64"
        streams = any(arg is STREAM for arg in executable.plan.launches[0].args)
        return possible and streams and StagedRun.suits(executable)

    def __init__(self, executable: Executable, staging: Staging, pixels: Array, extra: int = 0) -> None:
        super().__init__(executable, staging, pixels, extra)
        self._arrived = self._pinned[:4].data.cast("I")
        self._pieces = [(copy, at, self._bytes[at]) for copy, at in way_to_stream(pixels.nbytes)]
        self._first = self._calls.pop(0)
        self._point(STREAM, self._pinned.ctypes.data)

    def _point(self, argument: Array, address: int) -> None:
        for index, arg in enumerate(self._executable.plan.launches[0].args):
            if arg is argument:
                self._executable.kernels[0][0].set_arg(index, np.uint64(address))

    def _start(self, pixels: Array) -> None:
        source, arrived = pixels.ravel().view(np.uint8), self._arrived
        arrived[0] = 0
        try:
            if status := self._first[0](*self._first[1]):
                self._fail(status, pixels)
            for copy, piece, pinned in self._pieces:
                copy(pinned, source[piece])
                arrived[0] = piece.stop
        except BaseException:  # such as Ctrl-C: the kernel must not be left waiting
            arrived[0] = len(source)
            raise

    def _fail(self, status: int, pixels: Array) -> None:
        self._point(STREAM, 0)
        self._point(OUTBOX, 0)
        super()._fail(status, pixels)


class DeliveredRun(StreamedRun):
    """The kernel sends all of the output, and the host crops it. Its one call to the driver is the launch."""

    @staticmethod
    def suits(executable: Executable) -> bool:
        export, parcel = executable.plan.export, executable.plan.parcel
        small = export and export.source.memory.nbytes <= MOST_PINNED
        return bool(parcel and small) and StreamedRun.suits(executable)

    def __init__(self, executable: Executable, staging: Staging, pixels: Array) -> None:
        export, parcel = executable.plan.export, executable.plan.parcel
        assert export
        batch, _, height, width = export.source.shape
        dtype, count = np.dtype("f4" if export.threshold is None else "u1"), batch * height * width
        super().__init__(executable, staging, pixels, PAGE + ceil_div(count, 4) * 4 * dtype.itemsize)
        self._point(OUTBOX, self._extra.ctypes.data)
        self._sent, self._shape = self._extra[PAGE : PAGE + count * dtype.itemsize], export.shape
        top, left, bottom, right = export.window
        self._window = self._sent.view(dtype).reshape(batch, height, width)[:, top:bottom, left:right]
        self._parcels, self._parcel = ceil_div(count, parcel), parcel * dtype.itemsize
        self._receipts, self._blank = self._extra[: self._parcels + 1].data, bytes(self._parcels + 1)
        # strlen counts the parcels up to the first gap. Other threads get the GIL during the pause.
        self._count, self._pause = ctypes.PyDLL(None).strlen, ctypes.CDLL(None).sched_yield
        self._address = ctypes.c_void_p(self._extra.ctypes.data)

    def _start(self, pixels: Array) -> None:
        self._receipts[:] = self._blank
        super()._start(pixels)

    def _finish(self, pixels: Array) -> Array | None:
        result = np.empty(self._shape, self._window.dtype)
        source, target = self._sent, result.ravel().view(np.uint8)
        parcel, parcels, large = self._parcel, self._parcels, len(target) >= LARGE_RESULT
        # There is nothing else to do. This maps its pages, and brings a small one to this core's cache.
        target[:: PAGE if large else 1] = 0
        if len(self._bytes) <= MOST_RECLAIMED:
            self._reclaim()
        done, step = 0, ceil_div(LEAST_COPY * result.itemsize, parcel)
        if len(target) < len(source):
            done = self._await(parcels)
            result.reshape(self._window.shape)[:] = self._window
        while done < parcels:
            there = self._await(min(done + step, parcels))
            arrived = slice(done * parcel, there * parcel)
            if large:
                copy_for((there - done) * parcel, SHARED_PIECE)(target[arrived], source[arrived])
            else:
                target[arrived] = source[arrived]
            done = there
        return None if NOT_FINITE in self._receipts.tobytes() else result

    def _reclaim(self) -> None:
        """The GPU's reads take the pinned pixels from this core's cache, which halves the next copy's speed.

        So the core writes them again while it waits. No byte changes, so too soon does no harm.
        """
        limit = time.perf_counter() + READ_SECONDS
        while not self._count(self._address):
            if time.perf_counter() > limit:
                self._bytes |= 0
                return

    def _await(self, parcels: int) -> int:
        """Wait for this many parcels, and return how many there are."""
        count, pause, address, clock = self._count, self._pause, self._address, time.perf_counter
        limit = clock() + LONGEST_WATCH
        while (there := count(address)) < parcels:
            pause()
            if clock() > limit:
                self._executable.queue.finish()
                if count(address) < parcels:
                    raise DeviceError("The GPU ended without a result. Run `unetcl selftest`.")
        return int(there)


def quickest_run(executable: Executable, staging: Staging, pixels: Array) -> Callable[[Array], Array | None]:
    """The quickest way to run a plan on a GPU, for pixels like these."""
    for way in DeliveredRun, StreamedRun, StagedRun:
        if way.suits(executable):
            return way(executable, staging, pixels)
    return executable.run
