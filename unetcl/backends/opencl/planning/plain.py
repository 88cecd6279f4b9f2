"""Launches of the plain kernels in kernels/layers: one op at a time, on any device and in any layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unetcl.backends.opencl.planning.layout import Layout, pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program, Table, Tensor
from unetcl.backends.opencl.planning.terms import activation_argument
from unetcl.graph import Node, ops
from unetcl.graph.placement import PlacedResize
from unetcl.graph.shape import Array, ceil_div

CONV_PIXELS = 4  # that one work-item of a plain convolution computes
REDUCE_PARTS = 64  # work-items that share the pixels of one image in a reduction
_BINARY_KINDS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_PAD_MODES = ("constant", "reflect", "symmetric", "edge")


def emit(node: Node, plan: Plan) -> None:
    _EMITTERS[type(node.op)](node.op, node, plan)


def _launch(plan: Plan, name: str, out: Tensor, *args: Any, kernel: str = "", count: int = 0) -> None:
    """Launch layers/<name>.cl, by default with a work-item for each output vector. The output comes last."""
    program = Program.of(f"layers/{name}.cl", **out.layout.defines)
    plan.launch_each(program, kernel or name, count or out.layout.vectors(out.shape), *args, out, out.shape)


def _unary(node: Node, plan: Plan) -> tuple[Tensor, Tensor]:
    source = plan.input(node.inputs[0])
    return source, plan.output(node.name, source.layout)


def _per_channel(node: Node, layout: Layout, *arrays: Array) -> Constant:
    """[block][array][lanes]"""

    def pack() -> Array:
        rows = pad_axis(np.array(arrays, np.float32), 1, layout.lanes)
        return rows.reshape(len(arrays), -1, layout.lanes).transpose(1, 0, 2)

    return Constant((node.name, "per channel", layout.lanes), pack)


def _conv(op: ops.Conv | ops.ConvTranspose, node: Node, plan: Plan) -> None:
    source, out = plan.input(node.inputs[0], plan.layout), plan.output(node.name)
    lanes, (outputs, inputs, *kernel) = plan.layout.lanes, op.weights.shape
    bias = _per_channel(node, plan.layout, op.bias)
    pads = op.pads(source.shape) if isinstance(op, ops.Conv) else op.crop
    window = (*kernel, *op.stride, *op.dilation, *pads[:2])
    if isinstance(op, ops.Conv) and op.groups == outputs and inputs == 1:
        taps = Constant(
            (node.name, "depthwise", lanes),
            lambda: pad_axis(op.weights, 0, lanes).reshape(-1, lanes, *kernel).transpose(0, 2, 3, 1),
        )
        _launch(plan, "conv_depthwise", out, source, source.shape, taps, bias, window)
        return

    # A block of outputs reads the channels of every group that it touches, with zero weights for the others'.
    starts = np.arange(outputs) // (outputs // op.groups) * inputs
    span = max(int(np.ptp(starts[at : at + lanes])) for at in range(0, outputs, lanes)) + inputs
    firsts = np.minimum(starts[::lanes], source.shape.channels - span).astype(np.int32)

    def pack() -> Array:
        spread = op.weights
        if op.groups > 1:
            spread = np.zeros((outputs, span, *kernel), np.float32)
            for channel, start in enumerate(starts - firsts.repeat(lanes)[:outputs]):
                spread[channel, start : start + inputs] = op.weights[channel]
        return pad_axis(spread, 0, lanes).reshape(-1, lanes, span, *kernel).transpose(0, 3, 4, 2, 1)

    args = (
        source,
        source.shape,
        Constant((node.name, "plain", lanes), pack),
        bias,
        Table(firsts),
        span,
        window,
    )
    if isinstance(op, ops.Conv):
        strips = out.shape._replace(width=ceil_div(out.shape.width, CONV_PIXELS))
        _launch(plan, "conv", out, *args, count=out.layout.vectors(strips))
    else:
        _launch(plan, "conv_transpose", out, *args)


def _identity(op: ops.Identity, node: Node, plan: Plan) -> None:
    plan.tensors[node.name] = plan.input(node.inputs[0])


def _affine(op: ops.Affine, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    _launch(plan, "affine", out, source, _per_channel(node, out.layout, op.scale, op.shift))


def _batch_norm(op: ops.BatchNorm, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    parameters = _per_channel(node, out.layout, op.gamma, op.beta, op.rmean, op.rvar)
    _launch(plan, "batch_norm", out, source, parameters, float(op.epsilon))


def _partials(plan: Plan, source: Tensor, maximum: bool) -> Memory:
    """Each part's mean (or maximum) and its sum of squared deviations: [block][batch][part][2][lanes]."""
    count = source.layout.blocks(source.shape.channels) * source.shape.batch * REDUCE_PARTS
    partials = Memory(count * 2 * source.layout.lanes * 4)
    program = Program.of("layers/reduce.cl", **source.layout.defines)
    plan.launch_each(program, "reduce_parts", count, source, source.shape, int(maximum), partials)
    return partials


