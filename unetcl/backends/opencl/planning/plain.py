"""Launches of the plain kernels in kernels/layers: one op at a time, on any device and in any layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unetcl.backends.opencl.planning import channels, fused, sampling, statistics, terms
from unetcl.backends.opencl.planning.launching import launch_places, per_channel
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program, Table, Tensor
from unetcl.backends.opencl.planning.statistics import Summary
from unetcl.backends.opencl.planning.terms import activation_argument
from unetcl.graph import Node, Shape, ops
from unetcl.graph.shape import Array, ceil_div

CONV_PIXELS = 4  # that one work-item of a plain convolution computes
_BINARY_KINDS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")


def emit(node: Node, plan: Plan) -> None:
    next(_EMITTERS[kind] for kind in type(node.op).__mro__ if kind in _EMITTERS)(node.op, node, plan)


def _launch(plan: Plan, name: str, out: Tensor, *args: Any, kernel: str = "", count: int = 0) -> None:
    """Launch layers/<name>.cl, by default with a work-item for each output vector. The output comes last."""
    program = Program.of(f"layers/{name}.cl", **out.layout.defines)
    plan.launch_each(program, kernel or name, count or out.layout.vectors(out.shape), *args, out, out.shape)


def _unary(node: Node, plan: Plan) -> tuple[Tensor, Tensor]:
    source = plan.input(node.inputs[0])
    return source, plan.output(node.name, source.layout)


def _conv(op: ops.Conv | ops.ConvTranspose, node: Node, plan: Plan) -> None:
    source, out = plan.input(node.inputs[0], plan.layout), plan.output(node.name)
    shape, lanes, (outputs, inputs) = (
        plan.graph_shapes[node.inputs[0]],
        plan.layout.lanes,
        op.weights.shape[:2],
    )
    bias = per_channel(node.name, plan.layout, op.bias)
    pads = op.pads(shape) if isinstance(op, ops.Conv) else op.crop
    axes = zip(op.weights.shape[2:], op.stride, op.dilation, pads[: shape.rank], strict=True)
    deep, down, across = [(1, 1, 1, 0), *axes][-3:]
    window = tuple(value for pair in zip(down, across, strict=True) for value in pair)
    depth = *deep, shape.depth, plan.graph_shapes[node.name].depth
    if isinstance(op, ops.Conv) and op.groups == outputs and inputs == 1:
        taps = Constant(
            (node.name, "depthwise", lanes),
            lambda: pad_axis(op.weights, 0, lanes).reshape(-1, lanes, op.weights[0].size).transpose(0, 2, 1),
        )
        _launch(plan, "conv_depthwise", out, source, source.shape, taps, bias, window, depth)
        return

    # A block of outputs reads the channels of every group that it touches, with zero weights for the others'.
    starts = np.arange(outputs) // (outputs // op.groups) * inputs
    span = max(int(np.ptp(starts[at : at + lanes])) for at in range(0, outputs, lanes)) + inputs
    firsts = np.minimum(starts[::lanes], source.shape.channels - span).astype(np.int32)

    def pack() -> Array:
        spread = weights = op.weights.reshape(outputs, inputs, -1)
        if op.groups > 1:
            spread = np.zeros((outputs, span, weights.shape[2]), np.float32)
            for channel, start in enumerate(starts - firsts.repeat(lanes)[:outputs]):
                spread[channel, start : start + inputs] = weights[channel]
        return pad_axis(spread, 0, lanes).reshape(-1, lanes, *spread.shape[1:]).transpose(0, 3, 2, 1)

    packed = Constant((node.name, "plain", lanes), pack)
    args = source, source.shape, packed, bias, Table(firsts), span, window, depth
    if isinstance(op, ops.Conv):
        strips = out.shape._replace(width=ceil_div(out.shape.width, CONV_PIXELS))
        _launch(plan, "conv", out, *args, count=out.layout.vectors(strips))
    else:
        _launch(plan, "conv_transpose", out, *args)


def _identity(op: ops.Identity, node: Node, plan: Plan) -> None:
    plan.tensors[node.name] = plan.input(node.inputs[0])


def _affine(op: ops.Affine, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    _launch(plan, "affine", out, source, per_channel(node.name, out.layout, op.scale, op.shift))


def _batch_norm(op: ops.BatchNorm, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    parameters = per_channel(node.name, out.layout, op.gamma, op.beta, op.rmean, op.rvar)
    _launch(plan, "batch_norm", out, source, parameters, float(op.epsilon))


def _statistics(node: Node, plan: Plan, summary: Summary) -> tuple[Memory, int]:
    """A table of them, and the vectors in each of its rows."""
    source, shape = plan.input(node.inputs[0]), plan.graph_shapes[node.inputs[0]]
    norm = (node.name, node.op) if isinstance(node.op, ops.GroupNorm) else None
    partials = fused.measure(source, shape.depth, plan, peak=summary is Summary.PEAK)
    table = statistics.merge(plan, partials, summary, norm)
    return table, terms.padded(shape.channels) // source.layout.lanes


def _global_pool(op: ops.GlobalPool, node: Node, plan: Plan) -> None:
    summary = {"max": Summary.PEAK, "average": Summary.MEAN, "sum": Summary.SUM}[op.kind]
    launch_places(plan, "global_pool", _unary(node, plan)[1], *_statistics(node, plan, summary))


def _group_norm(op: ops.GroupNorm, node: Node, plan: Plan) -> None:
    source, out = (_by_sample(each, plan.graph_shapes[node.name].batch) for each in _unary(node, plan))
    beta = per_channel(node.name, out.layout, op.beta)
    launch_places(plan, "group_norm", out, source, *_statistics(node, plan, Summary.SCALE_AND_MEAN), beta)


def _activation(op: ops.Activation, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    if op.kind in ("relu", "sigmoid"):
        _launch(plan, op.kind, out, source)
    else:
        _launch(plan, "activation", out, source, activation_argument(op))


def _prelu(op: ops.PRelu, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    _launch(plan, "relu", out, source, per_channel(node.name, out.layout, op.slope), kernel="prelu")


def _binary(op: ops.Binary, node: Node, plan: Plan) -> None:
    size, operands = plan.graph_shapes[node.name].size, []
    for name in node.inputs:
        tensor, shape = plan.input(name, plan.layout), plan.graph_shapes[name]
        if shape.size != size and max(shape.size) > 1:  # such as a single row, which is first repeated
            positions = [np.arange(wanted) % found for wanted, found in zip(size, shape.size, strict=True)]
            tensor = sampling.picked(plan, tensor, shape, positions)
        operands.append(_by_sample(tensor, shape.batch))
    (a, b), out = operands, _by_sample(plan.output(node.name), plan.graph_shapes[node.name].batch)
    launch_places(plan, "binary", out, a, a.shape, b, b.shape, _BINARY_KINDS.index(op.kind))


def _by_sample(tensor: Tensor, samples: int) -> Tensor:
    """The same memory, with each volume's slices one below the other as a tall image."""
    batch, channels, height, width = tensor.shape
    return tensor._replace(shape=Shape(samples, channels, batch // samples * height, width))


_EMITTERS: dict[type[ops.Op], Callable[[Any, Node, Plan], None]] = {
    ops.Conv: _conv,
    ops.ConvTranspose: _conv,
    ops.Identity: _identity,
    ops.Affine: _affine,
    ops.BatchNorm: _batch_norm,
    ops.GroupNorm: _group_norm,
    ops.Activation: _activation,
    ops.PRelu: _prelu,
    ops.Binary: _binary,
    ops.GlobalPool: _global_pool,
    ops.Softmax: channels.softmax,
    ops.ChannelNorm: channels.channel_norm,
    ops.Concat: channels.concat,
    ops.Channels: channels.pick,
    ops.Pool: sampling.pool,
    ops.AdaptivePool: sampling.pool,
    ops.Resize: sampling.resize,
    ops.Pad: sampling.pad,
    ops.PixelShuffle: sampling.shuffle,
    ops.PixelUnshuffle: sampling.shuffle,
}
