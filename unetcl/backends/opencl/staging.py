"""Runs a plan on a GPU with the least time on the host: pinned copies, and no events.

pyopencl asks the driver for an event with every command, which doubles the gap between two kernels. So
the three calls that each image needs go straight to the OpenCL library.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.executable import Executable
from unetcl.graph.shape import Array

PIECE = 640 << 10  # bytes: one piece travels to the device while the next is copied into pinned memory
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
    """`Executable.run`, with every argument of every call worked out in advance."""

    @staticmethod
    def suits(executable: Executable) -> bool:
        plan = executable.plan
        return bool(plan.result and plan.inputs[0].nbytes + plan.result.nbytes <= MOST_PINNED and _library())

    def __init__(self, executable: Executable, staging: Staging, pixels: Array) -> None:
        plan, library = executable.plan, _library()
        assert plan.result
        self._executable = executable
        start = -(-pixels.nbytes // 4096) * 4096
        pinned = staging.take(start + plan.result.nbytes)
        self._bytes, self._result = pinned[: pixels.nbytes], pinned[start:]
        self._pixels = self._bytes.view(pixels.dtype).reshape(pixels.shape)
        queue, size = ctypes.c_void_p(executable.queue.int_ptr), ctypes.c_size_t

        def copy(function: Any, buffer: Any, blocking: int, host: Array, offset: int = 0) -> tuple[Any, Any]:
            pointers = ctypes.c_void_p(buffer.int_ptr), ctypes.c_void_p(host.ctypes.data)
            return function, (
                queue,
                pointers[0],
                blocking,
                size(offset),
                size(len(host)),
                pointers[1],
                0,
                None,
                None,
            )

        def launch(kernel: Any, *sizes: tuple[int, ...]) -> tuple[Any, Any]:
            shape = [(size * len(values))(*values) for values in sizes]
            handle = ctypes.c_void_p(kernel.int_ptr)
            return library.clEnqueueNDRangeKernel, (queue, handle, len(sizes[0]), None, *shape, 0, None, None)

        count = min(max(pixels.nbytes // PIECE, 1), 16)
        pieces = [slice(n * pixels.nbytes // count, (n + 1) * pixels.nbytes // count) for n in range(count)]
        target = executable.buffers[plan.inputs[0]]
        self._uploads = [
            (at, *copy(library.clEnqueueWriteBuffer, target, 0, self._bytes[at], at.start)) for at in pieces
        ]
        self._calls = [launch(*kernel) for kernel in executable.kernels]
        self._calls.append(
            copy(library.clEnqueueReadBuffer, executable.buffers[plan.result], 1, self._result)
        )

    def __call__(self, pixels: Array) -> Array:
        status = 0
        if len(self._uploads) > 1 and pixels.flags.c_contiguous:
            source = pixels.reshape(-1).view(np.uint8)
            for piece, function, arguments in self._uploads:
                self._bytes[piece] = source[piece]
                status = status or function(*arguments)
        else:
            self._pixels[...] = pixels
            for _, function, arguments in self._uploads:
                status = status or function(*arguments)
        for function, arguments in self._calls:
            status = status or function(*arguments)
        if status:  # again through pyopencl, which raises the error properly
            return self._executable.run(pixels)
        return self._result.copy()
