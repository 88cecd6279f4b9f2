"""The oracle: every op in a few lines of NumPy, on NCHW or NCDHW float32 arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unetcl.backends.engine import HostEngine
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.placement import PlacedCubicResize, PlacedResize
from unetcl.graph.shape import Array, Size, by_axis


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


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *(1,) * (x.ndim - 2))


def _taps(x: Array, kernel: Size, stride: Size, dilation: Size, size: Size) -> Iterator[Array]:
    """For each position in the kernel, row by row: the view of x, of this size, that it meets."""
    for position in np.ndindex(*kernel):
        axes = zip(position, dilation, stride, size, strict=True)
        met = [slice(at * apart, at * apart + count * step, step) for at, apart, step, count in axes]
        yield x[(slice(None), slice(None), *met)]


def _padded(x: Array, pads: ops.Pads, value: float = 0.0) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *by_axis(pads)], constant_values=value)


def _conv(op: ops.Conv, x: Array) -> Array:
    size = op.output_shape(Shape(*x.shape)).size
    taps = _taps(_padded(x, op.pads(Shape(*x.shape))), op.weights.shape[2:], op.stride, op.dilation, size)
    out = sum(_mix(op, position, tap) for position, tap in enumerate(taps))
    return out + _per_channel(op.bias, x)


def _mix(op: ops.Conv | ops.ConvTranspose, position: int, x: Array) -> Array:
    """x's channels, mixed by the weights at one position in the kernel."""
    outputs, inputs = op.weights.shape[:2]
    matrix = np.ascontiguousarray(
        op.weights.reshape(op.groups, outputs // op.groups, inputs, -1)[..., position]
    )
    mixed = matrix @ np.ascontiguousarray(x).reshape(len(x), op.groups, inputs, -1)
    return mixed.reshape(len(x), outputs, *x.shape[2:])


def _conv_transpose(op: ops.ConvTranspose, x: Array) -> Array:
    size = [(n - 1) * stride + span for n, stride, span in zip(x.shape[2:], op.stride, op.span, strict=True)]
    full = np.zeros((len(x), len(op.weights), *size), np.float32)
    for position, tap in enumerate(_taps(full, op.weights.shape[2:], op.stride, op.dilation, x.shape[2:])):
        tap += _mix(op, position, x)
    return _pad(ops.Pad(tuple(-amount for amount in op.crop)), full) + _per_channel(op.bias, x)


def _pool(op: ops.Pool, x: Array) -> Array:
    size, pads = op.output_size(Shape(*x.shape)), op.pads(Shape(*x.shape))

    def windows(padded: Array, beyond: float) -> Array:  # ceil_mode's last window may pass the padding
        longer = _padded(padded, (0,) * len(size) + op.stride, beyond)
        return np.stack(list(_taps(longer, op.kernel, op.stride, (1,) * len(size), size)))

    if op.kind == "max":
        return windows(_padded(x, pads, -np.inf), -np.inf).max(0)
    counted = _padded(np.ones_like(x[:1, :1]), pads, op.count_padding)
    return windows(_padded(x, pads), 0).sum(0) / windows(counted, 0).sum(0)


_REDUCTIONS: dict[str, Callable[..., Array]] = {"max": np.max, "average": np.mean, "sum": np.sum}


def _global_pool(op: ops.GlobalPool, x: Array) -> Array:
    axes = tuple(range(2, x.ndim))
    return _REDUCTIONS[op.kind](x.astype(np.float64), axes, keepdims=True)


def _adaptive_pool(op: ops.AdaptivePool, x: Array) -> Array:
    shape, reduce = Shape(*x.shape), _REDUCTIONS[op.kind]
    for axis in range(shape.rank):
        windows = (x.take(range(*span), 2 + axis).astype(np.float64) for span in op.spans(axis, shape))
        x = np.stack([reduce(window, 2 + axis) for window in windows], 2 + axis)
    return x


def _batch_norm(op: ops.BatchNorm, x: Array) -> Array:
    gain = _per_channel(op.gamma / np.sqrt(op.rvar + np.float32(op.epsilon)), x)
    return (x - _per_channel(op.rmean, x)) * gain + _per_channel(op.beta, x)


def _group_norm(op: ops.GroupNorm, x: Array) -> Array:
    groups = x.reshape(len(x), op.groups, -1).astype(np.float64)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + op.epsilon)
    return normal.reshape(x.shape) * _per_channel(op.gamma, x) + _per_channel(op.beta, x)


