"""Layers that slide a window: convolutions and pools. Dense is a 1×1 convolution."""

import numpy as np

from unetcl.formats.keras.activations import activate
from unetcl.formats.keras.site import Site, Tensor, Unsupported, WrongAxes, whole
from unetcl.graph import ops
from unetcl.graph.shape import Array


def _is_same(site: Site) -> bool:
    if (padding := site.config.get("padding", "valid")) not in ("same", "valid"):
        raise Unsupported(f"its padding is {padding!r}")
    return padding == "same"


def _padding(site: Site) -> ops.Padding:
    if not _is_same(site):
        return ops.NO_PADS
    if not site.dialect.theano:
        return "same"
    (rows, columns), (row_step, column_step) = site.pair("kernel_size"), site.pair("dilation_rate")
    rows, columns = (rows - 1) * row_step + 1, (columns - 1) * column_step + 1
    return rows // 2, columns // 2, (rows - 1) // 2, (columns - 1) // 2


def _kernels(site: Site, outputs: int, *shapes: tuple[int, ...]) -> list[Array]:
    """Kernels that Keras 2 gives these shapes, flipped if need be, and then the bias."""
    filters_first = site.config.get("dim_ordering") == "th"
    stored = [(s[3], s[2], *s[:2]) if filters_first else s for s in shapes]
    arrays = site.weights(*stored, (outputs,) if site.config.get("use_bias", True) else None)
    kernels = [array.transpose(2, 3, 1, 0) if filters_first else array for array in arrays[: len(shapes)]]
    bias = arrays[-1] if len(arrays) > len(shapes) else np.zeros(outputs, np.float32)
    return [*(kernel[::-1, ::-1] if site.dialect.flip else kernel for kernel in kernels), bias]


def _oihw(kernel: Array) -> Array:
    return np.ascontiguousarray(kernel.transpose(3, 2, 0, 1))


def _slide(site: Site, kernel: Array, bias: Array, groups: int) -> Tensor:
    stride, dilation = site.pair("strides"), site.pair("dilation_rate")
    return site.add(ops.Conv(_oihw(kernel), bias, stride, _padding(site), dilation, groups), site.image)


def conv(site: Site) -> Tensor:
    filters, groups = whole(site.config["filters"], 1), whole(site.config.get("groups", 1), 1)
    if filters % groups:
        raise ValueError(f"{filters} filters do not divide into {groups} groups")
    kernel, bias = _kernels(
        site, filters, (*site.pair("kernel_size"), site.image.channels // groups, filters)
    )
    return activate(site, _slide(site, kernel, bias, groups), site.config.get("activation"))


def _depthwise_shape(site: Site) -> tuple[int, ...]:
    return *site.pair("kernel_size"), site.image.channels, whole(site.config.get("depth_multiplier", 1), 1)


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
    return activate(site, site.add(ops.Conv(_oihw(pointwise), bias), x), site.config.get("activation"))


def conv_transpose(site: Site) -> Tensor:
    x, filters, size = site.image, whole(site.config["filters"], 1), site.pair("kernel_size")
    if "dim_ordering" in site.config:  # Keras 1 stored it like a convolution's
        kernel, bias = _kernels(site, filters, (*size, x.channels, filters))
    else:
        kernel, bias = _kernels(site, filters, (*size, filters, x.channels))
        kernel = kernel.swapaxes(2, 3)
    (top, bottom), (left, right) = _crop(site, 0), _crop(site, 1)
    crop = top, left, bottom, right
    op = ops.ConvTranspose(_oihw(kernel), bias, site.pair("strides"), crop, site.pair("dilation_rate"))
    return activate(site, site.add(op, x), site.config.get("activation"))


def _crop(site: Site, axis: int) -> ops.Pair:
    """What is cut from each end of the full transposed convolution, to leave the size that Keras asks for."""
    same, stride = _is_same(site), site.pair("strides")[axis]
    span = (site.pair("kernel_size")[axis] - 1) * site.pair("dilation_rate")[axis] + 1
    extra = site.config.get("output_padding")
    if (wanted := site.config.get("output_shape")) and (size := site.x.size):  # Keras 1
        total = (size[axis] - 1) * stride + span - whole(wanted[1 + site.x.axes.index("hw"[axis])])
    elif extra is not None:
        total = (span // 2 * 2 if same else 0) - whole(extra[axis] if isinstance(extra, list) else extra)
    else:
        total = span - stride if same else min(span - stride, 0)
    start = 0 if not same else span // 2 if site.dialect.theano else max(total, 0) // 2
    return start, total - start


def dense(site: Site) -> Tensor:
    x, units = site.x, whole(site.config["units"], 1)
    if x.axis(-1) != "c":
        raise WrongAxes("it mixes pixels, where only channels can be mixed")
    kernel, *bias = site.weights((x.channels, units), (units,) if site.config.get("use_bias", True) else None)
    op = ops.Conv(_oihw(kernel[None, None]), bias[0] if bias else np.zeros(units, np.float32))
    return activate(site, site.add(op, x), site.config.get("activation"))


def pool(site: Site, largest: bool) -> Tensor:
    size = site.pair("pool_size", 2)
    padding: ops.Padding = "same" if _is_same(site) else ops.NO_PADS
    if padding == "same" and site.dialect.theano:
        top, left = (n - 2 if n > 2 and n % 2 else n - 1 for n in size)
        padding = top, left, size[0] - 1 - top, size[1] - 1 - left
    op = ops.Pool("max" if largest else "average", size, site.pair("strides", size), padding)
    return site.add(op, site.image)


def global_pool(site: Site, largest: bool) -> Tensor:
    axes = None if site.config.get("keepdims") else ("c",)
    return site.add(ops.GlobalPool("max" if largest else "average"), site.image, axes=axes)
