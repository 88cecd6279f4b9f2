"""Pure functions from Graph to Graph. A tensor that keeps its name keeps its value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import add, sub

import numpy as np

from unetcl.graph import ops
from unetcl.graph.bounds import excess
from unetcl.graph.graph import Graph, Node
from unetcl.graph.shape import Shape

# Gives the same tensor more cheaply, or None.
Rewrite = Callable[[Node, Graph], Node | None]


def simplify(graph: Graph) -> Graph:
    """Fewer nodes, and no new name."""
    graph = drop_identities(graph)
    for rewrites in [_pick_from_source, _pool_globally], [_fold_padding, _fold_crop, _gate_itself]:
        graph = drop_unused(drop_identities(_rewritten(graph, rewrites)))
    return graph


def _with(graph: Graph, nodes: Iterable[Node], outputs: tuple[str, ...] = ()) -> Graph:
    """The very same graph if its nodes are, since checking a new one slows every start."""
    kept = tuple(nodes)
    return graph if kept == graph.nodes else replace(graph, nodes=kept, outputs=outputs or graph.outputs)


def _rewritten(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """Each node as the first rewrite that applies gives it."""

    def best(node: Node) -> Node:
        offers = (rewrite(node, graph) for rewrite in rewrites)
        return next((offer for offer in offers if offer and not excess(offer.op)), node)

    return _with(graph, map(best, graph))


def drop_identities(graph: Graph, shapes: Mapping[str, Shape] | None = None) -> Graph:
    """Let the readers of each node that changes nothing, at any size or at these, read its input instead."""
    real: dict[str, str] = {}
    nodes = []
    for node in graph:
        inputs = tuple(real.get(name, name) for name in node.inputs)
        fits = shapes and node.name not in graph.outputs and _fits_already(node, shapes)
        if fits or (len(inputs) == 1 and _changes_nothing(node.op)):
            real[node.name] = inputs[0]
        else:
            nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
    return _with(graph, nodes, tuple(real.get(name, name) for name in graph.outputs))


def _changes_nothing(op: ops.Op) -> bool:
    if isinstance(op, ops.Resize):
        return op.size is None and set(op.scale) == {1}
    return isinstance(op, ops.Identity | ops.Concat) or (isinstance(op, ops.Pad) and not any(op.pads))


def _fits_already(node: Node, shapes: Mapping[str, Shape]) -> bool:
    """Decoders often pad or resize to their skip's size, which only odd sizes need."""
    op = node.op
    if not isinstance(op, ops.Pad | ops.Resize) or shapes[node.name] != shapes[node.inputs[0]]:
        return False
    inputs = [shapes[name] for name in node.inputs]
    if isinstance(op, ops.Pad):
        return not any(op.amounts(*inputs))
    sizes = enumerate(inputs[0].size)
    return all(np.array_equal(op.positions(axis, *inputs), np.arange(size)) for axis, size in sizes)


def _pick_from_source(node: Node, graph: Graph) -> Node | None:
    """Channels that are all of a tensor, or one whole part of a concatenation, are that tensor."""
    if not isinstance(node.op, ops.Channels):
        return None
    source = graph[node.inputs[0]]
    for parts in node.inputs, source.inputs if isinstance(source.op, ops.Concat) else ():
        for name, stop in zip(parts, accumulate(graph.channels[name] for name in parts), strict=True):
            if node.op.indices == tuple(range(stop - graph.channels[name], stop)):
                return replace(node, op=ops.Identity(), inputs=(name,))
    return None


def _pool_globally(node: Node, graph: Graph) -> Node | None:
    """An adaptive pool to one pixel is a global one, which gates are made of."""
    if isinstance(node.op, ops.AdaptivePool) and set(node.op.size) == {1}:
        return replace(node, op=ops.GlobalPool(node.op.kind))
    return None


