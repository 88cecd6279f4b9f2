"""Convolutions, dense layers and pooling."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from unetcl.errors import ShapeError
from unetcl.formats.onnx.constants import bounded
from unetcl.formats.onnx.reductions import pool_axes, reduce_groups
from unetcl.formats.onnx.sizes import NO_RULE
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Padded, Probe, Tensor, Unsupported
from unetcl.graph import ops
from unetcl.graph.shape import Array, Size

_SAME: dict[str, ops.Padding] = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _padding(trace: Trace, call: Call) -> ops.Padding:
    mode = call.get("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", *_SAME):
        raise Unsupported(f"its auto_pad is {mode!r}")
    return (
        call.ints("pads", 2 * trace.rank, 0, least=0) if mode == "NOTSET" else _SAME.get(mode, trace.no_pads)
    )


def _kernel(trace: Trace, call: Call) -> tuple[Array, int]:
    weights, groups = call.floats(1), call.get("group", 1)
    if weights.ndim != 2 + trace.rank:
        raise Unsupported(f"it is {weights.ndim - 2}-D, in a {trace.rank}-D network")
    if not isinstance(groups, int) or groups < 1 or len(weights) % groups:
        raise Unsupported(f"its weights of shape {weights.shape} do not divide into {groups} groups")
    if tuple(call.get("kernel_shape") or weights.shape[2:]) != weights.shape[2:]:
        raise Unsupported(
            f"its weights of shape {weights.shape} are not for a {call.get('kernel_shape')} kernel"
        )
    return weights, groups


def _slide(trace: Trace, call: Call, op: ops.Conv | ops.Pool, neutral: float | None) -> Tensor:
    """Adds the op. Padding with its `neutral` value that has no op of its own becomes the op's padding."""
    x = call.inputs[0]
    if isinstance(x, Padded) and (x.mode, x.value, op.padding) == ("constant", neutral, trace.no_pads):
        shapes, amounts = trace.shapes[x.source.node], x.amounts[trace.probes[0]]
        within = isinstance(op, ops.Conv) or not op.ceil_mode
        within &= all(0 <= amount < span for amount, span in zip(amounts, op.span * 2, strict=True))
        paddings: list[ops.Padding] = [amounts, "same", "same_lower"] if within else []
        for padded in (replace(op, padding=padding) for padding in paddings):
            if all(padded.pads(shapes[probe]) == x.amounts[probe] for probe in trace.probes):
                return _slide(trace, replace(call, inputs=[x.source]), padded, None)
    return trace.slide(call, op, call.tensor())


def _mix(trace: Trace, call: Call, matrix: Array, bias: Array) -> Tensor:
    """The last axis, which must be the channels, times a matrix of outputs × inputs."""
    x = call.tensor()

    def fits(probe: Probe) -> None:
        if x.dims[probe][-1] != matrix.shape[1]:
            raise ValueError

    try:
        trace.each(fits)
    except ValueError:
        found = "×".join(map(str, x.dims[trace.probes[-1]]))
        raise ShapeError(
            f"Layer {call.name!r} cannot take {found}: its weights are for {matrix.shape[1]} values."
        ) from None
    axes = trace.channel_axes(x, -1)
    weights = np.ascontiguousarray(matrix).reshape(*matrix.shape, *[1] * trace.rank)
    return trace.view(trace.add(call, ops.Conv(weights, bias), x.node), axes)


