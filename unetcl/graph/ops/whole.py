"""Ops that look at all of an image or a volume."""

from dataclasses import dataclass
from typing import Literal

from unetcl.graph.ops.base import Pair, Scale, Whole, expect_channels, expect_rank
from unetcl.graph.shape import Array, Shape, Size, ceil_div


@dataclass(eq=False, repr=False)
class GroupNorm(Whole):
    """Normalises each image's groups of channels. Instance norm has one channel a group."""

    gamma: Array
    beta: Array
    groups: int
    epsilon: float = 1e-5

    def output_channels(self, *channels: int) -> int:
        if len(self.gamma) % self.groups:
            raise ValueError(f"{len(self.gamma)} channels do not divide into {self.groups} groups")
        return expect_channels(channels, len(self.gamma))

    def output_size(self, *inputs: Shape) -> Size:
        return inputs[0].size

    def step(self, axis: int, *steps: Scale) -> Scale:
        return steps[0]


@dataclass(eq=False, repr=False)
class GlobalPool(Whole):
    kind: Literal["max", "average", "sum"]

    def output_channels(self, *channels: int) -> int:
        return channels[0]

    def output_size(self, *inputs: Shape) -> Size:
        return (1,) * inputs[0].rank

    def step(self, axis: int, *steps: Scale) -> Scale:
        return 0


@dataclass(eq=False, repr=False)
class AdaptivePool(Whole):
    """To a size of its own, whatever the input's, with PyTorch's windows. None leaves an axis as it is."""

    kind: Literal["max", "average"]
    size: tuple[int | None, ...]

    def output_channels(self, *channels: int) -> int:
        return channels[0]

    def output_size(self, *inputs: Shape) -> Size:
        expect_rank(inputs[0], len(self.size))
        return tuple(own or given for own, given in zip(self.size, inputs[0].size, strict=True))

    def step(self, axis: int, *steps: Scale) -> Scale:
        return 0 if self.size[axis] else steps[0]

    def spans(self, axis: int, shape: Shape) -> list[Pair]:
        """The input positions of each output position. Neighbours may overlap by one."""
        before, after = shape.size[axis], self.output_size(shape)[axis]
        return [(at * before // after, ceil_div((at + 1) * before, after)) for at in range(after)]