def _fold_padding(node: Node, graph: Graph) -> Node | None:
    """Move zero padding into the convolution or pool that reads it."""
    if not isinstance(op := node.op, ops.Conv | ops.Pool) or isinstance(op.padding, str):
        return None
    before = graph[node.inputs[0]]
    if not isinstance(pad := before.op, ops.Pad) or len(before.inputs) > 1:
        return None
    if pad.mode != "constant" or pad.value != 0 or min(pad.pads) < 0:
        return None
    if isinstance(op, ops.Pool):
        if op.ceil_mode or any(op.padding) or min(map(sub, op.kernel * 2, pad.pads)) < 1:
            return None
        # After a ReLU a zero never wins a maximum, so it may as well be skipped.
        source = graph[before.inputs[0]].op
        if op.kind == "max" and not (isinstance(source, ops.Activation) and source.kind == "relu"):
            return None
        op = replace(op, count_padding=op.kind == "average")
    return replace(node, op=replace(op, padding=tuple(map(add, pad.pads, op.padding))), inputs=before.inputs)


def _fold_crop(node: Node, graph: Graph) -> Node | None:
    """Move a crop into the transposed convolution that feeds only it."""
    if not isinstance(crop := node.op, ops.Pad) or len(node.inputs) > 1 or max(crop.pads) > 0:
        return None
    before = graph[node.inputs[0]]
    shared = len(graph.readers[before.name]) > 1 or before.name in graph.outputs
    if shared or not isinstance(conv := before.op, ops.ConvTranspose):
        return None
    return replace(node, op=replace(conv, crop=tuple(map(sub, conv.crop, crop.pads))), inputs=before.inputs)


def _gate_itself(node: Node, graph: Graph) -> Node | None:
    """x * sigmoid(x) is swish, and x * hard_sigmoid(x) is hard swish."""
    if isinstance(node.op, ops.Binary) and node.op.kind == "multiply":
        for x, gate in node.inputs, node.inputs[::-1]:
            op = graph[gate].op
            if isinstance(op, ops.Activation) and graph[gate].inputs == (x,):
                if op.kind == "sigmoid":
                    return replace(node, op=ops.Activation("swish"), inputs=(x,))
                if op.kind == "hard_sigmoid":
                    return replace(node, op=replace(op, kind="hard_swish"), inputs=(x,))
    return None


def project_before_upsampling(graph: Graph) -> Graph:
    """Run a 1×1 convolution before the upsample that feeds only it, on a fraction of the pixels.

    The two commute, as a resize's weights sum to one. The convolution's new output is part of its layer.
    """
    nodes = []
    for node in graph:
        if _projects_an_upsample(node, graph) and (coarse := f"{node.name}/coarse") not in graph:
            resize = graph[node.inputs[0]]
            nodes.append(Node(coarse, node.op, resize.inputs[:1], node.part_of or node.name))
            node = replace(node, op=resize.op, inputs=(coarse, *resize.inputs[1:]))
        nodes.append(node)
    return drop_unused(_with(graph, nodes))


def _projects_an_upsample(node: Node, graph: Graph) -> bool:
    if not isinstance(conv := node.op, ops.Conv) or {*conv.span, *conv.stride} != {1}:
        return False
    before = graph[node.inputs[0]]
    if not isinstance(before.op, ops.Resize):
        return False
    padded = not isinstance(conv.padding, str) and any(conv.padding)
    shared = len(graph.readers[before.name]) > 1 or before.name in graph.outputs
    # A batch norm is free only while it follows the convolution.
    normed = any(isinstance(each.op, ops.BatchNorm | ops.Affine) for each in graph.readers[node.name])
    if padded or shared or normed or graph.channels[node.name] > graph.channels[before.name]:
        return False
    return all(0 < steps[before.name] <= steps[before.inputs[0]] for steps in graph.steps)


def drop_unused(graph: Graph) -> Graph:
    """Remove the nodes that no output depends on."""
    needed = {graph.input, *graph.outputs}
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return _with(graph, (node for node in graph if node.name in needed))
