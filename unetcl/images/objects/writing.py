"""One pass over a mask's objects that feeds all their files."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.canvas import Canvas, scratch
from unetcl.images.objects.frames import Planes
from unetcl.images.objects.numbering import TILE, Objects, Rules
from unetcl.images.objects.outlines import outline_writer
from unetcl.images.objects.table import table_writer
from unetcl.images.read import Image
from unetcl.images.write import label_writer


class ObjectFiles(NamedTuple):
    table: Path | None = None
    instances: Path | None = None
    polygons: Path | None = None


def write_objects(
    files: ObjectFiles,
    mask: Canvas,
    image: Image,
    planes: Planes,
    rules: Rules,
    found: Callable[[Array, Array, int, Window, Array | None], None],
) -> None:
    """Calls `found(classes, numbers, frame, window, valid)` for each window, with labels×h×w values.

    Those classes are the mask's, without the objects that are too small.
    """
    labels, (_, height, width) = planes.labels or 1, mask.shape
    with ExitStack() as stack:
        objects = Objects(mask, stack.enter_context(scratch(mask.shape, np.uint32, mask.folder)), rules)
        about = image.path.name, planes, objects.classes
        if files.table:
            bands = image.raster.size("C") if image.raster.palette is None else image.raster.palette.shape[1]
            measure = stack.enter_context(table_writer(files.table, *about, bands))
        if files.polygons:
            outline = stack.enter_context(outline_writer(files.polygons, *about))
        if files.instances:
            writer = label_writer(files.instances, mask.shape, objects.count, image.metadata, labels)
            write = stack.enter_context(writer)
        for frame, row, column in np.ndindex(image.frames, -(-height // TILE[1]), -(-width // TILE[2])):
            top, left = row * TILE[1], column * TILE[2]
            window = Window(top, left, min(top + TILE[1], height), min(left + TILE[2], width))
            valid = image.valid(frame, window) if image.metadata.nodata else None
            layers = []
            for label in range(labels):
                plane = planes.plane(frame, label)
                bordered = _bordered(objects, plane, window, height, width)
                layers.append(numbers := bordered[1 : 1 + window.height, 1 : 1 + window.width])
                if files.table and numbers.any():
                    measure(numbers, image.bands(frame, window), plane, window)
                if files.polygons and bordered.any():
                    outline(bordered, plane, top, left)
                if files.instances:
                    write(numbers, top, left, frame * labels + label, valid)
            together = np.stack(layers)
            found(objects.classes.take(together), together, frame, window, valid)


def _bordered(objects: Objects, plane: int, window: Window, height: int, width: int) -> Array:
    """The window's numbers with the row and the column before it, and with zeros round the image."""
    top, left, bottom, right = window
    box = slice(plane, plane + 1), slice(max(top - 1, 0), bottom), slice(max(left - 1, 0), right)
    zeros = [(top == 0, bottom == height), (left == 0, right == width)]
    return np.pad(objects.read(box)[0], np.array(zeros, int))
