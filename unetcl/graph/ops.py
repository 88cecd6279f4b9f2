"""The ops and their shape rules.

Pairs are (rows, columns). Paddings are (top, left, bottom, right). Arrays are float32.
`output_shape` raises ValueError with the reason; the graph adds the layer's name.
Class and field names are part of the stored manifest: add to them, never rename.
"""

import math
from dataclasses import FrozenInstanceError, dataclass
from typing import Literal

import numpy as np

from unetcl.graph.shape import Array, Shape, ceil_div

Pair = tuple[int, int]
Pads = tuple[int, int, int, int]
# "same" gives ceil(size / stride) outputs, with the odd pixel at the end; "same_lower" at the start.
Padding = Pads | Literal["same", "same_lower"]
NO_PADS: Pads = (0, 0, 0, 0)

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
]


def _expect_channels(inputs: tuple[Shape, ...], channels: int) -> Shape:
    (shape,) = inputs
    if shape.channels != channels:
        raise ValueError(f"its weights are for {channels} channels")
    return shape


class Op:
    """Frozen and printed here, since generating those methods for each dataclass slows every start."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        vars(self)[name] = value

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(fields)})"

    def output_shape(self, *inputs: Shape) -> Shape:
        (shape,) = inputs
        return shape


@dataclass(eq=False, repr=False)
class Input(Op):
    channels: int

    def output_shape(self, *inputs: Shape) -> Shape:
        return _expect_channels(inputs, self.channels)


class Sliding(Op):
    """An op that slides a window over its padded input."""

    stride: Pair
    padding: Padding

    @property
    def span(self) -> Pair:
        """The window's extent in input pixels."""
        raise NotImplementedError

    def pads(self, shape: Shape) -> Pads:
        """The padding in pixels, for this input."""
        if not isinstance(self.padding, str):
            return self.padding
        rows, columns = (
            max(0, (ceil_div(size, stride) - 1) * stride + span - size)
            for size, stride, span in zip(shape[2:], self.stride, self.span, strict=True)
        )
        extra = self.padding == "same_lower"
        top, left = (rows + extra) // 2, (columns + extra) // 2
        return top, left, rows - top, columns - left

    def _positions(self, shape: Shape, round_up: bool = False) -> list[int]:
        pads, sizes = self.pads(shape), []
        for axis, (size, stride, span) in enumerate(zip(shape[2:], self.stride, self.span, strict=True)):
            room = size + pads[axis] + pads[axis + 2] - span
            count = room // stride + 1
            if round_up and room % stride and count * stride < size + pads[axis]:
                count += 1
            sizes.append(count)
        return sizes


def _span(weights: Array, dilation: Pair) -> Pair:
    return (weights.shape[2] - 1) * dilation[0] + 1, (weights.shape[3] - 1) * dilation[1] + 1


@dataclass(eq=False, repr=False)
class Conv(Sliding):
    """Cross-correlation. weights: [out][in / groups][rows][columns]; bias: [out]."""

    weights: Array
    bias: Array
    stride: Pair = (1, 1)
    padding: Padding = NO_PADS
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def span(self) -> Pair:
        return _span(self.weights, self.dilation)

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = _expect_channels(inputs, self.weights.shape[1] * self.groups)
        return Shape(shape.batch, len(self.weights), *self._positions(shape))


@dataclass(eq=False, repr=False)
class ConvTranspose(Op):
    """out[y * stride + row * dilation - crop top] += in[y] * weights[row], and so for columns.

    weights: [out][in / groups][rows][columns], as for Conv. Output padding is subtracted from the
    crop's bottom and right, which may go below zero.
    """

    weights: Array
    bias: Array
    stride: Pair = (1, 1)
    crop: Pads = NO_PADS
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def span(self) -> Pair:
        return _span(self.weights, self.dilation)

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = _expect_channels(inputs, self.weights.shape[1] * self.groups)
        height, width = (
            (shape[2 + axis] - 1) * self.stride[axis] + self.span[axis] - sum(self.crop[axis::2])
            for axis in (0, 1)
        )
        return Shape(shape.batch, len(self.weights), height, width)


@dataclass(eq=False, repr=False)
class Identity(Op):
    """Dropout, noise and other layers that do nothing at inference."""


@dataclass(eq=False, repr=False)
class Affine(Op):
    """x * scale + shift, with one value of each for every channel."""

    scale: Array
    shift: Array

    def output_shape(self, *inputs: Shape) -> Shape:
        return _expect_channels(inputs, len(self.scale))


@dataclass(eq=False, repr=False)
class BatchNorm(Op):
    gamma: Array
    beta: Array
    rmean: Array
    rvar: Array
    epsilon: float = 1e-3

    def output_shape(self, *inputs: Shape) -> Shape:
        return _expect_channels(inputs, len(self.gamma))

    def as_affine(self) -> Affine:
        scale = self.gamma / np.sqrt(self.rvar.astype(np.float64) + self.epsilon)
        return Affine(scale.astype(np.float32), (self.beta - self.rmean * scale).astype(np.float32))


@dataclass(eq=False, repr=False)
class GroupNorm(Op):
    """Normalises each image's groups of channels. Instance norm has one channel a group."""

    gamma: Array
    beta: Array
    groups: int
    epsilon: float = 1e-5

    def output_shape(self, *inputs: Shape) -> Shape:
        if len(self.gamma) % self.groups:
            raise ValueError(f"{len(self.gamma)} channels do not divide into {self.groups} groups")
        return _expect_channels(inputs, len(self.gamma))


