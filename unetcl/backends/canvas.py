"""Where a volume's windows are cut, run, blended and decided: a slab of input, and a ring of sums.

Every array is D×H×W×C. A 2-D network takes a window's slices as its batch. `HostCanvas` is the reference.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.graph.placement import Place
from unetcl.graph.shape import Array, Shape, Size

Activation = Literal["none", "sigmoid", "softmax"]


class Taps(NamedTuple):
    """A resampling along one axis: out[i] = Σ weights[i][t] · in[first[i] + t]."""

    first: Array  # never falls
    weights: Array

    @property
    def reach(self) -> range:
        """The positions that are read."""
        return range(int(self.first[0]), int(self.first[-1]) + self.weights.shape[1])

    def part(self, outputs: range, origin: int = 0) -> "Taps":
        """For these outputs, from an input that starts at `origin`."""
        return Taps(
            self.first[outputs.start : outputs.stop] - origin, self.weights[outputs.start : outputs.stop]
        )

    def apply(self, values: Array, axis: int) -> Array:
        """An index past the end wraps round, as in the ring."""
        spread = (slice(None), *[None] * (values.ndim - axis - 1))
        return sum(  # type: ignore[return-value]
            values.take(self.first + tap, axis, mode="wrap") * weights[spread]
            for tap, weights in enumerate(self.weights.T)
        )


class Pass(NamedTuple):
    """One axis of the input's resampling."""

    axis: int
    taps: Taps
    bounds: Array | None = None  # clips the result: [low, high], each of a shape that broadcasts to it


class View(NamedTuple):
    """One run of the network. Both members have an entry for each of the three axes."""

    source: tuple[Array, ...]  # where in the slab each input comes from; -1 gives zero
    kept: tuple[range, ...]  # the outputs that count, backwards in a mirrored view
    place: Place | None = None


class Decision(NamedTuple):
    """How the first channels become a mask."""

    channels: int
    labels: tuple[int, ...] = ()  # each channel above the threshold writes its own; none takes the largest
    threshold: float = 0.0


class Room(NamedTuple):
    """Device memory in bytes."""

    largest: float  # of one buffer
    total: float


class Canvas(ABC):
    """For one thread. Slice z of the sums lies at z modulo their depth."""

    on_host = True  # its memory counts towards the process's

    def __init__(self, rank: int, classes: int) -> None:
        self.rank, self.classes = rank, classes
        self.channels = classes + 1  # of the sums: the weights have one, and a device may want more

    @abstractmethod
    def start(self, size: Size, weights: Array | None, half: bool) -> None:
        """New sums. `weights` are a window's, on the network's axes, and `half` rounds to fp16."""

    @abstractmethod
    def clear(self, slices: range) -> None:
        """Zero these slices of the sums."""

    @abstractmethod
    def load(self, values: Array, passes: Sequence[Pass]) -> None:
        """Make the slab from float32 values."""

    @abstractmethod
    def add(self, views: Sequence[View], at: Size, within: Size) -> None:
        """Add the weighted mean of the views to the sums, `at` a corner there and `within` the weights."""

    @abstractmethod
    def finish(self, taps: Sequence[Taps], ending: Decision | Activation) -> Array:
        """The weighted means, resampled on each axis: as a D×H×W uint8 mask, or activated."""

    def prepare(self, shape: Shape) -> None:  # noqa: B027
        """Do ahead of time what the first window of this shape would wait for."""

    def room(self, network_bytes: int) -> Room:
        """What the device has left beside the network's working memory."""
        return Room(np.inf, np.inf)

    def _pixels_shape(self, view: View, channels: int) -> tuple[int, ...]:
        return (*(1,) * (self.rank - 2), *map(len, view.source), channels)


def overflow() -> InputError:
    return InputError("The network's output overflowed or is NaN. Check the input's scaling, or use fp32.")


class HostCanvas(Canvas):
    """`run` gives the network's output for some pixels at a place."""

    def __init__(self, rank: int, classes: int, run: Callable[[Array, Place | None], Array]) -> None:
        super().__init__(rank, classes)
        self._run = run

    def start(self, size: Size, weights: Array | None, half: bool) -> None:
        self._sums = np.zeros((*size, self.channels), np.float16 if half else np.float32)
        self._weights = weights

    def clear(self, slices: range) -> None:
        self._sums[np.array(slices, int) % len(self._sums)] = 0

    def load(self, values: Array, passes: Sequence[Pass]) -> None:
        self._slab = np.pad(resampled(values, passes), [(0, 1)] * 3 + [(0, 0)])  # for the index -1

    def add(self, views: Sequence[View], at: Size, within: Size) -> None:
        mean = sum(map(self._output, views), np.float32(0)) / np.float32(len(views))
        size = mean.shape[:3]
        weights = np.ones((*size, 1), np.float32)
        if self._weights is not None:
            spans = list(map(slice, within, np.add(within, size)))
            weights *= self._weights[(*spans[-self.rank :], None)]
        slices = np.arange(at[0], at[0] + size[0]) % len(self._sums)
        box: Any = (slices, *map(slice, at[1:], np.add(at, size)[1:]))
        with np.errstate(over="ignore", invalid="ignore"):
            self._sums[box] += np.concatenate([mean * weights, weights], -1)

    def _output(self, view: View) -> Array:
        pixels = self._slab[np.ix_(*view.source)]
        output = self._run(pixels.reshape(self._pixels_shape(view, pixels.shape[-1])), view.place)
        return output.reshape(output.shape[-4:])[np.ix_(*view.kept)]

    def finish(self, taps: Sequence[Taps], ending: Decision | Activation) -> Array:
        depth = taps[0].reach
        sums = self._sums.take(depth, 0, mode="wrap")
        if not np.isfinite(sums).all():
            raise overflow()
        values = taps[0]._replace(first=taps[0].first - depth.start).apply(sums[..., :-1] / sums[..., -1:], 0)
        values = taps[2].apply(taps[1].apply(values, 1), 2).astype(sums.dtype).astype(np.float32)
        if isinstance(ending, Decision):
            return decided(values, ending)
        if ending == "softmax":
            values = np.exp(values - values.max(-1, keepdims=True))
            return values / values.sum(-1, keepdims=True)
        return (1 + np.tanh(values / 2)) / 2 if ending == "sigmoid" else values


def resampled(values: Array, passes: Sequence[Pass]) -> Array:
    for axis, taps, bounds in passes:
        values = taps.apply(values, axis)
        values = values if bounds is None else values.clip(*bounds)
    return values


def decided(values: Array, decision: Decision) -> Array:
    if not decision.labels:
        return values[..., : decision.channels].argmax(-1).astype(np.uint8)
    mask = np.zeros(values.shape[:-1], np.uint8)
    for channel, label in enumerate(decision.labels):
        mask[values[..., channel] > np.float32(decision.threshold)] = label
    return mask
