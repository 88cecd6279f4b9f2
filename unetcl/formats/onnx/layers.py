"""Convolutions, dense layers, pooling and normalisation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Decision, Image, Padded, Stacked, Tensor, Unsupported
from unetcl.graph import ops
from unetcl.graph.shape import Array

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


def _conv(trace: Trace, call: Call) -> Tensor:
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


def _depth_to_space(trace: Trace, call: Call) -> Tensor:
    """A transposed convolution whose weights each pick one channel."""
    x, size = call.tensor(), call.attributes["blocksize"]
    trace.layout(x, ["nchw"])
    count, left = divmod(trace.channels(x), size * size)
    if left or not 1 <= size <= 16:
        raise Unsupported(f"{trace.channels(x)} channels do not make blocks of {size}×{size}")
    source = x.node
    if call.get("mode", "DCR") == "DCR":
        indices = np.arange(count * size * size).reshape(-1, count).T
        source = trace.add(call, ops.Channels(tuple(indices.ravel().tolist())), source, part=True)
    weights = np.tile(np.eye(size * size, dtype=np.float32).reshape(-1, size, size), (count, 1, 1, 1))
    op = ops.ConvTranspose(weights, np.zeros(count, np.float32), (size, size), groups=count)
    return trace.view(trace.add(call, op, source), trace.letters)


def _dense(trace: Trace, call: Call) -> Tensor:
    """MatMul and Gemm along the channels are 1×1 convolutions."""
    x, matrix = call.tensor(), call.floats(1)
    if matrix.ndim != 2 or call.get("transA"):
        raise Unsupported("only a product with a 2-D matrix of weights, along the channels, is supported")
    axes = trace.channel_axes(x, -1)
    weights = (matrix if call.get("transB") else matrix.T) * np.float32(call.get("alpha", 1))
    bias = np.zeros((1, len(weights)), np.float32)
    if call.known(2) is not None:
        bias[:] = call.floats(2) * np.float32(call.get("beta", 1))
    op = ops.Conv(np.ascontiguousarray(weights).reshape(*weights.shape, *[1] * trace.rank), bias[0])
    return trace.view(trace.add(call, op, x.node), axes)


def _kind(call: Call) -> Literal["max", "average"]:
    return "max" if "Max" in call.op else "average"


def _pool(trace: Trace, call: Call) -> Tensor:
    kernel, padding, x = call.ints("kernel_shape", trace.rank), _padding(trace, call), call.inputs[0]
    if not isinstance(padding, str) and any(np.greater_equal(padding, kernel * 2)):
        raise Unsupported(f"its padding {padding} is as large as its kernel {kernel}")
    # An exporter writes adaptive pooling of a fixed size as one window over everything.
    if trace.fixed and padding == trace.no_pads and x.dims[trace.probes[0]][2:] == kernel and max(kernel) > 3:
        return _global_pool(trace, call)
    counted, ceil_mode = bool(call.get("count_include_pad")), bool(call.get("ceil_mode"))
    op = ops.Pool(_kind(call), kernel, call.ints("strides", trace.rank, 1), padding, counted, ceil_mode)
    return _slide(trace, call, op, -np.inf if op.kind == "max" else None)


def _global_pool(trace: Trace, call: Call) -> Tensor:
    return trace.slide(call, ops.GlobalPool(_kind(call)), call.tensor())


def _unstack(trace: Trace, call: Call, x: Stacked) -> Tensor:
    if [range(x.rank)[axis] for axis in call.integers(1, "axes")] != [x.axis]:
        raise x.problem
    node, mean = x.source.node, call.op == "ReduceMean"
    op = ops.Binary("maximum" if call.op == "ReduceMax" else "add")
    for count, other in enumerate(x.others, 1):
        node = trace.add(call, op, node, other.node, part=mean or count < len(x.others))
    if mean:
        scale = np.full(trace.channels(x.source), 1 / (1 + len(x.others)), np.float32)
        node = trace.add(call, ops.Affine(scale, np.zeros_like(scale)), node)
    axes = trace.axes(x.source)
    return trace.view(node, axes if call.get("keepdims", 1) else axes[: x.axis] + axes[x.axis + 1 :])


def _reduce(trace: Trace, call: Call) -> Tensor:
    if isinstance(call.inputs[0], Stacked):
        return _unstack(trace, call, call.inputs[0])
    x = call.tensor()
    axes = trace.axes(x)
    listed = call.integers(1, "axes") or ([] if call.get("noop_with_empty_axes") else range(x.rank))
    reduced = {range(x.rank)[axis] for axis in listed}
    letters, node = {letter for axis in reduced for letter in axes[axis]}, x.node
    # A mean over a feature map that is 1×1 at the file's size is still a mean at other sizes.
    if letters & set(trace.spatial) or (len(reduced) > 1 and not letters):
        if letters - {"c"} != trace.extent(x.node) or call.op == "ReduceSum":
            raise Unsupported("only a mean or maximum over both rows and columns is supported")
        node = trace.add(call, ops.GlobalPool(_kind(call)), node, part="c" in letters)
    elif "n" in letters:
        raise Unsupported("it mixes the images of a batch")
    if "c" in letters:
        node = _reduce_channels(trace, call, node, trace.channels(x))
    kept = [i for i in range(x.rank) if i not in reduced or call.get("keepdims", 1)]
    return trace.view(node, ["" if i in reduced else axes[i] for i in kept])


def _reduce_channels(trace: Trace, call: Call, node: str, count: int) -> str:
    if call.op != "ReduceMax":
        weights = np.full((1, count, *[1] * trace.rank), 1 / count if call.op == "ReduceMean" else 1, "f4")
        return trace.add(call, ops.Conv(weights, np.zeros(1, np.float32)), node)
    while count > 1:  # the maximum of the two halves, which overlap where the count is odd
        half = (count + 1) // 2
        halves = (ops.Channels(tuple(range(start, start + half))) for start in (0, count - half))
        parts = [trace.add(call, op, node, part=True) for op in halves]
        node, count = trace.add(call, ops.Binary("maximum"), *parts, part=half > 1), half
    return node


def _batch_norm(trace: Trace, call: Call) -> Tensor:
    x, epsilon = call.tensor(), call.number("epsilon", 1e-5)
    axes = trace.channel_axes(x, 1)
    gamma, beta, mean, variance = (call.floats(index, (trace.channels(x),)) for index in range(1, 5))
    if len(call.inputs) != 5 or variance.min() + np.float32(epsilon) <= 0:
        raise Unsupported("its variances are missing or not above zero")
    return trace.view(trace.add(call, ops.BatchNorm(gamma, beta, mean, variance, epsilon), x.node), axes)


def _group_norm(trace: Trace, call: Call) -> Tensor:
    """Exporters write group norm as an instance norm of the tensor reshaped to N × groups × the rest."""
    x, channels = call.tensor(), trace.channels(call.tensor())
    batch, length = x.dims[trace.probes[0]][:2]
    groups = call.get("num_groups", length)
    steady = trace.always(lambda p: x.dims[p][:2] == (trace.shapes[x.node][p].batch, length))
    slowest = "n" * (batch > 1) + "c" * (length > 1)
    if not steady or channels % length or not trace.order(x).startswith(slowest):
        raise Unsupported("its input's second axis is not the channels, or groups of them")
    if not isinstance(groups, int) or groups < 1 or length % groups:
        raise Unsupported(f"{length} channels do not divide into {groups} groups")
    count = groups if call.opset < 21 else length
    gamma, beta = (call.floats(index, (count,)).repeat(channels // count) for index in (1, 2))
    if (epsilon := call.number("epsilon", 1e-5)) < 0:
        raise Unsupported("its epsilon is negative")
    return Tensor(x.dims, trace.add(call, ops.GroupNorm(gamma, beta, groups, epsilon), x.node), x.order)


def _softmax(trace: Trace, call: Call) -> Image:
    x = call.tensor()
    axis = range(x.rank)[call.get("axis", 1 if call.opset < 13 else -1)]
    over = "".join(trace.axes(x)[axis : None if call.opset < 13 else axis + 1])  # it used to flatten
    if over != ("c" if trace.channels(x) > 1 else ""):
        raise Unsupported("it is not over the channels alone")
    if call.op == "LogSoftmax":
        return Decision(x.dims, x, Unsupported("it is supported only at the model's end", call.label))
    return Tensor(x.dims, trace.add(call, ops.Softmax(), x.node), x.order)


def _arg_max(trace: Trace, call: Call) -> Decision:
    x, axis = call.inputs[0], call.get("axis", 0)
    x = x.source if isinstance(x, Decision) and x.dims == x.source.dims else call.tensor()
    if trace.axes(x)[axis] != "c":
        raise Unsupported("it is not over the channels")
    axes = trace.axes(x)
    axes[axis : axis + 1 or None] = [""] * bool(call.get("keepdims", 1))
    problem = Unsupported("it is supported only at the model's end", call.label)
    return Decision(trace.view(x.node, axes).dims, x, problem)


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    "ArgMax": _arg_max,
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Gemm": _dense,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LogSoftmax": _softmax,
    "MatMul": _dense,
    "MaxPool": _pool,
    "ReduceMax": _reduce,
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
    "Softmax": _softmax,
}
