"""Operators and functions used as layers: `x * y`, `tf.concat`, `keras.ops.relu` and the like.

A rule takes the site and the function's own arguments, by their names in TensorFlow or Keras 3.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unetcl.formats.keras import activations, shaping
from unetcl.formats.keras.site import (
    FIRST,
    LAST,
    Site,
    Tensor,
    Unsupported,
    WrongAxes,
    as_image,
    per_channel,
    real,
    whole,
)
from unetcl.graph import ops


class Length(NamedTuple):
    """An entry of tf.shape(tensor), which is known only when the model runs."""

    tensor: Tensor
    axis: str
    factor: int = 1


def _binary(kind: str, site: Site, *args: Any, **kwargs: Any) -> Any:
    a, b = [*args, *(kwargs[key] for key in ("x", "x1", "y", "x2", "bias") if key in kwargs)]
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return shaping.combine(site, kind, [a, b])
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return _scaled_lengths(kind, a, b)
    x, number = (a, b) if isinstance(a, Tensor) else (b, a)
    value = np.asarray(number, np.float64)
    if kind == "add":
        return site.affine(x, 1, value)
    if kind == "subtract":
        return site.affine(x, 1, -value) if x is a else site.affine(x, -1, value)
    if kind == "multiply" or (kind == "divide" and x is a):
        return site.affine(x, value if kind == "multiply" else 1 / value)
    filled = site.affine(x, 0, value)
    return shaping.combine(site, kind, [x, filled] if x is a else [filled, x])


def _scaled_lengths(kind: str, a: Any, b: Any) -> Any:
    lengths, factor = (b, a) if isinstance(a, int) else (a, b)
    if kind != "multiply" or not isinstance(factor, int):
        raise Unsupported("it computes with sizes")
    if isinstance(lengths, Length):
        return lengths._replace(factor=lengths.factor * factor)
    return [_scaled_lengths(kind, length, factor) for length in lengths]


def _resize(site: Site, x: Tensor, size: Any, method: str = "bilinear", **options: Any) -> Tensor:
    for key in "antialias", "preserve_aspect_ratio", "crop_to_aspect_ratio", "pad_to_aspect_ratio":
        if options.get(key):
            raise Unsupported(f"it uses {key}")
    op = shaping.interpolation(options.get("interpolation", method))
    if "half_pixel_centers" in options or "align_corners" in options:  # TensorFlow 1's functions
        if options.get("align_corners"):
            op = replace(op, rule="align_corners")
        elif not options.get("half_pixel_centers"):
            op = replace(op, rule="asymmetric", rounding="floor")
    x, (height, width) = as_image(x, options.get("data_format") or "NHWC"), size
    if not isinstance(height, Length):
        return shaping.resize_to(site, x, op, (whole(height, 1), whole(width, 1)))
    if isinstance(width, Length) and (height.axis, width.axis, height.tensor) == ("h", "w", width.tensor):
        if (height.factor, width.factor) == (1, 1):
            return site.add(op, x, height.tensor)
        if height.tensor == x:
            return shaping.enlarge(site, x, op, (whole(height.factor, 1), whole(width.factor, 1)))
    raise Unsupported("its size is neither a tensor's nor a multiple of its input's")


def _old_resize(method: str, site: Site, x: Tensor, size: Any, **options: Any) -> Tensor:
    return _resize(site, x, size, method, **{"half_pixel_centers": False, **options})


def _reduce(kind: Any, site: Site, x: Tensor, axis: Any = None, **options: Any) -> Tensor:
    keep = options.get("keepdims") or options.get("keep_dims")
    indices = [] if axis is None else axis if isinstance(axis, list) else [axis]
    reduced = {x.axis(index) for index in indices}
    axes = x.axes if keep else tuple(name for name in x.axes if name not in reduced)
    if reduced == {"h", "w"} and kind != "sum":
        return site.add(ops.GlobalPool(kind), x, axes=axes)
    if reduced != {"c"}:
        raise WrongAxes(f"it reduces axis {axis}")
    if kind != "max":
        weights = np.full((1, x.channels, 1, 1), 1 if kind == "sum" else 1 / x.channels, np.float32)
        return site.add(ops.Conv(weights, np.zeros(1, np.float32)), x, axes=axes)
    while (count := x.channels) > 1:  # the larger of two halves, which overlap if the count is odd
        halves = range((count + 1) // 2), range(count // 2, count)
        x = shaping.combine(site, "maximum", [site.add(ops.Channels(tuple(half)), x) for half in halves])
    return replace(x, axes=axes)


def _pad(site: Site, x: Tensor, *args: Any, **options: Any) -> Tensor:
    positional = ["constant_values"] if "pad_width" in options else ["paddings", "constant_values"]
    options = dict(zip(positional, args, strict=False)) | options
    ends = dict(zip(("n", *x.axes), options.get("paddings") or options["pad_width"], strict=True))
    mode = options.get("mode", "constant").lower()
    if len(ends) != 4 or any([*ends["n"], *ends["c"]]) or mode not in ("constant", "reflect", "symmetric"):
        raise Unsupported("it pads something other than height and width, or in an unknown mode")
    (top, bottom), (left, right) = map(whole, ends["h"]), map(whole, ends["w"])
    return site.add(ops.Pad((top, left, bottom, right), mode, real(options.get("constant_values") or 0)), x)


def _get_item(site: Site, x: Any, *args: Any, **options: Any) -> Any:
    (key,) = [*args, *(options[name] for name in ("slice_spec", "key") if name in options)]
    if not isinstance(x, Tensor):
        return x[key]
    keys = list(key) if isinstance(key, list) else [key]
    at = keys.index(...) if ... in keys else len(keys)
    keys[at : at + 1] = [slice(None)] * (1 + len(x.axes) - len(keys) + (... in keys))
    if None in keys:
        raise Unsupported("it adds an axis")
    parts = {axis: part for axis, part in zip(("n", *x.axes), keys, strict=True) if part != slice(None)}
    if not all(isinstance(part, slice) or axis == "c" for axis, part in parts.items()):
        raise Unsupported("it drops an axis other than that of the channels")
    if isinstance(channels := parts.pop("c", None), int):
        axes = tuple(axis for axis in x.axes if axis != "c")
        x = site.add(ops.Channels((range(x.channels)[channels],)), x, axes=axes)
    elif channels:
        x = site.add(ops.Channels(tuple(range(x.channels)[channels])), x)
    (top, bottom), (left, right) = (_cut(x, axis, parts.pop("hw"[axis], slice(None))) for axis in (0, 1))
    if parts:
        raise Unsupported("it slices the batch or a flattened axis")
    return site.add(ops.Pad((-top, -left, -bottom, -right)), x) if top or left or bottom or right else x


def _strided_slice(site: Site, x: Any, begin: Any, end: Any, strides: Any, **masks: int) -> Any:
    def part(index: int) -> Any:
        def has(name: str) -> bool:
            return bool(masks.get(f"{name}_mask", 0) >> index & 1)

        if has("ellipsis") or has("new_axis") or has("shrink_axis"):
            return ... if has("ellipsis") else None if has("new_axis") else begin[index]
        step = None if strides[index] == 1 else strides[index]
        return slice(None if has("begin") else begin[index], None if has("end") else end[index], step)

    parts = [part(index) for index in range(len(begin))]
    return _get_item(site, x, parts if isinstance(x, Tensor) else parts[0])


def _cut(x: Tensor, axis: int, part: slice) -> ops.Pair:
    """How many rows or columns a slice takes off each end."""
    from_ends = (part.start or 0) >= 0 and (part.stop is None or part.stop < 0)
    if part.step not in (None, 1) or not (x.size or from_ends):
        raise WrongAxes("its slice has a step, or a fixed size")
    start, stop, _ = part.indices(x.shape[2 + axis])
    return start, x.shape[2 + axis] - stop


def _split(site: Site, x: Tensor, *args: Any, axis: int = 0, **options: Any) -> list[Tensor]:
    if x.axis(axis) != "c":
        raise WrongAxes(f"it splits axis {axis}, which is not that of the channels")
    parts = options.get("num_or_size_splits")
    if isinstance(parts, list):  # TensorFlow gives lengths, and Keras 3 the places between them
        parts = np.cumsum([x.channels - sum(parts) - 1 if n == -1 else n for n in parts])[:-1].tolist()
    parts = parts or options.get("indices_or_sections") or args[0]
    pieces = np.split(np.arange(x.channels), parts if isinstance(parts, list) else whole(parts, 1))
    return [site.add(ops.Channels(tuple(piece.tolist())), x) for piece in pieces]


def _depth_to_space(site: Site, x: Tensor, block_size: int, **options: Any) -> Tensor:
    """A transposed convolution whose weights put each channel in its place."""
    x, block = as_image(x, options.get("data_format") or "NHWC"), whole(block_size, 1)
    if x.channels > 4096:
        raise Unsupported("it has over 4096 channels")
    weights = np.eye(x.channels, dtype=np.float32).reshape(block, block, -1, x.channels).transpose(2, 3, 0, 1)
    return site.add(ops.ConvTranspose(weights.copy(), np.zeros(len(weights), np.float32), (block, block)), x)


def _expand_dims(site: Site, x: Tensor, axis: int, **_: Any) -> Tensor:
    if x.axes != ("h", "w") or axis not in (1, 3, -1):
        raise WrongAxes("it adds an axis other than that of the channels")
    return replace(x, axes=FIRST if axis == 1 else LAST)


def _stack(site: Site, xs: list[Tensor], axis: int = 0, **_: Any) -> Tensor:
    return shaping.concatenate(site, [_expand_dims(site, x, axis) for x in xs], axis)


def _squeeze(site: Site, x: Tensor, axis: Any, **_: Any) -> Tensor:
    dropped = {x.axis(index) for index in (axis if isinstance(axis, list) else [axis])}
    if dropped not in ({"c"}, {"h", "w"}):
        raise WrongAxes(f"it drops axis {axis}")
    return replace(x, axes=tuple(name for name in x.axes if name not in dropped))


def _reshape(site: Site, x: Tensor, *args: Any, **options: Any) -> Tensor:
    _, *target = options.get("shape") or options.get("newshape") or args[0]
    if not all(isinstance(length, int) for length in target):
        raise Unsupported("its shape is computed")
    return shaping.reshape(site, x, target)


def _transpose(site: Site, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return shaping.permute(x, (options.get("perm") or options.get("axes") or args[0])[1:])


def _cast(site: Site, x: Any, dtype: Any = None, **_: Any) -> Any:
    if isinstance(x, Tensor) and "float" not in str(dtype or site.config):
        raise Unsupported("it casts to whole numbers")
    return x


def _clip(site: Site, x: Tensor, *args: Any, **options: Any) -> Tensor:
    names = ("clip_value_min", "x_min", "clip_value_max", "x_max")
    low, high = [*args, *(options[name] for name in names if name in options)]
    return site.add(ops.Activation("clip", real(low), real(high)), x)


def _activation(kind: str, site: Site, x: Tensor, **options: Any) -> Tensor:
    if kind == "leaky_relu":
        slope = options.get("alpha", options.get("negative_slope", 0.2))
        return site.add(ops.Activation("leaky_relu", real(slope)), x)
    if kind == "gelu" and options.get("approximate"):
        return site.add(ops.Activation("gelu_tanh"), x)
    if any(options.get(key, usual) != usual for key, usual in _USUAL.items()):
        raise Unsupported("it has settings of its own")
    return activations.activate(site, x, kind)


def _bias_add(site: Site, x: Tensor, bias: Any, **_: Any) -> Tensor:
    return site.add(ops.Affine(per_channel(1, x), np.asarray(bias, np.float32).reshape(x.channels)), x)


_USUAL = {"alpha": 1, "beta": 1, "negative_slope": 0, "max_value": None, "threshold": 0}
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
    **{name.replace("_", ""): partial(_activation, name) for name in activations.NAMED},
    "softmax": lambda site, x, axis=-1, **_: activations.softmax(site, x, axis),
    "identity stopgradient converttotensor ensureshape": lambda site, x, *_, **__: x,
    "concat concatv2 concatenate": lambda site, xs, axis=0, **_: shaping.concatenate(site, xs, axis),
    "addn": lambda site, xs, **_: shaping.combine(site, "add", xs),
    "negative neg": lambda site, x, **_: site.affine(x, -1),
    "square": lambda site, x, **_: shaping.combine(site, "multiply", [x, x]),
    "shape": lambda site, x, **_: [Length(x, axis) for axis in ("n", *x.axes)],
    "mean reducemean": partial(_reduce, "average"),
    "max amax reducemax": partial(_reduce, "max"),
    "sum reducesum": partial(_reduce, "sum"),
    "resize": _resize,
    "resizebilinear": partial(_old_resize, "bilinear"),
    "resizenearestneighbor": partial(_old_resize, "nearest"),
    "clip clipbyvalue": _clip,
    "biasadd": _bias_add,
    "cast": _cast,
    "pad padv2 mirrorpad": _pad,
    "getitem": _get_item,
    "stridedslice": _strided_slice,
    "split": _split,
    "depthtospace": _depth_to_space,
    "expanddims": _expand_dims,
    "squeeze": _squeeze,
    "stack": _stack,
    "reshape": _reshape,
    "transpose": _transpose,
}
FUNCTIONS = {f"op:{name}": rule for names, rule in _RULES.items() for name in names.split()}
