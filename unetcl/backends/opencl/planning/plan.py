"""A plan: the launches for one input shape, and the memory they use. Making one needs no device."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.graph.blocks import Scaling
from unetcl.graph.shape import Array, Shape, Window, ceil_div

SCALING_LANES = 16  # so that any layout's vectors divide a scaling's rows


_GLUE = "layers/import.cl", "layers/convert.cl"  # plain kernels, credited to the step that asked for them


class Program(NamedTuple):
    file: str  # under kernels/
    defines: tuple[tuple[str, int], ...]  # numbers only: no text from a model reaches kernel source

    @classmethod
    def of(cls, file: str, **defines: int) -> "Program":
        return cls(file, tuple(sorted((name, int(value)) for name, value in defines.items())))


@dataclass(eq=False)
class Memory:
    """Device memory that is shared with others outside the launches that use it. It starts as garbage."""

    nbytes: int


class Constant(NamedTuple):
    """Read-only data that depends on the model alone: made once, cached on disk, uploaded once."""

    key: tuple[Any, ...]  # with the graph's fingerprint, says all that `make` depends on
    make: Callable[[], Array]


@dataclass(eq=False)
class Table:
    """A small array that belongs to one plan. It is uploaded once, and kernels may write to it."""

    values: Array


class Tensor(NamedTuple):
    shape: Shape  # of four fields: the slices of volumes lie in the batch
    layout: Layout
    memory: Memory
    # The part that is needed. A kernel may leave the rest unwritten, so nothing inside its own window
    # may depend on what lies outside its inputs' windows.
    window: Window

    @classmethod
    def new(cls, shape: Shape, layout: Layout, window: Window | None = None) -> "Tensor":
        stacked = shape.stacked
        return cls(stacked, layout, Memory(layout.nbytes(stacked)), window or Window.whole(stacked))


class Pixels(NamedTuple):
    """The caller's image, and how it becomes the network's input."""

    memory: Memory
    shape: tuple[int, ...]  # N×H×W×C, where N counts the slices of volumes
    dtype: np.dtype[Any]
    pads: tuple[int, ...]
    scaling: Array  # [scale, shift][channel]


class Export(NamedTuple):
    """How the network's output becomes the result."""

    source: Tensor
    window: Window
    sigmoid: bool
    threshold: float | None
    depth: tuple[int, ...] = ()  # of a volume: its slices, which lie in the source's batch

    @property
    def shape(self) -> tuple[int, ...]:
        """N×H×W×C or N×D×H×W×C; a mask has no C."""
        batch, channels = self.source.shape.batch // math.prod(self.depth), self.source.shape.channels
        return batch, *self.depth, *self.window.size, *([channels] if self.threshold is None else [])


# Arguments for a kernel that can read the pixels from host memory as they arrive, and write the result there
# as it is finished: the addresses, or zero. See streaming.py.
STREAM, OUTBOX = np.zeros((), np.uint64), np.zeros((), np.uint64)


class Launch(NamedTuple):
    """Arguments may be a Tensor, Memory, Constant, Table or None for a pointer; an int or a float; a tuple
    of ints for a struct of them; or a NumPy value, whose bytes are passed."""

    program: Program
    kernel: str
    size: tuple[int, ...]
    group: tuple[int, ...]
    args: tuple[Any, ...]
    layer: str
    family: str
    # The arguments of each of its parts, if these run one after the other.
    stages: tuple[tuple[Any, ...], ...] = ()


Slots = tuple[dict[Memory, int], list[int]]


