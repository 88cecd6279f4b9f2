"""Launches of the plain kernels that work across a pixel's channels."""

from collections.abc import Sequence

import numpy as np

from unetcl.backends.opencl.planning.launching import group_items, launch_groups, launch_places, per_channel
from unetcl.backends.opencl.planning.plan import Plan, Table, Tensor
from unetcl.graph import Node, ops
from unetcl.graph.shape import ceil_div

_SHARED_BLOCKS = 8  # from so many on, a GPU's work-items share out a pixel's channels
_GATHER_SOURCES = 6
_GATHER_AT_ONCE = 4  # vectors for each of a GPU's work-items
_GATHER_RUN = 2048  # and for a processor's


def concat(op: ops.Concat, node: Node, plan: Plan) -> None:
    sources = [plan.input(name, plan.layout) for name in node.inputs]
    while len(sources) > 1:
        batches = [sources[at : at + _GATHER_SOURCES] for at in range(0, len(sources), _GATHER_SOURCES)]
        sources = [_joined(plan, batch) if len(batch) > 1 else batch[0] for batch in batches]
    plan.tensors[node.name] = sources[0]


def _joined(plan: Plan, sources: Sequence[Tensor]) -> Tensor:
    picks = [(index, c) for index, source in enumerate(sources) for c in range(source.shape.channels)]
    return _gather(plan, sources, picks)


def pick(op: ops.Channels, node: Node, plan: Plan) -> None:
    plan.tensors[node.name] = _gather(plan, [plan.input(node.inputs[0])], [(0, c) for c in op.indices])


def _gather(plan: Plan, sources: Sequence[Tensor], picks: list[tuple[int, int]]) -> Tensor:
    """A new tensor, with a (source, channel) for each of its channels."""
    shape, layout = sources[0].shape._replace(channels=len(picks)), sources[0].layout
    table = np.full((layout.blocks(len(picks)), layout.lanes, 3), (-1, 0, 0), np.int32)
    table.reshape(-1, 3)[: len(picks), :2] = picks
    for block, lanes in enumerate(table):
        source, first = picks[block * layout.lanes]
        stored = range(first, min(first + layout.lanes, sources[source].shape.channels))
        copied = picks[block * layout.lanes :][: layout.lanes] == [(source, c) for c in stored]
        lanes[0, 2] = copied and first % layout.lanes == 0
    out, items = Tensor.new(shape, layout), group_items(plan.hardware)
    pixels, run = (
        shape.batch * shape.height * shape.width,
        items * _GATHER_AT_ONCE if items > 1 else _GATHER_RUN,
    )
    unused = [None] * (_GATHER_SOURCES - len(sources))
    groups = len(table) * ceil_div(pixels, run)
    launch_groups(plan, "gather", layout, groups, *sources, *unused, Table(table), pixels, run, out)
    return out


def channel_norm(op: ops.ChannelNorm, node: Node, plan: Plan) -> None:
    source, out = plan.input(node.inputs[0], plan.layout), plan.output(node.name)
    items, is_deep = group_items(plan.hardware), out.layout.blocks(out.shape.channels) >= _SHARED_BLOCKS
    tile = max(min(items, 16) if is_deep else items, 8)
    groups = ceil_div(out.shape.batch * out.shape.height * out.shape.width, tile)
    args = source, per_channel(node.name, out.layout, op.gamma, op.beta), float(op.epsilon), out, out.shape
    launch_groups(plan, "channel_norm", out.layout, groups, *args, TILE=tile)


def softmax(op: ops.Softmax, node: Node, plan: Plan) -> None:
    source = plan.input(node.inputs[0])
    out = plan.output(node.name, source.layout)
    launch_places(plan, "softmax", out, source, over=out.shape._replace(channels=1))