@dataclass(eq=False, repr=False)
class Activation(Op):
    kind: ActivationKind
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(eq=False, repr=False)
class PRelu(Op):
    """A leaky ReLU with one slope for every channel."""

    slope: Array

    def output_shape(self, *inputs: Shape) -> Shape:
        return _expect_channels(inputs, len(self.slope))


@dataclass(eq=False, repr=False)
class Softmax(Op):
    """Over the channels."""


@dataclass(eq=False, repr=False)
class Pool(Sliding):
    """Padding never wins a maximum. With `count_padding` an average takes it in as zeros."""

    kind: Literal["max", "average"]
    kernel: Pair
    stride: Pair
    padding: Padding = NO_PADS
    count_padding: bool = False
    ceil_mode: bool = False

    @property
    def span(self) -> Pair:
        return self.kernel

    def output_shape(self, *inputs: Shape) -> Shape:
        (shape,) = inputs
        return Shape(shape.batch, shape.channels, *self._positions(shape, self.ceil_mode))


@dataclass(eq=False, repr=False)
class GlobalPool(Op):
    kind: Literal["max", "average"]

    def output_shape(self, *inputs: Shape) -> Shape:
        (shape,) = inputs
        return shape._replace(height=1, width=1)


@dataclass(eq=False, repr=False)
class Resize(Op):
    """To the size of a second input if there is one, else to `size`, else by `scale`, rounded down.

    `rule` and `rounding` are ONNX's coordinate_transformation_mode and nearest_mode.
    """

    mode: Literal["nearest", "linear"]
    scale: tuple[float, float] = (2.0, 2.0)
    rule: Literal["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"] = "asymmetric"
    rounding: Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"] = "floor"
    size: Pair | None = None

    def output_shape(self, *inputs: Shape) -> Shape:
        shape, *like = inputs
        scaled = (math.floor(shape.height * self.scale[0]), math.floor(shape.width * self.scale[1]))
        height, width = like[0][2:] if like else self.size or scaled
        return shape._replace(height=height, width=width)

    def taps(self, axis: int, *inputs: Shape) -> tuple[Array, Array, Array]:
        """For each output position on an axis (0: rows): two input positions and the second's weight."""
        before, after = inputs[0][2 + axis], self.output_shape(*inputs)[2 + axis]
        by_scale = len(inputs) == 1 and self.size is None
        step, steps = (1, self.scale[axis]) if by_scale else (before, after)
        at = np.arange(after, dtype=np.float64)
        if self.rule == "align_corners":
            at = at * (before - 1) / max(after - 1, 1)
        elif self.rule == "asymmetric" or (self.rule == "pytorch_half_pixel" and after == 1):
            at = at * step / steps
        else:
            at = (at + 0.5) * step / steps - 0.5
        if self.mode == "nearest":
            half = 0.5 if self.rounding.startswith("round") else 0.0
            at = (
                np.floor(at + half) if self.rounding in ("floor", "round_prefer_ceil") else np.ceil(at - half)
            )
        at = at.clip(0, before - 1)
        return np.floor(at).astype(np.int32), np.ceil(at).astype(np.int32), (at % 1).astype(np.float32)


@dataclass(eq=False, repr=False)
class Pad(Op):
    """Pads, or crops where an amount is negative.

    With a second input, `pads` is unused: the first is centred in the second's size, and the odd
    pixel is added or removed at the end.
    """

    pads: Pads = NO_PADS
    mode: Literal["constant", "reflect", "symmetric", "edge"] = "constant"
    value: float = 0.0

    def amounts(self, *inputs: Shape) -> Pads:
        if len(inputs) == 1:
            return self.pads
        shape, like = inputs
        rows, columns = like.height - shape.height, like.width - shape.width
        top, left = int(rows / 2), int(columns / 2)
        return top, left, rows - top, columns - left

    def output_shape(self, *inputs: Shape) -> Shape:
        top, left, bottom, right = self.amounts(*inputs)
        shape = inputs[0]
        return shape._replace(height=shape.height + top + bottom, width=shape.width + left + right)


@dataclass(eq=False, repr=False)
class Concat(Op):
    """Along the channels."""

    def output_shape(self, *inputs: Shape) -> Shape:
        if len({shape[2:] for shape in inputs}) != 1:
            raise ValueError("their heights and widths must be equal")
        return inputs[0]._replace(channels=sum(shape.channels for shape in inputs))


@dataclass(eq=False, repr=False)
class Channels(Op):
    """Picks channels by index, in the order given."""

    indices: tuple[int, ...]

    def output_shape(self, *inputs: Shape) -> Shape:
        (shape,) = inputs
        if not all(0 <= index < shape.channels for index in self.indices):
            raise ValueError(f"it picks channels {min(self.indices)} to {max(self.indices)}")
        return shape._replace(channels=len(self.indices))


@dataclass(eq=False, repr=False)
class Binary(Op):
    """Two inputs, value by value. An axis of length 1 is repeated to match the other input."""

    kind: Literal["add", "subtract", "multiply", "divide", "maximum", "minimum"]

    def output_shape(self, *inputs: Shape) -> Shape:
        a, b = inputs
        if any(m != n and 1 not in (m, n) for m, n in zip(a, b, strict=True)):
            raise ValueError("each axis must be equal in both, or 1")
        return Shape(*map(max, a, b))


def output_channels(op: Op, inputs: list[int]) -> int:
    """An op's channels, from those of its inputs. No image size changes them."""
    if isinstance(op, Conv | ConvTranspose):
        return len(op.weights)
    if isinstance(op, Channels):
        return len(op.indices)
    if isinstance(op, Concat):
        return sum(inputs)
    return max(inputs) if isinstance(op, Binary) else inputs[0]
