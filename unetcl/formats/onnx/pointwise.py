"""Activations and arithmetic.

Exporters spell out GELU, swish and their like in many ways, so these are known by their values, not by
their spelling. A tensor's `curves` say, for each earlier tensor of which it is a pointwise function, what
that function gives on GRID.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import numpy as np

from unetcl.backends.numpy import evaluate
from unetcl.formats.onnx.sizes import settle
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Curve, Image, Tensor, Unsupported, shortest
from unetcl.graph import ops
from unetcl.graph.shape import Array

GRID = np.concatenate([np.linspace(-8, 8, 161), np.geomspace(9, 1e9, 20), -np.geomspace(9, 1e9, 20)])
LONGEST_SPELLING = 12
LARGEST = float(np.finfo(np.float32).max)
HARD_SWISH = ops.Activation("hard_swish", 1 / 6, 0.5)

_BINARY: dict[str, Any] = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
}
# These have no op, and are read only as parts of an activation.
_PARTS: dict[str, Callable[..., Array]] = {
    "Erf": np.vectorize(math.erf),
    "Erfc": np.vectorize(math.erfc),
    "Exp": np.exp,
    "Log": np.log,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
}


def _clip(low: float, high: float) -> ops.Activation:
    if low > high:
        raise Unsupported(f"its lower bound {low} is above its upper bound {high}")
    if low == 0 and high >= shortest(LARGEST):
        return ops.Activation("relu")
    return ops.Activation("clip", max(low, -LARGEST), min(high, LARGEST))


def _bound(call: Call, index: int, attribute: str, default: float) -> float:
    value = call.known(index, attribute)
    return default if value is None else shortest(value)


_ACTIVATIONS: dict[str, Callable[[Call], ops.Activation]] = {
    "Abs": lambda call: ops.Activation("leaky_relu", -1.0),
    "Clip": lambda call: _clip(_bound(call, 1, "min", -math.inf), _bound(call, 2, "max", math.inf)),
    "Elu": lambda call: ops.Activation("elu", call.number("alpha", 1), 1.0),
    "Gelu": lambda call: ops.Activation("gelu_tanh" if call.get("approximate") == "tanh" else "gelu"),
    "HardSigmoid": lambda call: ops.Activation(
        "hard_sigmoid", call.number("alpha", 0.2), call.number("beta", 0.5)
    ),
    "HardSwish": lambda call: HARD_SWISH,
    "LeakyRelu": lambda call: ops.Activation("leaky_relu", call.number("alpha", 0.01)),
    "Mish": lambda call: ops.Activation("mish"),
    "Relu": lambda call: ops.Activation("relu"),
    "Selu": lambda call: ops.Activation(
        "elu", call.number("alpha", 1.6732632), call.number("gamma", 1.050701)
    ),
    "Sigmoid": lambda call: ops.Activation("sigmoid"),
    "Softplus": lambda call: ops.Activation("softplus"),
    "Swish": lambda call: ops.Activation("swish"),
    "Tanh": lambda call: ops.Activation("tanh"),
}


@cache
def _known_curves() -> list[tuple[ops.Activation, Array]]:
    kinds: list[ops.ActivationKind] = ["swish", "gelu", "gelu_tanh", "mish"]
    return [(op, evaluate(op, GRID)) for op in [*map(ops.Activation, kinds), HARD_SWISH]]


def _recognise(curve: Array) -> ops.Activation | None:
    """The closest activation, if it is as close as constants rounded to fp16 allow."""
    errors = {op: np.max(abs(curve - values) / np.maximum(abs(GRID), 1)) for op, values in _known_curves()}
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < 5e-5 else None


def _base(value: Any) -> Any:
    return value.source if isinstance(value, Curve) else value


def _curves(trace: Trace, function: Callable[..., Array], operands: list[Any]) -> dict[str, Array]:
    """The result's curves: none, unless the operands are scalars and functions of one tensor."""
    images = [x for x in operands if isinstance(x, Tensor | Curve)]
    scalars = [x for x in operands if isinstance(x, np.ndarray) and x.size == 1]
    if not images or len(images) + len(scalars) < len(operands):
        return {}
    first = _base(images[0])
    if any(x.ndim > first.rank for x in scalars) or not all(
        trace.order(_base(x)) == trace.order(first) and all(x.dims[p] == first.dims[p] for p in trace.probes)
        for x in images
    ):
        return {}
    known = {id(x): x.curves if isinstance(x, Curve) else {**x.curves, x.node: GRID} for x in images}
    roots = [root for root in known[id(images[0])] if all(root in curves for curves in known.values())]
    return {
        root: function(*(known[id(x)][root] if id(x) in known else float(x.item()) for x in operands))
        for root in roots[-LONGEST_SPELLING:]
    }


