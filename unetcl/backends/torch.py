"""A second opinion: every op by PyTorch's own functions, on the CPU.

Nothing here leans on the oracle or on the ops' helpers for padding and resizing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unetcl.backends.engine import HostEngine
from unetcl.graph import Graph, Node, ops
from unetcl.graph.placement import PlacedCubicResize, PlacedResize
from unetcl.graph.shape import Array, Size


class TorchEngine(HostEngine):
    kind = "torch"
    description = f"PyTorch {torch.__version__}"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def apply(self, node: Node, inputs: Sequence[Array]) -> Array:
        with torch.inference_mode():
            return _RULES[type(node.op)](node.op, *map(_tensor, inputs)).contiguous().numpy()


def _tensor(array: Array) -> Tensor:
    # PyTorch takes neither read-only arrays, such as mapped weights, nor negative strides.
    return torch.from_numpy(np.array(array, np.float32, order="C"))


def _function(name: str, x: Tensor) -> Callable[..., Tensor]:
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _per_channel(values: Array, x: Tensor) -> Tensor:
    return _tensor(values).view(-1, *[1] * (x.ndim - 2))


def _last_axis_first(pads: Sequence[int]) -> list[int]:
    """In PyTorch's order: left, right, top, bottom, front, back."""
    rank = len(pads) // 2
    return [amount for axis in reversed(range(rank)) for amount in pads[axis::rank]]


