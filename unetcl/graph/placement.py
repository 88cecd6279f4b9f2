"""Makes a graph resize a tile as it would resize that part of the whole input."""

from dataclasses import dataclass, replace
from operator import sub
from typing import NamedTuple

from unetcl.graph import ops
from unetcl.graph.graph import Graph, Node
from unetcl.graph.shape import Array, Shape, Size


class Place(NamedTuple):
    """Where a tile lies in the whole padded input. It is a whole number of strides from every edge."""

    origin: Size
    whole: Size  # the size of that input


@dataclass(eq=False, repr=False, kw_only=True)
class PlacedResize(ops.Resize):
    """A part of a larger resize. It lives for one tile's run, and is never stored."""

    whole: tuple[Shape, ...]  # the larger one's inputs
    input_origin: Size
    output_origin: Size

    def positions(self, axis: int, *inputs: Shape) -> Array:
        """Those outside the tile are read at its edge. They feed only the halo."""
        start, count = self.output_origin[axis], self.output_size(*inputs)[axis]
        return super().positions(axis, *self.whole)[start : start + count] - self.input_origin[axis]


@dataclass(eq=False, repr=False)
class PlacedCubicResize(ops.CubicResize, PlacedResize):
    """The same, for a cubic one."""


def placed(graph: Graph, place: Place | None) -> Graph:
    """The graph for a tile: each Resize samples at the positions that it has in the whole input."""
    if place is None:
        return graph
    whole = graph.shapes(Shape(1, graph.input_channels, *place.whole))
    rest = graph.shapes(Shape(1, graph.input_channels, *map(sub, place.whole, place.origin)))

    def origin(name: str) -> Size:
        """A tensor lacks as much at its start as it shrinks when the input starts at the tile."""
        return tuple(map(sub, whole[name].size, rest[name].size))

    def moved(node: Node) -> Node:
        if not isinstance(node.op, ops.Resize):
            return node
        op = (PlacedCubicResize if isinstance(node.op, ops.CubicResize) else PlacedResize)(
            **vars(node.op),
            whole=tuple(whole[name] for name in node.inputs),
            input_origin=origin(node.inputs[0]),
            output_origin=origin(node.name),
        )
        return replace(node, op=op)

    return replace(graph, nodes=tuple(map(moved, graph)))
