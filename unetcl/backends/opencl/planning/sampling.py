"""Launches of the plain kernels that move pixels. An image counts as a volume of one slice."""

import math
from collections.abc import Sequence

import numpy as np

from unetcl.backends.opencl.planning.launching import group_items, launch_groups, launch_places
from unetcl.backends.opencl.planning.plan import Plan, Table, Tensor
from unetcl.graph import Node, Shape, ops
from unetcl.graph.shape import Array, by_axis, ceil_div

_LONGEST_POOL = 256  # values in a window. A larger one goes axis by axis, which makes more work-items.
_ITEMS_PER_UNIT, _LONGEST_STRIP = 2048, 8  # work-items that fill a GPU's unit; rows for each of them
_SPAN = np.dtype("i4, i4, f4")  # of pool.cl


def resize(op: ops.Resize, node: Node, plan: Plan) -> None:
    shapes = [plan.graph_shapes[name] for name in node.inputs]
    source = plan.input(node.inputs[0])
    axes = [op.samples(axis, *shapes) for axis in range(shapes[0].rank)]
    _resample(plan, source, plan.output(node.name, source.layout), shapes[0].depth, axes)


def pad(op: ops.Pad, node: Node, plan: Plan) -> None:
    shapes = [plan.graph_shapes[name] for name in node.inputs]
    axes = zip(shapes[0].size, by_axis(op.amounts(*shapes)), strict=True)
    positions = [padded_positions(size, *ends, op.mode) for size, ends in axes]
    plan.tensors[node.name] = picked(plan, plan.input(node.inputs[0]), shapes[0], positions, op.value)


def padded_positions(size: int, before: int, after: int, mode: str) -> Array:
    """Where each position of a padded or cropped axis comes from; -1 for a constant."""
    added, removed = (max(before, 0), max(after, 0)), slice(max(-before, 0), min(after, 0) or None)
    return (np.pad(np.arange(1, size + 1), added, mode) - 1)[removed]  # type: ignore[call-overload]


def picked(plan: Plan, source: Tensor, shape: Shape, positions: Sequence[Array], fill: float = 0.0) -> Tensor:
    """A new tensor of these positions on each axis of a source, whose shape in the graph is `shape`."""
    out = Tensor.new(Shape(*shape[:2], *map(len, positions)), source.layout)
    _resample(plan, source, out, shape.depth, [_only(at) for at in positions], fill)
    return out


def _only(positions: Array) -> tuple[Array, Array]:
    return positions[:, None], np.ones((len(positions), 1), np.float32)


def _resample(
    plan: Plan, source: Tensor, out: Tensor, depth: int, axes: list[tuple[Array, Array]], fill: float = 0.0
) -> None:
    axes = [_only(np.arange(1)), *axes][-3:]
    tables = [Table(np.rec.fromarrays([at.astype(np.int32), weights])) for at, weights in axes]
    (slices, depth_taps), taps = axes[0][0].shape, axes[-1][0].shape[1]
    items, strip, shape = group_items(plan.hardware), 1, out.shape._replace(width=1)
    if items > 1:
        filling = out.layout.vectors(out.shape) // (_ITEMS_PER_UNIT * plan.hardware.compute_units)
        strip = min(max(filling, 1), _LONGEST_STRIP)
        shape = out.shape._replace(height=ceil_div(out.shape.height, strip))
    args = source, source.shape, (depth, slices), *tables, float(fill), strip, out, out.shape
    groups = ceil_div(out.layout.vectors(shape), items)
    launch_groups(plan, "resample", out.layout, groups, *args, TAPS=taps, DEPTH_TAPS=depth_taps)


def pool(op: ops.Pool | ops.AdaptivePool, node: Node, plan: Plan) -> None:
    tensor, shape = plan.input(node.inputs[0]), plan.graph_shapes[node.inputs[0]]
    spans = [_spans(op, axis, shape) for axis in range(shape.rank)]
    is_long = math.prod(int((each["f1"] - each["f0"]).max()) for each in spans) > _LONGEST_POOL
    for axes in [[axis] for axis in range(shape.rank)] if is_long else [list(range(shape.rank))]:
        tables = [spans[axis] if axis in axes else _unpooled(size) for axis, size in enumerate(shape.size)]
        source, depth, shape = tensor, shape.depth, Shape(*shape[:2], *map(len, tables))
        tensor = Tensor.new(shape, source.layout)
        args = source, source.shape, (depth, shape.depth), *map(Table, [_unpooled(1), *tables][-3:])
        launch_places(plan, "pool", tensor, *args, int(op.kind == "max"))
    plan.tensors[node.name] = tensor


def _spans(op: ops.Pool | ops.AdaptivePool, axis: int, shape: Shape) -> Array:
    size = shape.size[axis]
    counted = 0, size
    if isinstance(op, ops.AdaptivePool):
        windows = np.array(op.spans(axis, shape))
    else:
        before, after = by_axis(op.pads(shape))[axis]
        starts = np.arange(op.output_size(shape)[axis]) * op.stride[axis] - before
        windows = np.stack([starts, starts + op.kernel[axis]], 1)
        counted = (-before, size + after) if op.count_padding else counted
    with np.errstate(divide="ignore"):  # a window of only padding has no average
        shares = 1 / np.diff(windows.clip(*counted))[:, 0]
    return np.rec.fromarrays([*windows.clip(0, size).T, shares], _SPAN)


def _unpooled(size: int) -> Array:
    return np.rec.fromarrays([np.arange(size), np.arange(1, size + 1), np.ones(size)], _SPAN)


def shuffle(op: ops.PixelShuffle | ops.PixelUnshuffle, node: Node, plan: Plan) -> None:
    source, cell = plan.input(node.inputs[0], plan.layout), (1, *op.factors)[-3:]
    inverse = isinstance(op, ops.PixelUnshuffle)
    launch_places(plan, "pixel_shuffle", plan.output(node.name), source, source.shape, cell, INVERSE=inverse)
