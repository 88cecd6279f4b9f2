"""Ops that slide a window: convolutions and pooling. A stride, dilation or padding left out is neutral."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from unetcl.graph.ops.base import Op, Pads, Pair, Scale, expect_channels, expect_rank
from unetcl.graph.shape import Array, Shape, Size, by_axis, ceil_div

# "same" gives ceil(size / stride) outputs, with the odd pixel at the end; "same_lower" at the start.
Padding = Pads | Literal["same", "same_lower"]


def _complete(op: Op, rank: int) -> None:
    """Fill in the fields that were left out, and check that the others have a number for each axis."""
    neutral = {"stride": (1,), "dilation": (1,), "padding": (0, 0), "crop": (0, 0)}
    for name in neutral.keys() & vars(op).keys():
        value = vars(op)[name] = vars(op)[name] or neutral[name] * rank
        if not isinstance(value, str) and len(value) != len(neutral[name]) * rank:
            raise ValueError(f"{name!r} cannot be {list(value)} for a window of {rank} axes")


class _Weighted(Op, abstract=True):
    """What a convolution and a transposed one share."""

    weights: Array
    dilation: Size
    groups: int

    def __post_init__(self) -> None:
        _complete(self, self.weights.ndim - 2)

    @property
    def span(self) -> Size:
        axes = zip(self.weights.shape[2:], self.dilation, strict=True)
        return tuple([(taps - 1) * apart + 1 for taps, apart in axes])

    def output_channels(self, *channels: int) -> int:
        expect_channels(channels, self.weights.shape[1] * self.groups)
        return len(self.weights)


class Sliding(Op, abstract=True):
    """An op that slides a window over its padded input."""

    stride: Size
    padding: Padding

    @property
    def span(self) -> Size:
        """The window's extent in input pixels."""
        raise NotImplementedError

    def pads(self, shape: Shape) -> Pads:
        """The padding in pixels, for this input."""
        if not isinstance(self.padding, str):
            return self.padding
        totals = [
            max(0, (ceil_div(size, stride) - 1) * stride + span - size)
            for size, stride, span in zip(shape[2:], self.stride, self.span, strict=True)
        ]
        extra = self.padding == "same_lower"
        return *((total + extra) // 2 for total in totals), *((total + 1 - extra) // 2 for total in totals)

    def _positions(self, shape: Shape, round_up: bool = False) -> Size:
        expect_rank(shape, len(self.stride))
        counts = []
        for size, stride, span, (before, after) in zip(
            shape.size, self.stride, self.span, by_axis(self.pads(shape)), strict=True
        ):
            room = before + size + after - span
            count = room // stride + 1
            if round_up and room % stride and count * stride < size + before:
                count += 1
            counts.append(count)
        return tuple(counts)

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        pad, stride = self.pads(inputs[0])[axis], self.stride[axis]
        return start * stride - pad, (stop - 1) * stride - pad + self.span[axis]

    def step(self, axis: int, *steps: Scale) -> Scale:
        return steps[0] * self.stride[axis]

    def inset(self, axis: int, *inputs: Shape) -> float:
        if isinstance(self.padding, str):
            return 0
        spare, (before, after) = self.span[axis] - self.stride[axis], by_axis(self.padding)[axis]
        keeps_size = spare <= before + after < self.span[axis]
        return 0 if keeps_size else spare / 2 - before


@dataclass(eq=False, repr=False)
class Conv(_Weighted, Sliding):
    """Cross-correlation. weights: [out][in / groups][slices, in a volume][rows][columns]; bias: [out]."""

    weights: Array
    bias: Array
    stride: Size = ()
    padding: Padding = ()
    dilation: Size = ()
    groups: int = 1

    def output_size(self, *inputs: Shape) -> Size:
        return self._positions(inputs[0])


@dataclass(eq=False, repr=False)
class ConvTranspose(_Weighted):
    """out[y * stride + row * dilation - crop top] += in[y] * weights[row], and so for the other axes.

    weights: [out][in / groups][...], as for Conv. Output padding is subtracted from the crop after each
    axis, which may go below zero.
    """

    weights: Array
    bias: Array
    stride: Size = ()
    crop: Pads = ()
    dilation: Size = ()
    groups: int = 1

    def output_size(self, *inputs: Shape) -> Size:
        expect_rank(inputs[0], len(self.stride))
        axes = zip(inputs[0].size, self.stride, self.span, by_axis(self.crop), strict=True)
        return tuple((size - 1) * stride + span - sum(crop) for size, stride, span, crop in axes)

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        crop, stride = self.crop[axis], self.stride[axis]
        return ceil_div(start + crop - self.span[axis] + 1, stride), (stop - 1 + crop) // stride + 1

    def step(self, axis: int, *steps: Scale) -> Scale:
        return Fraction(steps[0], self.stride[axis])

    def inset(self, axis: int, *inputs: Shape) -> float:
        spare, (before, after) = self.span[axis] - self.stride[axis], by_axis(self.crop)[axis]
        return 0 if before + after == spare else (before - spare / 2) / self.stride[axis]


@dataclass(eq=False, repr=False)
class Pool(Sliding):
    """Padding never wins a maximum. With `count_padding` an average takes it in as zeros."""

    kind: Literal["max", "average"]
    kernel: Size
    stride: Size
    padding: Padding = ()
    count_padding: bool = False
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        _complete(self, len(self.kernel))

    @property
    def span(self) -> Size:
        return self.kernel

    def output_channels(self, *channels: int) -> int:
        return channels[0]

    def output_size(self, *inputs: Shape) -> Size:
        return self._positions(inputs[0], self.ceil_mode)
