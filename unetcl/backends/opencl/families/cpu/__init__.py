"""The kernel family for processors: the launches of kernels/cpu."""

import copy
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from unetcl.backends.opencl.families.cpu import chains, direct, launch, pixels, scatter, winograd
from unetcl.backends.opencl.families.cpu.arguments import MAX_SOURCES
from unetcl.backends.opencl.families.cpu.tile import wide_tile
from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.family import Family, Trial
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan, Program
from unetcl.graph import Graph, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.builder import RandomGraph


def _register_lanes(hardware: Hardware) -> int:
    return 16 if hardware.vector_width >= 16 else 8 if hardware.vector_width == 8 else 4


def _widths(graph: Graph) -> list[int]:
    return [len(node.op.weights) for node in graph if isinstance(node.op, ops.Conv)]


class UsualPrograms(NamedTuple):
    """Those that nearly every U-Net needs."""

    pixels: Program
    direct: Program
    winograd: Program


def usual_programs(hardware: Hardware) -> UsualPrograms:
    layout = Layout(_register_lanes(hardware))
    tile = wide_tile(hardware.vector_width, layout.lanes).defines
    return UsualPrograms(
        pixels.program(layout),
        launch.program("direct", hardware, layout, tile),
        launch.program("winograd", hardware, layout, tile),
    )


class CpuFamily(Family):
    name = "cpu"
    features = frozenset({"depth", "prelu", "prologue", "residual prologue", "scaling"})
    _widest = 0

    def runs_here(self) -> bool:
        return self.hardware.kind == "cpu" and self.precision == "fp32"

    def layout(self, graph: Graph) -> Layout:
        """A vector is a register, or half of an AVX-512 one for a model too narrow to fill it."""
        widths = _widths(graph)
        return Layout(min(_register_lanes(self.hardware), 8 if widths and widths[0] <= 8 else 16))

    def for_graph(self, graph: Graph) -> Family:
        family = copy.copy(self)
        family._widest = max(_widths(graph), default=0)
        return family

    def _kernel(self, block: ConvBlock) -> ModuleType | None:
        if winograd.accepts(block, self.hardware) and not block.loses_outliers:
            return scatter if scatter.accepts(block, self._widest) else winograd
        return direct if direct.accepts(block) else None

    def accepts(self, block: ConvBlock) -> bool:
        if block.residual_prologue and terms.curve_of(block.residual_prologue.activation):
            return False
        possible = len(block.sources) <= MAX_SOURCES and len(launch.rare_curves(block)) <= 1
        return possible and self._kernel(block) is not None

    def emit(self, block: ConvBlock, plan: Plan) -> None:
        kernel = self._kernel(block)
        assert kernel
        kernel.emit(block, plan)

    def trials(self, plan: Plan) -> Iterator[Trial]:
        """A chain of Winograd layers, and one of direct ones: the model may have only either program."""
        for kernel in [(3, 3), (1, 1)] if "chained" in plan.paths[self.name] else []:
            net = RandomGraph(16)
            net.conv(net.relu(net.conv(net.relu(net.conv(net.input, 32, kernel)), 48, kernel)), 16, kernel)
            yield Trial(net.graph())

    def finish(self, plan: Plan, stepwise: bool) -> None:
        plan.launches[:] = list(pixels.by_rows(plan))
        plan.launches[:] = list(chains.chained(plan, stepwise))
