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
from unetcl.formats.onnx.arithmetic import apply, clip, combine, per_channel
from unetcl.formats.onnx.reductions import mean_of_sum
from unetcl.formats.onnx.sizes import settle
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Curve, Image, Tensor, Unsupported, Varying, shortest
from unetcl.graph import ops
from unetcl.graph.shape import Array

GRID = np.concatenate([np.linspace(-8, 8, 161), np.geomspace(9, 1e9, 20), -np.geomspace(9, 1e9, 20)])
LONGEST_SPELLING = 12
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
# These have no op. They may be parts of an activation.
_PARTS: dict[str, Callable[..., Array]] = {
    "Erf": np.vectorize(math.erf),
    "Erfc": np.vectorize(math.erfc),
    "Log": np.log,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
}


def _bound(call: Call, index: int, attribute: str, default: float) -> float:
    value = call.known(index, attribute)
    return default if value is None else shortest(value)


_ACTIVATIONS: dict[str, Callable[[Call], ops.Activation]] = {
    "Abs": lambda call: ops.Activation("leaky_relu", -1.0),
    "Celu": lambda call: ops.Activation("elu", 1.0, 1.0),
    "Clip": lambda call: clip(_bound(call, 1, "min", -math.inf), _bound(call, 2, "max", math.inf)),
    "Elu": lambda call: ops.Activation("elu", call.number("alpha", 1), 1.0),
    "Exp": lambda call: ops.Activation("exp"),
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
    "Sqrt": lambda call: ops.Activation("sqrt"),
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


def _activation(trace: Trace, call: Call) -> Image:
    op = _ACTIVATIONS[call.op](call)
    return _pointwise(
        trace,
        call,
        lambda x: evaluate(op, x),
        call.inputs[:1],
        lambda: apply(trace, call, op, call.tensor()),
    )


def _power(trace: Trace, call: Call, x: Tensor, power: float) -> Tensor:
    if power < 0:
        return combine(trace, call, "divide", np.array(1.0), _power(trace, call.as_step(), x, -power))
    if power in (2, 3):
        return combine(trace, call, "multiply", _power(trace, call.as_step(), x, power - 1), x)
    if power not in (0.5, 1):
        raise Unsupported(f"its power is {power}, but must be ±0.5, ±1, ±2 or ±3")
    return x if power == 1 else apply(trace, call, ops.Activation("sqrt"), x)


def _part(trace: Trace, call: Call) -> Image:
    def plain() -> Tensor:
        if call.op not in ("Pow", "Reciprocal"):
            raise Unsupported("it is supported only as a part of GELU, swish or mish")
        power = np.array(-1) if call.op == "Reciprocal" else call.floats(1)
        if power.size > 1 or power.ndim > call.tensor().rank:
            raise Unsupported("its power is not one number")
        return _power(trace, call, call.tensor(), power.item())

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
        if call.op == "Div" and isinstance(call.inputs[1], Varying):
            return mean_of_sum(trace, call, call.tensor(), call.inputs[1])
        settled = settle(trace, call)
        operands = [
            settled.tensor(i) if isinstance(x, Image) else call.floats(i) for i, x in enumerate(call.inputs)
        ]
        if len(operands) > 2:
            operands.sort(key=lambda x: not isinstance(x, Tensor))
        result: Any = operands[0]
        for operand in operands[1:]:
            result = combine(trace, replace(call, name=trace.free_name(call.name)), kind, result, operand)
        return result

    return _pointwise(trace, call, lambda *inputs: reduce(getattr(np, kind), inputs), call.inputs, plain)


def _prelu(trace: Trace, call: Call) -> Tensor:
    x, slope = per_channel(trace, call, call.tensor(), call.floats(1))
    if (slope == slope[0]).all():
        return apply(trace, call, ops.Activation("leaky_relu", shortest(slope[0])), x)
    return apply(trace, call, ops.PRelu(slope.astype(np.float32)), x)


def _where(trace: Trace, call: Call) -> Tensor:
    """TensorFlow guards a division against a count of zero, which is known beforehand."""
    chosen = call.known(0)
    x = call.tensor(1 if chosen.all() else 2)
    others = [chosen.shape, call.known(2 if chosen.all() else 1).shape]
    if chosen.all() != chosen.any() or not trace.always(
        lambda p: np.broadcast_shapes(*others, x.dims[p]) == x.dims[p]
    ):
        raise Unsupported("it chooses value by value")
    return x


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(_BINARY, _arithmetic),
    **dict.fromkeys(_PARTS, _part),
    "Neg": _negate,
    "PRelu": _prelu,
    "Where": _where,
}
