"""Which sizes a graph can run, where its output lies on its input, and how far each pixel looks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import product
from operator import add
from typing import NamedTuple

from unetcl.errors import ModelError, ShapeError
from unetcl.graph import ops
from unetcl.graph.graph import Graph
from unetcl.graph.ops import Pads, Scale
from unetcl.graph.passes import drop_unused
from unetcl.graph.shape import Shape, Size, Window, ceil_div
from unetcl.graph.windows import needed_windows

Shapes = dict[str, Shape]
Steps = dict[str, Scale]  # on one axis
_LARGEST_STRIDE = 1024  # a size is sought among all remainders of the stride
_LARGE = 4096  # a side that leaves something of any model's output


class Axis(NamedTuple):
    """Slices, rows or columns. Every size is in input pixels."""

    stride: int  # moving the input by this moves every tensor by whole pixels
    step: Fraction  # the size of an output pixel
    margin: int  # lost before the first output pixel, as by convolutions without padding
    lost: int  # lost at both ends together
    residue: int  # regular sizes leave this when divided by the stride

    def outputs(self, size: int) -> int:
        """The output pixels that cover an image."""
        return math.ceil(size / self.step)

    def regular(self, size: int) -> int:
        """The first regular size from this one on."""
        return size + (self.residue - size) % self.stride


@dataclass(frozen=True, eq=False)
class Geometry:
    """Of a graph's first output. Every tuple has an entry for each spatial axis."""

    graph: Graph
    axes: tuple[Axis, ...]
    steps: tuple[Steps, ...]
    fixed_size: Size | None  # the only input size, where a layer resizes to a size of its own
    global_layer: str | None  # the first layer that looks at the whole input, or at its size

    @classmethod
    def of(cls, graph: Graph, trained_size: Size | None = None) -> "Geometry":
        graph = drop_unused(Graph(graph.nodes, graph.outputs[:1]))
        sizes = {node: size for node in graph if (size := node.op.own_size(len(node.inputs)))}
        if sizes and (trained_size or not _follows_input(graph)):
            first = next(iter(sizes))
            return _fixed_geometry(graph, trained_size, max(sizes.values()), first.part_of or first.name)
        steps = graph.steps
        if not steps[0][graph.outputs[0]]:
            raise ModelError("The model gives one value for a whole image, but a mask needs one a pixel.")
        strides = [math.lcm(*(step.numerator for step in axis.values() if step)) for axis in steps]
        if max(strides) > _LARGEST_STRIDE:
            raise ModelError(
                f"The model's layers shrink an image {max(strides)} times, but {_LARGEST_STRIDE} is the most "
                "that is supported. Is the file damaged?"
            )
        layers = (node.part_of or node.name for node in graph if node.op.is_global(len(node.inputs)))
        global_layer = next(layers, None)
        try:
            shapes = _regular_shapes(graph, steps, strides)
        except ShapeError:  # such as where a pool to a size of its own meets a skip connection
            if not (global_layer and trained_size):
                raise
            return _fixed_geometry(graph, trained_size, trained_size, global_layer)
        axes = tuple(_axis(graph, shapes, axis, steps[axis], strides[axis]) for axis in range(graph.rank))
        return cls(graph, axes, steps, None, global_layer)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def stride(self) -> Size:
        return tuple(axis.stride for axis in self.axes)

    @property
    def is_global(self) -> bool:
        """Whether no halo can make tiles exact."""
        return self.global_layer is not None

    @cached_property
    def halo(self) -> Size | None:
        """The input that a tile needs on each side, in whole strides. None for a global model."""
        if self.is_global:
            return None
        shapes, middle, first = self._far_from_edges
        need = self.context(shapes, Window(*first, *map(add, first, self.output_size(*self.stride))))
        strides = (
            ceil_div(max(at + axis.margin - start, stop - at - axis.margin - axis.stride), axis.stride)
            for at, axis, (start, stop) in zip(middle, self.axes, need.spans, strict=True)
        )
        drift = self.drifts(shapes)  # away from the middle, it moves what is needed by up to a stride
        return tuple((count + drift) * stride for count, stride in zip(strides, self.stride, strict=True))

    @cached_property
    def receptive_field(self) -> Size | None:
        """The most input pixels that one output pixel depends on. None for a global model."""
        if self.is_global:
            return None
        shapes, _, first = self._far_from_edges
        phases = range(max(self.output_size(*self.stride)))
        pixels = (Window.of((at + phase, at + phase + 1) for at in first) for phase in phases)
        fields = [needed_windows(self.graph, shapes, pixel)[self.graph.input].size for pixel in pixels]
        return tuple(max(sides) for sides in zip(*fields, strict=True))

    @cached_property
    def _far_from_edges(self) -> tuple[Shapes, Size, Size]:
        """The shapes for a large input, its middle, and the output pixel there."""
        middle = tuple(ceil_div(_LARGE, stride) * stride for stride in self.stride)
        axes = list(zip(middle, self.axes, strict=True))
        shapes = self.shapes(*(axis.regular(2 * at) for at, axis in axes))
        return shapes, middle, tuple(int(at / axis.step) for at, axis in axes)

    def shapes(self, *size: int) -> Shapes:
        return _shapes(self.graph, size)

    def output_size(self, *size: int) -> Size:
        return tuple(axis.outputs(side) for axis, side in zip(self.axes, size, strict=True))

    def fit(self, *size: int) -> Pads:
        """The padding with which an image runs and is covered by the output.

        A size that the model takes as it is gets none, so that the numbers are its framework's.
        """
        none = (0,) * self.rank
        if self.fixed_size:
            return *none, *(max(fixed - side, 0) for fixed, side in zip(self.fixed_size, size, strict=True))
        wanted = self.output_size(*size)
        if not any(axis.lost for axis in self.axes) and self._gives(wanted, size):
            return none * 2
        before = [max(axis.margin, 0) for axis in self.axes]
        padded = [axis.regular(side + max(axis.lost, 0)) for side, axis in zip(size, self.axes, strict=True)]
        if not self._gives(wanted, padded):
            padded = list(map(max, padded, self.smallest))
        return *before, *(
            total - side - start for total, side, start in zip(padded, size, before, strict=True)
        )

    def _gives(self, wanted: Size, size: Sequence[int]) -> bool:
        shapes = _try_shapes(self.graph, size)
        return shapes is not None and all(
            found >= side for found, side in zip(shapes[self.graph.outputs[0]].size, wanted, strict=True)
        )

    @cached_property
    def smallest(self) -> Size:
        """The smallest regular size that runs."""
        sides = [range(axis.regular(1), 2 * _LARGE, axis.stride) for axis in self.axes]
        large = [candidates[-1] for candidates in sides]
        return self.fixed_size or tuple(
            next(n for n in candidates if _try_shapes(self.graph, [*large[:axis], n, *large[axis + 1 :]]))
            for axis, candidates in enumerate(sides)
        )

    def drifts(self, shapes: Shapes) -> bool:
        """Whether a layer resizes differently from one stride to the next, so that a tile must know its
        place: with aligned corners, or to a size that is no exact multiple."""
        for node in self.graph:
            if isinstance(node.op, ops.Resize):
                source, *like = (
                    [shapes[name][2 + axis] * steps[name] for axis, steps in enumerate(self.steps)]
                    for name in node.inputs
                )
                if node.op.rule == "align_corners" or like not in ([], [source]):
                    return True
        return False

    def context(self, shapes: Shapes, wanted: Window) -> Window:
        """The part of the input that, run alone, holds all that `wanted` needs of every tensor."""
        windows = needed_windows(self.graph, shapes, wanted)
        starts, stops = [], []
        for axis, steps in enumerate(self.steps):
            before = min(window[axis] * steps[name] for name, window in windows.items())
            after = min(
                (shapes[name].size[axis] - w.stops[axis]) * steps[name] for name, w in windows.items()
            )
            starts.append(math.floor(before))
            stops.append(shapes[self.graph.input][2 + axis] - math.floor(after))
        return Window(*starts, *stops)


