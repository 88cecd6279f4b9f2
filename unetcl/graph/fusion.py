"""Groups each convolution with the neighbours that one kernel can compute along with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from unetcl.graph import ops
from unetcl.graph.graph import Graph, Node
from unetcl.graph.shape import Array, Shape


class Operand(NamedTuple):
    name: str
    shape: Shape  # as stored, before any upsampling
    upsampled: bool  # read through a nearest 2× upsample
    rectified: bool = False  # a ReLU's output, so that many of its values are zero


@dataclass(frozen=True, eq=False)
class ConvBlock:
    """output = after(activation(folded(conv(concat(sources))) + residual)).

    Weights are folded only on request, so that a run whose packed weights are cached never reads them.
    """

    nodes: tuple[str, ...]  # the convolution, then each node of its epilogue
    conv: ops.Conv | ops.ConvTranspose
    sources: tuple[Operand, ...]
    input_shape: Shape  # of the joined sources
    shape: Shape
    folded: tuple[ops.Affine, ...] = ()
    residual: str | None = None  # a tensor of the output's shape
    activation: ops.Activation | None = None
    after: ops.Affine | None = None  # a batch norm behind an activation does not fold
    pool: str | None = None  # also write this: the 2×2 max pool of the output, whose size is even
    head: "ConvBlock | None" = None  # write only this: a 1×1 convolution of the output, with no epilogue

    @property
    def name(self) -> str:
        return self.nodes[0]

    @property
    def output(self) -> str:
        return self.nodes[-1]

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*(source.name for source in self.sources), *([self.residual] if self.residual else []))

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.head.output,) if self.head else (self.output, *([self.pool] if self.pool else []))

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.conv.weights.shape[2:]

    @property
    def pads(self) -> ops.Pads:
        """A convolution's padding, or a transposed one's crop."""
        return self.conv.pads(self.input_shape) if isinstance(self.conv, ops.Conv) else self.conv.crop

    @property
    def is_same_3x3(self) -> bool:
        """Whether this is the U-Net's usual convolution: dense, 3×3, and keeping the size."""
        return is_dense(self.conv, (3, 3)) and self.pads == (1, 1, 1, 1)

    def weights(self) -> Array:
        weights = self.conv.weights
        for affine in self.folded:
            weights = weights * affine.scale[:, None, None, None]
        return weights

    def bias(self) -> Array:
        bias = self.conv.bias
        for affine in self.folded:
            bias = bias * affine.scale + affine.shift
        return bias


Step = ConvBlock | Node


def is_dense(op: ops.Op, kernel: ops.Pair) -> bool:
    """Whether this is a convolution of that kernel size with no stride, dilation or groups."""
    if not isinstance(op, ops.Conv):
        return False
    return (op.weights.shape[2:], op.stride, op.dilation, op.groups) == (kernel, (1, 1), (1, 1), 1)


def fuse(graph: Graph, shapes: dict[str, Shape], takers: Sequence[Callable[[ConvBlock], bool]]) -> list[Step]:
    """The graph as steps: for each convolution, the largest block that the first willing taker accepts."""
    fuser = _Fuser(graph, shapes)
    blocks: dict[str, ConvBlock] = {}
    for node in graph:
        if isinstance(node.op, ops.Conv | ops.ConvTranspose) and node.name not in fuser.taken:
            taken = (block for accepts in takers for block in fuser.variants(node) if accepts(block))
            if block := next(taken, None):
                blocks[block.output] = block
                fuser.taken.update(block.nodes, block.outputs, block.head.nodes if block.head else ())

    steps: list[Step] = []
    needed = set(graph.outputs)
    for node in reversed(graph.nodes[1:]):
        if node.name in blocks or (node.name in needed and node.name not in fuser.taken):
            steps.append(blocks.get(node.name, node))
            needed.update(steps[-1].inputs)
    return steps[::-1]


def _as_affine(op: ops.Op) -> ops.Affine | None:
    return op.as_affine() if isinstance(op, ops.BatchNorm) else op if isinstance(op, ops.Affine) else None