def _conv_along_channels(trace: Trace, call: Call) -> Tensor:
    """Efficient channel attention slides one kernel over the pooled channels."""
    taps, count = call.floats(1).ravel(), trace.channels(call.tensor())
    keeps_count = len(taps) % 2 and call.ints("pads", 2, 0, least=0) == (len(taps) // 2,) * 2
    if not keeps_count or call.ints("strides", 1, 1) + call.ints("dilations", 1, 1) != (1, 1):
        raise Unsupported(f"it is 1-D, in a {trace.rank}-D network")
    bounded([count, count])
    place = np.arange(count) - np.arange(count)[:, None] + len(taps) // 2  # of each input in each window
    matrix = taps.take(place, mode="clip") * ((place >= 0) & (place < len(taps)))
    return _mix(trace, call, matrix, call.floats(2, (1,)).repeat(count))


def _conv(trace: Trace, call: Call) -> Tensor:
    if call.floats(1).shape[:-1] == (1, 1):
        return _conv_along_channels(trace, call)
    weights, groups = _kernel(trace, call)
    stride, dilation = call.ints("strides", trace.rank, 1), call.ints("dilations", trace.rank, 1)
    op = ops.Conv(weights, call.floats(2, weights.shape[:1]), stride, _padding(trace, call), dilation, groups)
    return _slide(trace, call, op, 0)


def _conv_transpose(trace: Trace, call: Call) -> Tensor:
    x, rank, (stored, groups) = call.tensor(), trace.rank, _kernel(trace, call)
    weights = stored.reshape(groups, -1, *stored.shape[1:]).swapaxes(1, 2)
    weights = np.ascontiguousarray(weights.reshape(-1, *weights.shape[2:]))
    stride, dilation = call.ints("strides", rank, 1), call.ints("dilations", rank, 1)
    op = ops.ConvTranspose(weights, call.floats(2, weights.shape[:1]), stride, (), dilation, groups)
    padding, extra = _padding(trace, call), np.array(call.ints("output_padding", rank, 0, least=0))
    if wanted := call.get("output_shape"):
        if not trace.fixed:
            raise Unsupported("it fixes its output's size, although the input's size is free")
        size = np.array(trace.shapes[x.node][trace.probes[0]][2:])
        removed = (size - 1) * stride + op.span - np.array(wanted[-rank:], np.int64)
    elif isinstance(padding, str):
        removed = np.subtract(op.span, stride)
    else:
        removed = np.add(padding[:rank], padding[rank:]) - extra
    if wanted or isinstance(padding, str):
        if not wanted and (removed + extra).min() < 0:
            raise Unsupported("runtimes disagree on 'same' padding with a kernel smaller than the stride")
        start = (np.maximum(removed + extra, 0) + (padding != "same")) // 2
    else:
        start = np.array(padding[:rank])
    return trace.slide(call, replace(op, crop=(*start.tolist(), *(removed - start).tolist())), x)


def _dense(trace: Trace, call: Call) -> Tensor:
    """MatMul and Gemm along the channels are 1×1 convolutions."""
    matrix = call.floats(1)
    if matrix.ndim != 2 or call.get("transA"):
        raise Unsupported("only a product with a 2-D matrix of weights, along the channels, is supported")
    weights = (matrix if call.get("transB") else matrix.T) * np.float32(call.get("alpha", 1))
    bias = np.zeros((1, len(weights)), np.float32)
    if call.known(2) is not None:
        bias[:] = call.floats(2) * np.float32(call.get("beta", 1))
    return _mix(trace, call, weights, bias[0])


def _kind(call: Call) -> Literal["max", "average"]:
    return "max" if "Max" in call.op else "average"


def _pool(trace: Trace, call: Call) -> Tensor:
    kernel, padding, x = call.ints("kernel_shape", trace.rank), _padding(trace, call), call.inputs[0]
    if not isinstance(padding, str) and any(np.greater_equal(padding, kernel * 2)):
        raise Unsupported(f"its padding {padding} is as large as its kernel {kernel}")
    # An exporter writes adaptive pooling of a fixed size as one window over everything.
    if trace.fixed and padding == trace.no_pads and max(kernel) > 3:
        axes = zip(kernel, x.dims[trace.probes[0]][2:], call.ints("strides", trace.rank, 1), strict=True)
        if all(window == length or window == stride == 1 for window, length, stride in axes):
            return _whole_axes(trace, call, kernel)
    if max(kernel) > 3 and padding == trace.no_pads and tuple(call.get("strides", ())) == kernel:
        probe = trace.probes[0]
        steps = np.rint(np.divide(probe, x.dims[probe][2:]))
        trace.frozen_size = tuple(np.multiply(kernel, np.maximum(steps, 1)).astype(int).tolist())
    counted, ceil_mode = bool(call.get("count_include_pad")), bool(call.get("ceil_mode"))
    op = ops.Pool(_kind(call), kernel, call.ints("strides", trace.rank, 1), padding, counted, ceil_mode)
    return _slide(trace, call, op, -np.inf if op.kind == "max" else None)


def _whole_axes(trace: Trace, call: Call, kernel: Size) -> Tensor:
    """Pools all of each axis on which the kernel is above 1."""
    x = call.tensor()
    trace.layout(x, [trace.letters])
    kept = trace.extent(x.node) - set(compress(trace.spatial, np.greater(kernel, 1)))
    return trace.view(pool_axes(trace, call, _kind(call), x.node, kept), trace.letters)


def _global_pool(trace: Trace, call: Call) -> Tensor:
    return trace.slide(call, ops.GlobalPool(_kind(call)), call.tensor())


def _adaptive_pool(trace: Trace, call: Call) -> Tensor:
    """ONNX has no such op. `from_torch` has the exporter write this one."""
    kind, x = _kind(call), call.tensor()
    wanted = np.array([call.integers(1, probe=probe) for probe in trace.probes])  # [probe][axis]
    if wanted.shape[1] != trace.rank or wanted.min() < 1:
        raise Unsupported(f"it pools to {wanted[0].tolist()}, in a {trace.rank}-D network")
    given = np.array([x.dims[probe][2:] for probe in trace.probes])
    constant, kept = (wanted == wanted[0]).all(0), (wanted == given).all(0)
    if (wanted[:, ~kept] == 1).all() and (wanted.max() == 1 or not (kept & constant).all()):
        return _whole_axes(trace, call, tuple(np.where(kept, 1, 2)))
    if not (constant | kept).all():
        return _by_area(trace, call, given, wanted)
    size = tuple(n if own else None for n, own in zip(wanted[0].tolist(), constant, strict=True))
    return trace.slide(call, ops.AdaptivePool(kind, size), x)


def _by_area(trace: Trace, call: Call, given: Array, wanted: Array) -> Tensor:
    """Shrinks by whole factors. A shuffle takes only their multiples, where PyTorch's windows are even."""
    factors = given[0] // wanted[0]
    if factors.min() < 1 or (given // factors != wanted).any():
        raise Unsupported(NO_RULE)
    cells = trace.slide(call.as_step(), ops.PixelUnshuffle(tuple(factors.tolist())), call.tensor())
    groups = np.arange(trace.channels(cells)).reshape(-1, factors.prod())
    return trace.view(reduce_groups(trace, call, _kind(call), cells.node, groups), trace.letters)


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _dense,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "MatMul": _dense,
    "MaxPool": _pool,
    "unetcl.AdaptiveAveragePool": _adaptive_pool,
    "unetcl.AdaptiveMaxPool": _adaptive_pool,
}
