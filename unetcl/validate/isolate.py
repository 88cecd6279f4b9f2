"""Runs each kernel on the reference's input, so that no error carries over from the layers before it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from unetcl.backends.engine import Engine
from unetcl.backends.numpy import evaluate
from unetcl.errors import DeviceError
from unetcl.graph import Node, Shape
from unetcl.graph.blocks import written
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


def isolated_blocks(
    engine: "OpenCLEngine", reference: Mapping[str, Array]
) -> tuple[Callable[[str], Value | None], set[str]]:
    """Each fused step by its own kernels; and the reference's tensors that the steps read."""
    tensors = dict(reference)
    for node in engine.planner.simplified:  # which may have tensors of its own
        if node.name not in tensors:
            tensors[node.name] = evaluate(node.op, *(tensors[name] for name in node.inputs))
    section = engine.planner.steps({name: Shape(*value.shape) for name, value in tensors.items()})
    steps = {name: (step, family) for step, family in section for name in written(step)}

    def is_layer(name: str) -> bool:
        return name in reference and engine.graph[name].part_of is None

    def compute(name: str) -> Array:
        step, family = steps[name]
        inner = {source: compute(source) for source in step.inputs if not is_layer(source)}
        return engine.apply_block(step, family, tensors | inner)[name]

    def get(name: str) -> Value | None:
        step = steps[name][0] if name in steps else None
        if step is None or (isinstance(step, Node) and all(map(is_layer, step.inputs))):
            return None
        try:
            return compute(name)
        except DeviceError as error:
            return str(error).rstrip(".")

    return get, {name for step, _ in section for name in step.inputs if is_layer(name)}
