"""The image's way into a launch and the result's way out. See transfers.cl."""

import math
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general import records
from unetcl.backends.opencl.families.nvidia.general.build import UNIT
from unetcl.backends.opencl.families.nvidia.general.records import CARD_UNITS, filled
from unetcl.backends.opencl.families.nvidia.general.work import (
    Jobs,
    Resource,
    Space,
    one_band_each,
    tensor_fields,
)
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Export, Memory, Pixels, Tensor
from unetcl.backends.opencl.planning.transfers import PIXEL_TYPES
from unetcl.graph.shape import Array, ceil_div

MOST_IMPORT = 64 << 10  # bytes of a job, which has whole rows
MOST_CHANNELS = 1024
IMPORT_PIXELS = 1024, 8192  # the least and the most in a job, where rows allow
PARCEL_STEP, MOST_PARCELS, LEAST_PARCELS = 2048, 1000, 128  # pixels; parcels; parcels, of a large result
JOB_CYCLES = 10_000


def can_import(pixels: Pixels) -> bool:
    row_bytes = pixels.memory.nbytes // (pixels.shape[0] * pixels.shape[1])
    return row_bytes <= MOST_IMPORT and pixels.shape[3] <= MOST_CHANNELS and pixels.memory.nbytes < 1 << 31


def can_deliver(export: Export) -> bool:
    """Floats of several channels would reach the host in scattered writes."""
    channels = export.source.shape.channels
    return channels == 1 or (export.threshold is not None and not export.sigmoid)


class Import(NamedTuple):
    pixels: Pixels
    output: Tensor
    flag: Memory  # that says the result is not finite

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [self.pixels.memory], [self.output.memory, self.flag]

    def describe(self, space: Space) -> Jobs:
        """The first job relays the bytes that have arrived to `partials_counter`. Each of the others needs
        `partials` of them, and the launch makes it wait for those."""
        pixels, (batch, channels, height, width) = self.pixels, self.output.shape
        source_height, (top, left, bottom, _) = pixels.shape[1], pixels.pads
        row_bytes = pixels.memory.nbytes // (batch * source_height)
        wanted = np.clip(batch * height * width // space.multiprocessors, *IMPORT_PIXELS)
        rows = max(1, min(int(wanted) // width, MOST_IMPORT // row_bytes))
        starts, source_rows = (
            np.arange(0, height, rows),
            np.pad(np.arange(source_height), (top, bottom), "reflect"),
        )
        image, band = np.indices((batch, len(starts))).reshape(2, -1)
        first, last = (
            image * source_height + extreme.reduceat(source_rows, starts)[band]
            for extreme in (np.minimum, np.maximum)
        )
        scaling = pad_axis(pixels.scaling.T, 0, 8)
        layer = filled(
            records.LAYER,
            kind=records.IMPORT,
            output=space.address(self.output.memory),
            ring=space.build.workspace(2 * CARD_UNITS + scaling.nbytes // UNIT),
            channels=channels,
            **tensor_fields(self.output),
        )
        card = filled(
            records.IMPORT_CARD,
            pixels=space.address(pixels.memory),
            type=PIXEL_TYPES.index(pixels.dtype),
            height=source_height,
            width=pixels.shape[2],
            top=top,
            left=left,
        )
        arrived = space.state(1)
        jobs = filled(
            records.JOB,
            len(band),
            image=image,
            first=starts[band],
            count=np.minimum(rows, height - starts[band]),
            weights=first * row_bytes // UNIT * UNIT,
            partials=(last + 1) * row_bytes,
            partials_counter=arrived,
            **space.record([layer, card], [scaling]),
        )
        record = space.record([filled(records.LAYER, kind=records.RELAY, output=space.address(self.flag))])
        relay = filled(records.JOB, count=pixels.memory.nbytes, partials_counter=arrived, **record)
        relay["counter"] = space.state(1)
        band_of_row = (np.arange(batch)[:, None] * len(starts) + np.arange(height) // rows).ravel()
        writes: dict[Resource, Array] = {self.output.memory: one_band_each(band_of_row)}
        space.paths.add("import")
        return Jobs(np.concatenate([relay, jobs]), np.r_[0, : len(jobs)], [], writes, 0, JOB_CYCLES)


class Delivery(NamedTuple):
    export: Export

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [self.export.source.memory], []

    @property
    def pixels(self) -> int:
        return self.export.source.shape.batch * math.prod(self.export.window.size)

    @property
    def parcel(self) -> int:
        steps = max(
            ceil_div(self.pixels, PARCEL_STEP * MOST_PARCELS),
            min(self.pixels // (PARCEL_STEP * LEAST_PARCELS), 8),
        )
        return steps * PARCEL_STEP

    def describe(self, space: Space) -> Jobs:
        source, window, sigmoid, threshold, _ = self.export
        fields = {"ring": space.build.workspace(), "channels": source.shape.channels, **tensor_fields(source)}
        form = {"sigmoid": sigmoid, "mask": threshold is not None, "threshold": threshold or 0}
        place = {"top": window.top, "left": window.left, "height": window.height, "width": window.width}
        card = filled(records.DELIVERY, source=space.address(source.memory), **form, **place)
        record = space.record([filled(records.LAYER, kind=records.DELIVER, **fields), card])
        first = np.arange(0, self.pixels, self.parcel)
        count, parcels = np.minimum(self.parcel, self.pixels - first), np.arange(len(first))
        jobs = filled(records.JOB, len(first), image=parcels, first=first, count=count, **record)
        image, row = np.divmod(np.stack([first, first + count - 1]) // window.width, window.height)
        top, bottom = image * source.shape.height + window.top + row
        # The last parcel also waits for the rows below the window. The host must not start its next image
        # while this launch still reads the pinned memory.
        bottom[-1] = source.shape.batch * source.shape.height - 1
        space.paths.add("delivery")
        return Jobs(jobs, parcels, [(source.memory, top, bottom)], {}, 0, JOB_CYCLES)
