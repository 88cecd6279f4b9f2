"""One step of arithmetic between two tensors, or between a tensor and a constant."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.formats.onnx.pieces import Groups, order_of, pick
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Tensor, Unsupported, shortest
from unetcl.graph import ops
from unetcl.graph.shape import Array

LARGEST = float(np.finfo(np.float32).max)


def clip(low: float, high: float) -> ops.Activation:
    if low > high:
        raise Unsupported(f"its lower bound {low} is above its upper bound {high}")
    if low == 0 and high >= shortest(LARGEST):
        return ops.Activation("relu")
    return ops.Activation("clip", max(low, -LARGEST), min(high, LARGEST))


def apply(trace: Trace, call: Call, op: ops.Op, x: Tensor) -> Tensor:
    """An op that keeps every value in its place."""
    return Tensor(x.dims, trace.add(call, op, x.node), x.order)


def combine(trace: Trace, call: Call, kind: Any, a: Any, b: Any) -> Tensor:
    if not isinstance(a, Tensor):
        return _with_constant(trace, call, kind, b, a, constant_first=True)
    if not isinstance(b, Tensor):
        return _with_constant(trace, call, kind, a, b, constant_first=False)
    rank = max(a.rank, b.rank)
    a, b = _widened(a, rank), _widened(b, rank)
    if all(a.dims[probe] == b.dims[probe] for probe in trace.probes):  # the op broadcasts for itself
        a, b = (a.compact, b) if a.compact else (a, b.compact or b)
    first, second = Groups.of(trace, a), Groups.of(trace, b)
    if any(x and y and x != y for x, y in zip(first.axes, second.axes, strict=True)):
        raise Unsupported("its inputs have their channels, rows and columns on different axes")
    order = order_of([x or y for x, y in zip(first.axes, second.axes, strict=True)])
    nodes = [a.node, b.node]
    if 1 not in (first.channels.size, second.channels.size):  # else the op repeats the one channel itself
        spread = np.broadcast_arrays(first.channels, second.channels)
        nodes = [
            pick(trace, call.as_step(), node, channels) for node, channels in zip(nodes, spread, strict=True)
        ]
    node = trace.add(call, ops.Binary(kind), *nodes)
    return Tensor(trace.each(lambda probe: np.broadcast_shapes(a.dims[probe], b.dims[probe])), node, order)


def _widened(x: Tensor, rank: int) -> Tensor:
    """With axes of length 1 in front, as broadcasting adds them."""
    dims = {probe: (1,) * (rank - x.rank) + lengths for probe, lengths in x.dims.items()}
    return replace(x, dims=dims, compact=x.compact and _widened(x.compact, rank))


def per_channel(trace: Trace, call: Call, x: Tensor, constant: Array) -> tuple[Tensor, Array]:
    """x, broadcast against the constant, and the constant's value for each of its channels."""
    constant = constant.reshape((1,) * (x.rank - constant.ndim) + constant.shape)
    x = _widened(x, constant.ndim)
    if constant.size == 1:
        return x, np.full(trace.channels(x), constant.item())
    axes, channels = Groups.of(trace, x)
    for axis, letters in enumerate(axes):  # a constant may have been expanded to the image's size
        if letters not in ("", "c") and trace.fixed and constant.shape[axis] == x.dims[trace.probes[0]][axis]:
            first = constant.take([0], axis)
            constant = first if (constant == first).all() else constant
    long = [axis for axis, length in enumerate(constant.shape) if length > 1]
    if any(axes[axis] not in ("", "c") for axis in long):
        raise Unsupported(f"its constant of shape {constant.shape} varies over more than the channels")
    if any(channels.shape[axis] not in (1, constant.shape[axis]) for axis in long):
        raise Unsupported(f"it has {constant.size} values for {channels.size} channels")
    order = order_of(["c" if axis in long else letters for axis, letters in enumerate(axes)])
    channels, values = np.broadcast_arrays(channels, constant)
    dims = {probe: np.broadcast_shapes(x.dims[probe], constant.shape) for probe in trace.probes}
    return Tensor(dims, pick(trace, call.as_step(), x.node, channels), order), values.ravel()


def _with_constant(
    trace: Trace, call: Call, kind: str, x: Tensor, constant: Array, constant_first: bool
) -> Tensor:
    x, values = per_channel(trace, call, x, constant)
    values = values.astype(np.float64)
    if kind in ("maximum", "minimum"):
        if (values != values[0]).any():
            raise Unsupported("its bound differs between channels")
        bounds = (shortest(values[0]), math.inf) if kind == "maximum" else (-math.inf, shortest(values[0]))
        return apply(trace, call, clip(*bounds), x)
    if kind == "divide" and constant_first:
        filled = ops.Affine(np.zeros(len(values), np.float32), values.astype(np.float32))
        node = trace.add(call, ops.Binary("divide"), trace.add(call.as_step(), filled, x.node), x.node)
        return Tensor(x.dims, node, x.order)
    one, sign = np.ones_like(values), -1 if constant_first else 1
    scale, shift = {
        "add": (one, values),
        "subtract": (sign * one, -sign * values),
        "multiply": (values, np.zeros_like(values)),
        "divide": (1 / values, np.zeros_like(values)),
    }[kind]
    before = trace.nodes[x.node]
    if isinstance(norm := before.op, ops.GroupNorm | ops.ChannelNorm):  # its weights follow it as Mul and Add
        gamma, beta = (norm.gamma * scale).astype(np.float32), (norm.beta * scale + shift).astype(np.float32)
        return apply(trace, call, replace(norm, gamma=gamma, beta=beta), replace(x, node=before.inputs[0]))
    return apply(trace, call, ops.Affine(scale.astype(np.float32), shift.astype(np.float32)), x)
