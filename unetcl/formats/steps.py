"""The steps that change values before or after the network. Each acts on some channels of a D×H×W×C box.

Statistics are those of the values before any of the steps, which is how bioimageio.core takes them.
Class and field names are part of the stored manifest: add to them, never rename.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from unetcl.graph.shape import Array

Span = tuple[int, int]  # the first channel, and the one after the last
Numbers = tuple[float, ...]  # one for all of a step's channels, or one for each


@dataclass(frozen=True)
class Statistic:
    """A pair of values: the mean and the standard deviation, or else two percentiles."""

    channels: Span
    joint: bool = False  # one pair for these channels together
    kept_axes: tuple[int, ...] = ()  # spatial axes with a pair for each position; -1 is the last
    of_input: bool = False  # for a step after the network
    percentiles: tuple[float, float] | None = None
    method: Literal["linear", "inverted_cdf"] = "linear"  # as numpy.percentile names them


Measure = Callable[[Statistic], Array]  # the pair, each of a shape that broadcasts to the box


@dataclass(frozen=True)
class _Step:
    channels: Span

    def apply(self, x: Array, measure: Measure) -> Array:
        raise NotImplementedError

    def moved(self, by: int) -> Self:
        """For an output whose channels start so much later."""
        own = {
            name: replace(value, channels=(value.channels[0] + by, value.channels[1] + by))
            for name, value in vars(self).items()
            if isinstance(value, Statistic) and not value.of_input
        }
        return replace(self, channels=(self.channels[0] + by, self.channels[1] + by), **own)

    @property
    def statistics(self) -> list[Statistic]:
        return [value for value in vars(self).values() if isinstance(value, Statistic)]


def _floats(numbers: Numbers) -> Array:
    return np.array(numbers, np.float32)


@dataclass(frozen=True)
class ScaleLinear(_Step):
    gain: Numbers
    offset: Numbers

    def apply(self, x: Array, measure: Measure) -> Array:
        return x * _floats(self.gain) + _floats(self.offset)


@dataclass(frozen=True)
class Clip(_Step):
    low: float = -np.inf
    high: float = np.inf

    def apply(self, x: Array, measure: Measure) -> Array:
        return x.clip(self.low, self.high)


@dataclass(frozen=True)
class ClipPercentiles(_Step):
    bounds: Statistic
    sides: tuple[bool, bool] = (True, True)

    def apply(self, x: Array, measure: Measure) -> Array:
        low, high = measure(self.bounds)
        return x.clip(low if self.sides[0] else -np.inf, high if self.sides[1] else np.inf)


@dataclass(frozen=True)
class ZeroMeanUnitVariance(_Step):
    moments: Statistic
    epsilon: float

    def apply(self, x: Array, measure: Measure) -> Array:
        mean, deviation = measure(self.moments)
        return (x - mean) / (deviation + self.epsilon)


@dataclass(frozen=True)
class ScaleRange(_Step):
    """Two percentiles become 0 and 1."""

    bounds: Statistic
    epsilon: float

    def apply(self, x: Array, measure: Measure) -> Array:
        low, high = measure(self.bounds)
        return (x - low) / (high - low + self.epsilon)


@dataclass(frozen=True)
class ScaleMeanVariance(_Step):
    """To the mean and the deviation of a reference."""

    moments: Statistic
    reference: Statistic
    epsilon: float

    def apply(self, x: Array, measure: Measure) -> Array:
        (mean, deviation), (to_mean, to_deviation) = measure(self.moments), measure(self.reference)
        return (x - mean) / (deviation + self.epsilon) * (to_deviation + self.epsilon) + to_mean


@dataclass(frozen=True)
class Binarize(_Step):
    threshold: Numbers

    def apply(self, x: Array, measure: Measure) -> Array:
        return x > _floats(self.threshold)


class Truncate(_Step):
    """What a cast to an integer type does to values in its range."""

    def apply(self, x: Array, measure: Measure) -> Array:
        return np.trunc(x)


class NonZero(_Step):
    """What a cast to bool does."""

    def apply(self, x: Array, measure: Measure) -> Array:
        return x != 0


class Sigmoid(_Step):
    def apply(self, x: Array, measure: Measure) -> Array:
        return 1 / (1 + np.exp(-x))


class Softmax(_Step):
    def apply(self, x: Array, measure: Measure) -> Array:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)


Step = (
    ScaleLinear
    | Clip
    | ClipPercentiles
    | ZeroMeanUnitVariance
    | ScaleRange
    | ScaleMeanVariance
    | Binarize
    | Truncate
    | NonZero
    | Sigmoid
    | Softmax
)
