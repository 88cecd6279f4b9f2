"""GeoJSON polygons that follow the pixels' edges, holes included.

Whether an outline turns at a point depends only on the four pixels round it, so corners are found tile by
tile. Sorted along a row or a column, an object's corners pair up into its edges.
"""

import itertools
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from unetcl.files import replacing
from unetcl.graph.shape import Array
from unetcl.images.objects.frames import Planes
from unetcl.images.objects.parts import changes
from unetcl.images.objects.sorting import ByObject

# From a corner, one edge goes right or left, and one down or up. `across`: it is left by the first.
_CORNER = np.dtype(
    [
        ("number", "u4"),
        ("plane", "u4"),
        ("y", "i4"),
        ("x", "i4"),
        ("right", "?"),
        ("down", "?"),
        ("across", "?"),
    ]
)
_BATCH = 512  # objects

Ring = list[int]  # corners, by their index


@contextmanager
def outline_writer(
    path: Path, image: str, planes: Planes, classes: Array
) -> Iterator[Callable[[Array, int, int, int], None]]:
    """Yields `add(numbers, plane, top, left)`, which takes the corners between the pixels of a window.

    The window's second row and column are `top` and `left`. Windows overlap by one pixel, and together
    cover the plane and a border of zeros.
    """
    place = None
    if planes.metadata.geotags:
        from unetcl.images.maps import place_of

        if not (place := place_of(planes.metadata.geotags)).on_earth:
            logging.getLogger("unetcl").warning(
                "%s names no coordinate system on a globe, so its polygons are in pixels.", image
            )
            place = None
    with closing(ByObject(path.parent, _BATCH)) as pending:
        yield lambda *window: pending.add(_corners(*window))
        with replacing(path) as temporary, temporary.open("w", encoding="ascii", newline="\n") as file:
            file.write('{"type":"FeatureCollection","features":[')
            features = (
                each for rows in pending.batches() for each in _features(rows, image, planes, classes, place)
            )
            for index, feature in enumerate(features):
                file.write((",\n" if index else "\n") + json.dumps(feature, separators=(",", ":")))
            file.write("\n]}\n")


def _corners(numbers: Array, plane: int, top: int, left: int) -> Array:
    quarters = numbers[:-1, :-1], numbers[:-1, 1:], numbers[1:, :-1], numbers[1:, 1:]
    a, b, c, d = quarters
    y, x = np.nonzero(((a != b) | (c != d)) & ((a != c) | (b != d)))
    round_point = [quarter[y, x] for quarter in quarters]
    found = []
    for quarter, own in enumerate(round_point):  # bit 0 of a quarter's number means right, and bit 1 down
        beside, over, opposite = (round_point[quarter ^ flip] == own for flip in (1, 2, 3))
        for convex, turns in (True, ~beside & ~over), (False, beside & over & ~opposite):
            at, between = np.flatnonzero(turns & (own != 0)), quarter if convex else quarter ^ 3
            corners = np.empty(len(at), _CORNER)
            corners["number"], corners["plane"] = own[at], plane
            corners["y"], corners["x"] = y[at] + top, x[at] + left
            corners["right"], corners["down"] = between & 1, between >> 1
            corners["across"] = (between in (0, 3)) == convex
            found.append(corners)
    return np.concatenate(found)


def _features(
    corners: Array, image: str, planes: Planes, classes: Array, place: Any
) -> Iterator[dict[str, Any]]:
    corners = corners[np.lexsort([corners[key] for key in ("right", "x", "y", "plane", "number")])]
    upright = np.lexsort([corners[key] for key in ("down", "y", "x", "plane", "number")])
    partner = np.arange(len(corners)) ^ 1
    following = np.empty_like(partner)
    following[upright] = upright[partner]
    following = np.where(corners["across"], partner, following)
    points = np.stack([corners["x"], corners["y"]], 1)
    vertex = np.zeros(len(corners), np.int64)  # two corners share one where pixels touch diagonally
    vertex[changes(*(corners[key] for key in ("number", "plane", "y", "x")))] = 1
    walk = following.data, vertex.cumsum().data, bytearray(len(corners))

    mirrored = False
    if place:
        positions, mirrored = np.stack(place.degrees(*points.T), 1).round(10), place.is_mirrored(*points[0])
    else:  # QuPath counts in pixels of the full resolution
        scale = planes.metadata.downsample
        positions = points if scale == (1, 1) else (points * scale).round(4)
    starts = changes(corners["number"], corners["plane"]).tolist()
    for start, stop in itertools.pairwise([*starts, len(corners)]):
        number, plane = int(corners["number"][start]), int(corners["plane"][start])
        polygons = _nested(list(_rings(range(start, stop), *walk)), points)
        wraps = place and np.ptp(positions[start:stop, 0]) > 180
        shapes = [
            [
                (points if wraps else positions)[[*ring, ring[0]][:: -1 if mirrored else 1]].tolist()
                for ring in rings
            ]
            for rings in polygons
        ]
        geometry: dict[str, Any] = {"type": "MultiPolygon", "coordinates": shapes}
        if wraps:
            geometry = place.cut_at_antimeridian(shapes)
        elif len(shapes) == 1:
            geometry = {"type": "Polygon", "coordinates": shapes[0]}
        frame, kind = planes.frame(plane), planes.class_of(plane, int(classes[number]))
        properties: dict[str, Any] = {"image": image, "frame": frame, "object": number, "class": kind}
        if not place:
            properties |= {
                "objectType": "detection",
                "name": str(number),
                "classification": {"name": f"Class {kind}"},
            }
        if planes.metadata.stack:
            geometry["plane"] = dict(zip("ctz", (-1, *planes.time_and_slice(frame)), strict=True))
        yield {"type": "Feature", "geometry": geometry, "properties": properties}


def _rings(corners: range, following: Any, vertex: Any, seen: bytearray) -> Iterator[Ring]:
    """A valid ring never touches itself, so a loop is cut off wherever an outline comes back to a point."""
    for corner in corners:
        ring: Ring = []
        visited: dict[int, int] = {}  # by vertex, its position in the ring
        while not seen[corner]:
            if (position := visited.get(vertex[corner])) is not None:
                yield ring[position:]
                while len(ring) > position:
                    del visited[vertex[ring.pop()]]
            seen[corner], visited[vertex[corner]] = True, len(ring)
            ring.append(corner)
            corner = following[corner]
        if ring:
            yield ring


def _nested(rings: list[Ring], points: Array) -> list[list[Ring]]:
    """Each shell with its holes, which wind the other way. A hole is in the smallest shell round it."""
    if len(rings) == 1:
        return [rings]
    areas = [cv2.contourArea(points[ring], oriented=True) for ring in rings]
    polygons = [[rings[n]] for n in np.argsort(areas, kind="stable").tolist() if areas[n] > 0]
    shells = [points[shell] for (shell,) in polygons]
    low, high = (np.array([extreme(shell, 0) for shell in shells]) for extreme in (np.min, np.max))
    for hole in (ring for ring, area in zip(rings, areas, strict=True) if area < 0):
        within = points[min(hole)] + 0.5  # the centre of the hole's first pixel
        *smaller, largest = np.flatnonzero(((low < within) & (within < high)).all(1)).tolist()
        owners = (n for n in smaller if cv2.pointPolygonTest(shells[n], within.tolist(), False) > 0)
        polygons[next(owners, largest)].append(hole)
    return polygons
