"""Tensors that are joined only to share some layers, and are then cut apart again.

Siamese networks join their images along the batch, and coordinate attention its rows' and columns' means
end to end. The layers in between are added once for each part.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from unetcl.formats.onnx import constants, pointwise
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Image, Pending, Probe, Tensor, Unsupported

_POINTWISE = {*pointwise.RULES, "BatchNormalization", "Cast", "Concat", "Conv", "Dropout", "Identity"}
_PER_IMAGE = {"AveragePool", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Pad"}
_PER_IMAGE |= {"InstanceNormalization", "Resize"}


@dataclass(frozen=True)
class Joined(Pending):
    axis: int
    parts: list[Image]


def join(trace: Trace, call: Call) -> Joined | None:
    """For a Concat along any axis but the channels."""
    first = call.inputs[0]
    if not call.inputs[1:] or not all(isinstance(x, Tensor) for x in call.inputs):
        return None
    axis = range(first.rank)[call.attributes["axis"]]
    if first.rank != len(trace.letters) or axis == 1 or any(trace.axes(x)[1] != "c" for x in call.inputs):
        return None
    reason = f"it joins along axis {axis}, which is not the channels, and the parts do not stay apart"
    return _joined(trace, Joined({}, first, Unsupported(reason, call.label), axis, []), call.inputs)


def _joined(trace: Trace, like: Joined, parts: list[Image]) -> Joined:
    def dims(probe: Probe) -> tuple[int, ...]:
        lengths, axis = [x.dims[probe] for x in parts], like.axis
        if len({(*one[:axis], *one[axis + 1 :]) for one in lengths}) > 1:
            raise ValueError("they differ on another axis")
        return *lengths[0][:axis], sum(one[axis] for one in lengths), *lengths[0][axis + 1 :]

    return replace(like, dims=trace.each(dims), parts=parts)


def follow(trace: Trace, call: Call, run: Callable[[Call], list[Any]]) -> list[Any]:
    """The results of a node that reads a Joined. `run` gives those of one that does not."""
    x = next(value for value in call.inputs if isinstance(value, Joined))
    if call.op in ("Slice", "Split"):
        return _cut(trace, call, x)
    known = call.op in _POINTWISE or (call.op in _PER_IMAGE and x.axis == 0)
    images = [value for value in call.inputs if isinstance(value, Image)]
    alike = all(isinstance(y, Joined) and _spans(trace, y) == _spans(trace, x) for y in images)
    if not (known and alike) or call.get("axis", 1) != 1 or call.is_training:
        raise x.problem
    parts = []
    for number in range(len(x.parts)):
        inputs = [y.parts[number] if isinstance(y, Joined) else y for y in call.inputs]
        one = replace(call, name=trace.free_name(call.name), inputs=inputs)
        parts.append(_mixed(trace, one, x, run) if call.op == "Conv" and x.axis else run(one)[0])
    if any(part.rank != x.rank for part in parts):
        raise x.problem
    if _spans(trace, result := _joined(trace, x, parts)) != _spans(trace, x):
        raise x.problem
    return [result]


def _mixed(trace: Trace, call: Call, x: Joined, run: Callable[[Call], list[Any]]) -> Tensor:
    """A 1×1 convolution of a part whose spatial axes may have changed places."""
    if max(*call.floats(1).shape[2:], *call.get("strides", [1])) > 1 or any(call.get("pads", ())):
        raise x.problem
    part = call.tensor()
    axes = trace.channel_axes(part, 1)
    (y,) = run(replace(call, inputs=[trace.view(part.node, trace.letters), *call.inputs[1:]]))
    return trace.view(y.node, axes)


def _spans(trace: Trace, x: Joined) -> list[list[tuple[int, range]]]:
    """At each probe, the axis and the positions on it that each part has."""
    ends = (accumulate((part.dims[probe][x.axis] for part in x.parts), initial=0) for probe in trace.probes)
    return [[(x.axis, range(*span)) for span in pairwise(at)] for at in ends]


def _cut(trace: Trace, call: Call, x: Joined) -> list[Image]:
    chosen = set()
    for probe, spans in zip(trace.probes, _spans(trace, x), strict=True):
        dims = x.dims[probe]
        if call.op == "Split":
            axis = range(x.rank)[call.get("axis", 0)]
            points = [0, *constants.split_points(call, dims[axis], probe), dims[axis]]
            cuts = [(axis, range(*span)) for span in pairwise(points)]
        else:
            taken = [
                range(n)[part] for n, part in zip(dims, constants.slices(call, x.rank, probe), strict=True)
            ]
            cuts = [(axis, span) for axis, span in enumerate(taken) if span != range(dims[axis])]
        if len(cuts) != call.outputs or any(cut not in spans for cut in cuts):
            raise x.problem
        chosen.add(tuple(map(spans.index, cuts)))
    if len(chosen) > 1:
        raise x.problem
    return [x.parts[number] for number in chosen.pop()]
