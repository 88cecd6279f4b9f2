"""Exact statistics of each channel of an image that is seen piece by piece. NaN and infinity are left out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from unetcl.graph.shape import Array

_RUN = 1 << 18  # values handled at once
_BINS = 1 << 16


def _runs(pieces: Iterable[Array]) -> Iterator[list[Array]]:
    """Short runs of finite values, one for each channel."""
    for piece in pieces:
        flat = piece.reshape(-1, piece.shape[-1])
        if flat.dtype not in (np.uint8, np.uint16):
            flat = flat.astype(np.float32, copy=False)
        for start in range(0, len(flat), _RUN):
            run = flat[start : start + _RUN].T
            yield [values[np.isfinite(values)] for values in run] if run.dtype.kind == "f" else list(run)


class Moments:
    """Count, range, mean and standard deviation. All are 0 for a channel with no finite value."""

    def __init__(self, pieces: Iterable[Array]) -> None:
        totals = np.zeros((0, 5))
        self.dtype = np.dtype(np.float32)
        for run in _runs(pieces):
            if not len(totals):
                totals, self.dtype = np.zeros((len(run), 5)), run[0].dtype
            for total, values in zip(totals, run, strict=True):
                if values.size:
                    total[:] = _merged(total, values.astype(np.float64))
        self.count, self.low, self.high, self.mean, squares = totals.T
        self.deviation = np.sqrt(squares / np.maximum(self.count, 1))


def _merged(total: Array, values: Array) -> tuple[float, ...]:
    # Squares are taken about each run's own mean (Chan's update), so a large offset costs no precision.
    count, low, high, mean, squares = total
    low, high = (min(low, values.min()), max(high, values.max())) if count else (values.min(), values.max())
    centre, share = values.mean(), values.size / (count + values.size)
    squares += np.square(values - centre).sum() + (centre - mean) ** 2 * count * share
    return count + values.size, low, high, mean + (centre - mean) * share, squares


def percentiles(
    pieces: Callable[[], Iterable[Array]], wanted: Sequence[float], moments: Moments, method: str = "linear"
) -> Array:
    """percentiles×channels, as numpy.percentile's "linear" or "inverted_cdf" gives them.

    Values are counted by their top 16 bits. Floats take a second pass, for the low bits of a few bins.
    """
    position = np.outer(np.maximum(moments.count - 1, 0), wanted) / 100
    if method == "inverted_cdf":
        position = np.maximum(np.ceil(np.outer(moments.count, np.divide(wanted, 100))) - 1, 0)
    ranks = np.concatenate([np.floor(position), np.ceil(position)], axis=1).astype(np.int64)
    floats = moments.dtype.kind == "f"

    counts = np.zeros((len(ranks), 256 if moments.dtype == np.uint8 else _BINS), np.int64)
    for run in _runs(pieces()):
        for count, values in zip(counts, run, strict=True):
            count += np.bincount(_keys(values) >> 16 if floats else values, minlength=len(count))
    found = np.zeros_like(ranks)
    for index in np.ndindex(ranks.shape):
        found[index], ranks[index] = _locate(counts[index[0]], ranks[index])

    if floats:
        fine = np.zeros((*ranks.shape, _BINS), np.int64)
        for run in _runs(pieces()):
            for channel, keys in enumerate(map(_keys, run)):
                for count, top in zip(fine[channel], found[channel], strict=True):
                    count += np.bincount(keys[keys >> 16 == top] & 0xFFFF, minlength=_BINS)
        for index in np.ndindex(ranks.shape):
            found[index] = found[index] << 16 | _locate(fine[index], ranks[index])[0]
        found = np.where(found >> 31, found ^ 0x80000000, ~found).astype(np.uint32).view(np.float32)
    below, above = np.split(np.where(moments.count[:, None] > 0, found, 0).astype(np.float64), 2, axis=1)
    return (below + (above - below) * (position % 1)).T


def _keys(values: Array) -> Array:
    """Unsigned integers that sort as the float32 values do."""
    bits = values.view(np.uint32)
    return np.where(bits >> 31, ~bits, bits | np.uint32(0x80000000))


def _locate(counts: Array, rank: Any) -> tuple[int, int]:
    """The bin that holds the value of this rank, and its rank within that bin."""
    index = int(np.searchsorted(counts.cumsum(), rank, side="right"))
    return index, rank - int(counts[:index].sum())
