"""The wgmma_3x3 and mma_3x3 families, for networks of 3×3 convolutions alone, which become one launch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from unetcl.backends.opencl.families.nvidia.only3x3 import packing
from unetcl.backends.opencl.families.nvidia.only3x3.layer import Conv, slope_of
from unetcl.backends.opencl.families.nvidia.only3x3.records import MAX_LAYERS
from unetcl.backends.opencl.families.nvidia.only3x3.schedule import schedule
from unetcl.backends.opencl.families.nvidia.only3x3.storage import Storage, allocate
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import (
    Build,
    TileShape,
    interleaved,
    period,
    ranked_shapes,
    tile_shapes,
)
from unetcl.backends.opencl.planning.family import Family, Trial
from unetcl.backends.opencl.planning.layout import PLANAR, Layout
from unetcl.backends.opencl.planning.plan import (
    OUTBOX,
    STREAM,
    Export,
    Launch,
    Memory,
    Plan,
    Program,
    Table,
    Tensor,
)
from unetcl.backends.opencl.planning.settings import Setting
from unetcl.graph import Graph, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.builder import RandomGraph

GROUP_SIZE = 512
BUFFER_ARGUMENTS = 5  # for tensors that other launches use too
MAX_WEIGHT_BYTES = 1 << 30  # in one launch
COPY_ENGINE_STORE = "copy-engine store"


class _TensorFamily(Family):
    ignores_windows = all_or_nothing = True

    @property
    def build(self) -> Build:
        return Build(self.name == "wgmma_3x3", self.precision == "fp16")

    @property
    def program(self) -> Program:
        build = self.build
        return Program.of(
            "nvidia/only3x3/network.cl",
            LANES=8,
            HALF=build.half,
            WGMMA=build.wgmma,
            RING_BYTES=build.ring_bytes,
        )

    def layout(self, graph: Graph) -> Layout:
        return Layout(8, self.build.half)

    def accepts(self, block: ConvBlock) -> bool:
        if not block.is_same_3x3 or len(block.sources) > 2 or slope_of(block) is None:
            return False
        if (block.pool and interleaved(block)) or block.shape.batch * period(block) ** 2 >= 1 << 31:
            return False  # the second: rows are divided by multiplying, in 32 bits
        return any(tile_shapes(block, self.build))

    def variants(self, block: ConvBlock) -> list[Setting]:
        return [tile._asdict() for tile in ranked_shapes(block, self.build, self.hardware.compute_units)]

    def emit(self, block: ConvBlock, plan: Plan) -> None:
        layout, tile = Layout(8, self.build.half), TileShape(**self.setting(block))
        conv = Conv(
            block,
            self.build,
            tile,
            sources=tuple(plan.input(source.name, layout) for source in block.sources),
            residual=plan.input(block.residual, layout) if block.residual else None,
            output=plan.output(block.head.output, PLANAR)
            if block.head
            else plan.output(block.output, layout),
            pooled=plan.output(block.pool, layout) if block.pool else None,
        )
        plan.launch(self.program, "convolutions", GROUP_SIZE, GROUP_SIZE, conv)  # completed by `finish`

    def finish(self, plan: Plan, stepwise: bool) -> None:
        last_use = {
            memory: index for index, launch in enumerate(plan.launches) for memory in _memories(launch)
        }
        launches: list[Launch] = []
        start = 0
        while start < len(plan.launches):
            launch, stop = plan.launches[start], start + 1
            if launch.program == self.program:
                convs = [launch.args[0]] if stepwise else self._run_from(plan.launches, start, last_use)
                stop = start + len(convs)
                visible = _visible(convs, -1 if stepwise else stop, last_use)
                imports = not stepwise and self._can_import(plan, start)
                if imports:
                    launches.pop()
                storage = allocate(convs, visible, self.hardware.compute_units)
                plan.paths[launch.family] |= _paths(convs, storage)
                launch = self._launch(launch, convs, visible, storage, plan if imports else None)
            launches.append(launch)
            start = stop
        plan.launches = launches

    def trials(self, plan: Plan) -> Iterator[Trial]:
        """The copy engine stores only what stays within a launch, and has more tiles than work-groups."""
        if COPY_ENGINE_STORE in plan.paths_of(self.name):
            net = RandomGraph(3)
            pooled = net.add(ops.Pool("max", (2, 2), (2, 2)), net.relu(net.conv(net.input, 32)))
            net.conv(net.relu(net.conv(pooled, 32)), 1, (1, 1))
            yield Trial(net.graph(), (2, 256, 256))

    def _can_import(self, plan: Plan, index: int) -> bool:
        """Whether this convolution's launch can take over the one before it, the import of the pixels."""
        imports = [n for n, launch in enumerate(plan.launches) if launch.kernel == "import_pixels"]
        if not plan.pixels or imports != [index - 1]:
            return False
        source, pixels = plan.launches[index].args[0].sources[0], plan.pixels
        suitable = pixels.dtype == np.uint8 and pixels.shape[3] <= 4 and pixels.memory.nbytes < 1 << 31
        return suitable and source.memory in _memories(plan.launches[index - 1])

    def _run_from(self, launches: Sequence[Launch], start: int, last_use: dict[Memory, int]) -> list[Conv]:
        """The most convolutions from here on that one launch can take."""
        convs: list[Conv] = []
        best = 1
        hidden = weights = 0
        for launch in launches[start : start + MAX_LAYERS]:
            if launch.program != self.program:
                break
            convs.append(conv := launch.args[0])
            hidden += sum(memory.nbytes for memory in conv.writes if memory)
            weights += sum(packing.section_sizes(conv.block, self.build))
            if hidden > self.hardware.max_allocation // 2 or weights > MAX_WEIGHT_BYTES:
                break
            if len(_visible(convs, start + len(convs), last_use)) <= BUFFER_ARGUMENTS:
                best = len(convs)
        return convs[:best]

    def _launch(
        self,
        first: Launch,
        convs: list[Conv],
        visible: list[Memory],
        storage: Storage,
        importing: Plan | None,
    ) -> Launch:
        pixels = importing.pixels if importing else None
        export = _deliverable(importing, convs[-1]) if importing else None
        layers, jobs, record, delivery, state_words = schedule(
            convs, storage, pixels, export, self.hardware.compute_units
        )
        weights = packing.constant([conv.block for conv in convs], self.build)
        tables = Table(np.concatenate([layers.view(np.uint8), jobs.view(np.uint8)]))
        buffers = [
            Memory(storage.arena) if storage.arena else None,
            *visible,
            *[None] * (BUFFER_ARGUMENTS - len(visible)),
        ]
        args: tuple[object, ...] = (
            tables,
            len(layers),
            len(jobs),
            Table(np.zeros(state_words, np.uint32)),
            weights,
            *buffers,
        )
        if pixels and importing:
            importing.parcel = int(delivery["parcel"])
            args += record, pixels.memory, STREAM, importing.result, delivery, OUTBOX
        else:
            args += record, None, np.uint64(0), None, delivery, np.uint64(0)
        return first._replace(size=(GROUP_SIZE * min(len(jobs), self.hardware.compute_units),), args=args)


