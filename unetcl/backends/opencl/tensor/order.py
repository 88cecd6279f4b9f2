"""The order of a launch's jobs. Any order in which each follows what it needs is right; some are faster."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LONG_JOB_CYCLES = 25000
SHORT_JOB_CYCLES = 3500  # any shorter, and jobs could not be fetched as fast as they are done
HOST_CYCLES_PER_BYTE = 0.15  # of the GPU, while the host copies the image
HANDOVER_CYCLES = 5000  # from one job's end to the start of a job that waits for it


class Work(NamedTuple):
    """A layer, as bands of rows."""

    bands: int
    job_cycles: float  # of a short job
    band_cycles: float  # for which one band would fill the whole GPU
    # An earlier layer, or -1 for the image, and the last of its bands that each band reads.
    needs: list[tuple[int, list[int]]]


class Part(NamedTuple):
    layer: int
    bands: slice
    short: bool  # cut into short jobs: they cost more in all, but others wait less for them


TAIL = 2
SLACK = 2.0
STREAM_SLACK = 2.0
AFTER = 1.3


def running_order(
    layers: Sequence[Work], image_bands: int, image_bytes: int, delivers: bool
) -> Iterator[Part]:
    """While the host is still copying the image, the GPU takes whichever band is ready
    of the earliest layer, by a simulation. What is left then goes layer by layer. But if the launch
    delivers the result, the last layers go down the image together, so that the host has time to copy it."""
    copied = image_bytes * HOST_CYCLES_PER_BYTE
    finished: list[list[float]] = [[] for _ in layers]
    finished.append([copied * (band + 1) / image_bands for band in range(image_bands)])

    def ready(layer: int) -> float:
        band = len(finished[layer])
        if band == layers[layer].bands:
            return math.inf
        needed = [(finished[other], last[band]) for other, last in layers[layer].needs]
        return max((times[last] if last < len(times) else math.inf for times, last in needed), default=0)

    def simulate(preferred: Sequence[int], now: float, stop: float, slack: float) -> Iterator[Part]:
        while now < stop:
            times = [max(ready(layer), now) for layer in preferred]
            if (now := min(times, default=math.inf)) == math.inf:
                break
            layer = preferred[times.index(now)]
            yield Part(layer, slice(len(finished[layer]), len(finished[layer]) + 1), short=True)
            now += layers[layer].band_cycles
            finished[layer].append(now + slack * layers[layer].job_cycles + HANDOVER_CYCLES)

    yield from simulate(range(len(layers)), 0, copied * AFTER, STREAM_SLACK)
    tail = max(len(layers) - TAIL, 0) if delivers else len(layers)
    for layer, work in enumerate(layers[:tail]):
        end = max(len(finished[layer]), work.bands - math.ceil(LONG_JOB_CYCLES / work.band_cycles))
        yield Part(layer, slice(len(finished[layer]), end), short=False)
        yield Part(layer, slice(end, None), short=True)
        finished[layer] = [0] * work.bands
    yield from simulate(range(len(layers))[tail:][::-1], 2 * copied, math.inf, SLACK)