class Plan:
    def __init__(
        self, hardware: Hardware, layout: Layout, shapes: Mapping[str, Shape], windows: Mapping[str, Window]
    ) -> None:
        self.hardware, self.layout, self.graph_shapes = hardware, layout, shapes
        # Kernels see volumes as a batch of slices, and compute every slice.
        self.shapes = {name: shape.stacked for name, shape in shapes.items()}
        self.windows = {name: window.plane for name, window in windows.items()}
        self.launches: list[Launch] = []
        self.tensors: dict[str, Tensor] = {}
        self.ready: dict[str, int] = {}  # a tensor is complete after this many launches
        self.inputs: list[Memory] = []  # filled by the host before the launches
        self.pixels: Pixels | None = None  # on the tuned path, the one input
        self.result: Memory | None = None  # read by the host after them
        self.export: Export | None = None  # what the last launch does
        self.parcel = 0  # pixels in each, if the first launch can deliver the result to an OUTBOX itself
        self.delivers_window = False  # and crops it to the export's
        # For each family: the branches that its kernels will take by their arguments, such as "split-K".
        # The first-use check tries each of these, and each program, before a run relies on it.
        self.paths: dict[str, set[str]] = defaultdict(set)
        self.layer = self.family = ""  # what the next launches are credited to
        # Called for a tensor that no step writes, the network's input, in each layout that is asked for.
        self.importer: Callable[[str, Layout], Tensor] | None = None
        self.slots: Slots | None = None
        self._scalings: dict[str, Memory] = {}
        self._forms: dict[tuple[str, Layout], Tensor] = {}

    @property
    def programs(self) -> set[Program]:
        return {launch.program for launch in self.launches}

    @property
    def constants(self) -> Iterator[Constant]:
        return (arg for launch in self.launches for arg in launch.args if isinstance(arg, Constant))

    def bare(self) -> "Plan":
        """A finished plan without what served only to make it."""
        bare = copy.copy(self)
        bare.__dict__ = {
            name: value for name, value in vars(self).items() if name[0] != "_" and not callable(value)
        }
        return bare

    def paths_of(self, family: str, layer: str | None = None) -> set[str]:
        """A family's kernels and the branches that it has noted: for one layer, or for all."""
        paths = set(self.paths.get(family, ()))
        for launch in self.launches:
            if launch.family == family and layer in (None, launch.layer) and launch.program.file not in _GLUE:
                paths.add(kernel := f"{launch.program.file} {launch.kernel} {launch.program.defines}")
                if self.pixels and any(arg is self.pixels.memory for arg in launch.args):
                    paths.add(f"{kernel} from {self.pixels.dtype}")
                if self.export and (self.parcel or launch is self.launches[-1]):
                    paths.add(f"{kernel} to {'values' if self.export.threshold is None else 'a mask'}")
        return paths

    def allocate(self, name: str, layout: Layout) -> Tensor:
        self._forms[name, layout] = Tensor.new(self.shapes[name], layout, self.windows.get(name))
        return self._forms[name, layout]

    def output(self, name: str, layout: Layout | None = None) -> Tensor:
        """A new tensor for the current step to write, by default in the plan's layout."""
        self.tensors[name] = self.allocate(name, layout or self.layout)
        return self.tensors[name]

    def input(self, name: str, layout: Layout | None = None) -> Tensor:
        """An earlier step's tensor: as it is, or converted to the layout asked for."""
        stored = self.tensors.get(name)
        layout = layout or (stored.layout if stored else self.layout)
        if stored and stored.layout == layout:
            return stored
        if (name, layout) in self._forms:
            return self._forms[name, layout]
        if stored is None:
            assert self.importer
            return self.importer(name, layout)
        converted = self.allocate(name, layout)
        source = {"FROM_LANES": stored.layout.lanes, "FROM_HALF": stored.layout.half}
        program = Program.of("layers/convert.cl", **layout.defines, **source)
        self.launch_each(program, "convert", layout.vectors(stored.shape), stored, stored.shape, converted)
        return converted

    def scaling(self, scaling: Scaling) -> Memory:
        """Where one step writes it and later ones read it: floats, [sample][scale, shift][channel]. The
        channels are padded with zeros to a multiple of SCALING_LANES."""
        channels = ceil_div(scaling.shape.channels, SCALING_LANES) * SCALING_LANES
        return self._scalings.setdefault(scaling.name, Memory(scaling.samples * 2 * channels * 4))

    def launch(
        self,
        program: Program,
        kernel: str,
        size: int | tuple[int, ...],
        group: int | tuple[int, ...],
        *args: Any,
    ) -> None:
        """Add a launch of `size` work-items, rounded up to whole groups."""
        sizes, groups = ((value,) if isinstance(value, int) else value for value in (size, group))
        rounded = tuple(ceil_div(count, step) * step for count, step in zip(sizes, groups, strict=True))
        self.launches.append(Launch(program, kernel, rounded, groups, args, self.layer, self.family))

    def launch_each(self, program: Program, kernel: str, count: int, *args: Any) -> None:
        """Add a launch of at least `count` independent work-items. One group size spares PoCL recompiling."""
        self.launch(program, kernel, count, min(64, self.hardware.max_group_size), *args)

    def assign_slots(self) -> Slots:
        """Share buffers by liveness: each memory's slot, and each slot's bytes, the largest first.

        The answer is kept, so the plan must be finished.
        """
        self.slots = self.slots or self._shared_slots()
        return self.slots

    def _shared_slots(self) -> Slots:
        spans = dict.fromkeys(self.inputs, (0, 0))
        stages = [args for launch in self.launches for args in launch.stages or (launch.args,)]
        for index, args in enumerate(stages):
            for arg in args:
                if isinstance(memory := arg.memory if isinstance(arg, Tensor) else arg, Memory):
                    spans[memory] = (spans.get(memory, (index,))[0], index)
        for name, ready in self.ready.items():  # it may be read back after its step's last launch
            if (memory := self.tensors[name].memory) in spans:
                spans[memory] = spans[memory][0], max(spans[memory][1], ready - 1)
        if self.result:
            spans[self.result] = (spans[self.result][0], len(stages))
        slots: dict[Memory, int] = {}
        sizes: list[int] = []
        busy: list[int] = []  # a bit for each stage
        for memory in sorted(spans, key=lambda memory: -memory.nbytes):
            first, last = spans[memory]
            alive = (2 << last) - (1 << first)
            slots[memory] = next((slot for slot, taken in enumerate(busy) if not taken & alive), len(busy))
            if slots[memory] == len(busy):
                sizes.append(memory.nbytes)
                busy.append(0)
            busy[slots[memory]] |= alive
        return slots, sizes


def argument_bytes(value: Any) -> bytes:
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return np.array(value, np.float32 if isinstance(value, float) else np.int32).tobytes()
