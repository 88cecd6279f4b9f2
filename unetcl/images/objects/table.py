"""The CSV with a row for each object."""

import csv
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unetcl.files import replacing
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.objects.frames import Planes
from unetcl.images.objects.numbering import runs
from unetcl.images.objects.parts import changes
from unetcl.images.objects.sorting import ByObject
from unetcl.images.raster import Metadata, needs_extra
from unetcl.images.units import MICROMETRES

COLUMNS = (
    "image frame object class area centroid_x centroid_y left top width height "
    "t z depth centroid_z unit size position_x position_y position_z seconds"
)
_VALUES_AT_ONCE = 1 << 18


class _World(NamedTuple):
    affine: Array  # 3×4, from a pixel's x, y and z to its centre's position; NaN for what is not known
    unit: str


@contextmanager
def table_writer(
    path: Path, image: str, planes: Planes, classes: Array, bands: int
) -> Iterator[Callable[[Array, Array, int, Window], None]]:
    """Yields `add(numbers, values, plane, window)` for h×w object numbers and the image's h×w×bands values.

    `image` fills the first column, and `classes` has the class of each number.
    """
    layout = [("number", "u4"), ("low", "i4", 3), ("high", "i4", 3), ("sums", "f8", 4 + 2 * bands)]
    with closing(ByObject(path.parent, max(1, _VALUES_AT_ONCE // (21 + bands)))) as pending:

        def add(numbers: Array, values: Array, plane: int, window: Window) -> None:
            step = max(1, _VALUES_AT_ONCE // (window.width * bands))
            for top in range(0, window.height, step):
                part, corner = slice(top, top + step), (window.left, window.top + top, plane)
                pending.add(_merged(_measured(numbers[part], values[part], corner, np.dtype(layout))))

        yield add
        names = [*planes.metadata.band_names, *[""] * bands][:bands]
        means = [f"mean_{name if name and names.count(name) == 1 else n}" for n, name in enumerate(names)]
        if image.lstrip().startswith(("=", "+", "-", "@")) or image.startswith(("\t", "\r", "\n")):
            image = "'" + image  # or a spreadsheet would run it as a formula
        world = _world(planes.metadata)
        plain = "".join([image, world.unit, *means]).isascii()  # else Excel needs the mark to know UTF-8
        with (
            replacing(path) as temporary,
            temporary.open(
                "w", encoding="utf-8" if plain else "utf-8-sig", errors="backslashreplace", newline=""
            ) as file,
        ):
            table = csv.writer(file)
            table.writerow([*COLUMNS.split(), *means])
            for rows in pending.batches():
                table.writerows(_cells(_merged(rows), image, planes, classes, world))


def _measured(numbers: Array, values: Array, corner: tuple[int, int, int], layout: np.dtype) -> Array:
    """A row for each run. The sums are of 1, x, y and z, then of each band, then of its pixels with data."""
    starts, lengths, own = runs(numbers)
    rows = np.zeros(len(starts), layout)
    y, x = np.divmod(starts, numbers.shape[1])
    rows["number"], rows["low"] = own, np.stack([x, y, 0 * x], 1) + corner
    rows["high"] = rows["low"] + np.outer(lengths - 1, (1, 0, 0))
    if len(rows):
        inside, offsets = values[numbers != 0].astype(np.float64), lengths.cumsum() - lengths
        known = np.isfinite(inside)
        totals = [np.add.reduceat(each, offsets, dtype="f8") for each in (np.where(known, inside, 0), known)]
        rows["sums"] = np.column_stack(
            [lengths, (rows["low"] + rows["high"]) / 2 * lengths[:, None], *totals]
        )
    return rows


def _merged(rows: Array) -> Array:
    """One row for each object."""
    rows = rows[np.argsort(rows["number"], kind="stable")]
    merged = rows[starts := changes(rows["number"])]
    for field, combine in ("low", np.minimum), ("high", np.maximum), ("sums", np.add):
        merged[field] = combine.reduceat(rows[field], starts)
    return merged


def _cells(rows: Array, image: str, planes: Planes, classes: Array, world: _World) -> Iterator[list[Any]]:
    area, first = rows["sums"][:, 0], rows["low"][:, 2]
    frames = [planes.frame(plane) for plane in first.tolist()]
    times, slices = np.array([planes.time_and_slice(frame) for frame in frames]).T
    centres = rows["sums"][:, 1:4] / area[:, None]
    centres[:, 2] += slices - first
    rank = 3 if planes.depth > 1 else 2
    edges = world.affine[:, :rank]
    if rank == 2:
        edges = edges[:2] if np.isnan(edges[2]).any() else edges
    pixel = math.sqrt(abs(np.linalg.det(edges.T @ edges))) if np.isfinite(edges).all() else math.nan
    totals, known = np.split(rows["sums"][:, 4:], 2, axis=1)
    measures = np.column_stack(
        [
            area * pixel,
            centres @ world.affine[:, :3].T + world.affine[:, 3],
            times * (planes.metadata.interval or math.nan),
            totals / np.where(known, known, math.nan),
        ]
    )
    columns = rows["number"], area.astype(np.int64), centres, rows["low"], rows["high"] - rows["low"] + 1
    for frame, time, z, measured, number, count, centre, low, size in zip(
        frames, *(column.tolist() for column in (times, slices, measures, *columns)), strict=True
    ):
        x, y, middle = (f"{value:.2f}" for value in centre)
        cells = [image, frame, number, planes.class_of(low[2], int(classes[number])), count, x, y]
        cells += [*low[:2], *size[:2], time, z, size[2], middle, world.unit]
        yield cells + ["" if math.isnan(value) else f"{value:.10g}" for value in measured]


def _world(metadata: Metadata) -> _World:
    affine = np.full((3, 4), math.nan)
    if metadata.affine is not None:
        return _World(metadata.affine[:3], metadata.unit)
    if metadata.geotags:
        from unetcl.images.maps import has_gdal, place_of

        if not has_gdal():
            logging.getLogger("unetcl").warning("%s", needs_extra("Giving sizes and places on a map", "geo"))
        elif t := (place := place_of(metadata.geotags)).transform:
            affine[:2] = (t.a, t.b, 0, t.c + (t.a + t.b) / 2), (t.d, t.e, 0, t.f + (t.d + t.e) / 2)
            return _World(affine, place.unit)
    elif metadata.calibrated and metadata.pixel_size:
        steps = np.array([*metadata.pixel_size, metadata.z_step or math.nan]) / MICROMETRES[metadata.unit]
        origin = steps * (0.5, 0.5, 0)  # Fiji and QuPath count from the image's corner
        if metadata.dialect == "zarr":
            shifts = metadata.header.at(metadata.downsample)[1]
            origin = np.array(
                [dict(zip(metadata.header.letters, shifts, strict=True)).get(a, 0) for a in "XYZ"]
            )
        return _World(np.column_stack([np.eye(3) * steps[:, None], origin]), metadata.unit)
    return _World(affine, "")
