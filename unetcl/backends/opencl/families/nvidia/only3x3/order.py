"""The order of a launch's jobs. Any order in which each follows what it needs is right; some are faster."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LONG_JOB_CYCLES = 25000
SHORT_JOB_CYCLES = 7000  # a consumer takes about 1000 to begin a job
HOST_CYCLES_PER_BYTE = 0.09  # of the GPU, while the host copies the image
HANDOVER_CYCLES = 5000  # from one job's end to the start of a job that waits for it
SLACK = 0.3  # of a job's time: it may end so much later than foreseen
TAIL = 4  # last layers: they take about as long as the host needs to copy the result


class Work(NamedTuple):
    """A layer, as bands of rows."""

    bands: int
    band_cycles: float  # of all the jobs of one band
    jobs: tuple[int, int]  # in a band: long ones, or short ones
    # An earlier layer, or -1 for the image, and the last of its bands that each band reads.
    needs: list[tuple[int, list[int]]]


class Part(NamedTuple):
    layer: int
    band: int
    short: bool  # cut into short jobs: they cost more in all, but others wait less for them


def running_order(
    layers: Sequence[Work], image_bands: int, image_bytes: int, delivers: bool, units: int
) -> Iterator[Part]:
    """By a simulation, in which the first free work-group gets the earliest layer that has a band ready.

    So deep layers run while the host is still copying the image. If the launch delivers the result, the last
    few layers go down the image together, so that the host can copy that too as it comes.
    """
    copied = image_bytes * HOST_CYCLES_PER_BYTE
    finished: list[list[float]] = [[] for _ in layers]
    finished.append([copied * (band + 1) / image_bands for band in range(image_bands)])
    free = [0.0] * units
    waiting = list(range(len(layers)))
    if delivers:
        waiting[-TAIL:] = waiting[-TAIL:][::-1]

    def ready(layer: int) -> float:
        band, time = len(finished[layer]), free[0]
        for other, last in layers[layer].needs:
            time = max(time, finished[other][last[band]] if last[band] < len(finished[other]) else math.inf)
        return time

    while waiting:
        layer = min(waiting, key=ready)
        start, work, band = ready(layer), layers[layer], len(finished[layer])
        short = start < copied or (work.bands - band) * work.band_cycles < LONG_JOB_CYCLES * units
        for _ in range(work.jobs[short]):
            end = max(free[0], start) + work.band_cycles / work.jobs[short]
            heapq.heapreplace(free, end)
        finished[layer].append(end + HANDOVER_CYCLES + SLACK * work.band_cycles / work.jobs[short])
        if band + 1 == work.bands:
            waiting.remove(layer)
        yield Part(layer, band, short)
