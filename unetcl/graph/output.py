"""Gives a graph one output that holds probabilities."""

import logging
from dataclasses import replace

from unetcl.errors import InputError
from unetcl.graph import ops
from unetcl.graph.geometry import Geometry
from unetcl.graph.graph import Graph, Node

ACTIVATIONS = ("auto", "sigmoid", "softmax", "none")
_FINAL_KINDS = ("sigmoid", "hard_sigmoid", "tanh", "clip", "relu")  # what these give is not a logit
_KEEP_RANGE = ops.Identity | ops.Resize | ops.Pad | ops.Pool | ops.Channels | ops.Concat


def with_activation(graph: Graph, activation: str = "auto") -> Graph:
    """Join the outputs along the channels, and end on a sigmoid or a softmax.

    "auto" gives each output that is a logit the one that suits its channels. "sigmoid" and "softmax" act
    on the joined outputs, unless the model ends so already. The added nodes are not layers.
    """
    if activation not in ACTIVATIONS:
        raise InputError(f"The activation is {activation!r}, but must be one of {', '.join(ACTIVATIONS)}.")
    nodes, outputs = list(graph.nodes), _largest_outputs(graph)
    layer, endings = graph[outputs[0]].part_of or outputs[0], _endings(graph)

    def add(op: ops.Op, *inputs: str) -> str:
        name = f"{layer}/{type(op).__name__.lower()}"
        while any(node.name == name for node in nodes):
            name += "_"
        nodes.append(Node(name, op, inputs, part_of=layer))
        return name

    counts = channel_counts(graph)
    if activation == "softmax" and sum(counts[name] for name in outputs) == 1:
        raise InputError("A softmax needs several output channels, but the model has one. Use sigmoid.")
    wanted = activation in ("sigmoid", "softmax") and any(endings[name] != activation for name in outputs)
    sigmoid, softmax = ops.Activation("sigmoid"), ops.Softmax()
    if activation == "auto":
        outputs = [
            name if endings[name] else add(sigmoid if counts[name] == 1 else softmax, name)
            for name in outputs
        ]
    output = add(ops.Concat(), *outputs) if len(outputs) > 1 else outputs[0]
    if wanted:
        output = add(sigmoid if activation == "sigmoid" else softmax, output)
    return replace(graph, nodes=tuple(nodes), outputs=(output,))


def channel_counts(graph: Graph) -> dict[str, int]:
    """Every tensor's channels, which no input size changes."""
    return graph.channels


def _endings(graph: Graph) -> dict[str, str | None]:
    """For each tensor, the final activation that it has been through; None for a logit."""
    endings: dict[str, str | None] = {graph.input: None}
    for node in graph.nodes[1:]:
        op, before = node.op, [endings[name] for name in node.op.operands(node.inputs)]
        if isinstance(op, ops.Softmax):
            endings[node.name] = "softmax"
        elif isinstance(op, ops.Activation) and op.kind in _FINAL_KINDS:
            endings[node.name] = op.kind
        elif isinstance(op, ops.Affine | ops.Binary):  # a mean of probabilities, but not a normalised ReLU
            probable = all(ending in ("sigmoid", "softmax") for ending in before)
            endings[node.name] = before[0] if probable else None
        else:
            endings[node.name] = before[0] if isinstance(op, _KEEP_RANGE) and all(before) else None
    return endings


def _largest_outputs(graph: Graph) -> list[str]:
    """Deep supervision adds smaller outputs, and some models a class for the whole image."""
    if len(graph.outputs) == 1:
        return list(graph.outputs)
    pooled = {graph.input: False}
    for node in graph.nodes[1:]:
        pooled[node.name] = isinstance(node.op, ops.GlobalPool) or all(pooled[name] for name in node.inputs)
    sizes = {
        name: [(axis.step, axis.lost) for axis in Geometry.of(replace(graph, outputs=(name,))).axes]
        for name in graph.outputs
        if not pooled[name]
    }
    kept = [name for name, size in sizes.items() if size == min(sizes.values())] or [graph.outputs[0]]
    if dropped := [name for name in graph.outputs if name not in kept]:
        logging.getLogger("unetcl").warning(
            "The outputs %s are smaller than %r and are left out.", ", ".join(map(repr, dropped)), kept[0]
        )
    return kept
