"""Nodes that only move values: reshapes, transposes, joins, slices and repeats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from unetcl.formats.onnx import constants, shuffles
from unetcl.formats.onnx.file import FLOAT_TYPES
from unetcl.formats.onnx.pieces import Groups, order_of, pick, pieces_of
from unetcl.formats.onnx.sizes import crop_by, resize_to, settle
from unetcl.formats.onnx.trace import MAX_CHANNELS, Trace
from unetcl.formats.onnx.values import (
    Call,
    Curve,
    Decision,
    Dims,
    Image,
    Line,
    Padded,
    Probe,
    Repeated,
    Stacked,
    Tensor,
    Unsupported,
    Varying,
)
from unetcl.graph import ops


def _new_dims(trace: Trace, call: Call) -> Dims:
    def dims(probe: Probe) -> tuple[int, ...]:
        others = [call.known(index, probe=probe) for index in range(1, len(call.inputs))]
        x = constants.hollow(call.inputs[0].dims[probe])
        return constants.RULES[call.op](replace(call, inputs=[x, *others])).shape

    return trace.each(dims)


def _reshape(trace: Trace, call: Call) -> Image:
    x = call.inputs[0]
    if isinstance(x, Decision):
        return replace(x, dims=_new_dims(trace, call))
    if isinstance(x, shuffles.Interleaved):
        return shuffles.merge(trace, call, x, _new_dims(trace, call))
    if isinstance(x, Curve):
        source = _reshape(trace, replace(call, inputs=[x.source, *call.inputs[1:]]))
        return replace(x, dims=source.dims, source=cast(Tensor, source))
    x = _upsample(trace, call, x) if isinstance(x, Repeated) else call.tensor()
    return Tensor(_new_dims(trace, call), x.node, x.order, x.curves)


def _upsample(trace: Trace, call: Call, x: Repeated) -> Tensor:
    """Copies that follow each row or column directly, once merged with it, are a nearest upsampling."""
    axes, scale, last = trace.axes(x.source), dict.fromkeys(trace.spatial, 1), ""
    for axis, letters in enumerate(axes):
        (count, *others) = {x.dims[p][axis] // x.source.dims[p][axis] for p in trace.probes}
        if count > 1 and (others or letters or last not in scale):
            raise x.problem
        last = letters[-1:] or last
        if count > 1:
            scale[last] *= count
    return Tensor(
        x.dims, _enlarge(trace, call, x.source.node, tuple(map(float, scale.values()))), x.source.order
    )


def _enlarge(trace: Trace, call: Call, source: str, factors: tuple[float, ...]) -> str:
    """A nearest upsampling. Exporters do one axis after another, and those become one."""
    node = trace.nodes[source]
    if isinstance(before := node.op, ops.Resize) and len(node.inputs) == 1 and not before.size:
        plain = (before.mode, before.rule, before.rounding) == ("nearest", "asymmetric", "floor")
        if plain and all(factor.is_integer() for factor in before.scale):
            source, factors = node.inputs[0], tuple(np.multiply(factors, before.scale).tolist())
    return trace.add(call, ops.Resize("nearest", factors), source)


def _transpose(trace: Trace, call: Call) -> Image:
    x = call.inputs[0]
    follows = isinstance(x, Curve | Padded | Repeated) or (
        isinstance(x, Decision) and x.dims == x.source.dims
    )
    source = x.source if follows else call.tensor()
    dims, permutation = _new_dims(trace, call), call.get("perm") or range(x.rank)[::-1]
    if not follows and sum(map(len, pieces_of(trace, source))) > len(trace.order(source)):
        return shuffles.transpose(trace, call, source, permutation, dims)
    axes = trace.axes(source)
    moved = trace.view(source.node, [axes[axis] for axis in permutation])
    return replace(x, dims=dims, source=moved) if follows else replace(moved, curves=source.curves)


def _unchanged(trace: Trace, call: Call) -> Any:
    x = call.inputs[0]
    if call.op == "Dropout" and any(call.integers(2)) and not np.array_equal(call.known(1), 0):
        raise Unsupported("it is in training mode: call model.eval() before exporting")
    if isinstance(x, Decision):
        return x
    like = call.inputs[1] if call.op == "CastLike" else None
    if call.get("to", FLOAT_TYPES[0]) not in FLOAT_TYPES or (
        isinstance(like, np.ndarray) and like.dtype.kind != "f"
    ):
        raise Unsupported("it turns the image into whole numbers")
    return x if isinstance(x, Image) else np.asarray(call.known(0), np.float32)


def _is_empty(x: Any) -> bool:
    """An encoder that lacks a level gives the decoder a tensor of no channels for it."""
    return all(
        isinstance(at, np.ndarray) and not at.size
        for at in (x.at.values() if isinstance(x, Varying) else [x])
    )


def _repeat_lines(trace: Trace, call: Call, first: Line) -> Tensor:
    """Keras 2 upsamples a volume by splitting it into lines, and joining each one several times."""
    x, axis = first.source, first.axis
    length = x.dims[trace.probes[0]][axis]
    times = len(call.inputs) // length
    places = [
        line.place
        for line in call.inputs
        if isinstance(line, Line) and line.source is x and line.axis == axis
    ]
    if (
        range(x.rank)[call.attributes["axis"]] != axis
        or len(places) < len(call.inputs)
        or places != sorted(list(range(length)) * times)
    ):
        raise first.problem
    factors = tuple(float(times if letter == trace.axes(x)[axis] else 1) for letter in trace.spatial)
    return trace.view(_enlarge(trace, call, x.node, factors), trace.axes(x))


def _concat(trace: Trace, call: Call) -> Image:
    if isinstance(call.inputs[0], Line):
        return _repeat_lines(trace, call, call.inputs[0])
    call = settle(trace, replace(call, inputs=[x for x in call.inputs if not _is_empty(x)]))
    parts = [call.tensor(index) for index in range(len(call.inputs))]
    if len(parts) == 1:
        return parts[0]
    first, axis = parts[0], range(parts[0].rank)[call.attributes["axis"]]
    if trace.channels(first) > 1 and not trace.axes(first)[axis] and first.rank > len(trace.letters):
        if any(
            trace.axes(x) != trace.axes(first) or trace.channels(x) != trace.channels(first) for x in parts
        ):
            raise Unsupported("its inputs differ in shape")
        dims = {p: (*first.dims[p][:axis], len(parts), *first.dims[p][axis + 1 :]) for p in trace.probes}
        problem = Unsupported("it stacks images, which only a sum, mean or maximum may follow", call.label)
        joined = None
        if "".join(trace.axes(first)[axis:]).startswith("c"):
            joined = Tensor(dims, trace.add(call, ops.Concat(), *(x.node for x in parts)), first.order)
        return Stacked(dims, first, problem, axis, parts[1:], joined)
    axes, *others = (trace.channel_axes(x, axis) for x in parts)
    if any(other != axes for other in others):
        trace.add(call, ops.Concat(), *(x.node for x in parts))  # sizes that differ are the likelier cause
        raise Unsupported("its inputs are laid out differently")
    return trace.view(trace.add(call, ops.Concat(), *(x.node for x in parts)), axes)


def _pick(trace: Trace, call: Call, x: Tensor, axes: Sequence[str], indices: Sequence[int]) -> Tensor:
    call = replace(call, name=trace.free_name(call.name))
    return trace.view(pick(trace, call, x.node, np.array(indices, np.int64)), axes)


def _slice(trace: Trace, call: Call) -> Image:
    x: Any = call.inputs[0] if isinstance(call.inputs[0], Padded) else call.tensor()
    axes = trace.axes(x.source if isinstance(x, Padded) else x)
    picks, steps = set(), dict.fromkeys(trace.spatial, 1)

    def amounts(probe: Probe) -> Any:
        crop = dict.fromkeys(trace.spatial, (0, 0))
        for letters, length, part in zip(
            axes, x.dims[probe], constants.slices(call, x.rank, probe), strict=True
        ):
            taken = range(length)[part]
            if not taken:
                raise ValueError("nothing would be left")
            if letters == "c":
                picks.add(taken)
            elif letters in crop and taken.step > 0:
                crop[letters], steps[letters] = (-taken.start, taken.stop - length), taken.step
            elif taken != range(length):
                raise Unsupported("only channels, and rows or columns in their own order, can be sliced")
        return tuple(ends[side] for side in (0, 1) for ends in crop.values())

    crops = trace.each(amounts)
    if len(picks) > 1:
        raise Unsupported("its channels depend on the image's size")
    if picks and picks != {range(x.dims[trace.probes[0]][axes.index("c")])}:
        x = _pick(trace, call, call.tensor(), axes, picks.pop())
    call, skips = replace(call, name=trace.free_name(call.name)), max(steps.values()) > 1
    if set(crops.values()) != {trace.no_pads}:
        x = crop_by(trace, call.as_step(skips), x, crops)
    if not skips:
        return x
    x, every = replace(call, inputs=[x]).tensor(), ops.Pool("max", (1,) * trace.rank, tuple(steps.values()))
    return trace.view(trace.add(call, every, x.node), trace.layout(x))


def _gather(trace: Trace, call: Call) -> Tensor:
    x, indices, axis = call.tensor(), call.known(1), call.get("axis", 0)
    axes, channels = Groups.of(trace, x)
    if indices.size == 1 and not axes[axis]:  # such as the only image of the batch
        return Tensor(_new_dims(trace, call), x.node, x.order)
    if axes[axis] not in ("", "c"):
        raise Unsupported(f"it works along axis {axis}, which is not the channels")
    constants.bounded([channels.size // channels.shape[axis], indices.size])
    axes[axis] = "c"
    return Tensor(
        _new_dims(trace, call), pick(trace, call, x.node, channels.take(indices, axis)), order_of(axes)
    )


def _split(trace: Trace, call: Call) -> Sequence[Image]:
    x = call.tensor()
    axis = range(x.rank)[call.get("axis", 0)]
    singly = set(call.integers(1, "split")) <= {1} and trace.always(lambda p: x.dims[p][axis] == call.outputs)
    if singly and trace.axes(x)[axis] in tuple(trace.spatial):
        dims = {p: (*x.dims[p][:axis], 1, *x.dims[p][axis + 1 :]) for p in trace.probes}
        problem = Unsupported(f"it works along axis {axis}, which is not the channels", call.label)
        return [Line(dims, x, problem, axis, place) for place in range(call.outputs)]
    axes, count = trace.channel_axes(x, call.get("axis", 0)), trace.channels(x)
    parts = np.split(np.arange(count), constants.split_points(call, count))
    return [_pick(trace, call, x, axes, part.tolist()) for part in parts]


def _repeat(trace: Trace, call: Call) -> Image:
    x = call.tensor()

    def repeated(probe: Probe) -> tuple[int, ...]:
        given = tuple(call.integers(1, probe=probe))
        if min(given, default=1) < 1:
            raise ValueError(f"it repeats to {given}")
        if call.op == "Expand":
            return np.broadcast_shapes(x.dims[probe], given)
        return tuple(map(math.prod, zip(x.dims[probe], given, strict=True)))

    dims = trace.each(repeated)
    rank = len(dims[trace.probes[0]])
    x = Tensor({p: (1,) * (rank - x.rank) + x.dims[p] for p in dims}, x.node, x.order)
    if x.dims == dims:
        return x
    problem = Unsupported("it repeats the image in a way that is not supported", call.label)
    if rank > len(trace.letters):
        return Repeated(dims, x, problem)
    layout = trace.layout(x)
    grown = {letter for i, letter in enumerate(layout) if any(dims[p][i] != x.dims[p][i] for p in dims)}
    counts = {dims[probe][layout.index("c")] for probe in dims} if "c" in grown else set()
    if grown == {"c"} and len(counts) == 1 and (count := counts.pop()) <= MAX_CHANNELS:
        result = _pick(trace, call, x, layout, [index % trace.channels(x) for index in range(count)])
        return replace(result, compact=x if trace.channels(x) == 1 else None)
    if grown <= set(trace.spatial) and not grown & trace.extent(x.node):
        sizes = {p: tuple(dims[p][layout.index(axis)] for axis in trace.spatial) for p in dims}
        node = resize_to(trace, call, ops.Resize("nearest", (1.0,) * trace.rank), x.node, sizes)
        return replace(trace.view(node, layout), compact=x)
    raise problem


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], _reshape),
    **dict.fromkeys(["Cast", "CastLike", "Dropout", "Identity"], _unchanged),
    "Concat": _concat,
    "Expand": _repeat,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Tile": _repeat,
    "Transpose": _transpose,
}
