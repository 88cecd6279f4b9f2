"""The parts of objects that lie within one tile: connected pixels, or the basins of a watershed.

Arrays here are d×h×w with a border of one pixel, so that a neighbour is a fixed step away in the flat array.
A tile of a 2-D image has one slice, and no border in z.
"""

import itertools
from typing import NamedTuple

import cv2
import numpy as np

from unetcl.graph.shape import Array


class Parts(NamedTuple):
    labels: Array  # int32, from 1
    total: int
    peaks: Array | None = None  # of each basin, the greatest height
    passes: tuple[Array, Array, Array] | None = None  # two basins that touch, and the greatest height there


def linked(first: Array, second: Array) -> tuple[Array, Array]:
    """The nodes of a graph with these edges, and for each the smallest node that it is connected to."""
    nodes, ends = np.unique(np.stack([first, second]), return_inverse=True)
    roots, ends = np.arange(len(nodes)), ends.reshape(2, -1)
    while (ends := ends[:, ends[0] != ends[1]]).size:
        np.minimum.at(roots, ends.max(0), ends.min(0))
        roots = _followed(roots)
        ends = roots[ends]
    return nodes, nodes[roots]


def changes(*columns: Array) -> Array:
    """Where a run of equal rows starts."""
    new = np.zeros(len(columns[0]), bool)
    new[:1] = True
    for column in columns:
        new[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(new)


def connected(classes: Array) -> Parts:
    """The border must be 0. It keeps the slices apart, so OpenCV can take them all as one image."""
    labels, count = np.zeros(classes.shape, np.int32), 0
    for value in _present(classes):
        own = classes == value
        found, numbers = cv2.connectedComponents(own.view(np.uint8).reshape(-1, own.shape[2]))
        np.add(numbers.reshape(own.shape), count, out=labels, where=own)
        count += found - 1
    if len(classes) > 1 and count:
        places = np.flatnonzero(labels)
        touching = [_touching(labels, classes, places, step) for way, step in _steps(labels) if way[0] > 0]
        pairs = [(a[new], b[new]) for _, a, b in touching for new in [changes(a, b)]]
        nodes, roots = linked(*map(np.concatenate, zip(*pairs, strict=True)))
        (merged := np.arange(count + 1))[nodes] = roots
        kept, merged = np.unique(merged, return_inverse=True)
        labels, count = merged.astype(np.int32)[labels], len(kept) - 1
    return Parts(labels, count)


def heights(classes: Array, z_step: float, most: float) -> Array:
    """Each pixel's distance from the nearest of another class, up to `most`. No border is needed."""
    found = np.zeros(classes.shape, np.float32)
    for value in _present(classes):
        own = classes == value
        flat = [cv2.distanceTransform(plane, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) for plane in own.view("u1")]
        in_slice = np.rint(np.square(np.minimum(flat, np.float32(most))))  # whole, whatever OpenCV rounds
        squares = in_slice.copy()
        for away in range(1, len(own)):
            if (extra := np.float32((away * z_step) ** 2)) >= squares.max():
                break
            np.minimum(squares[away:], in_slice[:-away] + extra, out=squares[away:])
            np.minimum(squares[:-away], in_slice[away:] + extra, out=squares[:-away])
        np.sqrt(squares, out=found, where=own)
    return found


def basins(classes: Array, height: Array, z_step: float) -> Parts:
    """Pixels whose steepest way up ends on one peak. The border holds the neighbouring tiles' pixels.

    A way that leaves the tile ends at its last pixel within, which the next tile has too.
    """
    inside = np.zeros(classes.shape, bool)
    inside[slice(1, -1) if len(classes) > 1 else 0, 1:-1, 1:-1] = True
    places = np.flatnonzero(inside & (classes != 0))
    kind, level = classes.take(places), height.take(places)
    steepest, uphill = np.zeros_like(level), np.zeros(len(places), np.int32)
    for (z, y, x), step in _steps(classes):
        slope = (height.take(places + step) - level) / np.float32(np.hypot(z * z_step, np.hypot(y, x)))
        better = (slope > steepest) & (classes.take(places + step) == kind)
        steepest[better], uphill[better] = slope[better], step
    summits = np.zeros_like(classes)
    summits.put(places[uphill == 0], kind[uphill == 0])
    labels, count, *_ = connected(summits)
    leaves = ~inside.take(places + uphill)
    labels.put(places[leaves], count + 1 + np.arange(leaves.sum()))
    count, uphill[leaves] = count + int(leaves.sum()), 0
    labels.put(places, labels.take(places[_followed(np.searchsorted(places, places + uphill))]))

    peaks = np.zeros(count + 1, np.float32)
    np.maximum.at(peaks, labels.take(places), level)
    found = []
    for step in [step for _, step in _steps(classes) if step > 0]:
        at, a, b = _touching(labels, classes, places, step)
        found.append(
            (np.minimum(a, b), np.maximum(a, b), np.minimum(height.take(at), height.take(at + step)))
        )
    a, b, saddles = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((-saddles, b, a))
    highest = order[changes(a[order], b[order])]
    return Parts(labels, count, peaks[1:], (a[highest], b[highest], saddles[highest]))


def _present(classes: Array) -> list[int]:
    flat = classes.ravel()
    return (np.flatnonzero(np.bincount(flat[changes(flat)])[1:]) + 1).tolist()


def _steps(array: Array) -> list[tuple[tuple[int, ...], int]]:
    """The way to each neighbour, and how far that is in the flat array."""
    depth, height, width = array.shape
    ways = itertools.product((-1, 0, 1) if depth > 1 else (0,), (-1, 0, 1), (-1, 0, 1))
    return [(way, (way[0] * height + way[1]) * width + way[2]) for way in ways if any(way)]


def _touching(labels: Array, classes: Array, places: Array, step: int) -> tuple[Array, Array, Array]:
    """Where the neighbour is of the same class but another part, and the two parts."""
    own, other = labels.take(places), labels.take(places + step)
    differ = np.flatnonzero((own != other) & (other != 0))
    differ = differ[classes.take(places[differ]) == classes.take(places[differ] + step)]
    return places[differ], own[differ], other[differ]


def _followed(pointers: Array) -> Array:
    """Where each chain of pointers ends."""
    while not np.array_equal(further := pointers[pointers], pointers):
        pointers = further
    return pointers
