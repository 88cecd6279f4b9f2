"""A graph on an OpenCL device."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from unetcl.backends.canvas import Canvas
from unetcl.backends.engine import Engine, Pending, Precision, RunSpec, not_finite
from unetcl.backends.opencl.planning.family import Family, choose_families
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime.buffers import Constants, GuardedPool, Pool
from unetcl.backends.opencl.runtime.devices import Device, check_not_forked
from unetcl.backends.opencl.runtime.executable import Executable, driver_error, out_of_memory
from unetcl.backends.opencl.runtime.helpers import Helpers, helpers_for
from unetcl.backends.opencl.runtime.overlap import OverlappedRun, Slot
from unetcl.backends.opencl.runtime.pinned import Staging
from unetcl.backends.opencl.runtime.programs import BuildError, programs_for
from unetcl.backends.opencl.runtime.staging import can_be_pinned
from unetcl.backends.opencl.runtime.stored_plans import StoredPlan
from unetcl.backends.opencl.runtime.streaming import quickest_run
from unetcl.backends.opencl.trust import Trust
from unetcl.errors import DeviceError, InputError
from unetcl.graph import Graph, Node, Shape
from unetcl.graph.blocks import Step
from unetcl.graph.shape import Array

log = logging.getLogger("unetcl")
_PLANS_KEPT = 32
_MAX_VECTORS = 2**31 - 2**16  # kernels count a tensor's vectors in 32 bits


class Timing(NamedTuple):
    layer: str
    family: str  # or "transfer"
    kernel: str
    seconds: float  # on the device's clock


class OpenCLEngine(Engine):
    """`families` names the kernel families to use, and `guarded` checks every kernel's use of memory.

    `max_memory` bounds this process and its children while helpers build the kernels.
    Unless families are named, one that fails its first check or a build gives way to the next.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device,
        precision: Precision = "fp32",
        *,
        threads: int | None = None,
        max_memory: int | None = None,
        families: Sequence[str] | None = None,
        guarded: bool = False,
    ) -> None:
        check_not_forked()
        self.graph, self.device, self.kind, self.description = graph, device, device.kind, device.description
        hardware = device.hardware
        if device.kind == "cpu":
            hardware = hardware._replace(compute_units=threads or hardware.compute_units)
            if precision == "fp16" and families is None:
                log.warning("The CPU computes in fp32, which is faster there than fp16.")
                precision = "fp32"
        self.precision = precision
        self.planner = Planner(graph, hardware, precision, choose_families(hardware, precision, families))
        self.ignores_windows = any(family.ignores_windows for family in self.planner.families[:1])
        self._trust = Trust(device, precision) if families is None else None
        self._lock = threading.RLock()
        self._pool_type = GuardedPool if guarded else Pool
        self._prepared: dict[Any, Any] = {}  # for `run` a function of the pixels, for `bound` an Executable
        self._idle_slots: list[Slot] = []
        self._last_needs: tuple[Any, tuple[int, bool]] = None, (0, True)
        self._programs, self._max_memory = programs_for(device), max_memory
        self._constants = Constants(graph, hardware)
        # Only the first plan, which a command that segments one image waits for.
        self._stores_plan = device.kind == "cpu" and families is None and bool(self._constants.folder)
        try:
            self._queue = self._programs.queue(threads)
        except cl.Error as error:
            raise driver_error(device, error) from error
        self._pool = self._pool_type(self._queue)
        self._staging = Staging(self._queue) if device.kind == "gpu" else None

    @contextmanager
    def _device(self) -> Iterator[None]:
        """Sole use of the engine, with the driver's errors put into words."""
        check_not_forked()
        with self._lock:
            try:
                yield
            except cl.Error as error:
                raise self._failure(error) from error

    def _failure(self, error: Any) -> DeviceError:
        self._prepared.clear()
        self._idle_slots.clear()
        self._pool.buffers = []  # drivers allocate at first use, so one may be a dud
        return driver_error(self.device, error)

    @cached_property
    def _weight_bytes(self) -> int:
        return sum(node.op.weights.nbytes for node in self.graph if hasattr(node.op, "weights"))

    def _helpers(self) -> Helpers:
        """They work while the weights are packed, which takes up to two and a half times their size."""
        return helpers_for(
            self._programs, self._max_memory and self._max_memory - 5 * self._weight_bytes // 2
        )

    def _within_limits(self, plan: Plan) -> bool:
        sizes, hardware = plan.assign_slots()[1], self.device.hardware
        weights = self._constants.nbytes or self._weight_bytes
        return (
            max(sizes) <= hardware.max_allocation
            and sum(sizes) + weights <= 0.9 * hardware.global_bytes
            and all(tensor.layout.vectors(tensor.shape) <= _MAX_VECTORS for tensor in plan.tensors.values())
        )

    def _bind(self, plan: Plan, pool: Pool) -> Executable:
        if not self._within_limits(plan):
            raise out_of_memory(self.device)
        sizes = plan.assign_slots()[1]
        if not pool.holds(sizes):
            if pool is self._pool:
                self._prepared.clear()
            pool.reserve(
                sizes, limit=min(int(1.1 * sum(sizes)) + (64 << 20), self.device.hardware.global_bytes // 2)
            )
        return Executable(plan, self._programs, self._constants, pool)

    def _bind_tuned(self, make_plan: Callable[[], Plan], pool: Pool | None = None) -> Executable:
        """Bind a plan of the tuned path, without any family that proves faulty here."""
        while True:
            plan, families = make_plan(), self.planner.families
            if not self._within_limits(plan):
                raise out_of_memory(self.device)
            self._constants.start_packing(plan)
            with self._helpers() as helpers:
                doubt = self._trust and self._trust.doubt(self.planner, plan, helpers)
            if not doubt:
                try:
                    return self._bind(plan, pool or self._pool)
                except BuildError as error:
                    if not self._trust or all(family.name != error.family for family in families):
                        raise
                    doubt = error.family, str(error)
            families = [family for family in families if family.name != doubt[0]]
            log.warning(
                "Using the %s kernels instead of the %s ones, which fail here (run `unetcl selftest`): %s",
                families[0].name if families else "plain",
                *doubt,
            )
            self.planner = Planner(self.graph, self.planner.hardware, self.precision, families)
            self._prepared.clear()

    def _bind_job(self, shape: tuple[int, ...], dtype: Any, job: RunSpec) -> Executable:
        stored: list[StoredPlan] = []

        def plan() -> Plan:
            if not self._stores_plan:
                return self.planner.tuned(shape, dtype, job)
            stored[:] = [StoredPlan(self._constants, self.planner, shape, np.dtype(dtype), job)]
            return stored[0].plan()

        executable = self._bind_tuned(plan)
        for entry in stored:
            entry.keep()
        self._stores_plan = False
        if len(self._prepared) >= _PLANS_KEPT:
            del self._prepared[next(iter(self._prepared))]
        return executable

    def _prepare(self, pixels: Array, job: RunSpec) -> Callable[[Array], Array | None]:
        """The quickest way to run this job."""
        executable = self._bind_job(pixels.shape, pixels.dtype, job)
        return quickest_run(executable, self._staging, pixels) if self._staging else executable.run

    def run(self, pixels: Array, job: RunSpec) -> Array:
        key = pixels.shape, pixels.dtype, job
        check_not_forked()
        with self._lock:  # `_device`, less a generator's few microseconds
            try:
                if not (run := self._prepared.get(key)):
                    run = self._prepared[key] = self._prepare(pixels, job)
                if (result := run(pixels)) is not None:
                    return result
            except cl.Error as error:
                raise self._failure(error) from error
            except DeviceError:  # a run that has failed may have changed its kernels' arguments
                self._prepared.pop(key, None)
                raise
        raise self._not_finite(pixels, job)

    @contextmanager
    def bound(self, shape: tuple[int, ...], dtype: Any, job: RunSpec) -> Iterator[Executable]:
        """Sole use of the tuned path for pixels of this shape, for a caller that fills its input itself."""
        key = "bound", shape, np.dtype(dtype), job  # `run` points its kernels at its own pinned memory
        with self._device():
            if not (executable := self._prepared.get(key)):
                executable = self._prepared[key] = self._bind_job(shape, dtype, job)
            yield executable

    def canvas(self) -> Canvas:
        from unetcl.backends.opencl.canvas import OpenCLCanvas

        @contextmanager
        def queue() -> Iterator[Any]:
            with self._device():
                yield self._queue

        return OpenCLCanvas(self.graph, self._programs, self.bound, queue)

    def submit(self, pixels: Array, job: RunSpec) -> Pending:
        if not self._staging:
            return super().submit(pixels, job)
        with self.bound(pixels.shape, pixels.dtype, job) as executable:
            if not can_be_pinned(executable.plan):
                return super().submit(pixels, job)
            slot = self._idle_slots.pop() if self._idle_slots else Slot(self._queue)
            started = OverlappedRun(executable, slot, pixels)

        def wait() -> Array:
            check_not_forked()
            try:
                result = started.finish()
            except cl.Error as error:
                with self._lock:
                    raise self._failure(error) from error
            if result is None:
                raise self._not_finite(started.pixels, job)
            self._idle_slots.append(slot)
            return result

        return Pending(wait)

    def _not_finite(self, pixels: Array, job: RunSpec) -> InputError:
        tensors = self.tuned_tensors(job.network_input(pixels))
        culprits = (name for name, value in tensors if not np.isfinite(value).all())
        return not_finite(next(culprits, self.graph.outputs[0]), self.precision)

    def _tensors(
        self, plan: Plan | Callable[[], Plan], inputs: Sequence[Array]
    ) -> Iterator[tuple[str, Array]]:
        """The caller may pause between tensors, so they get a pool of their own."""
        with self._device():
            pool = self._pool_type(self._queue)
            tensors = (self._bind_tuned(plan, pool) if callable(plan) else self._bind(plan, pool)).tensors(
                inputs
            )
        while True:
            with self._device():
                item = next(tensors, None)
            if item is None:
                return
            yield item

    def layers(self, x: Array) -> Iterator[tuple[str, Array]]:
        plan = self.planner.layers(Shape(*x.shape))
        if self._trust:
            with self._device(), self._helpers() as helpers:
                helpers.build(plan.programs)
                helpers.finish_builds()
        tensors = self._tensors(plan, [self.planner.layout.pack(x)])
        return ((name, value) for name, value in tensors if self.graph[name].part_of is None)

    def tuned_tensors(self, x: Array) -> Iterator[tuple[str, Array]]:
        pixels = np.moveaxis(x, 1, -1).astype(np.float32)
        tensors = self._tensors(
            lambda: self.planner.tuned(pixels.shape, np.float32, RunSpec(), stepwise=True), [pixels]
        )
        return ((name, value) for name, value in tensors if self.graph[name].part_of is None)

    def apply(self, node: Node, inputs: Sequence[Array]) -> Array:
        plan = self.planner.single(node, [Shape(*x.shape) for x in inputs])
        packed = {name: self.planner.layout.pack(x) for name, x in zip(node.inputs, inputs, strict=True)}
        return dict(self._tensors(plan, list(packed.values())))[node.name]

    def apply_block(
        self, block: Step, family: Family | None, tensors: Mapping[str, Array]
    ) -> dict[str, Array]:
        """One fused step alone, on its inputs among `tensors`, which holds all of the graph's."""
        shapes = {name: Shape(*x.shape) for name, x in tensors.items()}
        plan, inputs = self.planner.section([(block, family)], shapes)
        return dict(self._tensors(plan, [self.planner.layout.pack(tensors[name]) for name in inputs]))

    def replan(self) -> None:
        """Forget the plans made so far, because a family's settings have changed."""
        with self._device():
            self._prepared.clear()

    def _needs(self, shape: Shape) -> tuple[int, bool]:
        """A caller asks both of the next two for a shape in turn, and a plan takes milliseconds."""
        planner, (known, needs) = self.planner, self._last_needs
        if known != (planner, shape):
            plan = planner.tuned((shape.batch, *shape.size, shape.channels), np.float32, RunSpec())
            needs = sum(plan.assign_slots()[1]), self._within_limits(plan)
            self._last_needs = (planner, shape), needs
        return needs

    def bytes_needed(self, shape: Shape) -> int:
        return self._needs(shape)[0]

    def fits(self, shape: Shape) -> bool:
        return self._needs(shape)[1]

    def profile(
        self, pixels: Array, job: RunSpec, *, tuned: bool = True, merged: bool = False, rounds: int = 5
    ) -> list[Timing]:
        """The median device time of the upload, of each launch of one path, and of the download.

        With `merged` the tuned path's launches are those of `run`, where one may cover many layers.
        """
        if tuned:
            plan, values = self.planner.tuned(pixels.shape, pixels.dtype, job, stepwise=not merged), pixels
        else:
            plan = self.planner.layers(job.input_shape(pixels.shape))
            values = self.planner.layout.pack(job.network_input(pixels))
        result = plan.result or plan.tensors[self.graph.outputs[0]].memory
        with self._device():
            queue = cl.CommandQueue(
                self._programs.context, properties=cl.command_queue_properties.PROFILING_ENABLE
            )
            seconds = self._bind(plan, Pool(queue)).timed(values, result, rounds)
        labels = [(launch.layer, launch.family, launch.kernel) for launch in plan.launches]
        labels = [
            (self.graph.input, "transfer", "upload"),
            *labels,
            (self.graph.outputs[0], "transfer", "download"),
        ]
        return [Timing(*label, float(t)) for label, t in zip(labels, seconds, strict=True)]
