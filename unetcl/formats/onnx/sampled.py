"""Pooling and resizing that PyTorch's newer exporter writes as look-ups of pixels, for one input size.

Hundreds of nodes may stand for one adaptive pooling. They are run on a small stand-in for the tensor, and
the result is compared with the ops that it might be.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unetcl.backends.numpy import evaluate
from unetcl.formats.onnx import constants
from unetcl.formats.onnx.sizes import resize_to
from unetcl.formats.onnx.trace import Trace
from unetcl.formats.onnx.values import Call, Image, Pending, Unsupported
from unetcl.graph import ops
from unetcl.graph.shape import Array

_FOLLOWING = ("Add", "Div", "Gather", "ReduceMean", "Transpose", "Where")


@dataclass(frozen=True)
class Sampled(Pending):
    """Computed from looked-up pixels. Its `dims` are those of `values`, and so not the true ones."""

    name: str  # for its layer
    stand_in: Array  # for the source: one image, of two channels at most
    values: Array


def look_up(trace: Trace, call: Call) -> Sampled:
    x, problem = call.tensor(), Unsupported("it is no adaptive pooling or resizing", call.label)
    if not trace.fixed:
        raise Unsupported("it is supported only where the file fixes the input's size")
    shape = trace.shapes[x.node][trace.probes[0]]
    small = constants.bounded((1, min(shape.channels, 2), *shape.size))
    stand_in = np.random.default_rng(0).standard_normal(small, np.float32)
    moved = [letter for letter in trace.letters if letter not in x.order] + list(x.order)
    lengths = dict(zip(trace.letters, small, strict=True))
    seen = [int(np.prod([lengths[letter] for letter in axis])) for axis in trace.axes(x)]
    values = stand_in.transpose([trace.letters.index(letter) for letter in moved]).reshape(seen)
    values = constants.RULES[call.op](replace(call, inputs=[values, call.known(1)]))
    return Sampled({trace.probes[0]: values.shape}, x, problem, call.name, stand_in, values)


def follow(trace: Trace, call: Call) -> Sampled | None:
    """The node's result, if it goes on computing with looked-up pixels alone."""
    first, *others = [x for x in call.inputs if isinstance(x, Image)]
    if not isinstance(first, Sampled) or call.op not in _FOLLOWING or (call.op == "Add" and not others):
        return None
    if not all(isinstance(x, Sampled) and x.stand_in is first.stand_in for x in others):
        return None
    inputs = [x.values if isinstance(x, Sampled) else x for x in call.inputs]
    values = constants.RULES[call.op](replace(call, inputs=inputs))
    return replace(first, dims={trace.probes[0]: values.shape}, values=values)


def resolve(trace: Trace, x: Any) -> Any:
    """Any value as it is, but a Sampled one as the op that gives it."""
    if not isinstance(x, Sampled):
        return x
    size, same = x.values.shape[2:], (1.0,) * trace.rank
    if x.values.shape[:2] != x.stand_in.shape[:2] or len(size) != trace.rank:
        raise x.problem
    call = Call("GatherND", x.problem.label or "", trace.free_name(x.name), 0, {}, [], 1)
    for op in ops.Resize("nearest", same), ops.Resize("nearest", same, "half_pixel", "round_prefer_ceil"):
        if np.array_equal(evaluate(replace(op, size=size), x.stand_in), x.values):
            return trace.view(
                resize_to(trace, call, op, x.source.node, {trace.probes[0]: size}), trace.letters
            )
    if np.allclose(evaluate(pool := ops.AdaptivePool("average", size), x.stand_in), x.values, 1e-4, 1e-5):
        return trace.view(trace.add(call, pool, x.source.node), trace.letters)
    raise x.problem
