"""The general kernel as a family."""

from collections.abc import Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from unetcl.backends.engine import Precision
from unetcl.backends.opencl.families.nvidia.general import launches
from unetcl.backends.opencl.families.nvidia.general.build import Build
from unetcl.backends.opencl.families.nvidia.general.convolution import Convolution
from unetcl.backends.opencl.families.nvidia.general.cost import tile_shapes
from unetcl.backends.opencl.families.nvidia.general.lowering import Lowering
from unetcl.backends.opencl.families.nvidia.general.maps import Map, can_map
from unetcl.backends.opencl.families.nvidia.general.packing import beyond_slope
from unetcl.backends.opencl.families.nvidia.general.parts import are_whole_planes, parts_of
from unetcl.backends.opencl.families.nvidia.general.scalings import can_finish, finishing
from unetcl.backends.opencl.families.nvidia.general.sums import Sum
from unetcl.backends.opencl.families.nvidia.general.tiling import TileShape
from unetcl.backends.opencl.families.nvidia.general.work import Work
from unetcl.backends.opencl.planning.family import Family, Trial
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.backends.opencl.planning.settings import Setting
from unetcl.graph import Graph, ops
from unetcl.graph.blocks import ConvBlock, MapBlock, Scaling
from unetcl.graph.builder import RandomGraph

MOST_TAPS = 1024  # of a kernel's rows and columns, and phases of a transposed one
MOST_PHASES = 16  # on an axis
MOST_SPREAD = 2  # sources that share out one batch norm. More are quicker read whole, as parts.py lays them.


class GeneralFamily(Family):
    ignores_windows = True
    features = frozenset(
        {"deepened", "depth", "prelu", "prologue", "residual prologue", "scaling", "shortcut"}
    )

    def __init__(self, hardware: Hardware, precision: Precision) -> None:
        super().__init__(hardware, precision)
        self._shapes: WeakKeyDictionary[ConvBlock, list[TileShape]] = WeakKeyDictionary()

    @cached_property
    def build(self) -> Build:
        return Build(self.name == "wgmma", self.precision == "fp16")

    @property
    def _layout(self) -> Layout:
        return Layout(8, self.build.half)

    def layout(self, graph: Graph) -> Layout:
        return self._layout

    def accepts(self, block: ConvBlock) -> bool:
        conv, transposed = block.conv, isinstance(block.conv, ops.ConvTranspose)
        prologues = [block.residual_prologue, *(source.prologue for source in block.sources)]
        if block.head or any(prologue and beyond_slope(prologue.activation) for prologue in prologues):
            return False
        if len({*block.inputs, *block.scalings}) + 2 > launches.MOST_VISIBLE:
            return False
        spread = sum(bool(source.prologue and not source.prologue.scaling) for source in block.sources)
        if spread > MOST_SPREAD and are_whole_planes(block.sources):
            return False
        if (conv.groups > 1 and len(block.sources) > 1) or (block.scaling and not can_finish(block.scaling)):
            return False
        if transposed and (
            any(source.upsampled for source in block.sources) or max(conv.stride) > MOST_PHASES
        ):
            return False
        if (shortcut := block.shortcut) and (
            transposed or block.depth or conv.groups * shortcut.conv.groups > 1 or shortcut.kernel != (1, 1)
        ):
            return False
        if block.kernel[0] * block.kernel[1] > MOST_TAPS:
            return False
        if (
            block.pool
            and (lowering := Lowering(block, self.build)).phases != (1, 1)
            and not lowering.pools_phases
        ):
            return False
        return bool(self.variants(block))

    def variants(self, block: ConvBlock) -> list[Setting]:
        if block not in self._shapes:
            self._shapes[block] = tile_shapes(Lowering(block, self.build), self.hardware.compute_units)
        return [
            {name: int(value) for name, value in shape._asdict().items()} for shape in self._shapes[block]
        ]

    def emit(self, block: ConvBlock, plan: Plan) -> None:
        lowering, setting = Lowering(block, self.build), self.setting(block)
        convolution = Convolution(
            lowering,
            TileShape(**setting),
            [plan.input(operand.name, self._layout) for operand in lowering.operands],
            {scaling: plan.scaling(scaling) for scaling in block.scalings},
            plan.output(block.output, self._layout),
            plan.output(block.pool, self._layout) if block.pool else None,
        )
        self._add(plan, convolution, block.scaling)

    def accepts_map(self, step: MapBlock | Scaling) -> bool:
        if isinstance(step, Scaling):
            return can_finish(step)
        if isinstance(step.op, ops.Concat):
            return not step.scaling and are_whole_planes(step.sources)
        return not step.scaling and can_map(step, self.build)

    def emit_map(self, step: MapBlock | Scaling, plan: Plan) -> None:
        sources = [plan.input(name, self._layout) for name in step.inputs]
        if isinstance(step, Scaling):
            self._add(plan, Sum(step, sources[0]), step)
        elif isinstance(step.op, ops.Concat):
            for part in parts_of(step, sources, plan.output(step.name, self._layout)):
                self._add(plan, part, None)
        else:
            scalings = {scaling: plan.scaling(scaling) for scaling in step.scalings}
            self._add(plan, Map(step, sources, scalings, plan.output(step.name, self._layout)), None)

    def _add(self, plan: Plan, layer: Work, scaling: Scaling | None) -> None:
        step = launches.Step(
            [layer, *(finishing(scaling, plan.scaling(scaling), self.build) if scaling else ())]
        )
        plan.launch(
            self.build.program, launches.KERNEL, self.build.threads, self.build.threads, step
        )  # completed by `finish`

    def finish(self, plan: Plan, stepwise: bool) -> None:
        launches.join(plan, self.build, stepwise)

    def trials(self, plan: Plan) -> Iterator[Trial]:
        """The import, a norm, a concatenation and the delivery, in one launch."""
        net, ones = RandomGraph(3), np.ones(16, np.float32)
        normed = net.add(ops.GroupNorm(ones, ones, 16), net.conv(net.input, 16))
        net.conv(net.relu(normed), 1, (1, 1))
        yield Trial(net.graph())
        if "concatenation in place" in plan.paths[self.name]:
            net = RandomGraph(3)
            first = net.conv(net.input, 8)
            joined = net.add(ops.Concat(), first, net.conv(first, 16), first)
            net.conv(net.add(ops.Pool("max", (2, 2), (2, 2)), joined), 1, (1, 1))
            yield Trial(net.graph())


class WgmmaFamily(GeneralFamily):
    """Hopper, in fp16, and in fp32 by splitting each value."""

    name = "wgmma"

    def runs_here(self) -> bool:
        return self.hardware.nvidia_capability == (9, 0)


class MmaFamily(GeneralFamily):
    """Ampere and newer, in fp16."""

    name = "mma"

    def runs_here(self) -> bool:
        return self.precision == "fp16" and (self.hardware.nvidia_capability or (0, 0)) >= (8, 0)
