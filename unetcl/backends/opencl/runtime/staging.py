"""Runs a plan on a GPU with the least time on the host: pinned copies, and no events.

pyopencl asks the driver for an event with every command, which doubles the gap between two kernels. So
the three calls that each image needs go straight to the OpenCL library.
"""

import ctypes
from typing import Any

import numpy as np

from unetcl.backends.opencl.planning.plan import Memory, Plan
from unetcl.backends.opencl.runtime.copying import LEAST_HURRIED, PAGE, copy_for, pieces
from unetcl.backends.opencl.runtime.devices import opencl_library
from unetcl.backends.opencl.runtime.executable import Executable, decoded
from unetcl.backends.opencl.runtime.pinned import Staging
from unetcl.errors import DeviceError
from unetcl.graph.shape import Array, ceil_div

Call = tuple[Any, tuple[Any, ...]]
# Bytes. One piece travels to the device while the next enters pinned memory: on one core, and on several.
PIECE, SHARED_PIECE = 256 << 10, 2 << 20
MOST_PINNED = 1 << 28  # larger transfers are left to the driver


def can_be_pinned(plan: Plan) -> bool:
    return bool(plan.result and plan.inputs[0].nbytes + plan.result.nbytes <= MOST_PINNED)


class StagedRun:
    """`Executable.run`, with every argument of every call worked out in advance.

    Its pinned memory is a page, the pixels, the result, and `extra` bytes. Each part starts a page.
    """

    @staticmethod
    def suits(executable: Executable) -> bool:
        return can_be_pinned(executable.plan) and opencl_library() is not None

    def __init__(self, executable: Executable, staging: Staging, pixels: Array, extra: int = 0) -> None:
        plan, library = executable.plan, opencl_library()
        assert plan.result
        self._executable = executable
        start = PAGE + ceil_div(pixels.nbytes, PAGE) * PAGE
        stop = start + ceil_div(plan.result.nbytes, PAGE) * PAGE
        self._pinned = pinned = staging.take(stop + extra)
        self._bytes, self._extra = pinned[PAGE : PAGE + pixels.nbytes], pinned[stop:]
        self._result = pinned[start : start + plan.result.nbytes]
        queue, size = ctypes.c_void_p(executable.queue.int_ptr), ctypes.c_size_t
        no_events = 0, None, None

        def copy(function: Any, memory: Memory, blocking: int, host: Array, offset: int = 0) -> Call:
            buffer = ctypes.c_void_p(executable.buffers[memory].int_ptr)
            address = ctypes.c_void_p(host.ctypes.data)
            return function, (queue, buffer, blocking, size(offset), size(len(host)), address, *no_events)

        def launch(kernel: Any, *sizes: tuple[int, ...]) -> Call:
            shape = [(size * len(values))(*values) for values in sizes]
            handle = ctypes.c_void_p(kernel.int_ptr)
            return library.clEnqueueNDRangeKernel, (queue, handle, len(sizes[0]), None, *shape, *no_events)

        self._copy = copy_for(pixels.nbytes, LEAST_HURRIED)
        self._uploads = [
            (at, copy(library.clEnqueueWriteBuffer, plan.inputs[0], 0, self._bytes[at], at.start))
            for at in pieces(pixels.nbytes, PIECE if self._copy is np.copyto else SHARED_PIECE)
        ]
        self._calls = [launch(*kernel) for kernel in executable.kernels]
        self._calls.append(copy(library.clEnqueueReadBuffer, plan.result, 1, self._result))

    def __call__(self, pixels: Array) -> Array | None:
        self._executable.pool.before_run()
        try:
            self._start(pixels)
            result = self._finish(pixels)
        except BaseException:  # such as Ctrl-C: nothing may still use the pinned memory in the next run
            self._executable.queue.finish()
            raise
        self._executable.pool.after_run()
        return result

    def _finish(self, pixels: Array) -> Array | None:
        for function, arguments in self._calls:
            if status := function(*arguments):
                self._fail(status, pixels)
        return decoded(self._result, self._executable.plan, borrowed=True)

    def _start(self, pixels: Array) -> None:
        source = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
        for piece, (function, arguments) in self._uploads:
            self._copy(self._bytes[piece], source[piece])
            if status := function(*arguments):
                self._fail(status, pixels)

    def _fail(self, status: int, pixels: Array) -> None:
        self._executable.run(pixels)  # once more through pyopencl, which raises the error properly
        raise DeviceError(f"The OpenCL driver failed with error {status}. Run `unetcl selftest`.")
