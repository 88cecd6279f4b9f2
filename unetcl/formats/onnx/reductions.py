"""Means, sums and maxima over the image or over channels, and the softmax."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.formats.onnx.arithmetic import apply, combine
from unetcl.formats.onnx.pieces import Groups, order_of, pick
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Decision, Image, Stacked, Tensor, Unsupported, Varying
from unetcl.graph import ops
from unetcl.graph.shape import Array

_KINDS = {"ReduceMax": "max", "ReduceMean": "average", "ReduceSum": "sum"}


def reduce_axes(trace: Trace, call: Call, kind: Any, x: Tensor, reduced: Collection[int]) -> Tensor:
    """Leaves the axes there, with length 1."""
    axes, channels = Groups.of(trace, x)
    letters, node = {letter for axis in reduced for letter in axes[axis]}, x.node
    if "n" in letters:
        raise Unsupported("it mixes the images of a batch")
    # A mean over a feature map that is 1×1 at the file's size is still a mean at other sizes.
    if letters - {"c"} or (len(reduced) > 1 and not letters and not trace.extent(node)):
        node = pool_axes(trace, call.as_step("c" in letters), kind, node, trace.extent(node) - letters)
    if "c" in letters:
        count = np.prod([channels.shape[axis] for axis in reduced])
        groups = np.moveaxis(channels, sorted(reduced), range(-len(reduced), 0)).reshape(-1, count)
        node = reduce_groups(trace, call, kind, node, groups)
    dims = {p: tuple(1 if i in reduced else n for i, n in enumerate(x.dims[p])) for p in trace.probes}
    return Tensor(dims, node, order_of([axis for i, axis in enumerate(axes) if i not in reduced]))


def pool_axes(trace: Trace, call: Call, kind: Any, node: str, kept: Collection[str]) -> str:
    """Reduces all spatial axes but the kept ones."""
    if kept:
        if kind == "sum":
            raise Unsupported("it sums along only some of the image's axes; a mean or a maximum may do so")
        size = tuple(None if letter in kept else 1 for letter in trace.spatial)
        return trace.add(call, ops.AdaptivePool(kind, size), node)
    before = trace.nodes[node]
    if isinstance(op := before.op, ops.AdaptivePool) and op.kind == kind and set(op.size) == {None, 1}:
        return pool_axes(trace, call, kind, before.inputs[0], ())  # one axis after another
    if kind != "sum" or not trace.fixed:
        return trace.add(call, ops.GlobalPool(kind), node)
    # Whatever divides this sum was frozen at the file's size, so at any size it must count as many pixels.
    shape = trace.shapes[node][trace.probes[0]]
    pixels = np.full(shape.channels, math.prod(shape.size), np.float32)
    return trace.add(
        call, ops.Affine(pixels, 0 * pixels), trace.add(call.as_step(), ops.GlobalPool("average"), node)
    )


def mean_of_sum(trace: Trace, call: Call, x: Tensor, counts: Varying) -> Tensor:
    """A sum over the image, divided by a multiple of the image's pixels."""
    steps, node = [], trace.nodes[x.node]
    if isinstance(node.op, ops.Conv) and not node.op.bias.any():  # it sums over channels too
        steps, node = [node.op], trace.nodes[node.inputs[0]]
    if isinstance(node.op, ops.GlobalPool) and node.op.kind == "sum":
        shapes = trace.shapes[node.inputs[0]]
        shares = np.concatenate([np.ravel(math.prod(shapes[p].size) / counts.at[p]) for p in trace.probes])
        if np.allclose(shares, shares[0], 1e-6, 0) and trace.always(
            lambda p: np.broadcast_shapes(counts.at[p].shape, x.dims[p]) == x.dims[p]
        ):
            name = node.inputs[0]
            for op in ops.GlobalPool("average"), *steps:
                name = trace.add(call.as_step(), op, name)
            return combine(trace, call, "multiply", Tensor(x.dims, name, x.order), np.array(shares[0]))
    raise Unsupported("it divides by a number that depends on the image's size, and is no mean")


def _length(trace: Trace, call: Call, x: Tensor, reduced: set[int]) -> Tensor:
    """The root of the sum of squares. Where it can, it goes by their mean, which fp16 still holds."""
    step, root = call.as_step(), ops.Activation("sqrt")
    squares = combine(trace, step, "multiply", x, x)
    count, *others = {math.prod(x.dims[probe][axis] for axis in reduced) for probe in trace.probes}
    if others:
        return apply(trace, call, root, reduce_axes(trace, step, "sum", squares, reduced))
    y = apply(trace, step, root, reduce_axes(trace, step, "average", squares, reduced))
    return combine(trace, call, "multiply", y, np.array(math.sqrt(count)))


