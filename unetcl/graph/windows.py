"""Which part of each tensor a part of the output depends on."""

from unetcl.graph import ops
from unetcl.graph.graph import Graph
from unetcl.graph.shape import Shape, Window, ceil_div


def needed_windows(graph: Graph, shapes: dict[str, Shape], wanted: Window) -> dict[str, Window]:
    """For each tensor that the first output depends on, a window that holds all that `wanted` needs of it."""
    windows = {graph.outputs[0]: wanted}
    for node in reversed(graph.nodes):
        if (window := windows.get(node.name)) is None:
            continue
        inputs = [shapes[name] for name in node.inputs]
        for index, name in enumerate(node.inputs):
            top, bottom = _needed(node.op, inputs, index, 0, window.top, window.bottom)
            left, right = _needed(node.op, inputs, index, 1, window.left, window.right)
            old = windows.get(name, Window(top, left, bottom, right))
            windows[name] = Window(
                min(old.top, top), min(old.left, left), max(old.bottom, bottom), max(old.right, right)
            )
    return windows


def _needed(op: ops.Op, inputs: list[Shape], index: int, axis: int, start: int, stop: int) -> tuple[int, int]:
    """The positions of one input that output positions start..stop read on an axis; never none."""
    size = inputs[index][2 + axis]
    if isinstance(op, ops.GlobalPool | ops.GroupNorm):
        start, stop = 0, size
    elif isinstance(op, ops.Sliding):
        pad, stride = op.pads(inputs[0])[axis], op.stride[axis]
        start, stop = start * stride - pad, (stop - 1) * stride - pad + op.span[axis]
    elif isinstance(op, ops.ConvTranspose):
        crop, stride = op.crop[axis], op.stride[axis]
        start, stop = ceil_div(start + crop - op.span[axis] + 1, stride), (stop - 1 + crop) // stride + 1
    elif isinstance(op, ops.Resize | ops.Pad) and index:  # read for its size alone
        scale = size / op.output_shape(*inputs)[2 + axis]
        start, stop = int(start * scale), int(stop * scale)
    elif isinstance(op, ops.Resize):
        first, second, _ = op.taps(axis, *inputs)
        start, stop = int(first[start]), int(second[stop - 1]) + 1
    elif isinstance(op, ops.Pad):
        pad = op.amounts(*inputs)[axis]
        start, stop = start - pad, stop - pad
        if op.mode in ("reflect", "symmetric"):
            start, stop = min(start, 2 * size - 1 - stop), max(stop, 1 - start)
    start = min(max(start, 0), size - 1)
    return start, min(max(stop, start + 1), size)
