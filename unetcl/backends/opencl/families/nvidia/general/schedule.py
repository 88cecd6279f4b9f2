"""The queue of one launch: what each job waits for, and an order in which it needs only earlier jobs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general.records import JOB
from unetcl.backends.opencl.families.nvidia.general.work import Jobs, Resource, Space
from unetcl.graph.shape import Array

HANDOVER_CYCLES = 2500  # from one job's end to the start of a job that waits for it
UPLOAD_CYCLES, DOWNLOAD_CYCLES = 0.06, 0.07  # for a byte to come from the host, and to go back
LAG = 1.8  # jobs by which a reader is queued behind its writer
COUNTER_WORDS = 8  # a sector to each


class _Writer(NamedTuple):
    bands: Array  # the first and last, of each row
    counters: Array  # of each band, from 0
    first_counter: int
    expected: Array  # of each counter
    finished: Array  # when each counter, and all before it, should be


def during_copies(cycles: Array, image_bytes: int, result_bytes: int) -> tuple[Array, Array]:
    """Of layers that take these cycles, those that run as the host copies in, and as it copies out."""
    ends = np.cumsum(cycles)
    head = ends - cycles < image_bytes * UPLOAD_CYCLES
    return head, (ends[-1] - ends < result_bytes * DOWNLOAD_CYCLES) & ~head


def _timetable(layers: Sequence[Jobs], image_bytes: int, result_bytes: int) -> list[tuple[float, float]]:
    """When each layer should start, and for how long it should run, in cycles.

    Layers follow each other, but for those that run during the copies. They go down the batch together.
    """
    cycles = np.array([layer.cycles for layer in layers])
    starts, spans = np.cumsum(cycles) - cycles, cycles.copy()
    head, tail = during_copies(cycles, image_bytes, result_bytes)
    starts[head], spans[head] = 0, image_bytes * UPLOAD_CYCLES
    if tail.any():
        starts[tail], spans[tail] = starts[tail][0], cycles[tail].sum()
    return list(zip(starts.tolist(), spans.tolist(), strict=True))


def queue(layers: Sequence[Jobs], space: Space, image_bytes: int, result_bytes: int) -> Array:
    """With `image_bytes`, the first layer imports the image as the host copies it."""
    writers: dict[Resource, _Writer] = {}
    timetable = _timetable(layers, image_bytes, result_bytes)
    times = []
    for index, (layer, (start, span)) in enumerate(zip(layers, timetable, strict=True)):
        jobs, count = layer.jobs, int(layer.bands.max()) + 1
        time = start + span * np.arange(count) / count
        waits = [np.empty((0, 3), np.int64)]  # band, counter, count
        if index == 0 and image_bytes:
            waits.append(np.stack([layer.bands, jobs["partials_counter"], jobs["partials"]], 1)[1:])
        reads = ((piece, top, end) for whole, top, end in layer.reads for piece in space.written_as(whole))
        for resource, first, last in reads:
            if writer := writers.get(resource):
                first, last = writer.counters[writer.bands[0, first]], writer.counters[writer.bands[1, last]]
                time = np.maximum(time, writer.finished[last])
                band = np.arange(count).repeat(last + 1 - first)
                counter = first[band] + np.arange(len(band)) - np.searchsorted(band, band)
                waits.append(
                    np.stack(
                        [band, writer.first_counter + COUNTER_WORDS * counter, writer.expected[counter]], 1
                    )
                )
        listed = np.concatenate(waits)
        listed = listed[np.unique(listed[:, 0] << 32 | listed[:, 1], return_index=True)[1]]
        ends = np.searchsorted(listed[:, 0], np.arange(count + 1))
        jobs["waits"] = 2 * space.table(listed[:, 1:].astype(np.uint32)) + ends[layer.bands]
        jobs["wait_count"] = np.diff(ends)[layer.bands]
        if index == 0 and image_bytes:
            jobs["wait_count"][0] = 0
        times.append(time[layer.bands])

        if layer.writes:
            counters = np.arange(count) if layer.counters is None else layer.counters
            awaited, first_counter = jobs["counter"] == 0, space.state(COUNTER_WORDS * int(counters[-1] + 1))
            jobs["counter"][awaited] = first_counter + COUNTER_WORDS * counters[layer.bands[awaited]]
            latest = np.maximum.accumulate(time)[
                np.searchsorted(counters, np.arange(counters[-1] + 1), "right") - 1
            ]
            finished = latest + LAG * (layer.job_cycles + HANDOVER_CYCLES)
            expected = np.bincount(counters[layer.bands[awaited]])
            for resource, bands in layer.writes.items():
                writers[resource] = _Writer(bands, counters, first_counter, expected, finished)
    order = np.argsort(np.concatenate(times), kind="stable")
    return np.concatenate([np.concatenate([layer.jobs for layer in layers])[order], np.zeros(1, JOB)])
