"""Runs each kernel on the reference's input, so that no error carries over from the layers before it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from unetcl.backends.engine import Engine
from unetcl.errors import DeviceError
from unetcl.graph import Shape
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array
from unetcl.validate.compare import Value

if TYPE_CHECKING:
    from unetcl.backends.opencl.engine import OpenCLEngine


def isolated_layers(engine: Engine, reference: Mapping[str, Array]) -> Callable[[str], Value | None]:
    """Each layer by its plain kernels."""

    def compute(name: str) -> Array:
        node = engine.graph[name]
        inputs = [compute(n) if engine.graph[n].part_of else reference[n] for n in node.inputs]
        return engine.apply(node, inputs) if inputs else reference[name]

    def get(name: str) -> Value | None:
        try:
            return compute(name)
        except DeviceError as error:
            return str(error).rstrip(".")

    return get


def isolated_blocks(engine: "OpenCLEngine", reference: Mapping[str, Array]) -> Callable[[str], Value | None]:
    """Each fused block by its tuned kernel."""
    shapes = {name: Shape(*value.shape) for name, value in reference.items()}
    steps = {
        name: (step, family)
        for step, family in engine.planner.steps(shapes)
        if isinstance(step, ConvBlock) and family
        for name in step.outputs
    }

    def get(name: str) -> Value | None:
        if name not in steps:
            return None
        try:
            return engine.apply_block(*steps[name], reference)[name]
        except DeviceError as error:
            return str(error).rstrip(".")

    return get
