"""The connected objects of a mask. Pixels of one class that touch at a side or a corner are one object.

Both functions take whole frames, H×W or frames×H×W, and need about 6 bytes for each pixel of one frame.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from unetcl.errors import InputError
from unetcl.files import replacing
from unetcl.graph.shape import Array

COLUMNS = "image frame object class area centroid_x centroid_y left top width height"
MAX_PIXELS = 2**31 - 1  # OpenCV counts in 32 bits


def remove_small(mask: Array, min_size: int) -> Array:
    """A copy in which objects of fewer than `min_size` pixels are class 0."""
    cleaned = mask.copy()
    if min_size > 1:
        for frame in cleaned.reshape(-1, *mask.shape[-2:]):
            for _, labels, boxes, _ in _objects(frame):
                small = np.concatenate([[False], boxes[:, 4] < min_size])
                for top in range(0, len(frame), 256):
                    frame[top : top + 256][small[labels[top : top + 256]]] = 0
    return cleaned


@contextmanager
def objects_writer(path: Path, image: str = "") -> Iterator[Callable[[Array, int, int | None], None]]:
    """Yields `write(mask, frame, label)`, which adds a CSV row for each object, in pixels counted from 0.

    `mask` holds H×W class numbers; a `label` is written in their place. `image` fills the first column.
    """
    import csv

    if image.lstrip().startswith(("=", "+", "-", "@")) or image.startswith(("\t", "\r", "\n")):
        image = "'" + image  # or a spreadsheet would run it as a formula
    encoding = "utf-8" if image.isascii() else "utf-8-sig"  # Excel needs the mark to know UTF-8
    numbers = itertools.count(1)
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(COLUMNS.split())

        def write(mask: Array, frame: int, label: int | None) -> None:
            for found, _, boxes, centroids in _objects(mask):
                kind = found if label is None else label
                for index in np.lexsort((boxes[:, 0], boxes[:, 1])):
                    *box, area = boxes[index].tolist()
                    x, y = centroids[index]
                    table.writerow([image, frame, next(numbers), kind, area, f"{x:.2f}", f"{y:.2f}", *box])

        yield write


def _objects(frame: Array) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each class: a map of its objects, numbered from 1; their boxes and areas; and their centroids."""
    import cv2

    if frame.size > MAX_PIXELS:
        raise InputError(
            f"--min-size and --objects take up to {MAX_PIXELS:,} pixels a frame, but the mask has "
            f"{frame.size:,}. Leave them out, or split the image."
        )
    present = np.zeros(256, bool)
    for top in range(0, len(frame), 256):
        present |= np.bincount(frame[top : top + 256].ravel(), minlength=256) > 0
    for label in (np.flatnonzero(present[1:]) + 1).tolist():
        _, labels, boxes, centroids = cv2.connectedComponentsWithStats((frame == label).view(np.uint8))
        yield label, labels, boxes[1:], centroids[1:]