def reduce_groups(trace: Trace, call: Call, kind: str, node: str, groups: Array) -> str:
    """Each row of channel numbers becomes one channel."""
    kept, count = groups.shape
    if kind != "max":
        weights = np.full((kept, count, *[1] * trace.rank), 1 if kind == "sum" else 1 / count, np.float32)
        op = ops.Conv(weights, np.zeros(kept, np.float32), groups=kept)
        return trace.add(call, op, pick(trace, call.as_step(), node, groups))
    while count > 1:  # the maximum of the two halves, which overlap where the count is odd
        count = (count + 1) // 2
        halves = [pick(trace, call.as_step(), node, half) for half in (groups[:, :count], groups[:, -count:])]
        node = trace.add(call.as_step(count > 1), ops.Binary("maximum"), *halves)
        groups = np.arange(kept * count).reshape(kept, count)
    return node


def _unstack(trace: Trace, call: Call, kind: str, x: Stacked) -> Tensor:
    node, mean = x.source.node, kind == "average"
    op = ops.Binary("maximum" if kind == "max" else "add")
    for count, other in enumerate(x.others, 1):
        node = trace.add(call.as_step(mean or count < len(x.others)), op, node, other.node)
    if mean:
        scale = np.full(trace.channels(x.source), 1 / (1 + len(x.others)), np.float32)
        node = trace.add(call, ops.Affine(scale, np.zeros_like(scale)), node)
    return Tensor(x.source.dims, node, x.source.order)


def _reduce(trace: Trace, call: Call) -> Tensor:
    x = call.inputs[0]
    listed = call.integers(1, "axes") or ([] if call.get("noop_with_empty_axes") else range(x.rank))
    reduced = {range(x.rank)[axis] for axis in listed}
    if call.op == "ReduceMin":
        step, minus = call.as_step(), np.array(-1.0)
        y = reduce_axes(trace, step, "max", combine(trace, step, "multiply", call.tensor(), minus), reduced)
        y = combine(trace, call, "multiply", y, minus)
    elif call.op == "ReduceL2":
        y = _length(trace, call, call.tensor(), reduced)
    elif call.op == "ReduceSumSquare":
        squares = combine(trace, call.as_step(), "multiply", call.tensor(), call.tensor())
        y = reduce_axes(trace, call, "sum", squares, reduced)
    elif isinstance(x, Stacked) and reduced == {x.axis}:
        y = _unstack(trace, call, _KINDS[call.op], x)
    else:
        y = reduce_axes(trace, call, _KINDS[call.op], call.tensor(), reduced)
    kept = [axis for axis in range(x.rank) if axis not in reduced or call.get("keepdims", 1)]
    return replace(y, dims={probe: tuple(y.dims[probe][axis] for axis in kept) for probe in trace.probes})


def _softmax(trace: Trace, call: Call) -> Image:
    x = call.tensor()
    axis = range(x.rank)[call.get("axis", 1 if call.opset < 13 else -1)]
    over = range(axis, x.rank if call.opset < 13 else axis + 1)  # it used to flatten
    axes = Groups.of(trace, x).axes
    letters = "".join(axes[axis] for axis in over)
    if set(letters) != ({"c"} if trace.channels(x) > 1 else set()):
        raise Unsupported("it is not over the channels alone")
    whole = letters.count("c") == "".join(axes).count("c")
    if call.op == "LogSoftmax":
        if not whole:
            raise Unsupported("it is not over all the channels")
        return Decision(x.dims, x, Unsupported("it is supported only at the model's end", call.label))
    if whole:
        return apply(trace, call, ops.Softmax(), x)
    step = call.as_step()  # within groups of channels, as in split attention
    shifted = combine(trace, step, "subtract", x, reduce_axes(trace, step, "max", x, over))
    powers = apply(trace, step, ops.Activation("exp"), shifted)
    return combine(trace, call, "divide", powers, reduce_axes(trace, step, "sum", powers, over))


def _arg_max(trace: Trace, call: Call) -> Decision:
    x, axis = call.inputs[0], call.get("axis", 0)
    x = x.source if isinstance(x, Decision) and x.dims == x.source.dims else call.tensor()
    if trace.axes(x)[axis] != "c":
        raise Unsupported("it is not over the channels")
    axes = trace.axes(x)
    axes[axis : axis + 1 or None] = [""] * bool(call.get("keepdims", 1))
    problem = Unsupported("it is supported only at the model's end", call.label)
    return Decision(trace.view(x.node, axes).dims, x, problem)


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    **dict.fromkeys([*_KINDS, "ReduceL2", "ReduceMin", "ReduceSumSquare"], _reduce),
    "ArgMax": _arg_max,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}
