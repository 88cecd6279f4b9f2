"""A plan bound to a device: kernels with their arguments set, ready to enqueue."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.planning.plan import Constant, Launch, Memory, Plan, Table, Tensor, argument_bytes
from unetcl.backends.opencl.planning.transfers import RESULT_HEADER
from unetcl.backends.opencl.runtime import quirks
from unetcl.backends.opencl.runtime.buffers import Constants, Pool, upload
from unetcl.backends.opencl.runtime.copying import copy_for
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.backends.opencl.runtime.programs import BuildError, Programs
from unetcl.errors import DeviceError, DeviceMemoryError
from unetcl.graph.shape import Array

_OUT_OF_MEMORY = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")


def out_of_memory(device: Device) -> DeviceMemoryError:
    return DeviceMemoryError(
        f"{device.description} is out of memory. Use smaller tiles: --tile or --max-memory."
    )


def driver_error(device: Device, error: Exception) -> DeviceError:
    """pyopencl's error, in words."""
    if any(code in str(error) for code in _OUT_OF_MEMORY):
        return out_of_memory(device)
    return DeviceError(f"{device.description} failed: {error}. Run `unetcl selftest`.")


def decoded(stored: Array, plan: Plan, *, borrowed: bool) -> Array | None:
    """What export.cl wrote, as an array that no later run overwrites; None if it is not finite."""
    assert plan.export
    if stored[0]:
        return None
    stored, shape = stored[RESULT_HEADER:], plan.export.shape
    if len(stored) < (count := math.prod(shape)):
        return np.unpackbits(stored, count=count, bitorder="little").reshape(shape)
    if borrowed:
        pinned, stored = stored, np.empty_like(stored)
        copy_for(len(stored))(stored, pinned)
    return stored.view(np.float32 if plan.export.threshold is None else np.uint8).reshape(shape)


class Executable:
    def __init__(self, plan: Plan, programs: Programs, constants: Constants | None, pool: Pool) -> None:
        self.plan, self.pool, self.queue = plan, pool, pool.queue
        self._constants = constants
        self.buffers: dict[Memory | Table, Any] = {
            memory: pool.buffers[slot] for memory, slot in plan.assign_slots()[0].items()
        }
        self.kernels = []
        for launch in plan.launches:
            try:
                self.kernels.append((self._bind(launch, programs), launch.size, launch.group))
            except BuildError as error:
                error.family = launch.family
                raise

    def _bind(self, launch: Launch, programs: Programs) -> Any:
        kernel = cl.Kernel(programs.get(launch.program), launch.kernel)
        if math.prod(launch.group) > (limit := quirks.group_limit(kernel, programs.device.handle)):
            raise BuildError(
                f"Kernel {launch.kernel} needs groups of {launch.group}, but the device allows {limit}."
            )
        for index, arg in enumerate(launch.args):
            kernel.set_arg(index, self._argument(arg))
        return kernel

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            arg = arg.memory
        if isinstance(arg, Table) and arg not in self.buffers:
            self.buffers[arg] = upload(self.queue, arg.values)
        if isinstance(arg, Memory | Table):
            return self.buffers[arg]
        if isinstance(arg, Constant):
            assert self._constants
            return self._constants.get(arg, self.queue)
        return None if arg is None else argument_bytes(arg)

    def write(self, inputs: Sequence[Array]) -> None:
        self.pool.before_run()
        for memory, values in zip(self.plan.inputs, inputs, strict=True):
            cl.enqueue_copy(self.queue, self.buffers[memory], np.ascontiguousarray(values))

    def enqueue(self, start: int = 0, stop: int | None = None) -> list[Any]:
        return [cl.enqueue_nd_range_kernel(self.queue, *kernel) for kernel in self.kernels[start:stop]]

    def read(self, memory: Memory, dtype: Any) -> Array:
        values = np.empty(memory.nbytes, np.uint8)
        cl.enqueue_copy(self.queue, values, self.buffers[memory])
        self.pool.after_run()
        return values.view(dtype)

    def run(self, pixels: Array) -> Array | None:
        """The plan's result, or None if it is not finite."""
        assert self.plan.result
        self.write([pixels])
        self.enqueue()
        return decoded(self.read(self.plan.result, np.uint8), self.plan, borrowed=False)

    def timed(self, values: Array, result: Memory, rounds: int) -> Array:
        """On a profiling queue: the median seconds of the upload, of each launch and of the download."""
        samples = []
        for _ in range(rounds + 1):
            events = [
                cl.enqueue_copy(self.queue, self.buffers[self.plan.inputs[0]], np.ascontiguousarray(values)),
                *self.enqueue(),
                cl.enqueue_copy(self.queue, np.empty(result.nbytes, np.uint8), self.buffers[result]),
            ]
            samples.append([(event.profile.end - event.profile.start) * 1e-9 for event in events])
        return np.median(samples[1:], 0)

    def tensors(self, inputs: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        """Run step by step, and read each tensor as NCHW before its buffer is used again."""
        self.write(inputs)
        done = 0
        for name, ready in self.plan.ready.items():
            self.enqueue(done, ready)
            done, (shape, layout, memory, _) = ready, self.plan.tensors[name]
            values = layout.unpack(self.read(memory, layout.dtype), self.plan.graph_shapes[name])
            values, padding = values[:, : shape.channels], values[:, shape.channels :]
            if padding.any() and np.isfinite(values).all():
                raise DeviceError(f"The kernel for layer {name!r} left a padding lane that is not zero.")
            yield name, values