class _Fuser:
    def __init__(self, graph: Graph, shapes: dict[str, Shape]) -> None:
        self.graph, self.shapes = graph, shapes
        self.taken: set[str] = set()

    def variants(self, node: Node) -> Iterator[ConvBlock]:
        """Every block that this convolution can start, the largest first."""
        blocks = self._epilogues(node)
        tails = [block for block in (self._with_head(blocks[-1]), self._with_pool(blocks[-1])) if block]
        (name,) = node.inputs
        readings = [
            self._sources(name, upsample=True),
            self._sources(name, upsample=False),
            blocks[0].sources,
        ]
        for block in tails + blocks[::-1]:
            for sources in dict.fromkeys(readings):
                yield replace(block, sources=sources)

    def _sources(self, name: str, upsample: bool) -> tuple[Operand, ...]:
        node = self.graph[name]
        if isinstance(node.op, ops.Concat):
            return tuple(source for part in node.inputs for source in self._sources(part, upsample))
        if upsample and isinstance(node.op, ops.Resize) and self._doubles(node.op, node):
            return (self._source(node.inputs[0], True),)
        return (self._source(name, False),)

    def _source(self, name: str, upsampled: bool) -> Operand:
        op = self.graph[name].op
        return Operand(
            name, self.shapes[name], upsampled, isinstance(op, ops.Activation) and op.kind == "relu"
        )

    def _doubles(self, op: ops.Resize, node: Node) -> bool:
        shapes = [self.shapes[name] for name in node.inputs]
        return op.mode == "nearest" and all(
            np.array_equal(op.taps(axis, *shapes)[0], np.arange(2 * shapes[0][2 + axis]) // 2)
            for axis in (0, 1)
        )

    def _only_reader(self, name: str) -> Node | None:
        readers = self.graph.readers[name]
        if len(readers) != 1 or name in self.graph.outputs or readers[0].name in self.taken:
            return None
        return readers[0]

    def _epilogues(self, node: Node) -> list[ConvBlock]:
        """The bare convolution, then the same with one more node each time."""
        assert isinstance(node.op, ops.Conv | ops.ConvTranspose)
        source = self._source(node.inputs[0], False)
        blocks = [ConvBlock((node.name,), node.op, (source,), source.shape, self.shapes[node.name])]
        while (reader := self._only_reader(blocks[-1].output)) and (
            block := self._extend(blocks[-1], reader)
        ):
            blocks.append(replace(block, nodes=(*block.nodes, reader.name)))
        return blocks

    def _extend(self, block: ConvBlock, node: Node) -> ConvBlock | None:
        if block.after:
            return None
        linear = not (block.residual or block.activation)
        if affine := _as_affine(node.op):
            return replace(block, folded=(*block.folded, affine)) if linear else replace(block, after=affine)
        if isinstance(node.op, ops.Activation) and not block.activation:
            return replace(block, activation=node.op)
        if isinstance(node.op, ops.Binary) and node.op.kind == "add" and linear:
            (other,) = (name for name in node.inputs if name != block.output)
            return replace(block, residual=other) if self.shapes[other] == block.shape else None
        return None

    def _with_pool(self, block: ConvBlock) -> ConvBlock | None:
        if block.shape.height % 2 or block.shape.width % 2:
            return None
        for node in self.graph.readers[block.output]:
            op = node.op
            halves = isinstance(op, ops.Pool) and (op.kind, op.kernel, op.stride) == ("max", (2, 2), (2, 2))
            if halves and isinstance(op, ops.Pool) and not any(op.pads(block.shape)):
                return replace(block, pool=node.name)
        return None

    def _with_head(self, block: ConvBlock) -> ConvBlock | None:
        node = self._only_reader(block.output)
        if not node or not is_dense(node.op, (1, 1)) or self.shapes[node.name][2:] != block.shape[2:]:
            return None
        linear = [head for head in self._epilogues(node) if not (head.residual or head.activation)]
        return replace(block, head=linear[-1])
