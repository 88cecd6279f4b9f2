"""The order in which a volume's windows run, so that few sums are held at once.

The windows advance through the depth a slab at a time. Where a slab of the whole height and width is too
large, the volume is cut into columns, and a window that two columns share runs for both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unetcl.backends.canvas import Taps
from unetcl.segment.resample import Resampled
from unetcl.segment.windows import Span, Windows


class Stretch(NamedTuple):
    """Some spans of one axis."""

    spans: Sequence[Span]
    source: range  # of the network's input, that they read
    sums: range  # of its output, that are held for them
    target: range  # of the result, that is final after them


def _source(spans: Sequence[Span], mirrored: bool) -> range:
    voxels = np.concatenate([side.source for span in spans for side in span.sides[: 1 + mirrored]])
    return range(int(voxels[voxels >= 0].min()), int(voxels.max()) + 1)


def slabs(spans: Sequence[Span], back: Taps, outputs: int, mirrored: bool) -> list[Stretch]:
    """Each span alone. Its sums start at the first that a later result still needs."""
    stops, found, done = back.first + back.weights.shape[1], [], 0
    for span, following in zip(spans, [*(span.start for span in spans[1:]), outputs], strict=True):
        target = range(done, int(np.searchsorted(stops, following, "right")))
        first = min(max(span.start, 0), *back.first[done : done + 1].tolist(), outputs)
        found.append(
            Stretch([span], _source([span], mirrored), range(first, min(span.stop, outputs)), target)
        )
        done = target.stop
    return found


def columns(spans: Sequence[Span], back: Taps, each: int, mirrored: bool) -> list[Stretch]:
    """The result in parts that are `each` spans long, with all the spans that reach into them."""
    edges = np.searchsorted(back.first, [span.start for span in spans[each::each]]).tolist()
    found = []
    for target in filter(None, map(range, [0, *edges], [*edges, len(back.first)])):
        sums = back.part(target).reach
        reaching = [span for span in spans if span.start < sums.stop and span.stop > sums.start]
        found.append(Stretch(reaching, _source(reaching, mirrored), sums, target))
    return found


class Schedule(NamedTuple):
    windows: Windows
    axes: tuple[list[Stretch], ...]  # the slabs, and the columns' rows and columns
    each: tuple[int, int]  # the spans in a column's height and width

    @classmethod
    def of(
        cls, windows: Windows, back: Sequence[Taps], outputs: int, flips: Sequence[int], each: tuple[int, int]
    ) -> "Schedule":
        across = (columns(windows.spans[axis], back[axis], each[axis - 1], axis in flips) for axis in (1, 2))
        return cls(windows, (slabs(windows.spans[0], back[0], outputs, 0 in flips), *across), each)

    @property
    def runs(self) -> int:
        """The windows that run."""
        return math.prod(sum(len(stretch.spans) for stretch in axis) for axis in self.axes)

    @property
    def repeats(self) -> float:
        """How often a window runs, on average."""
        return self.runs / math.prod(map(len, self.windows.spans))

    @property
    def sums_size(self) -> tuple[int, ...]:
        return tuple(max(len(stretch.sums) for stretch in axis) for axis in self.axes)

    def slab_voxels(self, grid: Resampled) -> int:
        """The most that a slab holds before, during or after its resampling."""
        return math.prod(
            max(max(len(one.source), len(taps.part(one.source).reach) if taps else 0) for one in axis)
            for axis, taps in zip(self.axes, grid.there, strict=True)
        )

    def narrower(self) -> tuple[int, int] | None:
        """The `each` that halves the columns' longer side."""
        (rows, across), (_, height, width) = self.each, self.sums_size
        if rows > 1 and (height >= width or across == 1):
            return -(-rows // 2), across
        return (rows, -(-across // 2)) if across > 1 else None
