"""The ops that normalise. spelled.py finds the norms that are written as arithmetic."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.formats.notices import OWN_STATISTICS
from unetcl.formats.onnx.arithmetic import apply, combine, per_channel
from unetcl.formats.onnx.reductions import reduce_axes
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Image, Tensor, Unsupported
from unetcl.graph import ops


def _epsilon(call: Call) -> float:
    if (epsilon := call.number("epsilon", 1e-5)) < 0:
        raise Unsupported("its epsilon is negative")
    return epsilon


def _divide_by_root(trace: Trace, call: Call, x: Tensor, variance: Tensor) -> Tensor:
    step = call.as_step()
    variance = combine(trace, step, "add", variance, np.array(_epsilon(call)))
    return combine(trace, step, "divide", x, apply(trace, step, ops.Activation("sqrt"), variance))


def _batch_norm(trace: Trace, call: Call) -> Tensor:
    if isinstance(call.inputs[3], Image) and not call.is_training:
        return _by_computed_statistics(trace, call)
    x, count = call.tensor(), trace.channels(call.tensor())
    trace.channel_axes(x, 1)
    gamma, beta = (call.floats(index, (count,)) for index in (1, 2))
    if call.is_training:
        if "n" in trace.long_axes(x.node):
            raise Unsupported(
                "it is in training mode, and mixes the images of a batch: export a batch of one"
            )
        trace.notes.append(OWN_STATISTICS)
        return apply(trace, call, ops.GroupNorm(gamma, beta, count, _epsilon(call)), x)
    means, variances = (call.floats(index, (count,)) for index in (3, 4))
    if len(call.inputs) != 5 or variances.min() + np.float32(epsilon := call.number("epsilon", 1e-5)) <= 0:
        raise Unsupported("its variances are missing or not above zero")
    return apply(trace, call, ops.BatchNorm(gamma, beta, means, variances, epsilon), x)


def _by_computed_statistics(trace: Trace, call: Call) -> Tensor:
    """TensorFlow's layer norm is one of these too, with the pixels in the channels' place."""
    x, step = call.tensor(), call.as_step()
    if trace.axes(x)[1] == "c":
        trace.notes.append(OWN_STATISTICS)
    later = (1,) * (x.rank - 2)
    gamma, beta = (call.floats(index).reshape(-1, *later) for index in (1, 2))
    mean, variance = (
        replace(y, dims={probe: (*y.dims[probe], *later) for probe in trace.probes})
        for y in map(call.tensor, (3, 4))
    )
    normal = _divide_by_root(trace, call, combine(trace, step, "subtract", x, mean), variance)
    return combine(trace, call, "add", combine(trace, step, "multiply", normal, gamma), beta)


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
    return apply(trace, call, ops.GroupNorm(gamma, beta, groups, _epsilon(call)), x)


def _last_axes(call: Call) -> range:
    rank = call.tensor().rank
    return range(range(rank)[call.get("axis", -1)], rank)


def _layer_norm(trace: Trace, call: Call) -> Tensor:
    x, bias = call.tensor(), np.zeros(1) if call.known(2) is None else call.floats(2)
    letters = "".join(trace.axes(x)[axis] for axis in _last_axes(call))
    over_all = set(letters) == set(trace.order(x)) - {"n"}
    if letters != "c" and not over_all:
        raise Unsupported("it must normalise the channels of each pixel, or all of an image")
    (_, gamma), (_, beta) = (per_channel(trace, call, x, values) for values in (call.floats(1), bias))
    gamma, beta, epsilon = gamma.astype(np.float32), beta.astype(np.float32), _epsilon(call)
    op = ops.ChannelNorm(gamma, beta, epsilon) if letters == "c" else ops.GroupNorm(gamma, beta, 1, epsilon)
    return apply(trace, call, op, x)


def _rms_norm(trace: Trace, call: Call) -> Tensor:
    x, step = call.tensor(), call.as_step()
    power = reduce_axes(trace, step, "average", combine(trace, step, "multiply", x, x), _last_axes(call))
    return combine(trace, call, "multiply", _divide_by_root(trace, call, x, power), call.floats(1))


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
}
