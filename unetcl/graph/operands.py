"""The ways in which a kernel can read a tensor that is not in memory: by computing it as it loads."""

from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from unetcl.graph import ops
from unetcl.graph.blocks import Dense, Nonlinearity, Operand, Prologue, Scaling, is_dense
from unetcl.graph.graph import Graph, Node
from unetcl.graph.outliers import is_clip
from unetcl.graph.shape import Shape

MOST_DENSE = 2  # layers in a gate


def as_affine(op: ops.Op) -> ops.Affine | None:
    return op.as_affine() if isinstance(op, ops.BatchNorm) else op if isinstance(op, ops.Affine) else None


class Operands:
    """`stored` names the tensors that earlier blocks compute; nothing looks behind them."""

    def __init__(self, graph: Graph, shapes: dict[str, Shape], stored: Container[str]) -> None:
        self.graph, self.shapes, self.stored = graph, shapes, stored
        self._prologues: dict[tuple[str, str], Prologue] = {}
        # By the tensor whose statistics they take, then by their own name.
        self.scalings: dict[str, dict[str, Scaling]] = {}
        self._scaled: dict[str, tuple[str, Scaling]] = {}  # a node that applies one: to which tensor
        self._clipped: set[str] = set()
        for node in graph:
            if is_clip(node.op) or (node.inputs and self._clipped.issuperset(node.inputs)):
                self._clipped.add(node.name)
            if found := self._scaling(node):
                name, scaling = found
                scaling = self.scalings.setdefault(scaling.source, {}).setdefault(scaling.name, scaling)
                self._scaled[node.name] = name, scaling

    def readings(self, name: str) -> list[tuple[Operand, ...]]:
        """The tensor as a concatenation of operands, with the most work done on loading first."""
        upsampled = (3, 2, 0) if self.shapes[name].rank == 3 else (2, 0)
        node = self.graph[name]
        outer = node.inputs if isinstance(node.op, ops.Concat) else (name,)
        ways = [self._parts(name, axes, True) for axes in upsampled]
        # Next, with any inner concatenation read whole.
        ways += [tuple(self.operand(each, axes, True) for each in outer) for axes in upsampled]
        ways += [self._parts(name, axes, False) for axes in upsampled]
        return list(dict.fromkeys([*ways, (self.plain(name),)]))

    def plain(self, name: str) -> Operand:
        op = self.graph[name].op
        rectified = isinstance(op, ops.Activation) and op.kind == "relu"
        return Operand(name, self.shapes[name].stacked, False, rectified, clipped=name in self._clipped)

    def operand(self, name: str, axes: int, lazily: bool) -> Operand:
        """It takes over an upsample of at most this many axes, and with `lazily` a prologue."""
        node = self.graph[name]
        if 0 < (doubled := self._doubled_axes(node)) <= axes:
            return self.operand(node.inputs[0], 0, lazily)._replace(upsampled=True, deepened=doubled == 3)
        base, prologue = self._prologue(name) if lazily else (name, None)
        return self.plain(name)._replace(name=base, prologue=prologue)

    def _parts(self, name: str, axes: int, lazily: bool) -> tuple[Operand, ...]:
        node, whole = self.graph[name], self.operand(name, axes, lazily)
        if isinstance(node.op, ops.Concat):
            return tuple(part for each in node.inputs for part in self._parts(each, axes, lazily))
        if not isinstance(self.graph[whole.name].op, ops.Concat):
            return (whole,)
        if whole.prologue and whole.prologue.scaling:
            return (whole,)
        # An upsample or a prologue of a concatenation acts on each part alone.
        parts = self._parts(whole.name, 0 if whole.upsampled else axes, lazily and not whole.prologue)
        return tuple(_spread(whole, parts))

    def _doubled_axes(self, node: Node) -> int:
        """2 if it copies each pixel to 2×2, 3 if to 2×2×2, and else 0."""
        op = node.op
        if not isinstance(op, ops.Resize) or op.mode != "nearest":
            return 0
        shapes = [self.shapes[name] for name in node.inputs]
        factors = (1 + (self.shapes[node.name].depth > shapes[0].depth), 2, 2)[-shapes[0].rank :]
        copies = all(
            np.array_equal(op.taps(axis, *shapes)[0], np.arange(size * factor) // factor)
            for axis, (size, factor) in enumerate(zip(shapes[0].size, factors, strict=True))
        )
        return factors.count(2) if copies else 0

    def _prologue(self, name: str) -> tuple[str, Prologue | None]:
        """The tensor from which this one follows value by value, and how. More is stored as fusion goes on,
        so the way back is walked anew each time."""
        base, activation, scaling, affines = name, None, None, list[ops.Op]()
        if base not in self.stored and isinstance(op := self.graph[base].op, Nonlinearity):
            base, activation = self.graph[base].inputs[0], op
        while base not in self.stored and isinstance(op := self.graph[base].op, ops.BatchNorm | ops.Affine):
            base, affines = self.graph[base].inputs[0], [*affines, op]
        if base not in self.stored and base in self._scaled:
            base, scaling = self._scaled[base]
        if base != name and (base, name) not in self._prologues:
            affine = None
            for inner in filter(None, map(as_affine, affines)):
                affine = _composed(inner, affine)
            self._prologues[base, name] = Prologue((base, name), scaling, affine, activation)
        return base, self._prologues.get((base, name))

    def _scaling(self, node: Node) -> tuple[str, Scaling] | None:
        """If the node is a norm or applies a gate: the tensor that it scales, and by what."""
        if isinstance(node.op, ops.GroupNorm):
            shape = self.shapes[source := node.inputs[0]]
            return source, Scaling(node.name, source, shape.stacked, shape.depth, norm=node.op)
        if isinstance(node.op, ops.Binary) and node.op.kind == "multiply":
            for scaled, gate in node.inputs, node.inputs[::-1]:
                fits = self.shapes[scaled] == self.shapes[node.name]
                if fits and (scaling := self._gate(gate, self.shapes[scaled].channels)):
                    return scaled, scaling
        return None

    def _gate(self, name: str, channels: int) -> Scaling | None:
        node, dense = self.graph[name], list[Dense]()
        while len(dense) < MOST_DENSE and not isinstance(node.op, ops.GlobalPool):
            activation, affine = None, None
            if isinstance(node.op, ops.Activation):
                activation, node = node.op, self.graph[node.inputs[0]]
            while inner := as_affine(node.op):
                affine, node = _composed(inner, affine), self.graph[node.inputs[0]]
            conv, shape = node.op, self.shapes[node.name]
            if not (isinstance(conv, ops.Conv) and is_dense(conv, shape.size) and set(shape.size) == {1}):
                return None
            weights, bias = conv.weights.reshape(conv.weights.shape[:2]), conv.bias
            if affine:
                weights, bias = weights * affine.scale[:, None], bias * affine.scale + affine.shift
            dense.insert(0, Dense(weights, bias, activation))
            node = self.graph[node.inputs[0]]
        if not (dense and isinstance(node.op, ops.GlobalPool) and node.op.kind == "average"):
            return None
        shape = self.shapes[source := node.inputs[0]]
        if not shape.channels == self.shapes[name].channels == channels:
            return None
        return Scaling(name, source, shape.stacked, shape.depth, dense=tuple(dense))


def _composed(first: ops.Affine, second: ops.Affine | None) -> ops.Affine:
    if second is None:
        return first
    return ops.Affine(first.scale * second.scale, first.shift * second.scale + second.shift)


def _spread(whole: Operand, parts: tuple[Operand, ...]) -> Iterator[Operand]:
    """The parts of a concatenation, each read as the whole is."""
    start = 0
    for part in parts:
        span, start = slice(start, start + part.shape.channels), start + part.shape.channels
        if prologue := whole.prologue:
            affine, activation = prologue.affine, prologue.activation
            prologue = replace(
                prologue,
                key=(*prologue.key, span.start, span.stop),
                affine=affine and ops.Affine(affine.scale[span], affine.shift[span]),
                activation=ops.PRelu(activation.slope[span])
                if isinstance(activation, ops.PRelu)
                else activation,
            )
            part = part._replace(prologue=prologue, rectified=whole.rectified)
        yield part._replace(upsampled=True, deepened=whole.deepened) if whole.upsampled else part
