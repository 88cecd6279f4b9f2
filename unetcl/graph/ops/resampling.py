"""Ops that move pixels: resizing, padding and shuffling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from unetcl.graph.ops.base import NO_PADS, Op, Pads, Pair, Scale, T, expect_rank
from unetcl.graph.shape import Array, Shape, Size, by_axis, ceil_div


class _Fitting(Op, abstract=True):
    """An op that may take its output's size from a second input."""

    input_counts = range(1, 3)

    def output_channels(self, *channels: int) -> int:
        return channels[0]

    def operands(self, inputs: Sequence[T]) -> Sequence[T]:
        return inputs[:1]


def _ratio(scale: float) -> Fraction:
    return Fraction(scale).limit_denominator(64)


@dataclass(eq=False, repr=False)
class Resize(_Fitting):
    """To the size of a second input if there is one, else to `size`, else by `scale`, rounded down.

    `rule` and `rounding` are ONNX's coordinate_transformation_mode and nearest_mode.
    """

    mode: Literal["nearest", "linear"]
    scale: tuple[float, ...] = (2.0, 2.0)
    rule: Literal["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"] = "asymmetric"
    rounding: Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"] = "floor"
    size: Size | None = None

    def output_size(self, *inputs: Shape) -> Size:
        shape, *like = inputs
        if like:
            return like[0].size
        expect_rank(shape, len(self.size or self.scale))
        return self.size or tuple(math.floor(n * by) for n, by in zip(shape.size, self.scale, strict=True))

    def positions(self, axis: int, *inputs: Shape) -> Array:
        """Where each output pixel lies in the input, on an axis."""
        before, after = inputs[0].size[axis], self.output_size(*inputs)[axis]
        by_scale = len(inputs) == 1 and self.size is None
        step, steps = (1, self.scale[axis]) if by_scale else (before, after)
        at = np.arange(after, dtype=np.float64)
        if self.rule == "align_corners":
            return at * (before - 1) / max(after - 1, 1)
        if self.rule == "asymmetric" or (self.rule == "pytorch_half_pixel" and after == 1):
            return at * step / steps
        return (at + 0.5) * step / steps - 0.5

    def taps(self, axis: int, *inputs: Shape) -> tuple[Array, Array, Array]:
        """For each output position on an axis: two input positions and the second's weight."""
        at = self.positions(axis, *inputs)
        if self.mode == "nearest":
            half = 0.5 if self.rounding.startswith("round") else 0.0
            at = (
                np.floor(at + half) if self.rounding in ("floor", "round_prefer_ceil") else np.ceil(at - half)
            )
        at = at.clip(0, inputs[0].size[axis] - 1)
        return np.floor(at).astype(np.int32), np.ceil(at).astype(np.int32), (at % 1).astype(np.float32)

    def samples(self, axis: int, *inputs: Shape) -> tuple[Array, Array]:
        """The input positions that each output position mixes, and their weights: both [output][tap]."""
        first, second, weight = self.taps(axis, *inputs)
        if self.mode == "nearest":
            return first[:, None], np.ones_like(weight)[:, None]
        return np.stack([first, second], 1), np.stack([1 - weight, weight], 1)

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        positions, _ = self.samples(axis, *inputs)
        return int(positions[start, 0]), int(positions[stop - 1, -1]) + 1

    def step(self, axis: int, *steps: Scale) -> Scale:
        if len(steps) > 1:
            return steps[1]
        return 0 if self.size else steps[0] / _ratio(self.scale[axis])

    def inset(self, axis: int, *inputs: Shape) -> float:
        return 0

    def is_global(self, inputs: int) -> bool:
        return bool(self.own_size(inputs)) or any(_ratio(scale) != scale for scale in self.scale)

    def own_size(self, inputs: int) -> Size | None:
        return self.size if inputs == 1 else None


