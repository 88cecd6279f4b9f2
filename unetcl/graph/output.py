"""Gives a graph one output that holds probabilities, and says which of the model's it is."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unetcl.errors import InputError
from unetcl.graph import ops
from unetcl.graph.geometry import Geometry
from unetcl.graph.graph import Graph, Node

ACTIVATIONS = ("auto", "sigmoid", "softmax", "none")
_FINAL_KINDS = ("sigmoid", "hard_sigmoid", "tanh", "clip", "relu")  # what these give is not a logit
_KEEP_RANGE = ops.Identity | ops.Resize | ops.Pad | ops.Pool | ops.Channels | ops.Concat | ops.PixelShuffle


class Head(NamedTuple):
    """One of the model's outputs, within the joined output."""

    name: str
    channels: slice
    activation: str | None  # the last that it has been through
    added: bool  # by unetcl, rather than by the model

    def __str__(self) -> str:
        count = self.channels.stop - self.channels.start
        how = f"{self.activation} added" if self.added else f"its own {self.activation}"
        how = how if self.activation else "no activation"
        return f"{self.name!r} ({count} channel{'s' * (count > 1)}, {how})"


class Output(NamedTuple):
    graph: Graph  # with one output
    heads: tuple[Head, ...]
    deciding: int  # how many of the heads, from the first, make the mask

    @property
    def channels(self) -> int:
        return self.heads[-1].channels.stop

    @property
    def mask_channels(self) -> int:
        return self.heads[self.deciding - 1].channels.stop

    @property
    def description(self) -> str:
        """Of what the mask is made from, such as "output 'out' (3 channels, softmax added)"."""
        return f"output{'s' * (self.deciding > 1)} {' and '.join(map(str, self.heads[: self.deciding]))}"

    @property
    def notice(self) -> str | None:
        others = ", ".join(repr(head.name) for head in self.heads[self.deciding :])
        if not others:
            return None
        return (
            f"The mask comes from the output {self.heads[0].name!r}. The model also gives {others}: choose "
            "with --head, or give --head for each to make them the classes of one mask."
        )


def choose_output(
    graph: Graph,
    activation: str = "auto",
    heads: Sequence[str | int] = (),
    multi_label: bool = False,
    names: Sequence[str] = (),
) -> Output:
    """Join outputs along the channels, and end on a sigmoid or a softmax. The added nodes are not layers.

    `heads` picks outputs by their `names`, their layers' names or their numbers from 0, and all that it picks
    make the mask. Without it the largest outputs are joined, and the first makes the mask.

    "auto" gives each output that is a logit the activation that suits its channels, or with `multi_label` a
    sigmoid. "sigmoid" and "softmax" act on the joined outputs, unless the model ends so already.
    """
    if activation not in ACTIVATIONS:
        raise InputError(f"The activation is {activation!r}, but must be one of {', '.join(ACTIVATIONS)}.")
    labels = list(names or graph.outputs)
    chosen = _picked(graph, labels, heads) if heads else _largest_outputs(graph, labels)
    nodes, outputs = list(graph.nodes), [graph.outputs[index] for index in chosen]
    layer, endings, counts = graph[outputs[0]].part_of or outputs[0], _endings(graph), graph.channels

    def add(op: ops.Op, *inputs: str) -> str:
        name = f"{layer}/{type(op).__name__.lower()}"
        while any(node.name == name for node in nodes):
            name += "_"
        nodes.append(Node(name, op, inputs, part_of=layer))
        return name

    def activated(kind: str | None, name: str) -> str:
        return add(ops.Softmax() if kind == "softmax" else ops.Activation("sigmoid"), name) if kind else name

    if activation == "softmax" and sum(counts[name] for name in outputs) == 1:
        raise InputError("A softmax needs several output channels, but the model has one. Use sigmoid.")
    forced = activation in ("sigmoid", "softmax") and any(endings[name] != activation for name in outputs)
    joint = activation if forced else None
    parts, found, start = [], [], 0
    for index, name in zip(chosen, outputs, strict=True):
        suiting = "sigmoid" if multi_label or counts[name] == 1 else "softmax"
        own = suiting if activation == "auto" and not endings[name] else None
        parts.append(activated(own, name))
        channels, start = slice(start, start + counts[name]), start + counts[name]
        found.append(Head(labels[index], channels, joint or own or endings[name], bool(joint or own)))
    output = activated(joint, add(ops.Concat(), *parts) if len(parts) > 1 else parts[0])
    deciding = len(found) if heads or joint == "softmax" else 1
    return Output(replace(graph, nodes=tuple(nodes), outputs=(output,)), tuple(found), deciding)


def with_activation(graph: Graph, activation: str = "auto") -> Graph:
    return choose_output(graph, activation).graph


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


def _picked(graph: Graph, labels: list[str], heads: Sequence[str | int]) -> list[int]:
    numbers: dict[str, int] = {}
    for keys in map(str, range(len(labels))), graph.outputs, labels:  # a name goes before a number
        numbers |= {key: number for number, key in enumerate(keys)}
    if unknown := [head for head in heads if str(head) not in numbers]:
        offer = ", ".join(f"{number} or {label!r}" for number, label in enumerate(labels))
        raise InputError(f"The model has no output {unknown[0]!r}. Give --head one of: {offer}.")
    chosen = list(dict.fromkeys(numbers[str(head)] for head in heads))
    if len(chosen) > 1:
        sizes = _coarseness(graph)
        if unlike := [index for index in chosen if sizes.get(index) != sizes.get(chosen[0])]:
            raise InputError(
                f"The outputs {labels[chosen[0]]!r} and {labels[unlike[0]]!r} differ in size, so they cannot "
                "be joined. Give --head for one of them."
            )
    return chosen


def _largest_outputs(graph: Graph, labels: list[str]) -> list[int]:
    """Deep supervision adds smaller outputs, and some models a class for the whole image."""
    if len(labels) == 1:
        return [0]
    sizes = _coarseness(graph)
    kept = [index for index, size in sizes.items() if size == min(sizes.values())] or [0]
    if dropped := ", ".join(repr(label) for index, label in enumerate(labels) if index not in kept):
        logging.getLogger("unetcl").warning(
            "The outputs %s are smaller than %r and are left out. --head chooses.", dropped, labels[kept[0]]
        )
    return kept


def _coarseness(graph: Graph) -> dict[int, list[tuple[ops.Scale, int]]]:
    """By number, for the outputs that have pixels: their size on each axis, and how many are lost."""
    pooled = {graph.input: False}
    for node in graph.nodes[1:]:
        pools = isinstance(node.op, ops.GlobalPool | ops.AdaptivePool)
        pooled[node.name] = pools or all(pooled[name] for name in node.inputs)
    return {
        index: [(axis.step, axis.lost) for axis in Geometry.of(replace(graph, outputs=(name,))).axes]
        for index, name in enumerate(graph.outputs)
        if not pooled[name]
    }