def _paths(convs: list[Conv], storage: Storage) -> set[str]:
    """The branches of the kernel that only some launches take."""
    taken = {"split-K": any(conv.tile.splits > 1 for conv in convs), COPY_ENGINE_STORE: storage.strips}
    return {name for name in taken if taken[name]}


def _deliverable(plan: Plan, last: Conv) -> Export | None:
    """The plan's export, if it is all that follows this convolution and deliver.cl can do it."""
    export, head = plan.export, last.block.head
    if not (export and head and export.source.memory is last.output.memory and head.shape.channels == 1):
        return None
    return export if plan.launches[-2].args[0] is last and math.prod(head.shape) % 4 == 0 else None


def _memories(launch: Launch) -> list[Memory]:
    args = launch.args
    if args and isinstance(args[0], Conv):
        args = (*args[0].reads, *args[0].writes)
    found = (arg.memory if isinstance(arg, Tensor) else arg for arg in args)
    return [memory for memory in found if isinstance(memory, Memory)]


def _visible(convs: list[Conv], stop: int, last_use: dict[Memory, int]) -> list[Memory]:
    """The tensors that these convolutions share with earlier launches, or with those from `stop` on."""
    written = [memory for conv in convs for memory in conv.writes if memory]
    read = [memory for conv in convs for memory in conv.reads if memory and memory not in written]
    return [
        *dict.fromkeys(read),
        *(memory for memory in written if last_use[memory] >= stop),
    ]


class WgmmaFamily(_TensorFamily):
    """Hopper, in fp16, and in fp32 by splitting each value."""

    name = "wgmma_3x3"

    def runs_here(self) -> bool:
        return self.hardware.nvidia_capability == (9, 0)


class MmaFamily(_TensorFamily):
    """Ampere and newer, in fp16."""

    name = "mma_3x3"

    def runs_here(self) -> bool:
        return self.precision == "fp16" and (self.hardware.nvidia_capability or (0, 0)) >= (8, 0)
