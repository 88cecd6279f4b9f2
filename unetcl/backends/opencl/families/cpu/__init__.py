"""The kernel family for processors: the launches of kernels/cpu."""

from unetcl.backends.opencl.families.cpu import (
    depthwise,
    direct,
    launch,
    pixels,
    scatter,
    separable,
    winograd,
)
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.graph import Graph, ops
from unetcl.graph.blocks import ConvBlock

_KERNELS = (scatter, winograd, depthwise, direct)  # the preferred first


class CpuFamily(Family):
    name = "cpu"

    def runs_here(self) -> bool:
        return self.hardware.kind == "cpu" and self.precision == "fp32"

    def layout(self, graph: Graph) -> Layout:
        """A vector is a register, or half of an AVX-512 one for a model too narrow to fill it."""
        if self.hardware.vector_width < 16:
            return Layout(8 if self.hardware.vector_width == 8 else 4)
        widths = [len(node.op.weights) for node in graph if isinstance(node.op, ops.Conv)]
        return Layout(8 if widths and widths[0] <= 8 else 16)

    def accepts(self, block: ConvBlock) -> bool:
        possible = len(block.sources) <= 2 and launch.has_epilogue(block)
        return possible and any(kernel.accepts(block) for kernel in _KERNELS)

    def emit(self, block: ConvBlock, plan: Plan) -> None:
        kernel = next(kernel for kernel in _KERNELS if kernel.accepts(block))
        (winograd if winograd.suits_colour_image(block, plan) else kernel).emit(block, plan)

    def finish(self, plan: Plan, stepwise: bool) -> None:
        plan.launches[:] = [pixels.by_rows(each, plan) for each in plan.launches]
        if not stepwise:
            plan.launches[:] = separable.merge(plan.launches)
