"""What every op must say about its geometry, and the two simplest answers."""

from collections.abc import Sequence
from dataclasses import FrozenInstanceError
from fractions import Fraction
from typing import ClassVar, TypeVar

from unetcl.graph.shape import Shape, Size

Pair = tuple[int, int]
Pads = tuple[int, ...]
NO_PADS: Pads = (0, 0, 0, 0)  # of an image
Scale = Fraction | int  # the network's input pixels for each pixel of a tensor; 0 where the size is fixed
T = TypeVar("T")

_GEOMETRY = "output_channels", "output_size", "reach", "step", "inset"


class Op:
    """A subclass that lacks any of the geometry is refused as it is defined, unless it says `abstract=True`.

    Axes count the spatial ones from 0. A method that cannot take its inputs raises ValueError with the
    reason; the graph adds the layer's name.
    """

    input_counts: ClassVar[range] = range(1, 2)

    def __init_subclass__(cls, abstract: bool = False) -> None:
        missing = [name for name in _GEOMETRY if getattr(cls, name) is getattr(Op, name)]
        if missing and not abstract:
            raise TypeError(f"The op {cls.__name__} must define {', '.join(missing)}.")

    # Frozen and printed here, since generating those methods for each dataclass slows every start.
    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        vars(self)[name] = value

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(fields)})"

    def output_channels(self, *channels: int) -> int:
        """From the inputs' channels. No image size changes them."""
        raise NotImplementedError

    def output_size(self, *inputs: Shape) -> Size:
        raise NotImplementedError

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        """The positions of the operands that output positions start..stop read. They may pass the edges."""
        raise NotImplementedError

    def step(self, axis: int, *steps: Scale) -> Scale:
        """The size of an output pixel, from that of each input's pixels."""
        raise NotImplementedError

    def inset(self, axis: int, *inputs: Shape) -> float:
        """How far inside its input the output begins, in input pixels."""
        raise NotImplementedError

    def operands(self, inputs: Sequence[T]) -> Sequence[T]:
        """The inputs whose values are read. Any others lend only their size."""
        return inputs

    def is_global(self, inputs: int) -> bool:
        """Whether, with so many inputs, a pixel depends on the whole image or on the image's size."""
        return False

    def own_size(self, inputs: int) -> Size | None:
        """The output's size, if it is the same for any image."""
        return None

    def output_shape(self, *inputs: Shape) -> Shape:
        channels = self.output_channels(*(shape.channels for shape in inputs))
        return Shape(inputs[0].batch, channels, *self.output_size(*inputs))


class Pointwise(Op):
    """Each output pixel depends on the same pixel of the inputs, and on no other."""

    def output_channels(self, *channels: int) -> int:
        return channels[0]

    def output_size(self, *inputs: Shape) -> Size:
        return inputs[0].size

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        return start, stop

    def step(self, axis: int, *steps: Scale) -> Scale:
        return steps[0] or max(steps)

    def inset(self, axis: int, *inputs: Shape) -> float:
        return 0


class Whole(Op, abstract=True):
    """Each output pixel depends on all of the image or volume."""

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        return 0, inputs[0].size[axis]

    def inset(self, axis: int, *inputs: Shape) -> float:
        return 0

    def is_global(self, inputs: int) -> bool:
        return True


def expect_channels(found: Sequence[int], channels: int) -> int:
    if found[0] != channels:
        raise ValueError(f"its weights are for {channels} channels")
    return channels


def expect_rank(shape: Shape, rank: int) -> None:
    if shape.rank != rank:
        raise ValueError(f"it is made for {rank} spatial axes")
