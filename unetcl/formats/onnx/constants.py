"""Computes the nodes that do not depend on the pixels: arithmetic on shapes, and on weights."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from unetcl.formats.onnx.values import Call, Unsupported
from unetcl.graph.shape import Array

MAX_VALUES = 1 << 25


def bounded(shape: Sequence[int]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_VALUES:
        raise Unsupported(f"it would make a constant of shape {list(shape)}, far beyond the file's size")
    return tuple(shape)


def hollow(dims: Sequence[int]) -> Array:
    """An array of this shape that takes no memory, for the rules that only move values about."""
    return np.empty(dims, np.dtype([]))


def _constant(call: Call) -> Array:
    ((kind, value),) = call.attributes.items()
    return np.asarray(value, {"value_i": np.int64, "value_f": np.float32}.get(kind[:7]))


def _reshape(call: Call) -> Array:
    x, keep_zeros = call.inputs[0], call.get("allowzero")
    return x.reshape([n if n or keep_zeros else x.shape[i] for i, n in enumerate(call.integers(1, "shape"))])


def _flatten(call: Call) -> Array:
    x = call.inputs[0]
    return x.reshape(math.prod(x.shape[: call.get("axis", 1)]), -1)


def slices(call: Call, rank: int, probe: Any = None) -> list[slice]:
    """What a Slice node takes on each axis."""
    starts, ends = call.integers(1, "starts", probe), call.integers(2, "ends", probe)
    axes, steps = call.integers(3, "axes") or range(len(starts)), call.integers(4) or [1] * len(starts)
    taken = [slice(None)] * rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        taken[axis] = slice(start, end, step)
    return taken


def split_points(call: Call, length: int, probe: Any = None) -> list[int]:
    """Where a Split node cuts an axis of this length."""
    sizes = call.integers(1, "split", probe)
    if sizes and (sum(sizes) != length or len(sizes) != call.outputs or min(sizes) < 0):
        raise ValueError(f"parts of {sizes} do not make {length}")
    return np.cumsum(sizes or [-(-length // call.outputs)] * call.outputs)[:-1].tolist()


def _split(call: Call) -> list[Array]:
    x, axis = call.inputs[0], call.get("axis", 0)
    return np.split(x, split_points(call, x.shape[axis]), axis)


def _concat(call: Call) -> Array:
    bounded([sum(x.size for x in call.inputs)])
    return np.concatenate(call.inputs, call.attributes["axis"])


def _gather(call: Call) -> Array:
    (x, indices), axis = call.inputs, call.get("axis", 0)
    bounded([x.size // max(x.shape[axis], 1), indices.size])
    return x.take(indices, axis)


def _gather_nd(call: Call) -> Array:
    x, indices = call.inputs
    bounded([*indices.shape[:-1], *x.shape[indices.shape[-1] :]])
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _cast(x: Array, dtype: Any) -> Array:
    cast = x.astype(dtype, copy=False)
    return cast.astype(np.float32) if cast.dtype.name in ("float16", "bfloat16") else cast


def _expand(call: Call) -> Array:
    x = call.inputs[0]
    return np.broadcast_to(x, bounded(np.broadcast_shapes(x.shape, tuple(call.integers(1)))))


def _tile(call: Call) -> Array:
    bounded([call.inputs[0].size or 1, *(n or 1 for n in call.integers(1))])
    return np.tile(call.inputs[0], call.integers(1))


def _range(call: Call) -> Array:
    start, limit, step = (x.item() for x in call.inputs)
    bounded([int((limit - start) / step)])
    return np.arange(start, limit, step).astype(call.inputs[0].dtype)


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _elementwise(function: Callable[..., Any]) -> Callable[[Call], Array]:
    def rule(call: Call) -> Array:
        bounded(np.broadcast_shapes(*(x.shape for x in call.inputs)))
        if isinstance(function, np.ufunc) and len(call.inputs) != function.nin:  # the next would be `out`
            raise TypeError(f"it takes {function.nin} inputs")
        return function(*call.inputs)

    return rule


def _reduction(function: Callable[..., Any]) -> Callable[[Call], Array]:
    def rule(call: Call) -> Array:
        axes = tuple(call.integers(1, "axes")) or (() if call.get("noop_with_empty_axes") else None)
        x = call.inputs[0]
        return np.asarray(function(x, axis=axes, keepdims=bool(call.get("keepdims", 1))), x.dtype)

    return rule


def _batch_norm(call: Call) -> Array:
    """Weight standardisation is a batch norm of the weights, in training mode."""
    x = call.inputs[0]
    gamma, beta, mean, variance = (
        values.reshape(x.shape[1], *[1] * (x.ndim - 2)) for values in call.inputs[1:]
    )
    if call.is_training:
        others = (0, *range(2, x.ndim))
        mean, variance = x.mean(others, keepdims=True), x.var(others, keepdims=True)
    return (x - mean) / np.sqrt(variance + np.float32(call.get("epsilon", 1e-5))) * gamma + beta


def _clip(call: Call) -> Array:
    low, high = (None if x is None else x.item() for x in (call.known(1, "min"), call.known(2, "max")))
    return call.inputs[0] if low is None and high is None else call.inputs[0].clip(low, high)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *inputs: reduce(np.maximum, inputs),
    "Min": lambda *inputs: reduce(np.minimum, inputs),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}

RULES: dict[str, Callable[[Call], Any]] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "BatchNormalization": _batch_norm,
    "Cast": lambda call: _cast(call.inputs[0], helper.tensor_dtype_to_np_dtype(call.get("to"))),
    "CastLike": lambda call: _cast(call.inputs[0], call.inputs[1].dtype),
    "Clip": _clip,
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": lambda call: np.broadcast_to(
        np.reshape(call.get("value", np.float32(0)), ()), call.integers(0)
    ),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Identity": lambda call: call.inputs[0],
    "Mod": lambda call: _elementwise(np.fmod if call.get("fmod") else np.mod)(call),
    "Range": _range,
    "ReduceL2": _reduction(lambda x, **options: np.sqrt(np.sum(x * x, **options))),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
    "Shape": lambda call: np.array(call.inputs[0].shape[call.get("start") : call.get("end")], np.int64),
    "Size": lambda call: np.int64(call.inputs[0].size),
    "Slice": lambda call: call.inputs[0][tuple(slices(call, call.inputs[0].ndim))],
    "Split": _split,
    "Squeeze": lambda call: call.inputs[0].squeeze(tuple(call.integers(1, "axes")) or None),
    "Tile": _tile,
    "Transpose": lambda call: call.inputs[0].transpose(call.get("perm")),
    "Unsqueeze": lambda call: np.expand_dims(call.inputs[0], call.integers(1, "axes")),
}
