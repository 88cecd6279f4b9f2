"""Which sizes a graph can run, where its output lies on its input, and how far each pixel looks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from unetcl.errors import ModelError, ShapeError
from unetcl.graph import ops
from unetcl.graph.graph import Graph, Node
from unetcl.graph.ops import NO_PADS, Pads, Pair
from unetcl.graph.passes import drop_unused
from unetcl.graph.shape import Shape, Window, ceil_div
from unetcl.graph.windows import needed_windows

Shapes = dict[str, Shape]
Steps = dict[str, Fraction | int]  # input pixels for each pixel of a tensor; 0 after global pooling
_LARGEST_STRIDE = 1024  # a size is sought among all remainders of the stride
_LARGE = 4096  # a side that leaves something of any model's output


class Axis(NamedTuple):
    """Rows or columns. Every size is in input pixels."""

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
    """Of a graph's first output. Pairs are (rows, columns)."""

    graph: Graph
    axes: tuple[Axis, Axis]
    steps: tuple[Steps, Steps]
    fixed_size: Pair | None  # the only input size, where a layer resizes to a size of its own
    global_layer: str | None  # the first layer that looks at the whole input, or at its size

    @classmethod
    def of(cls, graph: Graph, trained_size: Pair | None = None) -> "Geometry":
        graph = drop_unused(Graph(graph.nodes, graph.outputs[:1]))
        sizes = [op.size for node in graph if isinstance(op := node.op, ops.Resize) and _is_sized(node)]
        if sizes:
            return _fixed_geometry(graph, trained_size, [size for size in sizes if size])
        steps = _steps(graph, 0), _steps(graph, 1)
        if not steps[0][graph.outputs[0]]:
            raise ModelError("The model gives one value for a whole image, but a mask needs one a pixel.")
        strides = [math.lcm(*(step.numerator for step in axis.values() if step)) for axis in steps]
        if max(strides) > _LARGEST_STRIDE:
            raise ModelError(
                f"The model's layers shrink an image {max(strides)} times, but {_LARGEST_STRIDE} is the most "
                "that is supported. Is the file damaged?"
            )
        shapes = _regular_shapes(graph, steps, strides)
        rows, columns = (_axis(graph, shapes, axis, steps[axis], strides[axis]) for axis in (0, 1))
        return cls(graph, (rows, columns), steps, None, _global_layer(graph))

    @property
    def stride(self) -> Pair:
        return self.axes[0].stride, self.axes[1].stride

    @property
    def is_global(self) -> bool:
        """Whether no halo can make tiles exact."""
        return self.global_layer is not None

    @cached_property
    def halo(self) -> Pair | None:
        """The input that a tile needs on each side, in whole strides. None for a global model."""
        if self.is_global:
            return None
        shapes, middle = self._far_from_edges
        top, left = (int(at / axis.step) for at, axis in zip(middle, self.axes, strict=True))
        rows, columns = (axis.outputs(axis.stride) for axis in self.axes)
        need = self.context(shapes, Window(top, left, top + rows, left + columns))
        rows, columns = (
            ceil_div(max(at + axis.margin - start, stop - at - axis.margin - axis.stride), axis.stride)
            for at, axis, start, stop in zip(middle, self.axes, need[:2], need[2:], strict=True)
        )
        drift = self.drifts(shapes)  # away from the middle, it moves what is needed by up to a stride
        return (rows + drift) * self.stride[0], (columns + drift) * self.stride[1]

    @cached_property
    def receptive_field(self) -> Pair | None:
        """The most input pixels that one output pixel depends on. None for a global model."""
        if self.is_global:
            return None
        shapes, middle = self._far_from_edges
        top, left = (int(at / axis.step) for at, axis in zip(middle, self.axes, strict=True))
        phases = range(max(axis.outputs(axis.stride) for axis in self.axes))
        pixels = (Window(top + at, left + at, top + at + 1, left + at + 1) for at in phases)
        fields = [needed_windows(self.graph, shapes, pixel)[self.graph.input] for pixel in pixels]
        return max(field.height for field in fields), max(field.width for field in fields)

    @cached_property
    def _far_from_edges(self) -> tuple[Shapes, list[int]]:
        middle = [ceil_div(_LARGE, axis.stride) * axis.stride for axis in self.axes]
        return self.shapes(
            *(axis.regular(2 * at) for at, axis in zip(middle, self.axes, strict=True))
        ), middle

    def shapes(self, height: int, width: int) -> Shapes:
        return self.graph.shapes(Shape(1, self.graph.input_channels, height, width))

    def output_size(self, height: int, width: int) -> Pair:
        return self.axes[0].outputs(height), self.axes[1].outputs(width)

    def fit(self, height: int, width: int) -> Pads:
        """The padding with which an image runs and is covered by the output.

        A size that the model takes as it is gets none, so that the numbers are its framework's.
        """
        if self.fixed_size:
            return 0, 0, max(self.fixed_size[0] - height, 0), max(self.fixed_size[1] - width, 0)
        wanted = self.output_size(height, width)
        if not (self.axes[0].lost or self.axes[1].lost) and self._gives(wanted, height, width):
            return NO_PADS
        top, left = (max(axis.margin, 0) for axis in self.axes)
        rows, columns = (
            axis.regular(size + max(axis.lost, 0))
            for size, axis in zip((height, width), self.axes, strict=True)
        )
        if not self._gives(wanted, rows, columns):
            rows, columns = max(rows, self.smallest[0]), max(columns, self.smallest[1])
        return top, left, rows - height - top, columns - width - left

    def _gives(self, wanted: Pair, height: int, width: int) -> bool:
        shapes = _try_shapes(self.graph, height, width)
        return shapes is not None and all(
            found >= size for found, size in zip(shapes[self.graph.outputs[0]][2:], wanted, strict=True)
        )

    @cached_property
    def smallest(self) -> Pair:
        """The smallest regular size that runs."""
        rows, columns = (range(axis.regular(1), 2 * _LARGE, axis.stride) for axis in self.axes)
        return self.fixed_size or (
            next(size for size in rows if _try_shapes(self.graph, size, columns[-1])),
            next(size for size in columns if _try_shapes(self.graph, rows[-1], size)),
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
            after = min((shapes[name][2 + axis] - w[2 + axis]) * steps[name] for name, w in windows.items())
            starts.append(math.floor(before))
            stops.append(shapes[self.graph.input][2 + axis] - math.floor(after))
        return Window(*starts, *stops)


def _is_sized(node: Node) -> bool:
    return isinstance(node.op, ops.Resize) and node.op.size is not None and len(node.inputs) == 1


def _try_shapes(graph: Graph, height: int, width: int) -> Shapes | None:
    try:
        return graph.shapes(Shape(1, graph.input_channels, height, width))
    except ShapeError:
        return None


def _ratio(scale: float) -> Fraction:
    return Fraction(scale).limit_denominator(64)


def _steps(graph: Graph, axis: int) -> Steps:
    steps: Steps = {graph.input: 1}
    for node in graph.nodes[1:]:
        op, step = node.op, steps[node.inputs[0]]
        if isinstance(op, ops.GlobalPool):
            step = 0
        elif isinstance(op, ops.Sliding):
            step *= op.stride[axis]
        elif isinstance(op, ops.ConvTranspose):
            step = Fraction(step, op.stride[axis])
        elif isinstance(op, ops.Resize):
            step = steps[node.inputs[1]] if len(node.inputs) > 1 else step / _ratio(op.scale[axis])
        elif not step:
            step = max(steps[name] for name in node.inputs)
        steps[node.name] = step
    return steps


def _global_layer(graph: Graph) -> str | None:
    for node in graph:
        op = node.op
        stretches = isinstance(op, ops.Resize) and (_is_sized(node) or any(_ratio(s) != s for s in op.scale))
        if stretches or isinstance(op, ops.GlobalPool | ops.GroupNorm):
            return node.part_of or node.name
    return None


def _regular_shapes(graph: Graph, steps: tuple[Steps, Steps], strides: list[int]) -> Shapes:
    """The shapes at a large size: a multiple of the stride if nothing is lost there, else the one that
    loses least."""

    def lost(shapes: Shapes) -> float:
        source, output = shapes[graph.input], shapes[graph.outputs[0]]
        return sum(abs(source[2 + i] - float(output[2 + i] * steps[i][graph.outputs[0]])) for i in (0, 1))

    rows, columns = (ceil_div(_LARGE, stride) * stride for stride in strides)
    if (shapes := _try_shapes(graph, rows, columns)) and not lost(shapes):
        return shapes

    def running(extras: Iterator[tuple[int, int]]) -> list[Shapes]:
        return [
            found for more, wider in extras if (found := _try_shapes(graph, rows + more, columns + wider))
        ]

    found = running((extra, extra) for extra in range(max(strides)))
    if not found and strides[0] * strides[1] <= 4 * _LARGEST_STRIDE:
        found = running((more, wider) for more in range(strides[0]) for wider in range(strides[1]))
    if not found:
        graph.shapes(Shape(1, graph.input_channels, rows, columns))  # raises, and names the layer
    return min(found, key=lost)


def _axis(graph: Graph, shapes: Shapes, axis: int, steps: Steps, stride: int) -> Axis:
    size, step = shapes[graph.input][2 + axis], Fraction(steps[graph.outputs[0]])
    lost = math.ceil(size - shapes[graph.outputs[0]][2 + axis] * step)
    margin = sorted((0, lost, math.floor(_first_edge(graph, shapes, axis, steps))))[1] if lost else 0
    return Axis(stride, step, margin, lost, size % stride)


def _first_edge(graph: Graph, shapes: Shapes, axis: int, steps: Steps) -> float:
    """Where the output starts on the input. Where paths meet, the one that stayed finest decides."""
    paths: dict[str, tuple[Fraction | int, float]] = {graph.input: (1, 0.0)}  # coarsest step, and edge
    for node in graph.nodes[1:]:
        op, inputs = node.op, [shapes[name] for name in node.inputs]
        merged = node.inputs if isinstance(op, ops.Concat | ops.Binary) else node.inputs[:1]
        coarsest, edge = min((paths[name] for name in merged if steps[name]), default=(_LARGE, 0.0))
        if isinstance(op, ops.Sliding) and not isinstance(op.padding, str):
            spare, pads = op.span[axis] - op.stride[axis], op.padding[axis::2]
            if not spare <= sum(pads) < op.span[axis]:  # else it keeps the size, like "same"
                edge += (spare / 2 - pads[0]) * steps[node.inputs[0]]
        elif isinstance(op, ops.ConvTranspose):
            spare = op.span[axis] - op.stride[axis]
            if sum(op.crop[axis::2]) != spare:
                edge += (op.crop[axis] - spare / 2) * steps[node.name]
        elif isinstance(op, ops.Pad):
            edge -= op.amounts(*inputs)[axis] * steps[node.name]
        paths[node.name] = max(coarsest, steps[node.name]), edge
    return paths[graph.outputs[0]][1]


def _fixed_geometry(graph: Graph, trained_size: Pair | None, sizes: list[Pair]) -> Geometry:
    """A graph that resizes to sizes of its own runs at the size it was made for, which its output covers."""
    largest = max(sizes)
    guesses = [trained_size or largest, *((largest[0] << up, largest[1] << up) for up in range(6))]
    height, width = next((size for size in guesses if _try_shapes(graph, *size)), guesses[0])
    output = graph.shapes(Shape(1, graph.input_channels, height, width))[graph.outputs[0]]
    rows, columns = (
        Axis(step.numerator, step, 0, 0, 0)
        for step in (Fraction(height, output.height), Fraction(width, output.width))
    )
    sized = next(node for node in graph if _is_sized(node))
    return Geometry(graph, (rows, columns), ({}, {}), (height, width), sized.part_of or sized.name)
