"""Pure functions from Graph to Graph. A tensor that keeps its name keeps its value."""

from dataclasses import replace

from unetcl.graph import ops
from unetcl.graph.graph import Graph, Node


def simplify(graph: Graph) -> Graph:
    return drop_unused(fold_padding(drop_identities(graph)))


def drop_identities(graph: Graph) -> Graph:
    """Let the readers of each Identity read its input instead."""
    real: dict[str, str] = {}
    nodes = []
    for node in graph:
        inputs = tuple(real.get(name, name) for name in node.inputs)
        if isinstance(node.op, ops.Identity):
            real[node.name] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(real.get(name, name) for name in graph.outputs))


def fold_padding(graph: Graph) -> Graph:
    """Move zero padding into the convolution that reads it."""

    def folded(node: Node) -> Node:
        if not isinstance(conv := node.op, ops.Conv) or isinstance(conv.padding, str):
            return node
        before = graph[node.inputs[0]]
        if not isinstance(pad := before.op, ops.Pad) or len(before.inputs) > 1:
            return node
        if pad.mode != "constant" or pad.value != 0 or min(pad.pads) < 0:
            return node
        padding = tuple(a + b for a, b in zip(pad.pads, conv.padding, strict=True))
        return replace(node, op=replace(conv, padding=padding), inputs=before.inputs)

    return replace(graph, nodes=tuple(map(folded, graph)))


def drop_unused(graph: Graph) -> Graph:
    """Remove the nodes that no output depends on."""
    needed = {graph.input, *graph.outputs}
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return replace(graph, nodes=tuple(node for node in graph if node.name in needed))
