"""Resizing, padding and cropping: finds the op that gives the model's own sizes at every probe."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.formats.onnx.pieces import pick
from unetcl.formats.onnx.trace import MAX_CHANNELS, Trace
from unetcl.formats.onnx.values import Call, Image, Padded, Probe, Tensor, Unsupported, Varying, shortest
from unetcl.graph import ops
from unetcl.graph.shape import Size

RULES_OF_RESIZE = ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
NO_RULE = "it follows the image's size in a way that is not supported: export the model with a fixed size"
LARGEST_SIZE = 1 << 20


def _resize_op(trace: Trace, call: Call) -> ops.Resize:
    same = (1.0,) * trace.rank
    mode: Any = "nearest" if call.get("mode", "nearest") == "nearest" else "linear"
    if call.opset < 11:
        return ops.Resize(mode, same)
    rule = call.get("coordinate_transformation_mode", "half_pixel")
    rounding: Any = call.get("nearest_mode", "round_prefer_floor") if mode == "nearest" else "floor"
    if (rule, mode, rounding) == ("tf_half_pixel_for_nn", "nearest", "floor"):
        rule, rounding = "half_pixel", "round_prefer_ceil"  # floor(p + 0.5) either way
    if rule not in RULES_OF_RESIZE or rounding not in ROUNDINGS:
        raise Unsupported(f"its rule is {rule!r} with {rounding!r}")
    if call.get("mode") == "cubic":
        coefficient, inside = call.number("cubic_coeff_a", -0.75), bool(call.get("exclude_outside"))
        return ops.CubicResize(scale=same, rule=rule, coefficient=coefficient, exclude_outside=inside)
    return ops.Resize(mode, same, rule, rounding)


def _resize(trace: Trace, call: Call) -> Tensor:
    x, op = call.tensor(), _resize_op(trace, call)
    layout = trace.layout(x)
    axes, index = call.get("axes") or range(x.rank), 1 if call.opset < 11 else 2
    spatial = list(map(layout.index, trace.spatial))

    def scales(probe: Probe) -> Any:
        full = np.ones(x.rank, np.float32)
        full[list(axes)] = call.known(index, "scales", probe).reshape(len(axes))
        return full

    def target(probe: Probe) -> Size:
        dims = np.array(x.dims[probe])
        if sizes := call.integers(3, probe=probe):
            dims[list(axes)] = np.reshape(sizes, len(axes))
        else:  # a scale that stands for a size may be a rounding short of it
            dims = np.floor(dims * scales(probe).astype(np.float64) * (1 + 1e-7)).astype(np.int64)
        if (np.delete(dims, spatial) != np.delete(x.dims[probe], spatial)).any():
            raise Unsupported("it resizes the batch or the channels")
        if dims.min() < 1 or dims[spatial].max() > LARGEST_SIZE:
            raise ValueError(f"its output would be {dims.tolist()}")
        return tuple(dims[spatial].tolist())

    sizes = trace.each(target)
    first = trace.probes[0]
    shrinks = any(np.less(sizes[p], trace.shapes[x.node][p][2:]).any() for p in trace.probes)
    if shrinks and op.mode != "nearest" and call.get("antialias"):
        raise Unsupported("it shrinks with antialiasing")
    if shrinks and op.mode == "nearest" and call.opset < 11:
        raise Unsupported("runtimes disagree on shrinking before opset 11: export with a newer opset")
    if not call.integers(3, probe=first) and not any(isinstance(value, Varying) for value in call.inputs):
        scale = tuple(map(shortest, scales(first)[spatial]))
        # Before opset 11, a fixed size could only be written as the scale that gives it.
        whole = np.allclose(np.multiply(x.dims[first], scales(first))[spatial], sizes[first], 1e-6)
        usual = all((4 * factor).is_integer() for factor in scale) and x.node not in trace.pooled
        if usual or not (trace.fixed and whole):
            op = replace(op, scale=scale)
            if not trace.always(lambda p: op.output_shape(trace.shapes[x.node][p])[2:] == sizes[p]):
                raise Unsupported(f"its scale {op.scale} gives sizes that depend on rounding")
            return trace.view(trace.add(call, op, x.node), layout)
    return trace.view(resize_to(trace, call, op, x.node, sizes), layout)


def resize_to(trace: Trace, call: Call, op: ops.Resize, node: str, sizes: dict[Probe, Size]) -> str:
    """By a whole or halving scale, else to an earlier tensor's size, else to a constant size."""
    shapes = trace.shapes[node]
    scales = {tuple(np.divide(sizes[p], shapes[p].size).tolist()) for p in trace.probes}
    scale, like = next(iter(scales)), next(trace.sized(sizes), None)
    exact = len(scales) == 1 and all(s.is_integer() or s in (0.5, 0.25, 0.125, 0.0625) for s in scale)
    if exact and not (like and node in trace.pooled):
        return trace.add(call, replace(op, scale=scale), node)
    if like:
        return trace.add(call, op, node, like)
    if len({sizes[probe] for probe in trace.probes}) > 1:
        return trace.add(call, op, node, _shrunk_input(trace, call, sizes))
    return trace.add(call, replace(op, size=sizes[trace.probes[0]]), node)