def _channel_norm(op: ops.ChannelNorm, x: Array) -> Array:
    x = x.astype(np.float64)
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + op.epsilon)
    return normal * _per_channel(op.gamma, x) + _per_channel(op.beta, x)


def _softmax(op: ops.Softmax, x: Array) -> Array:
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _resize(op: ops.Resize, x: Array, *like: Array) -> Array:
    shapes = [Shape(*array.shape) for array in (x, *like)]
    for axis in range(x.ndim - 2):
        positions, weights = op.samples(axis, *shapes)
        along = weights.T.reshape(-1, len(weights), *(1,) * (x.ndim - 3 - axis))
        x = np.sum([x.take(at, 2 + axis) * weight for at, weight in zip(positions.T, along, strict=True)], 0)
    return x


def _pad(op: ops.Pad, x: Array, *like: Array) -> Array:
    amounts = op.amounts(*(Shape(*array.shape) for array in (x, *like)))
    added, removed = (tuple(max(sign * amount, 0) for amount in amounts) for sign in (1, -1))
    if op.mode == "constant":
        x = _padded(x, added, op.value)
    else:
        x = np.pad(x, [(0, 0), (0, 0), *by_axis(added)], op.mode)
    return x[(..., *(slice(before, -after or None) for before, after in by_axis(removed)))]


def _shuffle(op: ops.PixelShuffle, x: Array) -> Array:
    out = np.empty(op.output_shape(Shape(*x.shape)), np.float32)
    for index, phase in enumerate(_taps(out, op.factors, op.factors, (1,) * len(op.factors), x.shape[2:])):
        phase[...] = x[:, index :: math.prod(op.factors)]
    return out


def _unshuffle(op: ops.PixelUnshuffle, x: Array) -> Array:
    shape = op.output_shape(Shape(*x.shape))
    return np.stack(list(_taps(x, op.factors, op.factors, (1,) * shape.rank, shape.size)), 2).reshape(shape)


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
    "sqrt": lambda x, a, b: np.sqrt(x),
    "exp": lambda x, a, b: np.exp(x),
}

_RULES: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Conv: _conv,
    ops.ConvTranspose: _conv_transpose,
    ops.Identity: lambda op, x: x,
    ops.Affine: lambda op, x: x * _per_channel(op.scale, x) + _per_channel(op.shift, x),
    ops.BatchNorm: _batch_norm,
    ops.GroupNorm: _group_norm,
    ops.ChannelNorm: _channel_norm,
    ops.Activation: lambda op, x: _ACTIVATIONS[op.kind](x, op.alpha, op.beta),
    ops.PRelu: lambda op, x: np.where(x < 0, x * _per_channel(op.slope, x), x),
    ops.Softmax: _softmax,
    ops.Pool: _pool,
    ops.GlobalPool: _global_pool,
    ops.AdaptivePool: _adaptive_pool,
    ops.Resize: _resize,
    PlacedResize: _resize,
    ops.CubicResize: _resize,
    PlacedCubicResize: _resize,
    ops.PixelShuffle: _shuffle,
    ops.PixelUnshuffle: _unshuffle,
    ops.Pad: _pad,
    ops.Concat: lambda op, *inputs: np.concatenate(inputs, 1),
    ops.Channels: lambda op, x: x.take(op.indices, 1),
    ops.Binary: lambda op, a, b: getattr(np, op.kind)(a, b),
}
