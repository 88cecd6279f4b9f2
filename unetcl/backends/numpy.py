"""The oracle: every op in a few lines of NumPy, on NCHW float32 arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unetcl.backends.engine import HostEngine
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.placement import PlacedResize
from unetcl.graph.shape import Array


class NumpyEngine(HostEngine):
    kind = "numpy"
    description = f"NumPy {np.__version__}"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def apply(self, node: Node, inputs: Sequence[Array]) -> Array:
        return evaluate(node.op, *inputs)


def evaluate(op: ops.Op, *inputs: Array) -> Array:
    with np.errstate(all="ignore"):  # NaN and infinity are results here; callers look for them
        return np.asarray(_RULES[type(op)](op, *inputs), np.float32)


def _per_channel(values: Array) -> Array:
    return values[:, None, None]


def _taps(
    x: Array, kernel: Sequence[int], stride: ops.Pair, dilation: ops.Pair, size: Sequence[int]
) -> Iterator[Array]:
    """For each position in the kernel, row by row: the view of x, of this size, that it meets."""
    for row, column in np.ndindex(*kernel):
        rows, columns = (
            slice(row * dilation[0], None, stride[0]),
            slice(column * dilation[1], None, stride[1]),
        )
        yield x[..., rows, columns][..., : size[0], : size[1]]


def _padded(x: Array, pads: Sequence[int], value: float = 0.0) -> Array:
    return np.pad(x, [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])], constant_values=value)


def _conv(op: ops.Conv, x: Array) -> Array:
    shape = op.output_shape(Shape(*x.shape))
    taps = _taps(
        _padded(x, op.pads(Shape(*x.shape))), op.weights.shape[2:], op.stride, op.dilation, shape[2:]
    )
    out = sum(_mix(op, position, tap) for position, tap in enumerate(taps))
    return out + _per_channel(op.bias)


def _mix(op: ops.Conv | ops.ConvTranspose, position: int, x: Array) -> Array:
    """x's channels, mixed by the weights at one position in the kernel."""
    batch, _, height, width = x.shape
    outputs, inputs = op.weights.shape[:2]
    matrix = np.ascontiguousarray(
        op.weights.reshape(op.groups, outputs // op.groups, inputs, -1)[..., position]
    )
    mixed = matrix @ np.ascontiguousarray(x).reshape(batch, op.groups, inputs, height * width)
    return mixed.reshape(batch, outputs, height, width)


def _conv_transpose(op: ops.ConvTranspose, x: Array) -> Array:
    size = [(n - 1) * stride + span for n, stride, span in zip(x.shape[2:], op.stride, op.span, strict=True)]
    full = np.zeros((len(x), len(op.weights), *size), np.float32)
    for position, tap in enumerate(_taps(full, op.weights.shape[2:], op.stride, op.dilation, x.shape[2:])):
        tap += _mix(op, position, x)
    top, left, bottom, right = op.crop
    return _pad(ops.Pad((-top, -left, -bottom, -right)), full) + _per_channel(op.bias)


def _pool(op: ops.Pool, x: Array) -> Array:
    size, pads = op.output_shape(Shape(*x.shape))[2:], op.pads(Shape(*x.shape))

    def windows(padded: Array, beyond: float) -> Array:  # ceil_mode's last window may pass the padding
        return np.stack(
            list(_taps(_padded(padded, (0, 0, *op.stride), beyond), op.kernel, op.stride, (1, 1), size))
        )

    if op.kind == "max":
        return windows(_padded(x, pads, -np.inf), -np.inf).max(0)
    counted = _padded(np.ones_like(x[:1, :1]), pads, op.count_padding)
    return windows(_padded(x, pads), 0).sum(0) / windows(counted, 0).sum(0)


def _global_pool(op: ops.GlobalPool, x: Array) -> Array:
    return x.max((2, 3), keepdims=True) if op.kind == "max" else x.mean((2, 3), np.float64, keepdims=True)


def _batch_norm(op: ops.BatchNorm, x: Array) -> Array:
    gain = _per_channel(op.gamma / np.sqrt(op.rvar + np.float32(op.epsilon)))
    return (x - _per_channel(op.rmean)) * gain + _per_channel(op.beta)


def _group_norm(op: ops.GroupNorm, x: Array) -> Array:
    groups = x.reshape(len(x), op.groups, -1).astype(np.float64)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + op.epsilon)
    return normal.reshape(x.shape) * _per_channel(op.gamma) + _per_channel(op.beta)


def _softmax(op: ops.Softmax, x: Array) -> Array:
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _resize(op: ops.Resize, x: Array, *like: Array) -> Array:
    shapes = [Shape(*array.shape) for array in (x, *like)]
    for axis in 0, 1:
        first, second, weight = op.taps(axis, *shapes)
        if op.mode == "nearest":
            x = x.take(first, 2 + axis)
        else:
            weight = weight if axis else weight[:, None]
            x = x.take(first, 2 + axis) * (1 - weight) + x.take(second, 2 + axis) * weight
    return x


def _pad(op: ops.Pad, x: Array, *like: Array) -> Array:
    amounts = np.array(op.amounts(*(Shape(*array.shape) for array in (x, *like))))
    added, (top, left, bottom, right) = amounts.clip(0).tolist(), (-amounts).clip(0)
    if op.mode == "constant":
        x = _padded(x, added, op.value)
    else:
        x = np.pad(x, [(0, 0), (0, 0), added[0::2], added[1::2]], op.mode)
    return x[:, :, top : x.shape[2] - bottom, left : x.shape[3] - right]


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


_ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, a, b: np.maximum(x, 0),
    "leaky_relu": lambda x, a, b: np.where(x < 0, a * x, x),
    "clip": lambda x, a, b: x.clip(a, b),
    "elu": lambda x, a, b: b * np.where(x < 0, a * np.expm1(x), x),
    "swish": lambda x, a, b: x / (1 + np.exp(-x)),
    "gelu": lambda x, a, b: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x, a, b: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "hard_sigmoid": lambda x, a, b: (a * x + b).clip(0, 1),
    "hard_swish": lambda x, a, b: x * (a * x + b).clip(0, 1),
    "softplus": lambda x, a, b: np.logaddexp(x, 0),
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(x, 0)),
}

_RULES: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Conv: _conv,
    ops.ConvTranspose: _conv_transpose,
    ops.Identity: lambda op, x: x,
    ops.Affine: lambda op, x: x * _per_channel(op.scale) + _per_channel(op.shift),
    ops.BatchNorm: _batch_norm,
    ops.GroupNorm: _group_norm,
    ops.Activation: lambda op, x: _ACTIVATIONS[op.kind](x, op.alpha, op.beta),
    ops.PRelu: lambda op, x: np.where(x < 0, x * _per_channel(op.slope), x),
    ops.Softmax: _softmax,
    ops.Pool: _pool,
    ops.GlobalPool: _global_pool,
    ops.Resize: _resize,
    PlacedResize: _resize,
    ops.Pad: _pad,
    ops.Concat: lambda op, *inputs: np.concatenate(inputs, 1),
    ops.Channels: lambda op, x: x.take(op.indices, 1),
    ops.Binary: lambda op, a, b: getattr(np, op.kind)(a, b),
}
