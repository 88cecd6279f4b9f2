"""The graph: named nodes in running order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from unetcl.errors import ModelError, ShapeError
from unetcl.graph.bounds import excess
from unetcl.graph.ops import Input, Op, Scale
from unetcl.graph.shape import Shape


@dataclass(frozen=True, eq=False)
class Node:
    """One op. Its output tensor has the node's name.

    Where one layer of the source model becomes several nodes, the last takes the layer's name and the
    others name it in `part_of`. Only layers are dumped.
    """

    name: str
    op: Op
    inputs: tuple[str, ...] = ()
    part_of: str | None = None

    @cached_property
    def excess(self) -> str | None:
        """What is too large in its op. Kept, since each pass makes a new graph of mostly the same nodes."""
        return excess(self.op)


@dataclass(frozen=True, eq=False)
class Graph:
    """The first node is the only Input.

    `fingerprint` identifies the weights of the nodes, so that their packed forms can be cached on disk.
    Leave it empty, and nothing is cached.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    fingerprint: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        if [index for index, node in enumerate(self.nodes) if isinstance(node.op, Input)] != [0]:
            raise ModelError("A model needs exactly one image input, before its other layers.")
        seen: set[str] = set()
        for node in self.nodes:
            if node.name in seen:
                raise ModelError(f"Two layers are named {node.name!r}.")
            if missing := [name for name in node.inputs if name not in seen]:
                raise ModelError(f"Layer {node.name!r} reads {missing[0]!r}, which does not come before it.")
            if problem := node.excess:
                raise ModelError(f"Layer {node.part_of or node.name!r} has {problem}.")
            seen.add(node.name)
        if not self.outputs or not seen.issuperset(self.outputs):
            raise ModelError(f"The model's outputs {list(self.outputs)} are not among its layers.")

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """The nodes that read each tensor; one that reads it twice is listed twice."""
        readers: dict[str, list[Node]] = {node.name: [] for node in self.nodes}
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    @property
    def input(self) -> str:
        return self.nodes[0].name

    @property
    def _input_op(self) -> Input:
        op = self.nodes[0].op
        assert isinstance(op, Input)
        return op

    @property
    def input_channels(self) -> int:
        return self._input_op.channels

    @property
    def rank(self) -> int:
        """The spatial axes: 2 for images, 3 for volumes."""
        return self._input_op.rank

    @cached_property
    def channels(self) -> dict[str, int]:
        """Every tensor's channels, which no input size changes."""
        counts = {self.input: self.input_channels}
        for node in self.nodes[1:]:
            inputs = [counts[name] for name in node.inputs]
            try:
                counts[node.name] = node.op.output_channels(*inputs)
            except ValueError as reason:
                raise _cannot_take(node, inputs, "channels", reason) from None
        return counts

    @cached_property
    def steps(self) -> tuple[dict[str, Scale], ...]:
        """For each spatial axis, the size of every tensor's pixels, in those of the input."""
        axes: tuple[dict[str, Scale], ...] = tuple({self.input: 1} for _ in range(self.rank))
        for node, (axis, steps) in product(self.nodes[1:], enumerate(axes)):
            try:
                steps[node.name] = node.op.step(axis, *(steps[name] for name in node.inputs))
            except IndexError:
                layer = node.part_of or node.name
                raise ModelError(f"Layer {layer!r} is not made for {self.rank} spatial axes.") from None
        return axes

    @property
    def layers(self) -> list[str]:
        """The names of the source model's layers, the input included."""
        return [node.name for node in self.nodes if node.part_of is None]

    def shapes(self, input_shape: Shape) -> dict[str, Shape]:
        """Every tensor's shape, or a ShapeError that names the first layer that cannot take its inputs."""
        shapes: dict[str, Shape] = {}
        for node in self.nodes:
            inputs = [shapes[name] for name in node.inputs] or [input_shape]
            try:
                shape = node.op.output_shape(*inputs)
                if min(shape) < 1:
                    raise ValueError("nothing would be left of it")
            except ValueError as reason:
                raise _cannot_take(node, inputs, f"({inputs[0].axes})", reason) from None
            shapes[node.name] = shape
        return shapes


def _cannot_take(node: Node, inputs: Sequence[object], unit: str, reason: ValueError) -> ShapeError:
    found = " and ".join(map(str, inputs))
    return ShapeError(f"Layer {node.part_of or node.name!r} cannot take {found} {unit}: {reason}.")
