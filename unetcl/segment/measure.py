"""Applies a recipe's steps to boxes of a volume, with statistics from all of it."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from unetcl.formats.steps import Statistic, Step
from unetcl.graph.shape import Array, Window
from unetcl.segment.statistics import Moments, percentiles
from unetcl.segment.volume import Orientation, Volume, whole


def measured(statistic: Statistic, volume: Volume, orientation: Orientation) -> Array:
    """2×D×H×W×C, with length 1 on each axis that it is taken over. NaN and infinity are left out."""
    picked = slice(*statistic.channels)
    if statistic.kept_axes:
        kept = [orientation.axes[axis] for axis in statistic.kept_axes]
        over = [axis for axis in range(3) if axis not in kept] + [3] * statistic.joint
        return _in_memory(statistic, volume.gather(whole(volume.size))[..., picked], tuple(over))

    def pieces() -> Iterator[Array]:
        return volume.each(lambda _, x: x[..., picked].reshape(-1, 1) if statistic.joint else x[..., picked])

    moments = Moments(pieces())
    if statistic.percentiles is None:
        pair = np.array([moments.mean, moments.deviation])
    elif statistic.percentiles == (0, 100):
        pair = np.array([moments.low, moments.high])
    else:
        pair = percentiles(pieces, statistic.percentiles, moments, statistic.method)
    return pair.astype(np.float32)[:, None, None, None]


def _in_memory(statistic: Statistic, values: Array, over: tuple[int, ...]) -> Array:
    values[np.isinf(values)] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of a slice that is all NaN
        if statistic.percentiles:
            pair = np.nanpercentile(
                values, statistic.percentiles, over, method=statistic.method, keepdims=True
            )
        else:
            pair = np.array(
                [take(values, over, np.float64, keepdims=True) for take in (np.nanmean, np.nanstd)]
            )
    return pair.astype(np.float32)


class Steps:
    """Steps whose statistics have been taken: from `own`, or from `source` where they are the input's."""

    def __init__(
        self, steps: Sequence[Step], orientation: Orientation, source: Volume, own: Volume | None = None
    ) -> None:
        self._steps = steps
        self._pairs = {
            statistic: measured(statistic, source if statistic.of_input else own or source, orientation)
            for statistic in dict.fromkeys(statistic for step in steps for statistic in step.statistics)
        }

    def __call__(self, box: Window, values: Array) -> Array:
        """Changes the box's float32 values in place."""

        def measure(statistic: Statistic) -> Array:
            pair = self._pairs[statistic]
            spans = zip(box.slices, pair.shape[1:4], strict=True)
            return pair[(slice(None), *(span if length > 1 else slice(None) for span, length in spans))]

        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for step in self._steps:
                channels = values[..., slice(*step.channels)]
                channels[...] = step.apply(channels, measure)
        return values
