"""The image's way into a launch and the result's way out: the records for pixels.cl and deliver.cl."""

import math

import numpy as np

from unetcl.backends.opencl.families.nvidia.only3x3.bands import Writer
from unetcl.backends.opencl.families.nvidia.only3x3.records import DELIVERY, FIRST_COUNTER
from unetcl.backends.opencl.planning.plan import Export, Pixels
from unetcl.graph.shape import Array, Shape, ceil_div

IMPORT_BYTES = 4096  # of pixels that are imported together
IMPORT_TASKS = 1500  # an image is cut into about this many, within that limit and down to:
LEAST_IMPORT = 224  # pixels
IMPORT_ROWS = 8  # that share a counter
PARCEL_STEP, MOST_PARCELS = 512, 1000  # pixels; parcels


def describe_import(record: Array, pixels: Pixels, shape: Shape) -> Writer:
    reflected = 1 + (shape.width != pixels.shape[2])  # a segment then needs up to twice its width
    wanted = max(shape.batch * shape.height * shape.width // IMPORT_TASKS, LEAST_IMPORT)

    def room(rows: int) -> int:
        """Pixels in each row; 15 bytes may go to alignment at either end."""
        return min((IMPORT_BYTES // rows - 32) // (shape.channels * reflected), wanted // rows)

    record["task_rows"] = rows = next((rows for rows in (8, 4, 2) if shape.width <= room(rows)), 1)
    segments = ceil_div(shape.width, room(rows))
    record["pixels"], record["to"] = (*pixels.shape[1:3], *pixels.pads[:2]), shape
    record["segments"], record["segment_width"] = segments, ceil_div(shape.width, segments)
    record["rows"] = ceil_div(shape.batch * shape.height, IMPORT_ROWS) * IMPORT_ROWS
    record["first_counter"] = FIRST_COUNTER
    record["scaling"][:, : shape.channels] = pixels.scaling
    return Writer(FIRST_COUNTER, segments * IMPORT_ROWS, shape.height, IMPORT_ROWS, 0, 1, -1)


def describe_delivery(export: Export, writer: Writer) -> Array:
    pixels = math.prod(export.source.shape)
    parcel = ceil_div(pixels, PARCEL_STEP * MOST_PARCELS) * PARCEL_STEP
    form = export.sigmoid, export.threshold is not None, export.threshold or 0
    return np.array(
        (pixels, parcel, writer.first_counter, writer.expected, writer.band, writer.lift, *form), DELIVERY
    )
