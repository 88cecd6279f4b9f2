"""Groups the nodes of a graph into blocks that one kernel can compute."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, Depth, MapBlock, Nonlinearity, Operand, Scaling, Step, is_dense
from unetcl.graph.graph import Graph, Node
from unetcl.graph.operands import Operands, as_affine
from unetcl.graph.outliers import before_inner_clips
from unetcl.graph.shape import Shape


def fuse(
    graph: Graph,
    shapes: dict[str, Shape],
    takers: Sequence[Callable[[ConvBlock], bool]],
    map_takers: Sequence[Callable[[MapBlock], bool]] = (),
) -> list[Step]:
    """The graph as steps: for each node, the largest block that the first willing taker accepts.

    A tensor that no step reads is never computed. A scaling is a step of its own, unless the block that
    writes its source computes it.
    """
    fuser = _Fuser(graph, shapes)
    blocks: dict[str, ConvBlock] = {}
    for node in graph:
        if isinstance(node.op, ops.Conv | ops.ConvTranspose) and node.name not in fuser.taken:
            taken = (block for accepts in takers for block in fuser.conv_blocks(node) if accepts(block))
            if block := next(taken, None):
                blocks[block.output] = block
                fuser.taken.update(block.nodes, block.outputs, block.head.nodes if block.head else ())

    steps: list[Step] = []
    needed, wanted = set(graph.outputs), set[Scaling]()
    for node in reversed(graph.nodes):
        scalings = [each for each in fuser.operands.scalings.get(node.name, {}).values() if each in wanted]
        needed.update(each.source for each in scalings)
        step: Step | None = None
        if block := blocks.get(node.name):
            if not needed.isdisjoint(block.outputs):
                step = block if block.scaling in (None, *scalings) else replace(block, scaling=None)
        elif node.inputs and node.name in needed and node.name not in fuser.taken:
            maps = (
                each for accepts in map_takers for each in fuser.map_blocks(node, scalings) if accepts(each)
            )
            step = next(maps, node)
        if isinstance(step, ConvBlock | MapBlock):
            scalings = [each for each in scalings if each is not step.scaling]
            wanted.update(step.scalings)
        steps += scalings
        if step:
            steps.append(step)
            needed.update(step.inputs)
    return steps[::-1]


def _flat(node: Node, source: Shape, shape: Shape) -> dict[str, object]:
    """A volume's convolution as one of rows and columns, and a depth."""
    conv = node.op
    assert isinstance(conv, ops.Conv | ops.ConvTranspose)
    pads = conv.pads(source) if isinstance(conv, ops.Conv) else conv.crop
    plane = conv.weights[:, :, 0], conv.bias, conv.stride[1:], (*pads[1:3], *pads[4:]), conv.dilation[1:]
    depth = Depth(conv.weights.shape[2], conv.stride[0], conv.dilation[0], pads[0], source.depth, shape.depth)
    return {"conv": type(conv)(*plane, conv.groups), "depth": depth, "volume_weights": conv.weights}


def _flat_pool(op: ops.Pool, source: Shape, shape: Shape) -> tuple[ops.Pool, Depth] | None:
    """The same for a pool, unless a window reaches past the first slice or the last."""
    pads = op.pads(source)
    if pads[0] or (shape.depth - 1) * op.stride[0] + op.kernel[0] > source.depth:
        return None
    plane = replace(op, kernel=op.kernel[1:], stride=op.stride[1:], padding=(*pads[1:3], *pads[4:]))
    return plane, Depth(op.kernel[0], op.stride[0], 1, 0, source.depth, shape.depth)