def _shrunk_input(trace: Trace, call: Call, sizes: dict[Probe, Size]) -> str:
    """A node that has these sizes, if they are the input's divided by a power of two and rounded down."""
    for factor in 2, 4, 8, 16, 32:
        if all(sizes[probe] == tuple(length // factor for length in probe) for probe in trace.probes):
            window = (factor,) * trace.rank
            return trace.add(call.as_step(), ops.Pool("max", window, window), next(iter(trace.nodes)))
    raise Unsupported(NO_RULE)


def _pad(trace: Trace, call: Call) -> Image:
    x = call.tensor()
    layout, axes = trace.layout(x), call.integers(3) or list(range(x.rank))
    added: set[tuple[int, ...]] = set()  # the channels before and after, at each probe

    def amounts(probe: Probe) -> Any:
        full = np.zeros((2, x.rank), np.int64)
        full[:, axes] = np.reshape(call.integers(1, "pads", probe), (2, len(axes)))
        spatial = list(map(layout.index, trace.spatial))
        if "n" in layout and full[:, 0].any():
            raise Unsupported("it pads the batch")
        added.add(tuple(full[:, layout.index("c")].tolist()) if "c" in layout else (0, 0))
        if call.get("mode", "constant") != "constant" and full.min() < 0 < full.max():
            raise Unsupported("it both crops and mirrors")
        if full.min() < -LARGEST_SIZE or full.max() > LARGEST_SIZE:
            raise ValueError(f"its pads are {full.ravel().tolist()}")
        return tuple(full[:, spatial].ravel().tolist())

    value = call.known(2, "value")
    fill = 0.0 if value is None or not value.size else shortest(value)
    pads, mode = trace.each(amounts), call.get("mode", "constant")
    if added != {(0, 0)}:
        ends = added.pop()
        if added or mode != "constant" or not 0 <= min(ends) <= max(ends) <= MAX_CHANNELS:
            raise Unsupported("it pads the channels with other than a constant")
        call_step = call.as_step(set(pads.values()) != {trace.no_pads})
        x = trace.view(_pad_channels(trace, call_step, x, ends, fill), layout)
    return pad_by(trace, call, x, pads, mode, fill)


def _pad_channels(trace: Trace, call: Call, x: Tensor, added: Any, fill: float) -> str:
    """Copies of the first channel make room, and are then overwritten."""
    count = trace.channels(x)
    node = pick(trace, call.as_step(), x.node, np.pad(np.arange(count), added))
    kept = np.pad(np.ones(count, np.float32), added)
    return trace.add(call, ops.Affine(kept, (1 - kept) * np.float32(fill)), node)


def pad_by(
    trace: Trace,
    call: Call,
    x: Tensor,
    amounts: dict[Probe, ops.Pads],
    mode: Any = "constant",
    value: float = 0.0,
) -> Image:
    """By constant amounts, else to the middle of an earlier tensor's size, else left to the next node."""
    layout, shapes = trace.layout(x), trace.shapes[x.node]
    distinct = {amounts[probe] for probe in trace.probes}
    if distinct == {trace.no_pads}:
        return x
    padded = {p: ops.Pad(amounts[p]).output_shape(shapes[p]) for p in trace.probes}
    if np.isfinite(value):
        if len(distinct) == 1:
            return trace.view(trace.add(call, ops.Pad(distinct.pop(), mode, value), x.node), layout)
        op = ops.Pad(trace.no_pads, mode, value)
        like = next(trace.sized({p: padded[p].size for p in padded}), None)
        if like and trace.always(lambda p: op.amounts(shapes[p], padded[p]) == amounts[p]):
            return trace.view(trace.add(call, op, x.node, like), layout)
    dims = {p: tuple(shape[trace.letters.index(axis)] for axis in layout) for p, shape in padded.items()}
    problem = Unsupported(NO_RULE if np.isfinite(value) else f"it pads with {value}", call.label)
    return Padded(dims, x, problem, amounts, mode, value)


def crop_by(trace: Trace, call: Call, x: Tensor | Padded, amounts: dict[Probe, ops.Pads]) -> Image:
    """Exporters crop rows and columns in two nodes, which become one."""
    distinct = {amounts[probe] for probe in trace.probes}
    if isinstance(x, Padded):
        source, earlier = x.source, x.amounts
        if any(max(earlier[probe]) > 0 for probe in trace.probes):
            raise x.problem
    elif isinstance(op := (node := trace.nodes[x.node]).op, ops.Pad) and min(op.pads) < 0 >= max(op.pads):
        source, earlier = trace.view(node.inputs[0], trace.layout(x)), dict.fromkeys(trace.probes, op.pads)
    elif isinstance(op, ops.ConvTranspose) and len(distinct) == 1:  # tf2onnx's way to say "same"
        op = replace(op, crop=tuple(np.subtract(op.crop, distinct.pop()).tolist()))
        return trace.view(trace.add(call, op, *node.inputs), trace.layout(x))
    else:
        return pad_by(trace, call, x, amounts)
    return pad_by(
        trace, call, source, {p: tuple(np.add(earlier[p], amounts[p]).tolist()) for p in trace.probes}
    )


def settle(trace: Trace, call: Call) -> Call:
    """For a node that joins tensors of one size: makes a Padded input constant, where that is safe.

    It is safe if, at each probe where the amounts differ, the constant ones give a size that the join
    refuses. The graph then takes fewer sizes than the file, and agrees with it on those.
    """
    inputs = list(call.inputs)
    partners = [x for x in inputs if isinstance(x, Tensor) and trace.extent(x.node) == set(trace.spatial)]
    for index, x in enumerate(inputs):
        if not isinstance(x, Padded) or not partners or not np.isfinite(x.value):
            continue
        shapes, wanted = trace.shapes[x.source.node], trace.shapes[partners[0].node]

        def fits(pads: ops.Pads, probe: Probe) -> bool:
            return ops.Pad(pads).output_shape(shapes[probe])[2:] == wanted[probe][2:]  # noqa: B023

        runs = [probe for probe in trace.probes if fits(x.amounts[probe], probe)]
        for pads, count in Counter(x.amounts[probe] for probe in runs).most_common():
            if count > 2 and all(x.amounts[probe] == pads for probe in runs if fits(pads, probe)):
                node = trace.add(call.as_step(), ops.Pad(pads, x.mode, x.value), x.source.node)
                inputs[index] = trace.view(node, trace.layout(x.source))
                break
    return replace(call, inputs=inputs)


RULES: dict[str, Callable[[Trace, Call], Any]] = {"Pad": _pad, "Resize": _resize, "Upsample": _resize}
