"""Layers that move values: joins, resizes, pads, crops and reshapes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import floordiv, mod
from typing import Any

from unetcl.formats.keras.site import ANY_SIZE, Axes, Site, Tensor, Unsupported, WrongAxes, per_axis, whole
from unetcl.graph import ops
from unetcl.graph.shape import Size


def _views(x: Tensor) -> list[Axes]:
    """Every way in which Keras may see a tensor that keeps its channels first here."""
    flat = "".join(x.spatial)
    return [
        x.last,
        x.first,
        (flat, "c"),
        ("c", flat),
        ("c",),
        x.spatial,
        (flat,),
        (f"{flat}c",),
        (f"c{flat}",),
    ]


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
    if op.mode != "nearest" and site.dialect.theano:
        raise Unsupported("it is Theano's bilinear upsampling")
    if op.mode == "linear" and site.dialect.old_bilinear:
        op = replace(op, rule="asymmetric")
        site.draft.notes.append(
            "Bilinear upsampling follows TensorFlow 1's rule, as this version of Keras did."
        )
    return enlarge(site, site.image, op, site.sizes("size", 2))


def interpolation(method: str) -> ops.Resize:
    """TensorFlow 2's resize, still without a size."""
    if method == "nearest":
        return ops.Resize("nearest", rule="half_pixel", rounding="round_prefer_ceil")
    if method == "bilinear":
        return ops.Resize("linear", rule="half_pixel")
    if method == "bicubic":
        return ops.CubicResize("cubic", rule="half_pixel", coefficient=-0.5, exclude_outside=True)
    raise Unsupported(f"its interpolation is {method!r}")


def enlarge(site: Site, x: Tensor, op: ops.Resize, factors: Size) -> Tensor:
    if x.is_one_pixel and _is_pooled(site, x):
        return resize_to(site, x, op, factors)
    if op.mode == "nearest" and op.rule != "align_corners":  # the same pixels, in the plainest words
        op = ops.Resize("nearest")
    return site.add(replace(op, scale=tuple(map(float, factors))), x)


def _is_pooled(site: Site, x: Tensor) -> bool:
    """Whether x is 1×1 at any input size."""
    pooled: set[str] = set()
    for node in site.draft.nodes:
        stays = node.inputs and pooled.issuperset(node.inputs) and site.draft.tensors[node.name].is_one_pixel
        if stays or isinstance(node.op, ops.GlobalPool):
            pooled.add(node.name)
    return x.name in pooled


def resize_to(site: Site, x: Tensor, op: ops.Resize, size: Size) -> Tensor:
    """Resize to a size in the file, in such a way that the model still takes other sizes if it can."""
    if x.size and not x.is_one_pixel and not any(map(mod, size, x.size)):
        return enlarge(site, x, op, tuple(map(floordiv, size, x.size)))
    if like := [tensor for tensor in site.draft.tensors.values() if tensor.size == size]:
        return site.add(op, x, like[-1])
    return site.add(replace(op, size=size), x)


def resizing(site: Site) -> Tensor:
    op = interpolation(site.config.get("interpolation", "bilinear"))
    return resize_to(site, site.image, op, (whole(site.config["height"], 1), whole(site.config["width"], 1)))


def pad(site: Site, key: str, sign: int) -> Tensor:
    amounts = site.config[key]
    if isinstance(amounts, dict):  # Keras 1 has two more ways to say it
        amounts = [amounts.get(f"{side}_pad", 0) for side in ("top", "bottom", "left", "right")]
    if isinstance(amounts, list) and len(amounts) == 4:
        amounts = amounts[:2], amounts[2:]
    pairs = [ends if isinstance(ends, list) else (ends, ends) for ends in per_axis(amounts, site.x)]
    before, after = zip(*pairs, strict=True)
    return site.add(ops.Pad(tuple(sign * whole(n) for n in before + after)), site.image)


def subscript(site: Site, x: Tensor, keys: Sequence[Any]) -> Tensor:
    """x[keys], which may pick channels and crop."""
    keys, axes = list(keys), ("n", *x.axes)
    at = keys.index(...) if ... in keys else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(axes) - len(keys) + (... in keys))
    if None in keys or len(keys) != len(axes):
        raise Unsupported("it adds an axis")
    parts = {axis: part for axis, part in zip(axes, keys, strict=True) if part != slice(None)}
    if "n" in parts or not set(parts) <= set(x.first):
        raise Unsupported("it slices the batch or a flattened axis")
    if not all(isinstance(part, slice) or axis == "c" for axis, part in parts.items()):
        raise Unsupported("it drops an axis other than that of the channels")
    if isinstance(channels := parts.get("c"), int):
        kept = tuple(axis for axis in x.axes if axis != "c")
        x = site.add(ops.Channels((range(x.channels)[channels],)), x, axes=kept)
    elif channels:
        x = site.add(ops.Channels(tuple(range(x.channels)[channels])), x)
    cuts = [_cut(x, index, parts.get(axis, slice(None))) for index, axis in enumerate(x.spatial)]
    crop = tuple(-ends[side] for side in (0, 1) for ends in cuts)
    return site.add(ops.Pad(crop), x) if any(crop) else x


def _cut(x: Tensor, axis: int, part: slice) -> ops.Pair:
    """How many pixels a slice takes off each end of a spatial axis."""
    from_ends = (part.start or 0) >= 0 and (part.stop is None or part.stop < 0)
    if part.step not in (None, 1) or not (x.size or from_ends):
        raise WrongAxes("its slice has a step, or a fixed size")
    start, stop, _ = part.indices(x.shape.size[axis])
    return start, x.shape.size[axis] - stop


def reshape(site: Site, x: Tensor, target: Sequence[int]) -> Tensor:
    """Only Keras's view changes, so that a flattened output stays an image."""
    size = x.size or (ANY_SIZE, ANY_SIZE + 30, ANY_SIZE + 34)[: x.rank]  # primes, which no product mistakes
    lengths = dict(zip(x.first, (x.channels, *size), strict=True))

    def order(axes: Axes) -> list[str]:
        return [axis for axis in "".join(axes) if lengths[axis] != 1]

    for view in sorted(_views(x), key=lambda view: (view[0] == "c") != _channels_first(site)):
        sizes = [math.prod(lengths[axis] for axis in merged) for merged in view]
        fits = len(sizes) == len(target) and all(
            n in (size, -1) for n, size in zip(target, sizes, strict=True)
        )
        if fits and order(view) == order(x.axes):
            return replace(x, axes=view)
    raise WrongAxes(f"its reshape to {list(target)} mixes pixels and channels")


def _channels_first(site: Site) -> bool:
    """Whether the last whole image had its channels first."""
    views = [x.axes for x in site.draft.tensors.values() if x.axes in (x.first, x.last)]
    return bool(views) and views[-1][0] == "c"


def flatten(site: Site) -> Tensor:
    x = site.x
    if x.is_one_pixel:
        return replace(x, axes=("c",))
    moved = site.config.get("data_format") == "channels_first"  # then Keras puts the first axis last
    return replace(x, axes=("".join(x.axes[moved:] + x.axes[:moved]),))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(x.axis(index) for index in order)
    if axes not in _views(x) or sorted(axes) != sorted(x.axes):
        raise WrongAxes(f"its order of axes, {list(order)}, is no change between channels first and last")
    return replace(x, axes=axes)
