"""Layers that slide a window: convolutions and pools. Dense is a 1×1 convolution."""

import numpy as np

from unetcl.formats.keras.activations import activate
from unetcl.formats.keras.site import Site, Tensor, Unsupported, WrongAxes, per_axis, whole
from unetcl.graph import ops
from unetcl.graph.shape import Array


def _is_same(site: Site) -> bool:
    if (padding := site.config.get("padding", "valid")) not in ("same", "valid"):
        raise Unsupported(f"its padding is {padding!r}")
    return padding == "same"


def _spans(site: Site) -> list[int]:
    axes = zip(site.sizes("kernel_size"), site.sizes("dilation_rate"), strict=True)
    return [(taps - 1) * apart + 1 for taps, apart in axes]


def _padding(site: Site) -> ops.Padding:
    if not _is_same(site):
        return ()
    if not site.dialect.theano:
        return "same"
    return *(span // 2 for span in _spans(site)), *((span - 1) // 2 for span in _spans(site))


def _kernels(site: Site, outputs: int, *shapes: tuple[int, ...]) -> list[Array]:
    """Kernels that Keras 2 gives these shapes, flipped if need be, and then the bias."""
    filters_first = site.config.get("dim_ordering") == "th"
    stored = [(s[-1], s[-2], *s[:-2]) if filters_first else s for s in shapes]
    arrays = site.weights(*stored, (outputs,) if site.config.get("use_bias", True) else None)
    kernels = [
        np.moveaxis(array, (0, 1), (-1, -2)) if filters_first else array for array in arrays[: len(shapes)]
    ]
    bias = arrays[-1] if len(arrays) > len(shapes) else np.zeros(outputs, np.float32)
    return [
        *(np.flip(kernel, tuple(range(site.x.rank))) if site.dialect.flip else kernel for kernel in kernels),
        bias,
    ]


def _filters_first(kernel: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(kernel, (-1, -2), (0, 1)))


def _slide(site: Site, kernel: Array, bias: Array, groups: int) -> Tensor:
    stride, dilation = site.sizes("strides"), site.sizes("dilation_rate")
    return site.add(
        ops.Conv(_filters_first(kernel), bias, stride, _padding(site), dilation, groups), site.image
    )


def conv(site: Site) -> Tensor:
    filters, groups = whole(site.config["filters"], 1), whole(site.config.get("groups", 1), 1)
    if filters % groups:
        raise ValueError(f"{filters} filters do not divide into {groups} groups")
    kernel, bias = _kernels(
        site, filters, (*site.sizes("kernel_size"), site.image.channels // groups, filters)
    )
    return activate(site, _slide(site, kernel, bias, groups), site.config.get("activation"))


def _depthwise_shape(site: Site) -> tuple[int, ...]:
    return *site.sizes("kernel_size"), site.image.channels, whole(site.config.get("depth_multiplier", 1), 1)


def depthwise(site: Site) -> Tensor:
    shape = _depthwise_shape(site)
    kernel, bias = _kernels(site, shape[2] * shape[3], shape)
    x = _slide(site, kernel.reshape(*shape[:2], 1, -1), bias, groups=shape[2])
    return activate(site, x, site.config.get("activation"))


def separable(site: Site) -> Tensor:
    shape, filters = _depthwise_shape(site), whole(site.config["filters"], 1)
    between = shape[2] * shape[3]
    kernel, pointwise, bias = _kernels(site, filters, shape, (1, 1, between, filters))
    x = _slide(site, kernel.reshape(*shape[:2], 1, -1), np.zeros(between, np.float32), groups=shape[2])
    return activate(site, site.mix(x, pointwise[0, 0].T, bias), site.config.get("activation"))


def conv_transpose(site: Site) -> Tensor:
    x, filters, size = site.image, whole(site.config["filters"], 1), site.sizes("kernel_size")
    if "dim_ordering" in site.config:  # Keras 1 stored it like a convolution's
        kernel, bias = _kernels(site, filters, (*size, x.channels, filters))
    else:
        kernel, bias = _kernels(site, filters, (*size, filters, x.channels))
        kernel = kernel.swapaxes(-2, -1)
    starts, ends = zip(*(_crop(site, axis) for axis in range(x.rank)), strict=True)
    stride, dilation = site.sizes("strides"), site.sizes("dilation_rate")
    op = ops.ConvTranspose(_filters_first(kernel), bias, stride, starts + ends, dilation)
    return activate(site, site.add(op, x), site.config.get("activation"))


def _crop(site: Site, axis: int) -> ops.Pair:
    """What is cut from each end of the full transposed convolution, to leave the size that Keras asks for."""
    same, stride = _is_same(site), site.sizes("strides")[axis]
    span, extra = _spans(site)[axis], site.config.get("output_padding")
    if (wanted := site.config.get("output_shape")) and (size := site.x.size):  # Keras 1
        total = (size[axis] - 1) * stride + span - whole(wanted[1 + site.x.axes.index(site.x.spatial[axis])])
    elif extra is not None:
        total = (span // 2 * 2 if same else 0) - whole(per_axis(extra, site.x)[axis])
    else:
        total = span - stride if same else min(span - stride, 0)
    start = 0 if not same else span // 2 if site.dialect.theano else max(total, 0) // 2
    return start, total - start


def dense(site: Site) -> Tensor:
    x, units = site.x, whole(site.config["units"], 1)
    if x.axis(-1) != "c":
        raise WrongAxes("it mixes pixels, where only channels can be mixed")
    kernel, *bias = site.weights((x.channels, units), (units,) if site.config.get("use_bias", True) else None)
    return activate(site, site.mix(x, kernel.T, *bias), site.config.get("activation"))


def pool(site: Site, largest: bool) -> Tensor:
    size = site.sizes("pool_size", 2)
    padding: ops.Padding = "same" if _is_same(site) else ()
    if padding == "same" and site.dialect.theano:
        ends = [int(n > 2 and n % 2) for n in size]
        padding = *(n - 1 - end for n, end in zip(size, ends, strict=True)), *ends
    op = ops.Pool("max" if largest else "average", size, site.sizes("strides", size), padding)
    return site.add(op, site.image)


def global_pool(site: Site, largest: bool) -> Tensor:
    axes = None if site.config.get("keepdims") else ("c",)
    return site.add(ops.GlobalPool("max" if largest else "average"), site.image, axes=axes)


def adaptive_pool(site: Site, largest: bool) -> Tensor:
    return site.add(ops.AdaptivePool("max" if largest else "average", site.sizes("output_size")), site.image)
