"""The portable GPU family: convolutions in plain OpenCL C 1.2, within the limits of every vendor's GPUs."""

from unetcl.backends.opencl.families.portable import rule
from unetcl.backends.opencl.families.portable.groups import Choice
from unetcl.backends.opencl.families.portable.launches import Launcher
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.backends.opencl.planning.settings import Setting
from unetcl.graph import Graph, ops
from unetcl.graph.blocks import ConvBlock


class PortableFamily(Family):
    name = "portable"
    features = frozenset({"depth", "prelu", "prologue", "residual prologue", "scaling"})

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
        choice = Choice.of(self.setting(block))
        Launcher(block, choice, plan, self._layout).emit()
        plan.paths[self.name].update(f"{choice.method.name} with {each}" for each in _branches(block, choice))


def _branches(block: ConvBlock, choice: Choice) -> list[str]:
    """What the kernels choose by their arguments, for the first-use check."""
    taken = {
        "an upsample": any(source.upsampled for source in block.sources),
        "a second operand": len(block.sources) > 1,
        "groups": block.conv.groups > 1,
        "joined phases" if choice.joined else "phases": isinstance(block.conv, ops.ConvTranspose),
        "a residual": block.residual,
        "a pool": block.pool,
        "a head": block.head,
    }
    return [*(name for name, present in taken.items() if present), *block.features]
