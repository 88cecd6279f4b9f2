"""Makes one op of each norm that an exporter, or a network's author, spelled out in arithmetic.

There are many spellings, so a norm is known by its values: the arithmetic round each square root is run on a
few small random tensors, and compared with the norm that it might be.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from unetcl.backends.numpy import evaluate
from unetcl.graph import Graph, Node, ops
from unetcl.graph.passes import drop_unused
from unetcl.graph.shape import Array

_LONGEST = 40  # nodes in one spelling


def fold_norms(graph: Graph) -> Graph:
    found: dict[str, Node] = {}
    for node in graph:
        if isinstance(node.op, ops.Activation) and node.op.kind == "sqrt":
            for source in _before(graph, node):
                if norm := _norm_of(graph, source, node):
                    found[norm.name] = norm
                    break
    return drop_unused(replace(graph, nodes=tuple(found.get(node.name, node) for node in graph)))


def _is_arithmetic(op: ops.Op) -> bool:
    if isinstance(op, ops.Conv):  # a sum or a mean over channels
        return (
            max(op.span + op.stride) == 1 and op.padding == (0,) * len(op.padding) and np.ptp(op.weights) == 0
        )
    if isinstance(op, ops.Binary | ops.GlobalPool):
        return op.kind in ("add", "subtract", "multiply", "divide", "average")
    return isinstance(op, ops.Affine | ops.Channels)


def _before(graph: Graph, root: Node) -> list[str]:
    """The tensors from which arithmetic alone leads to a square root, the nearest first."""
    names = list(root.inputs)
    for name in names:
        if len(names) < _LONGEST and _may_precede(graph[name].op):
            names += [source for source in dict.fromkeys(graph[name].inputs) if source not in names]
    return names


def _may_precede(op: ops.Op) -> bool:
    """A variance that is computed as a difference is often kept from going below zero."""
    return _is_arithmetic(op) or (isinstance(op, ops.Activation) and op.kind == "relu")


def _after(graph: Graph, source: str, root: Node) -> Iterator[Node]:
    """The nodes that compute with nothing but the source, as far as one spelling reaches."""
    names, leading = [source], _before(graph, root)
    for name in names:
        for node in graph.readers[name]:
            allowed = node is root or (_may_precede if node.name in leading else _is_arithmetic)(node.op)
            if (
                allowed
                and node.name not in names
                and len(names) < _LONGEST
                and set(node.inputs) <= set(names)
            ):
                names.append(node.name)
                yield node


def _norm_of(graph: Graph, source: str, root: Node) -> Node | None:
    """The last node that is a norm of the source, as that norm."""
    nodes, channels = list(_after(graph, source, root)), graph.channels[source]
    if root not in nodes or not any(isinstance(node.op, ops.Conv | ops.GlobalPool) for node in nodes):
        return None

    def run(x: Array) -> dict[str, Array]:
        values = {source: x}
        for node in nodes:
            values[node.name] = evaluate(node.op, *(values[name] for name in node.inputs))
        return values

    random, shape = np.random.default_rng(0), (2, channels, *(2, 3, 4)[-graph.rank :])
    at_zero = run(np.zeros(shape, np.float32))
    variance = at_zero[root.inputs[0]]
    if not (epsilon := float(variance.flat[0])) > 0 or channels % variance.shape[1]:
        return None
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    pooled = variance.shape[-1] == 1
    norm = (
        ops.GroupNorm(ones, zeros, variance.shape[1], epsilon)
        if pooled
        else ops.ChannelNorm(ones, zeros, epsilon)
    )
    # The second has a variance near epsilon, which shows where that is added.
    samples = [(scale * random.normal(0.5, 1, shape)).astype(np.float32) for scale in (1, epsilon**0.5)]
    normal = np.concatenate([evaluate(norm, x) for x in samples]).swapaxes(0, 1).reshape(channels, -1)
    results = [run(x) for x in samples]
    for node in reversed(nodes):
        if at_zero[node.name].shape == shape:
            y = np.concatenate([values[node.name] for values in results]).swapaxes(0, 1).reshape(channels, -1)
            beta = at_zero[node.name][0].reshape(channels, -1)[:, :1].astype(np.float64)
            gamma = np.sum((y - beta) * normal, 1, keepdims=True) / np.sum(normal**2, 1, keepdims=True)
            if (abs(y - gamma * normal - beta) <= 1e-4 * abs(gamma) + 1e-6 * abs(beta)).all():
                op = replace(norm, gamma=gamma[:, 0].astype(np.float32), beta=beta[:, 0].astype(np.float32))
                return replace(node, op=op, inputs=(source,))
    return None
