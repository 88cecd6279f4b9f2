"""Ops that keep each pixel in its place."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from unetcl.graph.ops.base import Pointwise, expect_channels, expect_rank
from unetcl.graph.shape import Array, Shape, Size

ActivationKind = Literal[
    "relu",
    "leaky_relu",  # alpha * x below zero
    "clip",  # to alpha..beta; ReLU6 is (0, 6)
    "elu",  # beta * (x, or alpha * (exp(x) - 1) below zero); SELU is this with its two constants
    "swish",
    "gelu",
    "gelu_tanh",
    "tanh",
    "sigmoid",
    "hard_sigmoid",  # alpha * x + beta, clipped to 0..1
    "hard_swish",  # x * hard_sigmoid(x)
    "softplus",
    "mish",
    "sqrt",
    "exp",
]


@dataclass(eq=False, repr=False)
class Input(Pointwise):
    channels: int
    rank: ClassVar[int] = 2
    input_counts = range(1)

    def output_channels(self, *channels: int) -> int:
        return expect_channels(channels, self.channels)

    def output_size(self, *inputs: Shape) -> Size:
        expect_rank(inputs[0], self.rank)
        return inputs[0].size

    @staticmethod
    def of(channels: int, rank: int) -> "Input":
        return {2: Input, 3: VolumeInput}[rank](channels)


@dataclass(eq=False, repr=False)
class VolumeInput(Input):
    rank: ClassVar[int] = 3


@dataclass(eq=False, repr=False)
class Identity(Pointwise):
    """Dropout, noise and other layers that do nothing at inference."""


@dataclass(eq=False, repr=False)
class Affine(Pointwise):
    """x * scale + shift, with one value of each for every channel."""

    scale: Array
    shift: Array

    def output_channels(self, *channels: int) -> int:
        return expect_channels(channels, len(self.scale))


@dataclass(eq=False, repr=False)
class BatchNorm(Pointwise):
    gamma: Array
    beta: Array
    rmean: Array
    rvar: Array
    epsilon: float = 1e-3

    def output_channels(self, *channels: int) -> int:
        return expect_channels(channels, len(self.gamma))

    def as_affine(self) -> Affine:
        scale = self.gamma / np.sqrt(self.rvar.astype(np.float64) + self.epsilon)
        return Affine(scale.astype(np.float32), (self.beta - self.rmean * scale).astype(np.float32))


@dataclass(eq=False, repr=False)
class ChannelNorm(Pointwise):
    """Layer norm over the channels of each pixel, as in ConvNeXt."""

    gamma: Array
    beta: Array
    epsilon: float = 1e-5

    def output_channels(self, *channels: int) -> int:
        return expect_channels(channels, len(self.gamma))


@dataclass(eq=False, repr=False)
class Activation(Pointwise):
    kind: ActivationKind
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(eq=False, repr=False)
class PRelu(Pointwise):
    """A leaky ReLU with one slope for every channel."""

    slope: Array

    def output_channels(self, *channels: int) -> int:
        return expect_channels(channels, len(self.slope))


@dataclass(eq=False, repr=False)
class Softmax(Pointwise):
    """Over the channels."""


@dataclass(eq=False, repr=False)
class Concat(Pointwise):
    """Along the channels."""

    input_counts = range(1, 2**31)

    def output_channels(self, *channels: int) -> int:
        return sum(channels)

    def output_size(self, *inputs: Shape) -> Size:
        if len({shape.size for shape in inputs}) != 1:
            raise ValueError(f"their {'depths, ' * (inputs[0].rank == 3)}heights and widths must be equal")
        return inputs[0].size


@dataclass(eq=False, repr=False)
class Channels(Pointwise):
    """Picks channels by index, in the order given."""

    indices: tuple[int, ...]

    def output_channels(self, *channels: int) -> int:
        if not all(0 <= index < channels[0] for index in self.indices):
            raise ValueError(f"it picks channels {min(self.indices)} to {max(self.indices)}")
        return len(self.indices)


@dataclass(eq=False, repr=False)
class Binary(Pointwise):
    """Two inputs, value by value. An axis of length 1 is repeated to match the other input."""

    kind: Literal["add", "subtract", "multiply", "divide", "maximum", "minimum"]
    input_counts = range(2, 3)

    def output_channels(self, *channels: int) -> int:
        return _broadcast(*channels)

    def output_size(self, *inputs: Shape) -> Size:
        a, b = inputs
        return tuple(_broadcast(m, n) for m, n in zip(a.size, b.size, strict=True))


def _broadcast(a: int, b: int) -> int:
    if a != b and 1 not in (a, b):
        raise ValueError("each axis must be equal in both, or 1")
    return max(a, b)