class _Fuser:
    def __init__(self, graph: Graph, shapes: dict[str, Shape]) -> None:
        self.graph, self.shapes = graph, shapes
        self.order = {node.name: index for index, node in enumerate(graph)}
        self.taken: set[str] = set()
        self.operands = Operands(graph, shapes, self.taken)
        self.before_clips = before_inner_clips(graph)

    def conv_blocks(self, node: Node) -> Iterator[ConvBlock]:
        """Every block that this convolution can start, the largest first."""
        blocks = self._epilogues(node)
        tails = [tail(blocks[-1]) for tail in (self._with_scaling, self._with_head, self._with_pool)]
        readings = self.operands.readings(node.inputs[0])
        for block in [*filter(None, tails), *blocks[::-1]]:
            residual = block.residual and self._lazy_residual(block.residual, node)
            shortcut = block.residual and self._shortcut(block.residual, node)
            for sources in readings:
                if shortcut:
                    name, prologue = shortcut.sources[0].name, shortcut.sources[0].prologue
                    yield replace(
                        block, sources=sources, residual=name, residual_prologue=prologue, shortcut=shortcut
                    )
                if residual:
                    yield replace(
                        block, sources=sources, residual=residual.name, residual_prologue=residual.prologue
                    )
                yield replace(block, sources=sources)

    def _lazy_residual(self, name: str, conv: Node) -> Operand | None:
        """The residual with a prologue, unless a later convolution may yet fuse those nodes."""
        residual = self.operands.operand(name, 0, True)
        if not residual.prologue:
            return None
        is_settled = residual.prologue.scaling or self.order[residual.name] < self.order[conv.name]
        return residual if is_settled else None

    def _shortcut(self, name: str, conv: Node) -> ConvBlock | None:
        """The convolution that makes this residual from an earlier tensor, as in a ResNet's first blocks."""
        node = self.graph[name]
        while as_affine(node.op):
            node = self.graph[node.inputs[0]]
        if not (isinstance(node.op, ops.Conv) and self._only_reader(name)):
            return None
        if self.order[node.inputs[0]] > self.order[conv.name]:
            return None
        source, *others = self.operands.readings(node.inputs[0])[0]
        blocks = (each for each in self._epilogues(node) if each.output == name)
        block = None if others or source.upsampled else next(blocks, None)
        return block and replace(block, sources=(source,))

    def map_blocks(self, last: Node, scalings: Sequence[Scaling]) -> Iterator[MapBlock]:
        """Every block that ends with this node, the largest first."""
        for block in self._maps(last):
            if scalings:
                yield replace(block, scaling=scalings[0])
            yield block

    def _maps(self, last: Node) -> Iterator[MapBlock]:
        shape, operands = self.shapes[last.name], self.operands
        whole = operands.operand(last.name, 0, True)
        alone = MapBlock(last, last.name, None, (whole,), shape.stacked, shape.depth)
        if isinstance(last.op, ops.Concat):
            yield replace(alone, op=last.op, sources=tuple(map(operands.plain, last.inputs)))
        ends: list[tuple[Node, Nonlinearity | None]] = [(last, None)]
        if isinstance(last.op, Nonlinearity) and self._only_reader(last.inputs[0]):
            ends = [(self.graph[last.inputs[0]], last.op)]
        for node, activation in ends:
            op, sizes = node.op, tuple(self.shapes[name] for name in node.inputs)
            scales = operands.operand(node.name, 0, True).prologue
            if node.name in self.taken or scales or not isinstance(op, ops.Binary | ops.Pool | ops.Resize):
                continue
            binary, block = isinstance(op, ops.Binary), replace(alone, op=op)
            if shape.rank == 3 and isinstance(op, ops.Pool) and (flat := _flat_pool(op, sizes[0], shape)):
                block = replace(alone, op=flat[0], depth=flat[1])
            elif shape.rank == 3 and not (binary and sizes[0].size == sizes[1].size):
                continue
            names = node.inputs if binary else node.inputs[:1]
            ways = [(2 * binary, True), (0, True), (0, False)]
            for sources in dict.fromkeys(tuple(operands.operand(n, *way) for n in names) for way in ways):
                yield replace(block, node=node, sources=sources, activation=activation, sizes=sizes)
        if prologue := whole.prologue:
            linear = replace(prologue, key=(*prologue.key, "linear"), activation=None)
            before = linear if prologue.scaling or prologue.affine else None
            yield replace(alone, sources=(whole._replace(prologue=before),), activation=prologue.activation)

    def _only_reader(self, name: str) -> Node | None:
        readers = self.graph.readers[name]
        if len(readers) != 1 or name in self.graph.outputs or readers[0].name in self.taken:
            return None
        return readers[0]

    def _epilogues(self, node: Node) -> list[ConvBlock]:
        """The bare convolution, then the same with one more node each time."""
        assert isinstance(node.op, ops.Conv | ops.ConvTranspose)
        source, shape = self.operands.plain(node.inputs[0]), self.shapes[node.name]
        before_clip = node.name in self.before_clips
        blocks = [
            ConvBlock((node.name,), node.op, (source,), source.shape, shape.stacked, before_clip=before_clip)
        ]
        if shape.rank == 3:
            blocks = [replace(blocks[0], **_flat(node, self.shapes[source.name], shape))]  # type: ignore[arg-type]
        while (reader := self._only_reader(blocks[-1].output)) and (
            block := self._extend(blocks[-1], reader)
        ):
            blocks.append(replace(block, nodes=(*block.nodes, reader.name)))
        return blocks

    def _extend(self, block: ConvBlock, node: Node) -> ConvBlock | None:
        if block.after:
            return None
        activated = block.activation or block.prelu
        linear = not (block.residual or activated)
        if affine := as_affine(node.op):
            return replace(block, folded=(*block.folded, affine)) if linear else replace(block, after=affine)
        if isinstance(node.op, ops.Activation) and not activated:
            return replace(block, activation=node.op)
        if isinstance(node.op, ops.PRelu) and not activated:
            return replace(block, prelu=node.op)
        if isinstance(node.op, ops.Binary) and node.op.kind == "add" and linear:
            (other,) = (name for name in node.inputs if name != block.output)
            return replace(block, residual=other) if self.shapes[other] == self.shapes[block.name] else None
        return None

    def _with_scaling(self, block: ConvBlock) -> ConvBlock | None:
        scalings = self.operands.scalings.get(block.output)
        return replace(block, scaling=next(iter(scalings.values()))) if scalings else None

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
        node, shape = self._only_reader(block.output), self.shapes[block.output]
        if not node or not is_dense(node.op, (1,) * shape.rank) or self.shapes[node.name].size != shape.size:
            return None
        linear = [
            each for each in self._epilogues(node) if not (each.residual or each.activation or each.prelu)
        ]
        return replace(block, head=linear[-1])
