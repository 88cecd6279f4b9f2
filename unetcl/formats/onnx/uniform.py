"""Constants of one value that are as large as an image, such as the mask of ones in Keras 2's group norm.

They stay views of that value, so that they take no memory at any probe.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.formats.onnx import constants
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Image, Varying
from unetcl.graph.shape import Array


def is_uniform(x: Any) -> bool:
    """Whether an array is one value in memory."""
    return (
        isinstance(x, np.ndarray)
        and x.size > 0
        and not any(stride for stride, length in zip(x.strides, x.shape, strict=True) if length > 1)
    )


def _at_each_probe(x: Any) -> list[Any]:
    return list(x.at.values()) if isinstance(x, Varying) else [x]


def _one_value(x: Any) -> Any:
    """Any value as it is, but as one number if it is that everywhere and at every probe."""
    arrays = _at_each_probe(x)
    if all(map(is_uniform, arrays)) and len({array.flat[0] for array in arrays}) == 1:
        return np.array(arrays[0].flat[0])
    return x


def are_equal(a: Array, b: Array) -> bool:
    if is_uniform(a) and is_uniform(b):
        return a.shape == b.shape and a.flat[0] == b.flat[0]
    return np.array_equal(a, b)


def as_numbers(trace: Trace, call: Call) -> Call:
    """The call with one number for each such constant, where that means the same."""
    image = next(x for x in call.inputs if isinstance(x, Image))

    def stays_within(x: Any) -> bool:
        arrays = x.at if isinstance(x, Varying) else dict.fromkeys(trace.probes, x)
        return trace.always(
            lambda p: (
                is_uniform(arrays[p])
                and arrays[p].ndim <= image.rank
                and all(
                    n in (1, own) for n, own in zip(arrays[p].shape[::-1], image.dims[p][::-1], strict=False)
                )
            )
        )

    if call.op == "BatchNormalization" and isinstance(call.inputs[3], Image) and not call.is_training:
        return replace(call, inputs=list(map(_one_value, call.inputs)))
    if call.op in ("Add", "Sub", "Mul", "Div"):
        return replace(call, inputs=[_one_value(x) if stays_within(x) else x for x in call.inputs])
    return call


def bound(values: list[Any]) -> None:
    """Refuses the views that would fill memory if they were written out."""
    for x in values:
        for array in filter(is_uniform, _at_each_probe(x)):
            constants.bounded(array.shape)


def fold(call: Call) -> Array | None:
    """A node's result as such a view, if its inputs make it one."""
    if not call.inputs or not is_uniform(x := call.inputs[0]):
        return None
    if call.op == "Expand":
        return np.broadcast_to(x.flat[0], np.broadcast_shapes(x.shape, tuple(call.integers(1))))
    if call.op in ("Reshape", "Transpose"):
        moved = constants.RULES[call.op](replace(call, inputs=[constants.hollow(x.shape), *call.inputs[1:]]))
        return np.broadcast_to(x.flat[0], moved.shape)
    if call.op == "ReduceSum" and call.get("keepdims", 1) and (axes := call.integers(1, "axes")):
        summed = {range(x.ndim)[axis] for axis in axes}
        shape = [1 if axis in summed else length for axis, length in enumerate(x.shape)]
        return np.broadcast_to(np.array(x.flat[0] * (x.size // math.prod(shape)), x.dtype), shape)
    if call.op in ("Add", "Cast", "Mul") and all(map(is_uniform, call.inputs)):
        value = constants.RULES[call.op](replace(call, inputs=list(map(_one_value, call.inputs))))
        return np.broadcast_to(value, np.broadcast_shapes(*(x.shape for x in call.inputs)))
    return None