def _pointwise(
    trace: Trace, call: Call, function: Callable[..., Array], operands: list[Any], plain: Callable[[], Tensor]
) -> Image:
    """The activation that this node completes, or else what `plain` makes of it."""
    curves = _curves(trace, function, operands)
    x = _base(next(operand for operand in operands if isinstance(operand, Image)))
    for root, curve in curves.items():
        if op := _recognise(curve):
            return Tensor(x.dims, trace.add(call, op, root), x.order)
    try:
        return replace(plain(), curves=curves)
    except Unsupported as problem:
        if not curves:
            raise
        return Curve(x.dims, x, Unsupported(problem.reason, problem.label or call.label), curves)


def _apply(trace: Trace, call: Call, op: ops.Op, x: Tensor) -> Tensor:
    return Tensor(x.dims, trace.add(call, op, x.node), x.order)


def _activation(trace: Trace, call: Call) -> Image:
    op = _ACTIVATIONS[call.op](call)
    return _pointwise(
        trace,
        call,
        lambda x: evaluate(op, x),
        call.inputs[:1],
        lambda: _apply(trace, call, op, call.tensor()),
    )


def _part(trace: Trace, call: Call) -> Image:
    def plain() -> Tensor:
        if call.op == "Pow" and np.array_equal(call.known(1), 2):
            return _combine(trace, call, "multiply", call.tensor(), call.tensor())
        raise Unsupported("it is supported only as a part of GELU, swish or mish")

    if len(call.inputs) != 1 + (call.op == "Pow"):
        raise TypeError(f"it has {len(call.inputs)} inputs")
    return _pointwise(trace, call, _PARTS[call.op], call.inputs, plain)


def _negate(trace: Trace, call: Call) -> Image:
    return _arithmetic(trace, replace(call, op="Mul", inputs=[call.inputs[0], np.array(-1.0)]))


def _arithmetic(trace: Trace, call: Call) -> Image:
    kind = _BINARY[call.op]
    if len(call.inputs) != 2 and call.op not in ("Sum", "Max", "Min"):
        raise TypeError(f"it has {len(call.inputs)} inputs")

    def plain() -> Tensor:
        settled = settle(trace, call)
        operands = [
            settled.tensor(i) if isinstance(x, Image) else call.floats(i) for i, x in enumerate(call.inputs)
        ]
        if len(operands) > 2:
            operands.sort(key=lambda x: not isinstance(x, Tensor))
        result: Any = operands[0]
        for operand in operands[1:]:
            result = _combine(trace, replace(call, name=trace.free_name(call.name)), kind, result, operand)
        return result

    return _pointwise(trace, call, lambda *inputs: reduce(getattr(np, kind), inputs), call.inputs, plain)