def _shapes(graph: Graph, size: Iterable[int]) -> Shapes:
    return graph.shapes(Shape(1, graph.input_channels, *size))


def _try_shapes(graph: Graph, size: Iterable[int]) -> Shapes | None:
    try:
        return _shapes(graph, size)
    except ShapeError:
        return None


def _follows_input(graph: Graph) -> bool:
    """Whether a graph that resizes to a size of its own still takes any, and gives an output to match."""
    follows = all(steps[graph.outputs[0]] for steps in graph.steps)
    return follows and all(_try_shapes(graph, (side,) * graph.rank) for side in (_LARGE // 2, _LARGE))


def _regular_shapes(graph: Graph, steps: Sequence[Steps], strides: list[int]) -> Shapes:
    """The shapes at a large size: a multiple of the stride if nothing is lost there, else the one that
    loses least."""

    def lost(shapes: Shapes) -> float:
        axes = zip(shapes[graph.input].size, shapes[graph.outputs[0]].size, steps, strict=True)
        return sum(abs(source - float(output * along[graph.outputs[0]])) for source, output, along in axes)

    large = [ceil_div(_LARGE, stride) * stride for stride in strides]
    if (shapes := _try_shapes(graph, large)) and not lost(shapes):
        return shapes

    def running(extras: Iterable[Size]) -> list[Shapes]:
        return [found for extra in extras if (found := _try_shapes(graph, map(add, large, extra)))]

    found = running((extra,) * graph.rank for extra in range(max(strides)))
    if not found and math.prod(strides) <= 4 * _LARGEST_STRIDE:
        found = running(product(*map(range, strides)))
    if not found:
        _shapes(graph, large)  # raises, and names the layer
    return min(found, key=lost)


def _axis(graph: Graph, shapes: Shapes, axis: int, steps: Steps, stride: int) -> Axis:
    size, step = shapes[graph.input][2 + axis], Fraction(steps[graph.outputs[0]])
    lost = math.ceil(size - shapes[graph.outputs[0]][2 + axis] * step)
    margin = sorted((0, lost, math.floor(_first_edge(graph, shapes, axis, steps))))[1] if lost else 0
    return Axis(stride, step, margin, lost, size % stride)


def _first_edge(graph: Graph, shapes: Shapes, axis: int, steps: Steps) -> float:
    """Where the output starts on the input. Where paths meet, the one that stayed finest decides."""
    paths: dict[str, tuple[Scale, float]] = {graph.input: (1, 0.0)}  # coarsest step, and edge
    for node in graph.nodes[1:]:
        merged = node.op.operands(node.inputs)
        coarsest, edge = min((paths[name] for name in merged if steps[name]), default=(_LARGE, 0.0))
        edge += node.op.inset(axis, *(shapes[name] for name in node.inputs)) * steps[node.inputs[0]]
        paths[node.name] = max(coarsest, steps[node.name]), edge
    return paths[graph.outputs[0]][1]


def _fixed_geometry(graph: Graph, trained_size: Size | None, largest: Size, layer: str) -> Geometry:
    """A graph that resizes to sizes of its own runs at the size it was made for, which its output covers."""
    guesses = [trained_size or largest, *(tuple(side << up for side in largest) for up in range(6))]
    size = next((size for size in guesses if _try_shapes(graph, size)), guesses[0])
    steps = map(Fraction, size, _shapes(graph, size)[graph.outputs[0]].size)
    axes = tuple(Axis(step.numerator, step, 0, 0, 0) for step in steps)
    return Geometry(graph, axes, ({},) * graph.rank, size, layer)