def _global_pool(op: ops.GlobalPool, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    partials = _partials(plan, source, op.kind == "max")
    _launch(plan, "reduce", out, partials, source.shape, int(op.kind == "max"), kernel="global_pool")


def _group_norm(op: ops.GroupNorm, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    partials, layout, shape = _partials(plan, source, False), out.layout, out.shape
    moments = Memory(layout.blocks(shape.channels) * shape.batch * 2 * layout.lanes * 4)
    program = Program.of("layers/reduce.cl", **layout.defines)
    count = shape.batch * op.groups
    plan.launch_each(program, "group_moments", count, partials, shape, op.groups, float(op.epsilon), moments)
    parameters = _per_channel(node, layout, op.gamma, op.beta)
    _launch(plan, "reduce", out, source, moments, parameters, kernel="group_norm")


def _activation(op: ops.Activation, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    if op.kind in ("relu", "sigmoid"):
        _launch(plan, op.kind, out, source)
    else:
        _launch(plan, "activation", out, source, activation_argument(op))


def _prelu(op: ops.PRelu, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    _launch(plan, "relu", out, source, _per_channel(node, out.layout, op.slope), kernel="prelu")


def _softmax(op: ops.Softmax, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    _launch(plan, "softmax", out, source, count=out.shape.batch * out.shape.height * out.shape.width)


def _pool(op: ops.Pool, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    pads = op.pads(source.shape)
    window = (*op.kernel, *op.stride, 1, 1, *pads[:2])
    if op.kind == "max":
        _launch(plan, "max_pool", out, source, source.shape, window)
        return
    top, left, bottom, right = pads if op.count_padding else ops.NO_PADS
    counted = -top, -left, source.shape.height + bottom, source.shape.width + right
    _launch(plan, "average_pool", out, source, source.shape, window, counted)


def _resize(op: ops.Resize, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    shapes = [plan.shapes[name] for name in node.inputs]
    rows, columns = (Table(np.rec.fromarrays(op.taps(axis, *shapes))) for axis in (0, 1))
    _launch(plan, "resize", out, source, source.shape, rows, columns, int(op.mode == "linear"))


def _pad(op: ops.Pad, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    top, left, _, _ = op.amounts(*(plan.shapes[name] for name in node.inputs))
    _launch(plan, "pad", out, source, source.shape, top, left, _PAD_MODES.index(op.mode), float(op.value))


def _concat(op: ops.Concat, node: Node, plan: Plan) -> None:
    sources = [plan.input(name, plan.layout) for name in node.inputs]
    out, first = plan.output(node.name), 0
    for source in sources:
        stop = first + source.shape.channels
        blocks = out.layout.blocks(stop) - first // out.layout.lanes
        count = blocks * out.shape.batch * out.shape.height * out.shape.width
        _launch(plan, "concat", out, source, first, stop, count=count)
        first = stop


def _channels(op: ops.Channels, node: Node, plan: Plan) -> None:
    source, out = _unary(node, plan)
    _launch(plan, "channels", out, source, Table(np.array(op.indices, np.int32)))


def _binary(op: ops.Binary, node: Node, plan: Plan) -> None:
    a, b = (plan.input(name, plan.layout) for name in node.inputs)
    _launch(plan, "binary", plan.output(node.name), a, a.shape, b, b.shape, _BINARY_KINDS.index(op.kind))


_EMITTERS: dict[type[ops.Op], Callable[[Any, Node, Plan], None]] = {
    ops.Conv: _conv,
    ops.ConvTranspose: _conv,
    ops.Identity: _identity,
    ops.Affine: _affine,
    ops.BatchNorm: _batch_norm,
    ops.GroupNorm: _group_norm,
    ops.Activation: _activation,
    ops.PRelu: _prelu,
    ops.Softmax: _softmax,
    ops.Pool: _pool,
    ops.GlobalPool: _global_pool,
    ops.Resize: _resize,
    PlacedResize: _resize,
    ops.Pad: _pad,
    ops.Concat: _concat,
    ops.Channels: _channels,
    ops.Binary: _binary,
}