def _padding(padding: ops.Padding, x: Tensor, span: Size, stride: Size) -> list[int]:
    if not isinstance(padding, str):
        return _last_axis_first(padding)
    amounts = []
    for axis in reversed(range(len(span))):
        total = max(span[axis] - (x.shape[2 + axis] % stride[axis] or stride[axis]), 0)
        amounts += sorted([total // 2, total - total // 2], reverse=padding == "same_lower")
    return amounts


def _conv(op: ops.Conv, x: Tensor) -> Tensor:
    x = functional.pad(x, _padding(op.padding, x, op.span, op.stride))
    return _function("conv", x)(
        x, _tensor(op.weights), _tensor(op.bias), op.stride, 0, op.dilation, op.groups
    )


def _conv_transpose(op: ops.ConvTranspose, x: Tensor) -> Tensor:
    weights = _tensor(op.weights).unflatten(0, (op.groups, -1)).transpose(1, 2).flatten(0, 1)
    full = _function("conv_transpose", x)(x, weights, None, op.stride, groups=op.groups, dilation=op.dilation)
    return _pad_or_crop(full, [-amount for amount in _last_axis_first(op.crop)]) + _per_channel(op.bias, x)


def _pool(op: ops.Pool, x: Tensor) -> Tensor:
    # PyTorch's own padding is even and at most half the kernel, so the padding is added beforehand.
    pads = _padding(op.padding, x, op.kernel, op.stride)
    if op.kind == "max":
        padded = functional.pad(x, pads, value=-math.inf)
        pooled = _function("max_pool", x)(padded, op.kernel, op.stride, ceil_mode=op.ceil_mode)
    else:
        counted = functional.pad(torch.ones_like(x), pads, value=float(op.count_padding))
        values, share = (
            _function("avg_pool", x)(part, op.kernel, op.stride, ceil_mode=op.ceil_mode)
            for part in (functional.pad(x, pads), counted)
        )
        pooled = values / share
    for dim, before, after in _ends(pads):
        room = before + x.shape[dim] + after - op.kernel[dim]
        last_start = (pooled.shape[dim] - 1) * op.stride[dim]
        if last_start > room and last_start >= before + x.shape[dim]:  # ceil_mode's window of only padding
            pooled = pooled.narrow(dim, 0, pooled.shape[dim] - 1)
    return pooled


def _ends(pads: list[int]) -> list[tuple[int, int, int]]:
    """Each padded dimension, counted from the end, with its two amounts."""
    return [(-1 - at // 2, pads[at], pads[at + 1]) for at in range(0, len(pads), 2)]


def _global_pool(op: ops.GlobalPool, x: Tensor) -> Tensor:
    dims = tuple(range(2, x.ndim))
    return {"max": x.amax, "average": x.mean, "sum": x.sum}[op.kind](dims, keepdim=True)


def _adaptive_pool(op: ops.AdaptivePool, x: Tensor) -> Tensor:
    return _function("adaptive_max_pool" if op.kind == "max" else "adaptive_avg_pool", x)(x, op.size)


def _batch_norm(op: ops.BatchNorm, x: Tensor) -> Tensor:
    mean, variance, gamma, beta = map(_tensor, (op.rmean, op.rvar, op.gamma, op.beta))
    return torch.batch_norm(x, gamma, beta, mean, variance, False, 0.0, op.epsilon, False)


def _group_norm(op: ops.GroupNorm, x: Tensor) -> Tensor:
    gamma, beta = _tensor(op.gamma).double(), _tensor(op.beta).double()
    return torch.group_norm(x.double(), op.groups, gamma, beta, op.epsilon).float()


def _channel_norm(op: ops.ChannelNorm, x: Tensor) -> Tensor:
    gamma, beta = _tensor(op.gamma).double(), _tensor(op.beta).double()
    normal = functional.layer_norm(x.double().movedim(1, -1), gamma.shape, gamma, beta, op.epsilon)
    return normal.movedim(-1, 1).float()


def _shuffle(op: ops.PixelShuffle, x: Tensor) -> Tensor:
    # PyTorch's own takes only images, and one factor. This moves one axis at a time, the last first.
    for dim, factor in enumerate(reversed(op.factors), 1):
        x = x.unflatten(1, (-1, factor)).movedim(2, -dim).flatten(-dim - 1, -dim)
    return x


def _unshuffle(op: ops.PixelUnshuffle, x: Tensor) -> Tensor:
    for dim, factor in enumerate(op.factors, 2):
        x = x.unflatten(dim, (-1, factor)).movedim(dim + 1, 2).flatten(1, 2)
    return x


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda at: torch.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: torch.floor(at + 0.5),
}


def _source_positions(rule: str, before: int, after: int, scale: float | None) -> Tensor:
    """Where each output pixel lies in the input, by ONNX's formulas."""
    at = torch.arange(after, dtype=torch.float64)
    if rule == "align_corners" or (rule == "pytorch_half_pixel" and after == 1):
        return at * (before - 1) / max(after - 1, 1)
    centre = 0.0 if rule == "asymmetric" else 0.5
    return ((at + centre) / scale if scale else (at + centre) * before / after) - centre


def _resized_positions(op: ops.Resize, axis: int, before: int, size: int | None = None) -> Tensor:
    after = size or math.floor(before * op.scale[axis])
    at = _source_positions(op.rule, before, after, None if size else op.scale[axis])
    return _ROUNDINGS[op.rounding](at) if op.mode == "nearest" else at


def _cubic_matrix(op: ops.CubicResize, at: Tensor, size: int) -> Tensor:
    """[input][output], for `grid_sample` has only one coefficient, and no cubic for volumes."""
    a, margin = op.coefficient, 0 if op.exclude_outside else 3
    sources = torch.arange(-margin, size + margin)
    d = (sources[:, None] - at).abs()
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * d**3 - 5 * a * d**2 + 8 * a * d - 4 * a
    weights = near.where(d <= 1, far) * (d < 2)
    matrix = weights.new_zeros(size, len(at)).index_add(0, sources.clamp(0, size - 1), weights)
    return matrix / matrix.sum(0).where(matrix.sum(0) != 0, 1)


def _resize(op: ops.Resize, x: Tensor, like: Tensor | None = None) -> Tensor:
    # `interpolate` knows only some of the rules. `grid_sample` takes any positions.
    size = op.size if like is None else like.shape[2:]
    axes = []
    for axis, before in enumerate(x.shape[2:]):
        after = size[axis] if size else math.floor(before * op.scale[axis])
        if isinstance(op, PlacedResize):
            whole = _resized_positions(op, axis, *(shape[2 + axis] for shape in op.whole))
            at = whole.narrow(0, op.output_origin[axis], after) - op.input_origin[axis]
        else:
            at = _resized_positions(op, axis, before, size[axis] if size else None)
        if isinstance(op, ops.CubicResize):
            x = (x.double().movedim(2 + axis, -1) @ _cubic_matrix(op, at, before)).movedim(-1, 2 + axis)
        axes.append((2 * at + 1) / before - 1)
    if isinstance(op, ops.CubicResize):
        return x.float()
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1).expand(len(x), *[-1] * (x.ndim - 1))
    mode = "nearest" if op.mode == "nearest" else "bilinear"
    return functional.grid_sample(x.double(), grid, mode, "border", align_corners=False).float()


def _pad_or_crop(x: Tensor, amounts: list[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    added = [max(amount, 0) for amount in amounts]
    if mode == "constant":
        x = functional.pad(x, added, value=value)
    elif mode == "edge":
        x = functional.pad(x, added, "replicate")
    else:  # PyTorch mirrors only once, and never repeats the border
        for dim, before, after in _ends(added):
            forward = torch.arange(x.shape[dim])
            cycle = torch.cat([forward, forward.flip(0)[1:-1] if mode == "reflect" else forward.flip(0)])
            x = x.index_select(dim, cycle[torch.arange(-before, len(forward) + after) % len(cycle)])
    return functional.pad(x, [min(amount, 0) for amount in amounts])


def _pad(op: ops.Pad, x: Tensor, like: Tensor | None = None) -> Tensor:
    pads = list(op.pads)
    if like is not None:
        totals = [wanted - size for wanted, size in zip(like.shape[2:], x.shape[2:], strict=True)]
        pads = [math.trunc(total / 2) for total in totals] + [
            total - math.trunc(total / 2) for total in totals
        ]
    return _pad_or_crop(x, _last_axis_first(pads), op.mode, op.value)


_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "relu": lambda x, a, b: functional.relu(x),
    "leaky_relu": lambda x, a, b: functional.leaky_relu(x, a),
    "clip": lambda x, a, b: torch.clamp(x, a, b),
    "elu": lambda x, a, b: b * functional.elu(x, a),
    "swish": lambda x, a, b: functional.silu(x),
    "gelu": lambda x, a, b: functional.gelu(x),
    "gelu_tanh": lambda x, a, b: functional.gelu(x, approximate="tanh"),
    "tanh": lambda x, a, b: torch.tanh(x),
    "sigmoid": lambda x, a, b: torch.sigmoid(x),
    "hard_sigmoid": lambda x, a, b: functional.hardtanh(a * x + b, 0.0, 1.0),
    "hard_swish": lambda x, a, b: x * functional.hardtanh(a * x + b, 0.0, 1.0),
    "softplus": lambda x, a, b: functional.softplus(x),
    "mish": lambda x, a, b: functional.mish(x),
    "sqrt": lambda x, a, b: torch.sqrt(x),
    "exp": lambda x, a, b: torch.exp(x),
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
    ops.PRelu: lambda op, x: functional.prelu(x, _tensor(op.slope)),
    ops.Softmax: lambda op, x: torch.softmax(x, 1),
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
    ops.Concat: lambda op, *inputs: torch.cat(inputs, 1),
    ops.Channels: lambda op, x: x[:, list(op.indices)],
    ops.Binary: lambda op, a, b: getattr(torch, op.kind)(a, b),
}
