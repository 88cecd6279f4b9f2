"""A Canvas in a device's memory: only the input goes up, and only what is decided comes down."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, get_args

import numpy as np
import pyopencl as cl

from unetcl.backends.canvas import Activation, Canvas, Decision, Pass, Room, Taps, View, overflow
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.planning.plan import Program, argument_bytes
from unetcl.backends.opencl.planning.transfers import RESULT_HEADER
from unetcl.backends.opencl.runtime.buffers import upload
from unetcl.backends.opencl.runtime.executable import Executable
from unetcl.backends.opencl.runtime.programs import Programs
from unetcl.errors import DeviceMemoryError
from unetcl.graph import Graph
from unetcl.graph.shape import Array, Shape, Size, ceil_div

Bind = Callable[[tuple[int, ...], Any, RunSpec], AbstractContextManager[Executable]]
_GROUP = 64
_MOST_BYTES = 2**32 - 2**16  # the kernels count values of two bytes or more in 31 bits


class OpenCLCanvas(Canvas):
    """`bind` gives sole use of the network for a shape of pixels, and `device` of the queue."""

    def __init__(
        self, graph: Graph, programs: Programs, bind: Bind, device: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__(graph.rank, graph.channels[graph.outputs[0]])
        self._programs, self._bind, self._device = programs, bind, device
        self._graph, self._hardware = graph, programs.device.hardware
        self.on_host = self._hardware.kind != "gpu"
        self._lanes = 8 if self.classes >= 12 else 4 if self.classes > 1 else 2
        self._vectors = ceil_div(self.classes + 1, self._lanes)
        self.channels = self._vectors * self._lanes
        self._group = min(_GROUP, self._hardware.max_group_size)
        self._buffers: dict[str, Any] = {}
        self._kernels: dict[tuple[str, bool], Any] = {}
        self._tables: dict[bytes, Any] = {}
        self._under_way: Any = None

    def room(self, network_bytes: int) -> Room:
        weights = sum(node.op.weights.nbytes for node in self._graph if hasattr(node.op, "weights"))
        total = 0.9 * self._hardware.global_bytes - network_bytes - weights
        return Room(min(self._hardware.max_allocation, _MOST_BYTES), total)

    def prepare(self, shape: Shape) -> None:
        """Builds the kernels and uploads the weights. A lack of memory is met again when the window runs."""
        pixels = shape.batch, *shape.size, shape.channels
        with suppress(DeviceMemoryError), self._bind(pixels, np.float32, RunSpec()):
            pass

    def _buffer(self, name: str, nbytes: int) -> Any:
        """Kept from slab to slab, since allocating waits for the device."""
        if name not in self._buffers or self._buffers[name].size < nbytes:
            self._buffers.pop(name, None)
            self._buffers[name] = cl.Buffer(self._programs.context, cl.mem_flags.READ_WRITE, nbytes)
        return self._buffers[name]

    def _table(self, queue: Any, values: Array, dtype: Any) -> Any:
        values = np.ascontiguousarray(values, dtype)
        if (key := values.tobytes()) not in self._tables:
            self._tables[key] = upload(queue, values)
        return self._tables[key]

    def _taps(self, queue: Any, taps: Taps) -> tuple[Any, Any]:
        return self._table(queue, taps.first, np.int32), self._table(queue, taps.weights.T, np.float32)

    def _launch(self, queue: Any, name: str, items: Size, *args: Any) -> Any:
        if (key := (name, self._half)) not in self._kernels:
            program = Program.of("steps/steps.cl", LANES=self._lanes, HALF=self._half, CLASSES=self.classes)
            self._kernels[key] = cl.Kernel(self._programs.get(program), name)
        kernel = self._kernels[key]
        for index, arg in enumerate(args):
            arg = (*arg, 0)[:4] if isinstance(arg, tuple) else arg  # an int4
            kernel.set_arg(index, arg if isinstance(arg, cl.Buffer) else argument_bytes(arg))
        size = ceil_div(items[0], self._group) * self._group, *items[1:]
        return cl.enqueue_nd_range_kernel(queue, kernel, size, (self._group, 1, 1)[: len(size)])

    def start(self, size: Size, weights: Array | None, half: bool) -> None:
        self._size, self._half, self._tables = size, half, {}
        self._slice_bytes = size[1] * size[2] * self.channels * (2 if half else 4)
        weights = np.array(1 if weights is None else weights, np.float32, ndmin=3)
        self._weight_steps = _steps(weights.shape)
        with self._device() as queue:
            self._buffer("sums", size[0] * self._slice_bytes)
            self._weights = upload(queue, weights)

    def clear(self, slices: range) -> None:
        with self._device() as queue:
            for index in slices:
                offset = index % self._size[0] * self._slice_bytes
                cl.enqueue_fill_buffer(queue, self._buffers["sums"], np.uint32(0), offset, self._slice_bytes)

    def load(self, values: Array, passes: Sequence[Pass]) -> None:
        shape = list(values.shape)
        with self._device() as queue:
            slab = self._buffer("slab 0", values.nbytes)
            cl.enqueue_copy(queue, slab, np.ascontiguousarray(values))
            for number, (axis, taps, bounds) in enumerate(passes, 1):
                length, shape[axis] = shape[axis], len(taps.first)
                out = self._buffer(f"slab {number % 2}", 4 * math.prod(shape))
                if bounds is None:
                    bounds = np.array([-np.inf, np.inf]).reshape(2, 1, 1, 1, 1)
                limits = self._table(queue, np.moveaxis(bounds, 0, -1), np.float32), _steps(bounds.shape[1:])
                along = length, shape[axis], math.prod(shape[axis + 1 :]), taps.weights.shape[1]
                args = slab, along, *self._taps(queue, taps), *limits, out, tuple(shape)
                self._launch(queue, "resample", (math.prod(shape),), *args)
                slab = out
        self._slab, self._slab_shape = slab, tuple(shape)

    def add(self, views: Sequence[View], at: Size, within: Size) -> None:
        size, channels = tuple(map(len, views[0].kept)), self._slab_shape[3]
        for number, view in enumerate(views, 1):
            shape = self._pixels_shape(view, channels)
            with self._bind(shape, np.float32, RunSpec(place=view.place)) as network:
                queue, plan = network.queue, network.plan
                assert plan.result and plan.export
                tables = (self._table(queue, source, np.int32) for source in view.source)
                args = self._slab, self._slab_shape, *tables, network.buffers[plan.inputs[0]], shape[-4:]
                self._launch(queue, "cut_window", (math.prod(shape),), *args)
                network.enqueue()
                mirrored = self._buffer("mirrored", 4 * math.prod(size) * self.channels if views[1:] else 4)
                corner, step = zip(*((kept.start, kept.step) for kept in view.kept), strict=True)
                result = network.buffers[plan.result], RESULT_HEADER, plan.export.shape[-4:]
                done = self._launch(
                    queue,
                    "blend",
                    (size[2] * self._vectors, size[1], size[0]),
                    *(*result, corner, step, size),
                    *(mirrored, number, len(views), self._weights, self._weight_steps, within),
                    *(self._buffers["sums"], self._size, at),
                )
        # One window is queued behind the one that runs, so that progress is real and Ctrl-C is heard.
        with self._device() as queue:
            queue.flush()
            if self._under_way:
                self._under_way.wait()
        self._under_way = done

    def finish(self, taps: Sequence[Taps], ending: Decision | Activation) -> Array:
        decision, activation = (ending, "none") if isinstance(ending, Decision) else (None, ending)
        size = tuple(len(axis.first) for axis in taps)
        result = np.empty(size, np.uint8) if decision else np.empty((*size, self.classes), np.float32)
        channels, labels, threshold = decision or Decision(0)
        failed = np.zeros(1, np.int32)
        with self._device() as queue:
            out, flag = self._buffer("result", result.nbytes), self._buffer("flag", failed.nbytes)
            cl.enqueue_copy(queue, flag, failed)
            self._launch(
                queue,
                "finish",
                (math.prod(size),),
                *(self._buffers["sums"], self._size, tuple(axis.weights.shape[1] for axis in taps)),
                *(table for axis in taps for table in self._taps(queue, axis)),
                *(channels, len(labels), self._table(queue, np.array([*labels, 0]), np.uint8)),
                *(float(threshold), get_args(Activation).index(activation), out, size, flag),
            )
            cl.enqueue_copy(queue, result, out)
            cl.enqueue_copy(queue, failed, flag)
        if failed[0]:
            raise overflow()
        return result


def _steps(shape: Sequence[int]) -> Size:
    """The values from one position to the next on each axis; 0 repeats an axis of length 1."""
    return tuple(math.prod(shape[axis + 1 :]) * (length > 1) for axis, length in enumerate(shape))
