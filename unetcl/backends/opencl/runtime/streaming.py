"""Runs a plan whose first kernel reads the image from pinned memory while the host is still filling it.

If that kernel is the whole network, it sends the result back in the same way. See pixels.cl and deliver.cl
in kernels/nvidia/only3x3, and transfers.cl in kernels/nvidia/general.
"""

import ctypes
import math
import platform
import sys
import time
from collections.abc import Callable

import numpy as np

from unetcl.backends.opencl.planning.plan import OUTBOX, STREAM
from unetcl.backends.opencl.runtime.copying import LEAST_STREAMED, PAGE, copy_for, way_to_stream
from unetcl.backends.opencl.runtime.executable import Executable
from unetcl.backends.opencl.runtime.pinned import Outbox, Staging
from unetcl.backends.opencl.runtime.staging import MOST_PINNED, StagedRun
from unetcl.errors import DeviceError
from unetcl.graph import Window
from unetcl.graph.shape import Array, ceil_div

LEAST_COPY = 16 << 10  # pixels of the result
# Bytes. A result this large comes in so many pieces that the other cores stay awake, and share smaller ones.
LARGE_RESULT, SHARED_PIECE = 1 << 20, 128 << 10
NOT_FINITE = 2  # a parcel's receipt
READ_SECONDS = 40e-6  # from a small image's copy until the GPU has it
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
    """Its one call to the driver is the launch. The caller gets the outbox itself, or else a copy."""

    @staticmethod
    def suits(executable: Executable) -> bool:
        export, parcel = executable.plan.export, executable.plan.parcel
        small = export and export.source.memory.nbytes <= MOST_PINNED
        return bool(parcel and small) and StreamedRun.suits(executable)

    def __init__(self, executable: Executable, staging: Staging, pixels: Array) -> None:
        plan, export = executable.plan, executable.plan.export
        assert export
        sent = export.window if plan.delivers_window else Window.whole(export.source.shape)
        self._crop = None if sent == export.window else export.window  # that is left to the host
        self._shape, self._sent_shape = export.shape, (export.source.shape.batch, *sent.size)
        self._dtype, count = np.dtype("f4" if export.threshold is None else "u1"), math.prod(self._sent_shape)
        self._nbytes = count * self._dtype.itemsize
        super().__init__(executable, staging, pixels, PAGE + ceil_div(self._nbytes, PAGE) * PAGE)
        self._staging, self._own = staging, Outbox(self._extra)
        self._use(self._own)
        self._parcels, self._parcel = ceil_div(count, plan.parcel), plan.parcel * self._dtype.itemsize
        self._blank = bytes(self._parcels + 1)
        # strlen counts the parcels up to the first gap. Other threads get the GIL during the pause.
        self._count, self._pause = ctypes.PyDLL(None).strlen, ctypes.CDLL(None).sched_yield

    def _use(self, outbox: Outbox) -> None:
        self._point(OUTBOX, outbox.address)
        self._outbox, self._address = outbox, ctypes.c_void_p(outbox.address)

    def _start(self, pixels: Array) -> None:
        outbox = (not self._crop and self._staging.lendable(self._nbytes)) or self._own
        if outbox is not self._outbox:
            self._use(outbox)
        outbox.receipts[: len(self._blank)] = self._blank
        super()._start(pixels)

    def _finish(self, pixels: Array) -> Array | None:
        if len(self._bytes) < LEAST_STREAMED:
            self._reclaim()
        if (outbox := self._outbox) is self._own:
            result = self._cropped(self._crop) if self._crop else self._copied()
        else:
            result = outbox.lend(self._nbytes).view(self._dtype).reshape(self._shape)
            self._await(self._parcels)
        return None if NOT_FINITE in outbox.receipts[: self._parcels].tobytes() else result

    def _new_result(self) -> tuple[Array, Array]:
        """And its bytes. Writing them maps its pages, and brings a small one to this core's cache."""
        result = np.empty(self._shape, self._dtype)
        target = result.ravel().view(np.uint8)
        target[:: PAGE if len(target) >= LARGE_RESULT else 1] = 0
        return result, target

    def _cropped(self, window: Window) -> Array:
        (result, _), sent = self._new_result(), self._own.result[: self._nbytes].view(self._dtype)
        wanted = sent.reshape(self._sent_shape)[:, *window.slices]
        self._await(self._parcels)
        result.reshape(wanted.shape)[:] = wanted
        return result

    def _copied(self) -> Array:
        """Parcels are copied while later ones are computed."""
        (result, target), source = self._new_result(), self._own.result[: self._nbytes]
        parcel, parcels = self._parcel, self._parcels
        done, step = 0, ceil_div(LEAST_COPY * result.itemsize, parcel)
        while done < parcels:
            there = self._await(min(done + step, parcels))
            arrived = slice(done * parcel, there * parcel)
            if len(target) >= LARGE_RESULT:
                copy_for((there - done) * parcel, SHARED_PIECE)(target[arrived], source[arrived])
            else:
                target[arrived] = source[arrived]
            done = there
        return result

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
