"""Which part of each tensor a part of the output depends on."""

from unetcl.graph import ops
from unetcl.graph.graph import Graph
from unetcl.graph.shape import Shape, Window


def needed_windows(graph: Graph, shapes: dict[str, Shape], wanted: Window) -> dict[str, Window]:
    """For each tensor that the first output depends on, a window that holds all that `wanted` needs of it."""
    windows = {graph.outputs[0]: wanted}
    for node in reversed(graph.nodes[1:]):
        if (window := windows.get(node.name)) is None:
            continue
        inputs = [shapes[name] for name in node.inputs]
        for index, name in enumerate(node.inputs):
            new = Window.of(_needed(node.op, inputs, index, *axis) for axis in enumerate(window.spans))
            old = windows.get(name, new)
            windows[name] = Window(*map(min, old.starts, new.starts), *map(max, old.stops, new.stops))
    return windows


def _needed(op: ops.Op, inputs: list[Shape], index: int, axis: int, span: ops.Pair) -> ops.Pair:
    """The positions of one input that a span of output positions reads on an axis; never none."""
    size = inputs[index].size[axis]
    if index < len(op.operands(inputs)):
        start, stop = op.reach(axis, *span, *inputs)
    else:
        scale = size / op.output_size(*inputs)[axis]
        start, stop = int(span[0] * scale), int(span[1] * scale)
    start = min(max(start, 0), size - 1)
    return start, min(max(stop, start + 1), size)