def _combine(trace: Trace, call: Call, kind: Any, a: Any, b: Any) -> Tensor:
    if not isinstance(a, Tensor):
        return _with_constant(trace, call, kind, b, a, constant_first=True)
    if not isinstance(b, Tensor):
        return _with_constant(trace, call, kind, a, b, constant_first=False)
    if all(a.dims[probe] == b.dims[probe] for probe in trace.probes):  # the op broadcasts for itself
        a, b = (a.compact, b) if a.compact else (a, b.compact or b)
    rank = max(a.rank, b.rank)
    pairs = list(zip(*([""] * (rank - x.rank) + trace.axes(x) for x in (a, b)), strict=True))
    axes = [first or second for first, second in pairs]
    letters = "".join(axes)
    if len(set(letters)) < len(letters) or any(all(pair) and pair[0] != pair[1] for pair in pairs):
        raise Unsupported("its inputs have their channels, rows and columns on different axes")
    return trace.view(trace.add(call, ops.Binary(kind), a.node, b.node), axes)


def _per_channel(trace: Trace, call: Call, x: Tensor, constant: Array) -> tuple[Tensor, Array]:
    """x, broadcast against the constant, and the constant's value for each of its channels."""
    constant = constant.reshape((1,) * (x.rank - constant.ndim) + constant.shape)
    dims = {probe: (1,) * (constant.ndim - x.rank) + x.dims[probe] for probe in trace.probes}
    x = Tensor(dims, x.node, x.order)
    if constant.size == 1:
        return x, np.full(trace.channels(x), constant.item())
    axes = trace.axes(x)
    for axis, letters in enumerate(axes):  # a constant may have been expanded to the image's size
        length = constant.shape[axis]
        if letters not in ("", "c") and trace.fixed and length == dims[trace.probes[0]][axis]:
            first = constant.take([0], axis)
            constant = first if (constant == first).all() else constant
    long = [axis for axis, length in enumerate(constant.shape) if length > 1]
    if len(long) > 1 or (long and axes[long[0]] not in ("", "c")):
        raise Unsupported(f"its constant of shape {constant.shape} varies over more than the channels")
    if long:
        axes = trace.channel_axes(x, long[0])
        if trace.channels(x) == 1:
            x = trace.view(trace.add(call, ops.Channels((0,) * constant.size), x.node, part=True), axes)
        if constant.size != trace.channels(x):
            raise Unsupported(f"it has {constant.size} values for {trace.channels(x)} channels")
    return x, np.broadcast_to(constant.ravel(), trace.channels(x))


def _with_constant(
    trace: Trace, call: Call, kind: str, x: Tensor, constant: Array, constant_first: bool
) -> Tensor:
    x, values = _per_channel(trace, call, x, constant)
    values = values.astype(np.float64)
    if kind in ("maximum", "minimum"):
        if (values != values[0]).any():
            raise Unsupported("its bound differs between channels")
        bounds = (shortest(values[0]), math.inf) if kind == "maximum" else (-math.inf, shortest(values[0]))
        return _apply(trace, call, _clip(*bounds), x)
    if kind == "divide" and constant_first:
        raise Unsupported("it divides a constant by the image")
    one, sign = np.ones_like(values), -1 if constant_first else 1
    scale, shift = {
        "add": (one, values),
        "subtract": (sign * one, -sign * values),
        "multiply": (values, np.zeros_like(values)),
        "divide": (1 / values, np.zeros_like(values)),
    }[kind]
    before = trace.nodes[x.node]
    if isinstance(norm := before.op, ops.GroupNorm):  # its weights follow it as a Mul and an Add
        gamma, beta = (norm.gamma * scale).astype(np.float32), (norm.beta * scale + shift).astype(np.float32)
        return _apply(trace, call, replace(norm, gamma=gamma, beta=beta), replace(x, node=before.inputs[0]))
    return _apply(trace, call, ops.Affine(scale.astype(np.float32), shift.astype(np.float32)), x)


def _prelu(trace: Trace, call: Call) -> Tensor:
    x, slope = _per_channel(trace, call, call.tensor(), call.floats(1))
    if (slope == slope[0]).all():
        return _apply(trace, call, ops.Activation("leaky_relu", shortest(slope[0])), x)
    return _apply(trace, call, ops.PRelu(slope.astype(np.float32)), x)


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(_BINARY, _arithmetic),
    **dict.fromkeys(_PARTS, _part),
    "Neg": _negate,
    "PRelu": _prelu,
}
