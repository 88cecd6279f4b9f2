"""The portable GPU family: convolutions in plain OpenCL C 1.2, within the limits of every vendor's GPUs."""

from typing import get_args

from unetcl.backends.opencl.families.portable import rule
from unetcl.backends.opencl.families.portable.groups import Choice
from unetcl.backends.opencl.families.portable.launches import Launcher
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.backends.opencl.planning.settings import Setting
from unetcl.graph import Graph
from unetcl.graph.blocks import ConvBlock, Feature


class PortableFamily(Family):
    name = "portable"
    features = frozenset(get_args(Feature))

    @property
    def _layout(self) -> Layout:
        return Layout(8, half=self.precision == "fp16")

    def runs_here(self) -> bool:
        return self.hardware.max_group_size >= 64

    def layout(self, graph: Graph) -> Layout:
        return self._layout

    def accepts(self, block: ConvBlock) -> bool:
        return any(rule.possible(block, self.hardware))

    def variants(self, block: ConvBlock) -> list[Setting]:
        return [choice.setting for choice in rule.choices(block, self.hardware)]

    def emit(self, block: ConvBlock, plan: Plan) -> None:
        Launcher(block, Choice.of(self.setting(block)), plan, self._layout).emit()