@dataclass(eq=False, repr=False)
class CubicResize(Resize):
    """By Keys' cubic, whose `coefficient` is -0.75 in PyTorch and -0.5 in TensorFlow and Pillow.

    Taps beyond the edge repeat it, or with `exclude_outside` leave their weight to the others.
    """

    mode: Literal["cubic"] = "cubic"  # type: ignore[assignment]
    coefficient: float = -0.75
    exclude_outside: bool = False

    def samples(self, axis: int, *inputs: Shape) -> tuple[Array, Array]:
        at, size, a = self.positions(axis, *inputs)[:, None], inputs[0].size[axis], self.coefficient
        positions = np.floor(at).astype(np.int32) + np.arange(-1, 3, dtype=np.int32)
        gap = np.abs(positions - at)
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2)
        if self.exclude_outside:
            weights *= (positions >= 0) & (positions < size)
            total = weights.sum(1, keepdims=True)
            weights /= np.where(total, total, 1)  # zero only in a tile's halo
        return positions.clip(0, size - 1), weights.astype(np.float32)


@dataclass(eq=False, repr=False)
class Pad(_Fitting):
    """Pads, or crops where an amount is negative.

    With a second input, `pads` is unused: the first is centred in the second's size, and the odd
    pixel is added or removed at the end.
    """

    pads: Pads = NO_PADS
    mode: Literal["constant", "reflect", "symmetric", "edge"] = "constant"
    value: float = 0.0

    def __post_init__(self) -> None:
        if len(self.pads) not in (4, 6):
            raise ValueError(f"'pads' cannot be {list(self.pads)}")

    def amounts(self, *inputs: Shape) -> Pads:
        shape, *like = inputs
        if not like:
            expect_rank(shape, len(self.pads) // 2)
            return self.pads
        totals = [wanted - size for size, wanted in zip(shape.size, like[0].size, strict=True)]
        return *(int(total / 2) for total in totals), *(total - int(total / 2) for total in totals)

    def output_size(self, *inputs: Shape) -> Size:
        axes = zip(inputs[0].size, by_axis(self.amounts(*inputs)), strict=True)
        return tuple(size + sum(ends) for size, ends in axes)

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        pad, size = self.amounts(*inputs)[axis], inputs[0].size[axis]
        start, stop = start - pad, stop - pad
        if self.mode in ("reflect", "symmetric"):
            return min(start, 2 * size - 1 - stop), max(stop, 1 - start)
        return start, stop

    def step(self, axis: int, *steps: Scale) -> Scale:
        return steps[0] or max(steps)

    def inset(self, axis: int, *inputs: Shape) -> float:
        return -self.amounts(*inputs)[axis]


@dataclass(eq=False, repr=False)
class PixelShuffle(Op):
    """Spreads channels over pixels. The input's channels are [output channel][slice][row][column], as in
    PyTorch and in ONNX's DepthToSpace with mode CRD."""

    factors: Size

    def output_channels(self, *channels: int) -> int:
        if channels[0] % (count := math.prod(self.factors)):
            raise ValueError(f"the channels must be a multiple of {count}")
        return channels[0] // count

    def output_size(self, *inputs: Shape) -> Size:
        expect_rank(inputs[0], len(self.factors))
        return tuple(size * factor for size, factor in zip(inputs[0].size, self.factors, strict=True))

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        return start // self.factors[axis], ceil_div(stop, self.factors[axis])

    def step(self, axis: int, *steps: Scale) -> Scale:
        return Fraction(steps[0], self.factors[axis])

    def inset(self, axis: int, *inputs: Shape) -> float:
        return 0


@dataclass(eq=False, repr=False)
class PixelUnshuffle(Op):
    """The inverse of PixelShuffle."""

    factors: Size

    def output_channels(self, *channels: int) -> int:
        return channels[0] * math.prod(self.factors)

    def output_size(self, *inputs: Shape) -> Size:
        expect_rank(inputs[0], len(self.factors))
        axes = list(zip(inputs[0].size, self.factors, strict=True))
        if any(size % factor for size, factor in axes):
            raise ValueError(f"the size must be a multiple of {'×'.join(map(str, self.factors))}")
        return tuple(size // factor for size, factor in axes)

    def reach(self, axis: int, start: int, stop: int, *inputs: Shape) -> Pair:
        return start * self.factors[axis], stop * self.factors[axis]

    def step(self, axis: int, *steps: Scale) -> Scale:
        return steps[0] * self.factors[axis]

    def inset(self, axis: int, *inputs: Shape) -> float:
        return 0
