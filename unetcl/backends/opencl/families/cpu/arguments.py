"""The structs and arguments of kernels/cpu/sources.cl and kernels/cpu/epilogue.cl."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.layout import PLANAR
from unetcl.backends.opencl.planning.plan import Constant, Plan, Tensor
from unetcl.backends.opencl.planning.statistics import Partials
from unetcl.graph import Shape, Window
from unetcl.graph.blocks import ConvBlock, Nonlinearity, Operand, Prologue
from unetcl.graph.shape import Array, ceil_div

MAX_SOURCES = 6
_WIDEST_PANEL = 32  # channels, whose biases a kernel may load though the last of them do not exist
_SOURCE_FIELDS = 18


class Arguments(NamedTuple):
    """What a kernel needs to know of some tensors: a part of its Layer, and its pointers."""

    fields: tuple[int, ...]
    pointers: tuple[Any, ...]


def _curve(op: Nonlinearity | None) -> tuple[int, ...]:
    """An Activation's bits, or zeros where a slope does its work."""
    return terms.activation_fields(op) if terms.curve_of(op) else (0, 0, 0)


def source(
    plan: Plan,
    tensor: Tensor,
    prologue: Prologue | None,
    slices: int,
    upsampled: bool = False,
    strides: Sequence[int] = (1, 1, 1),
) -> Arguments:
    """A Source and an Operand."""
    channels = tensor.shape.channels
    form = slices, tensor.layout == PLANAR, upsampled, terms.padded(channels), *strides
    return Arguments(
        (*tensor.shape, *tensor.window, *form, *_curve(prologue.activation if prologue else None)),
        (
            tensor,
            plan.scaling(prologue.scaling) if prologue and prologue.scaling else None,
            terms.prologue_terms(prologue, channels),
        ),
    )


def joined(sources: Sequence[Arguments], places: int = MAX_SOURCES) -> Arguments:
    """An array of sources, whose spare places are empty."""
    every = [*sources, *[Arguments((0,) * _SOURCE_FIELDS, (None,) * 3)] * (places - len(sources))]
    return Arguments(sum((each.fields for each in every), ()), sum((each.pointers for each in every), ()))


def parameters(key: object, channels: int, activation: Nonlinearity | None, **rows: Array) -> Constant:
    """An epilogue's parameters. `rows` may have a bias, a scale and a shift."""

    def pack() -> Array:
        packed = np.zeros((4, _padded(channels)), np.float32)
        packed[0, :channels] = rows.get("bias", 0)
        packed[1] = 1
        if not terms.curve_of(activation):
            packed[1, :channels] = terms.slopes_of(activation, channels)
        packed[2, :channels], packed[3, :channels] = rows.get("scale", 1), rows.get("shift", 0)
        return packed

    return Constant((key, "cpu epilogue"), pack)


def _padded(channels: int) -> int:
    return ceil_div(channels, _WIDEST_PANEL) * _WIDEST_PANEL


class Target(NamedTuple):
    """Where a launch's sums go, and what happens to them on the way."""

    out: Tensor | None
    shape: Shape  # before any head
    window: Window
    slices: int
    planar: bool
    parameters: Constant
    activation: Nonlinearity | None = None
    rescale: bool = False
    residual: Arguments | None = None

    def arguments(self, parts: int, partials: Partials | None, norm: Arguments | None = None) -> Arguments:
        """An Output and a Target."""
        residual = joined([self.residual] if self.residual else [], 1)
        # A curve may fill the padding lanes, which the scale clears again.
        rescale = self.rescale or bool(terms.curve_of(self.activation) and self.shape.channels % 16)
        statistics, norm = partials and partials.memory, norm or Arguments((0, 0), (None, None))
        form = self.slices, self.planar, _padded(self.shape.channels), rescale, parts, *norm.fields
        return Arguments(
            (*self.shape, *self.window, *form, *_curve(self.activation), *residual.fields),
            (None, self.parameters, *residual.pointers, self.out, statistics, *norm.pointers),
        )


def slices_of(block: ConvBlock) -> tuple[int, int]:
    """In a sample of its sources, and in one of its output."""
    return (block.depth.inputs, block.depth.outputs) if block.depth else (1, 1)


def conv_source(
    plan: Plan, block: ConvBlock, operand: Operand, planar: bool, strides: Sequence[int]
) -> Arguments:
    tensor = plan.input(operand.name, PLANAR if planar else plan.layout)
    return source(plan, tensor, operand.prologue, slices_of(block)[0], operand.upsampled, strides)


def conv_target(plan: Plan, block: ConvBlock, planar: bool = False) -> Target:
    """Makes the block's output tensor, or its head's."""
    layout, slices, residual = PLANAR if planar else plan.layout, slices_of(block)[1], None
    if block.residual:
        residual = source(plan, plan.input(block.residual, layout), block.residual_prologue, slices)
    out = plan.output(block.head.output, PLANAR) if block.head else plan.output(block.output, layout)
    activation = block.activation or block.prelu
    after = {"scale": block.after.scale, "shift": block.after.shift} if block.after else {}
    packed = parameters(block.nodes, block.shape.channels, activation, bias=block.bias(), **after)
    return Target(out, block.shape, out.window, slices, planar, packed, activation, bool(after), residual)
