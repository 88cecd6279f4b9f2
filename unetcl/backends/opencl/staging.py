"""Runs a plan on a GPU with the least time on the host: pinned copies, and no events.

pyopencl asks the driver for an event with every command, which doubles the gap between two kernels. So
the three calls that each image needs go straight to the OpenCL library.
"""

import ctypes
import platform
import sys
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.executable import Executable
from unetcl.backends.opencl.plan import STREAM, Memory
from unetcl.errors import DeviceError
from unetcl.graph.shape import Array, ceil_div

Call = tuple[Any, tuple[Any, ...]]
PAGE = 4096  # STREAM_HEADER in the kernel
# Bytes. One piece travels to the device, by a copy or as a stream, while the next enters pinned memory.
PIECE = {False: 640 << 10, True: 128 << 10}
# Where NVIDIA's kernels see pinned memory at its host address, and the host's writes in their order.
_CAN_STREAM = sys.platform == "linux" and platform.machine() == "x86_64"
MOST_PINNED = 1 << 28  # larger transfers are left to the driver


@cache
def _library() -> Any:
    """The OpenCL library that pyopencl is linked to, or None."""
    try:
        library = ctypes.CDLL("OpenCL" if sys.platform == "win32" else cl._cl.__file__)
        return library if library.clEnqueueNDRangeKernel else None
    except (OSError, AttributeError):
        return None


class Staging:
    """Pinned host memory that all of an engine's plans share."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._memory: Array = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        if nbytes > len(self._memory):
            size = 1 << (nbytes - 1).bit_length()
            buffer = cl.Buffer(
                self._queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size
            )
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._memory = cl.enqueue_map_buffer(self._queue, buffer, access, 0, size, np.uint8)[0]
        return self._memory[:nbytes]


class StagedRun:
    """`Executable.run`, with every argument of every call worked out in advance.

    The bytes that it returns are good until the engine's next run.
    """

    @staticmethod
    def suits(executable: Executable) -> bool:
        plan = executable.plan
        return bool(plan.result and plan.inputs[0].nbytes + plan.result.nbytes <= MOST_PINNED and _library())

    def __init__(self, executable: Executable, staging: Staging, pixels: Array) -> None:
        plan, library = executable.plan, _library()
        assert plan.result
        self._executable = executable
        end = PAGE + ceil_div(pixels.nbytes, PAGE) * PAGE
        pinned = staging.take(end + plan.result.nbytes)
        self._arrived = pinned[:4].data.cast("I")
        self._bytes, self._result = pinned[PAGE : PAGE + pixels.nbytes], pinned[end:]
        self._queue, size = ctypes.c_void_p(executable.queue.int_ptr), ctypes.c_size_t

        def copy(function: Any, memory: Memory, blocking: int, host: Array, offset: int = 0) -> Call:
            buffer, address = (
                ctypes.c_void_p(executable.buffers[memory].int_ptr),
                ctypes.c_void_p(host.ctypes.data),
            )
            return function, (
                self._queue,
                buffer,
                blocking,
                size(offset),
                size(len(host)),
                address,
                0,
                None,
                None,
            )

        def launch(kernel: Any, *sizes: tuple[int, ...]) -> Call:
            shape, handle = (
                [(size * len(values))(*values) for values in sizes],
                ctypes.c_void_p(kernel.int_ptr),
            )
            return library.clEnqueueNDRangeKernel, (
                self._queue,
                handle,
                len(sizes[0]),
                None,
                *shape,
                0,
                None,
                None,
            )

        self._streams = _CAN_STREAM and any(arg is STREAM for arg in plan.launches[0].args)
        self._stream_from(pinned.ctypes.data)
        step = ceil_div(pixels.nbytes, PAGE * max(1, pixels.nbytes // PIECE[self._streams])) * PAGE
        self._pieces = [slice(at, min(at + step, pixels.nbytes)) for at in range(0, pixels.nbytes, step)]
        write = library.clEnqueueWriteBuffer
        self._uploads = [copy(write, plan.inputs[0], 0, self._bytes[at], at.start) for at in self._pieces]
        self._calls = [launch(*kernel) for kernel in executable.kernels]
        self._calls.append(copy(library.clEnqueueReadBuffer, plan.result, 1, self._result))
        self._first = self._calls.pop(0) if self._streams else None

    def _stream_from(self, address: int) -> None:
        for index, arg in enumerate(self._executable.plan.launches[0].args):
            if arg is STREAM and self._streams:
                self._executable.kernels[0][0].set_arg(index, np.uint64(address))

    def __call__(self, pixels: Array) -> Array:
        status = self._stream(pixels, self._first) if self._first else self._upload(pixels)
        for function, arguments in self._calls:
            status = status or function(*arguments)
        if not status:
            return self._result
        self._stream_from(0)  # once more through pyopencl, which raises the error properly
        self._executable.run(pixels)
        raise DeviceError(f"The OpenCL driver failed with error {status}. Run `unetcl selftest`.")

    def _upload(self, pixels: Array) -> int:
        status, source = 0, np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
        for piece, (function, arguments) in zip(self._pieces, self._uploads, strict=True):
            self._bytes[piece] = source[piece]
            status = status or function(*arguments)
        return status

    def _stream(self, pixels: Array, launch: Call) -> int:
        """Start the first kernel, which reads each piece from pinned memory once told that it is there."""
        source, arrived = pixels.reshape(-1), self._arrived
        arrived[0] = 0
        try:
            status = launch[0](*launch[1])
            for piece in self._pieces:
                self._bytes[piece] = source[piece]
                arrived[0] = piece.stop
        except BaseException:  # such as Ctrl-C: the kernel must not be left waiting
            arrived[0] = len(source)
            self._executable.queue.finish()
            raise
        return status
