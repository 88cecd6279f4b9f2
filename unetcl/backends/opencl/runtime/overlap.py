"""Keeps several runs under way on a GPU, so that one's copies overlap another's kernels.

All kernels go to the engine's one queue, in order, and so can share their buffers. Each run has a slot
with a queue of its own, which carries the pixels to the device and the result back:

    slot's queue      upload ─┐                      ┌─ download
    engine's queue            └─ copy, kernels, copy ┘
"""

from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.runtime.copying import PAGE
from unetcl.backends.opencl.runtime.executable import Executable, decoded
from unetcl.backends.opencl.runtime.pinned import Staging
from unetcl.graph.shape import Array, ceil_div


class Slot:
    """What one run has to itself: a queue, pinned memory, and as much device memory."""

    def __init__(self, engine_queue: Any) -> None:
        self.queue = cl.CommandQueue(engine_queue.context, engine_queue.device)
        self._staging = Staging(self.queue)
        self._buffer: Any = None

    def take(self, nbytes: int) -> tuple[Array, Any]:
        if self._buffer is None or self._buffer.size < nbytes:
            self._buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, nbytes)
        return self._staging.take(nbytes), self._buffer


class OverlappedRun:
    """A run that has been started. `pixels` is its own copy of them, for as long as it has the slot."""

    def __init__(self, executable: Executable, slot: Slot, pixels: Array) -> None:
        plan, queue, buffers = executable.plan, executable.queue, executable.buffers
        assert plan.result
        self._plan, start = plan, ceil_div(pixels.nbytes, PAGE) * PAGE
        pinned, waiting = slot.take(start + plan.result.nbytes)
        sent, self._result = pinned[: pixels.nbytes], pinned[start:]
        self.pixels = sent.view(pixels.dtype).reshape(pixels.shape)
        np.copyto(self.pixels, pixels)  # on one core: OpenCV's threads would spin on those that decode

        # pyopencl waits for a transfer when its event is dropped, so both are kept.
        self._upload = cl.enqueue_copy(slot.queue, waiting, sent, is_blocking=False)
        slot.queue.flush()
        cl.enqueue_copy(
            queue, buffers[plan.inputs[0]], waiting, byte_count=len(sent), wait_for=[self._upload]
        )
        executable.enqueue()
        computed = cl.enqueue_copy(
            queue, waiting, buffers[plan.result], byte_count=len(self._result), dst_offset=start
        )
        queue.flush()
        self._download = cl.enqueue_copy(
            slot.queue, self._result, waiting, src_offset=start, is_blocking=False, wait_for=[computed]
        )
        slot.queue.flush()

    def finish(self) -> Array | None:
        """The plan's result, or None if it is not finite."""
        self._download.wait()
        return decoded(self._result, self._plan, borrowed=True)
