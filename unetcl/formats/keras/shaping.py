"""Layers that move values: joins, resizes, pads, crops and reshapes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from unetcl.formats.keras.site import ANY_SIZE, FIRST, LAST, Axes, Site, Tensor, Unsupported, WrongAxes, whole
from unetcl.graph import ops

# Every way in which Keras may see a tensor that stays N×C×H×W here.
_VIEWS: list[Axes] = [LAST, FIRST, ("hw", "c"), ("c", "hw"), ("c",), ("h", "w"), ("hw",), ("hwc",), ("chw",)]


def concatenate(site: Site, inputs: Sequence[Tensor], axis: int) -> Tensor:
    if {x.axis(axis) for x in inputs} != {"c"} or len({x.axes for x in inputs}) != 1:
        raise WrongAxes(f"it joins along axis {axis}, which is not that of the channels")
    return site.add(ops.Concat(), *inputs)


def combine(site: Site, kind: Any, inputs: Sequence[Tensor]) -> Tensor:
    """Two or more tensors, value by value."""

    def pair(a: Tensor, b: Tensor) -> Tensor:
        short, long = sorted((a.axes, b.axes), key=len)
        if short != long and not (short == ("c",) and long[-1] == "c"):
            raise WrongAxes("its inputs have their axes in different orders")
        return site.add(ops.Binary(kind), a, b, axes=long)

    return reduce(pair, inputs)


def average(site: Site) -> Tensor:
    return site.affine(combine(site, "add", site.inputs), 1 / len(site.inputs))


def merge(site: Site) -> Tensor:
    """Keras 1's one layer for all joins."""
    mode = site.config["mode"]
    if mode == "concat":
        return concatenate(site, site.inputs, site.config["concat_axis"])
    if mode == "ave":
        return average(site)
    if mode not in ("sum", "mul", "max"):
        raise Unsupported("its mode is none of concat, sum, mul, ave and max")
    return combine(site, {"sum": "add", "mul": "multiply", "max": "maximum"}[mode], site.inputs)


def upsample(site: Site) -> Tensor:
    op = interpolation(site.config.get("interpolation", "nearest"))
    if op.mode == "linear" and site.dialect.theano:
        raise Unsupported("it is Theano's bilinear upsampling")
    if op.mode == "linear" and site.dialect.old_bilinear:
        op = replace(op, rule="asymmetric")
        site.draft.notes.append(
            "Bilinear upsampling follows TensorFlow 1's rule, as this version of Keras did."
        )
    return enlarge(site, site.image, op, site.pair("size", 2))


def interpolation(method: str) -> ops.Resize:
    """TensorFlow 2's resize, still without a size."""
    if method == "nearest":
        return ops.Resize("nearest", rule="half_pixel", rounding="round_prefer_ceil")
    if method == "bilinear":
        return ops.Resize("linear", rule="half_pixel")
    raise Unsupported(f"its interpolation is {method!r}")


def enlarge(site: Site, x: Tensor, op: ops.Resize, factors: ops.Pair) -> Tensor:
    if x.size == (1, 1) and _is_pooled(site, x):
        return resize_to(site, x, op, factors)
    if op.mode == "nearest" and op.rule != "align_corners":  # the same pixels, in the plainest words
        op = ops.Resize("nearest")
    return site.add(replace(op, scale=(float(factors[0]), float(factors[1]))), x)


def _is_pooled(site: Site, x: Tensor) -> bool:
    """Whether x is 1×1 at any input size."""
    pooled: set[str] = set()
    for node in site.draft.nodes:
        stays = (
            node.inputs and pooled.issuperset(node.inputs) and site.draft.tensors[node.name].size == (1, 1)
        )
        if stays or isinstance(node.op, ops.GlobalPool):
            pooled.add(node.name)
    return x.name in pooled


def resize_to(site: Site, x: Tensor, op: ops.Resize, size: ops.Pair) -> Tensor:
    """Resize to a size in the file, in such a way that the model still takes other sizes if it can."""
    if x.size and x.size != (1, 1) and size[0] % x.size[0] == 0 and size[1] % x.size[1] == 0:
        return enlarge(site, x, op, (size[0] // x.size[0], size[1] // x.size[1]))
    if like := [tensor for tensor in site.draft.tensors.values() if tensor.size == size]:
        return site.add(op, x, like[-1])
    return site.add(replace(op, size=size), x)


def resizing(site: Site) -> Tensor:
    if options := [
        key for key in ("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias") if site.config.get(key)
    ]:
        raise Unsupported(f"it uses {options[0]}")
    op = interpolation(site.config.get("interpolation", "bilinear"))
    return resize_to(site, site.image, op, (whole(site.config["height"], 1), whole(site.config["width"], 1)))


def pad(site: Site, key: str, sign: int) -> Tensor:
    amounts = site.config[key]
    if isinstance(amounts, dict):  # Keras 1 has two more ways to say it
        amounts = [amounts.get(f"{side}_pad", 0) for side in ("top", "bottom", "left", "right")]
    if len(amounts) == 4:
        amounts = amounts[:2], amounts[2:]
    (top, bottom), (left, right) = (
        [sign * whole(n) for n in (ends if isinstance(ends, list) else (ends, ends))] for ends in amounts
    )
    return site.add(ops.Pad((top, left, bottom, right)), site.image)


def reshape(site: Site, x: Tensor, target: Sequence[int]) -> Tensor:
    """Only Keras's view changes, so that a flattened output stays an image."""
    height, width = x.size or (ANY_SIZE, ANY_SIZE + 30)
    lengths = {"h": height, "w": width, "c": x.channels}

    def order(axes: Axes) -> list[str]:
        return [axis for axis in "".join(axes) if lengths[axis] != 1]

    for view in sorted(_VIEWS, key=lambda view: (view[0] == "c") != _channels_first(site)):
        sizes = [math.prod(lengths[axis] for axis in merged) for merged in view]
        fits = len(sizes) == len(target) and all(
            n in (size, -1) for n, size in zip(target, sizes, strict=True)
        )
        if fits and order(view) == order(x.axes):
            return replace(x, axes=view)
    raise WrongAxes(f"its reshape to {list(target)} mixes pixels and channels")


def _channels_first(site: Site) -> bool:
    """Whether the last whole image had its channels first."""
    views = [x.axes for x in site.draft.tensors.values() if x.axes in (FIRST, LAST)]
    return bool(views) and views[-1] == FIRST


def flatten(site: Site) -> Tensor:
    x = site.x
    if x.size == (1, 1):
        return replace(x, axes=("c",))
    return replace(x, axes=("".join(x.axes),))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(x.axis(index) for index in order)
    if axes not in _VIEWS or sorted(axes) != sorted(x.axes):
        raise WrongAxes(f"its order of axes, {list(order)}, is no change between channels first and last")
    return replace(x, axes=axes)
