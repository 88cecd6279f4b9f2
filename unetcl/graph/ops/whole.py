"""Ops that look at all of an image or a volume."""

from dataclasses import dataclass
from typing import Literal

from unetcl.graph.ops.base import Scale, Whole, expect_channels
from unetcl.graph.shape import Array, Shape, Size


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
    kind: Literal["max", "average"]

    def output_channels(self, *channels: int) -> int:
        return channels[0]

    def output_size(self, *inputs: Shape) -> Size:
        return (1,) * inputs[0].rank

    def step(self, axis: int, *steps: Scale) -> Scale:
        return 0
