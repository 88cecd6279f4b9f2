"""A plan bound to a device: kernels with their arguments set, ready to enqueue."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.planning.plan import (
    Constant,
    Launch,
    Memory,
    Plan,
    Program,
    Table,
    Tensor,
    argument_bytes,
)
from unetcl.backends.opencl.planning.transfers import RESULT_HEADER
from unetcl.backends.opencl.runtime import quirks
from unetcl.backends.opencl.runtime.buffers import Constants, Pool, upload
from unetcl.backends.opencl.runtime.copying import copy_for
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.backends.opencl.runtime.programs import BuildError, Programs
from unetcl.errors import DeviceError, DeviceMemoryError
from unetcl.graph.shape import Array

Call = tuple[Any, tuple[int, ...], tuple[int, ...]]  # a kernel, its work-items and their group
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
        self._programs, self._first_run = programs, True
        self._shared: dict[tuple[Program, str], Any] = {}
        for launch in plan.launches:
            try:
                self._check(launch)
            except BuildError as error:
                error.family = launch.family
                raise
        self.arguments = [[self._argument(arg) for arg in launch.args] for launch in plan.launches]

    def _new_kernel(self, launch: Launch) -> Any:
        return cl.Kernel(self._programs.get(launch.program), launch.kernel)

    def _check(self, launch: Launch) -> None:
        if (key := (launch.program, launch.kernel)) not in self._shared:
            self._shared[key] = self._new_kernel(launch)
        limit = quirks.group_limit(self._shared[key], self._programs.device.handle)
        if math.prod(launch.group) > limit:
            raise BuildError(
                f"Kernel {launch.kernel} needs groups of {launch.group}, but the device allows {limit}."
            )

    @cached_property
    def kernels(self) -> list[Call]:
        """One for each launch, with its arguments set."""
        return list(self._calls(self._new_kernel))

    def _calls(
        self, kernel_for: Callable[[Launch], Any], start: int = 0, stop: int | None = None
    ) -> Iterator[Call]:
        for launch, arguments in zip(self.plan.launches[start:stop], self.arguments[start:stop], strict=True):
            kernel = kernel_for(launch)
            for index, value in enumerate(arguments):
                kernel.set_arg(index, value)
            yield kernel, launch.size, launch.group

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
        """Making a kernel takes pyopencl half a millisecond. So in the first run, which may be the only one,
        launches share theirs."""
        calls: Iterable[Call]
        if self._first_run and self._programs.device.kind == "cpu":
            self._first_run = stop is not None
            calls = self._calls(lambda launch: self._shared[launch.program, launch.kernel], start, stop)
        else:
            calls = self.kernels[start:stop]
        return [cl.enqueue_nd_range_kernel(self.queue, *call) for call in calls]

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
