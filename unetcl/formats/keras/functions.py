"""Operators and functions used as layers: `x * y`, `tf.concat`, `keras.ops.relu` and the like.

A rule takes the site and the function's own arguments, by the names that arguments.py gives them.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unetcl.formats.keras import activations, shaping
from unetcl.formats.keras.site import Site, Tensor, Unsupported, WrongAxes, as_image, per_channel, real, whole
from unetcl.graph import ops

_OLD_METHODS = {0: "bilinear", 1: "nearest", 2: "bicubic"}  # as TensorFlow 1 numbers them


class Length(NamedTuple):
    """An entry of tf.shape(tensor), which is known only when the model runs."""

    tensor: Tensor
    axis: str
    factor: int = 1


def _binary(kind: str, site: Site, x: Any, y: Any) -> Any:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return shaping.combine(site, kind, [x, y])
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        return _scaled_lengths(kind, x, y)
    image_first = isinstance(x, Tensor)
    x, value = (x, np.asarray(y, np.float64)) if image_first else (y, np.asarray(x, np.float64))
    if kind == "add":
        return site.affine(x, 1, value)
    if kind == "subtract":
        return site.affine(x, 1, -value) if image_first else site.affine(x, -1, value)
    if kind == "multiply" or (kind == "divide" and image_first):
        return site.affine(x, value if kind == "multiply" else 1 / value)
    filled = site.affine(x, 0, value)
    return shaping.combine(site, kind, [x, filled] if image_first else [filled, x])


def _scaled_lengths(kind: str, a: Any, b: Any) -> Any:
    lengths, factor = (b, a) if isinstance(a, int) else (a, b)
    if kind != "multiply" or not isinstance(factor, int):
        raise Unsupported("it computes with sizes")
    if isinstance(lengths, Length):
        return lengths._replace(factor=lengths.factor * factor)
    return [_scaled_lengths(kind, length, factor) for length in lengths]


def _resize(
    site: Site,
    x: Tensor,
    size: Any,
    method: Any = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    data_format: str = "NHWC",
    old: bool = False,
) -> Tensor:
    op = shaping.interpolation(_OLD_METHODS.get(method, method))
    if (old or "v1." in site.config.get("function", "")) and not half_pixel_centers:  # TensorFlow 1's
        if op.mode == "cubic":
            op = ops.CubicResize("cubic", coefficient=-0.75)
        op = (
            replace(op, rule="align_corners")
            if align_corners
            else replace(op, rule="asymmetric", rounding="floor")
        )
    x, (height, width) = as_image(x, data_format), size
    if not isinstance(height, Length):
        return shaping.resize_to(site, x, op, (whole(height, 1), whole(width, 1)))
    if isinstance(width, Length) and (height.axis, width.axis, height.tensor) == ("h", "w", width.tensor):
        if (height.factor, width.factor) == (1, 1):
            return site.add(op, x, height.tensor)
        if height.tensor == x:
            return shaping.enlarge(site, x, op, (whole(height.factor, 1), whole(width.factor, 1)))
    raise Unsupported("its size is neither a tensor's nor a multiple of its input's")


def _reduce(kind: Any, site: Site, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    indices = [] if axis is None else axis if isinstance(axis, list) else [axis]
    reduced = {x.axis(index) for index in indices}
    axes = x.axes if keepdims else tuple(name for name in x.axes if name not in reduced)
    if reduced == set(x.spatial):
        return site.add(ops.GlobalPool(kind), x, axes=axes)
    if reduced != {"c"}:
        raise WrongAxes(f"it reduces axis {axis}")
    if kind != "max":
        x = site.mix(x, np.full((1, x.channels), 1 if kind == "sum" else 1 / x.channels))
    while (count := x.channels) > 1:  # the larger of two halves, which overlap if the count is odd
        halves = range((count + 1) // 2), range(count // 2, count)
        x = shaping.combine(site, "maximum", [site.add(ops.Channels(tuple(half)), x) for half in halves])
    return replace(x, axes=axes)


def _pad(
    site: Site, x: Tensor, *args: Any, paddings: Any = None, constant_values: Any = 0, mode: Any = "constant"
) -> Tensor:
    positional = iter(args)  # Keras 3 names the paddings, and may still give the value by position
    paddings, constant_values = paddings or next(positional, None), next(positional, constant_values)
    ends, mode = dict(zip(("n", *x.axes), paddings, strict=True)), mode.lower()
    if x.axes not in (x.first, x.last) or any([*ends["n"], *ends["c"]]):
        raise WrongAxes("it pads the batch, the channels or a flattened image")
    if mode not in ("constant", "reflect", "symmetric"):
        raise Unsupported(f"its mode is {mode!r}")
    before, after = zip(*(ends[axis] for axis in x.spatial), strict=True)
    return site.add(ops.Pad(tuple(map(whole, before + after)), mode, real(constant_values)), x)


def _get_item(site: Site, x: Any, key: Any) -> Any:
    return (
        shaping.subscript(site, x, key if isinstance(key, list) else [key])
        if isinstance(x, Tensor)
        else x[key]
    )


def _strided_slice(
    site: Site,
    x: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    def part(index: int) -> Any:
        bit = 1 << index
        if (ellipsis_mask | new_axis_mask | shrink_axis_mask) & bit:
            return ... if ellipsis_mask & bit else None if new_axis_mask & bit else begin[index]
        step = strides[index] if strides and strides[index] != 1 else None
        return slice(None if begin_mask & bit else begin[index], None if end_mask & bit else end[index], step)

    parts = [part(index) for index in range(len(begin))]
    return _get_item(site, x, parts if isinstance(x, Tensor) else parts[0])


def _split(
    site: Site, x: Tensor, indices_or_sections: Any = None, axis: int = 0, num_or_size_splits: Any = None
) -> list[Tensor]:
    if x.axis(axis) != "c":
        raise WrongAxes(f"it splits axis {axis}, which is not that of the channels")
    parts = num_or_size_splits
    if isinstance(parts, list):  # TensorFlow gives lengths, and Keras 3 the places between them
        parts = np.cumsum([x.channels - sum(parts) - 1 if n == -1 else n for n in parts])[:-1].tolist()
    parts = parts or indices_or_sections
    pieces = np.split(np.arange(x.channels), parts if isinstance(parts, list) else whole(parts, 1))
    return [site.add(ops.Channels(tuple(piece.tolist())), x) for piece in pieces]


def _depth_to_space(site: Site, x: Tensor, block_size: int, data_format: str = "NHWC") -> Tensor:
    """TensorFlow counts through the channels first, and then through the block."""
    x, block = as_image(x, data_format), whole(block_size, 1)
    order = np.arange(x.channels).reshape(block * block, -1).T
    return site.add(
        ops.PixelShuffle((block, block)), site.add(ops.Channels(tuple(order.ravel().tolist())), x)
    )


def _space_to_depth(site: Site, x: Tensor, block_size: int, data_format: str = "NHWC") -> Tensor:
    block = whole(block_size, 1)
    x = site.add(ops.PixelUnshuffle((block, block)), as_image(x, data_format))
    return site.add(
        ops.Channels(tuple(np.arange(x.channels).reshape(-1, block * block).T.ravel().tolist())), x
    )


def _expand_dims(site: Site, x: Tensor, axis: int) -> Tensor:
    if x.axes != x.spatial or axis not in (1, 1 + x.rank, -1):
        raise WrongAxes("it adds an axis other than that of the channels")
    return replace(x, axes=x.first if axis == 1 else x.last)


def _stack(site: Site, xs: list[Tensor], axis: int = 0) -> Tensor:
    return shaping.concatenate(site, [_expand_dims(site, x, axis) for x in xs], axis)


def _squeeze(site: Site, x: Tensor, axis: Any) -> Tensor:
    dropped = {x.axis(index) for index in (axis if isinstance(axis, list) else [axis])}
    if dropped not in ({"c"}, set(x.spatial)):
        raise WrongAxes(f"it drops axis {axis}")
    return replace(x, axes=tuple(name for name in x.axes if name not in dropped))


def _reshape(site: Site, x: Tensor, shape: Any) -> Tensor:
    batch, *target = shape
    if not all(isinstance(length, int) for length in target):
        raise Unsupported("its shape is computed")
    if isinstance(batch, Length) and (batch.axis, batch.factor) != ("n", 1):
        raise Unsupported("it reshapes the batch")
    return shaping.reshape(site, x, target)


def _cast(site: Site, x: Any, dtype: Any = "float32") -> Any:
    if isinstance(x, Tensor) and not re.search("float|half|double", str(dtype).lower()):
        raise Unsupported(f"it casts to {dtype}")
    return x


def _clip(site: Site, x: Tensor, low: Any, high: Any) -> Tensor:
    return site.add(ops.Activation("clip", real(low), real(high)), x)


def _relu(
    site: Site, x: Tensor, negative_slope: Any = 0, max_value: Any = None, threshold: Any = 0
) -> Tensor:
    settings = {"negative_slope": negative_slope, "max_value": max_value, "threshold": threshold}
    return activations.LAYERS["ReLU"](site, x, settings)


def _swish(site: Site, x: Tensor, beta: Any = 1) -> Tensor:
    if beta != 1:
        raise Unsupported(f"its beta is {beta}")
    return activations.activate(site, x, "swish")


def _softmax(site: Site, x: Tensor, axis: Any = None) -> Tensor:
    """With no axis, TensorFlow takes the last and Keras 3 all of them."""
    return activations.softmax(site, x, site.config.get("axis", -1) if axis is None else axis)


def _power(site: Site, x: Tensor, y: Any) -> Tensor:
    if not isinstance(x, Tensor) or y not in (2, 0.5):
        raise Unsupported("it is neither a square nor a square root")
    return shaping.combine(site, "multiply", [x, x]) if y == 2 else site.add(ops.Activation("sqrt"), x)


def _bias_add(site: Site, x: Tensor, y: Any, data_format: str = "NHWC") -> Tensor:
    if x.axis(1 if data_format.startswith("NC") else -1) != "c":
        raise WrongAxes("its bias is not along the channels")
    return site.add(ops.Affine(per_channel(1, x), np.asarray(y, np.float32).reshape(x.channels)), x)


def _named(name: str, site: Site, x: Tensor) -> Tensor:
    return activations.activate(site, x, name)


_BINARY = {
    "add": "add addv2",
    "subtract": "subtract sub",
    "multiply": "multiply mul",
    "divide": "divide truediv truedivide realdiv",
    "maximum": "maximum",
    "minimum": "minimum",
}
_RULES: dict[str, Callable[..., Any]] = {
    **{names: partial(_binary, kind) for kind, names in _BINARY.items()},
    **{name.replace("_", ""): partial(_named, name) for name in activations.NAMED},
    "relu": _relu,
    "leakyrelu": lambda site, x, negative_slope=0.2: site.add(
        ops.Activation("leaky_relu", real(negative_slope)), x
    ),
    "elu": lambda site, x, alpha=1: site.add(ops.Activation("elu", real(alpha), 1.0), x),
    "gelu": lambda site, x, approximate=False: site.add(
        ops.Activation("gelu_tanh" if approximate else "gelu"), x
    ),
    "swish": _swish,
    "silu": _swish,
    "softmax": _softmax,
    "identity stopgradient ensureshape": lambda site, x, shape=None: x,
    "concat concatv2 concatenate": lambda site, xs, axis=0: shaping.concatenate(site, xs, axis),
    "addn": lambda site, xs: shaping.combine(site, "add", xs),
    "negative neg": lambda site, x: site.affine(x, -1),
    "abs absolute": lambda site, x: site.add(ops.Activation("leaky_relu", -1.0), x),
    "exp": partial(_named, "exponential"),
    "pow power": _power,
    "square": lambda site, x: _power(site, x, 2),
    "sqrt": lambda site, x: _power(site, x, 0.5),
    "shape": lambda site, x: [Length(x, axis) for axis in ("n", *x.axes)],
    "mean reducemean": partial(_reduce, "average"),
    "max amax reducemax": partial(_reduce, "max"),
    "sum reducesum": partial(_reduce, "sum"),
    "resize resizeimages": _resize,
    "resizebicubic": partial(_resize, method="bicubic", old=True),
    "resizebilinear": partial(_resize, method="bilinear", old=True),
    "resizenearestneighbor": partial(_resize, method="nearest", old=True),
    "clip clipbyvalue": _clip,
    "biasadd": _bias_add,
    "cast converttotensor": _cast,
    "pad padv2 mirrorpad": _pad,
    "getitem": _get_item,
    "stridedslice": _strided_slice,
    "split": _split,
    "depthtospace": _depth_to_space,
    "spacetodepth": _space_to_depth,
    "expanddims": _expand_dims,
    "squeeze": _squeeze,
    "stack": _stack,
    "reshape": _reshape,
    "transpose": lambda site, x, perm: shaping.permute(x, perm[1:]),
}
FUNCTIONS = {f"op:{name}": rule for names, rule in _RULES.items() for name in names.split()}
