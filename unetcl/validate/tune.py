"""Searches for faster kernel settings, layer by layer, by timing the whole network."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from unetcl.backends.engine import TOLERANCE, Precision
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning import settings
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.errors import DeviceError, InputError
from unetcl.graph.blocks import ConvBlock
from unetcl.validate.bench import Workload
from unetcl.validate.measure import logits_of, measure

GAIN = 0.997  # of the time so far, which a setting must get under twice


class Trial(NamedTuple):
    layer: str
    family: str
    setting: settings.Setting
    outcome: str  # "faster", "slower", "wrong" or "failed"


def device_seconds(engine: OpenCLEngine, work: Workload) -> float:
    timings = engine.profile(work.pixels(), work.job, merged=True, rounds=9)
    return sum(timing.seconds for timing in timings if timing.family != "transfer")


class Tuner:
    """A setting is timed only after the network's logits with it have matched those of the plain kernels."""

    def __init__(
        self,
        work: Workload,
        device: Device,
        precision: Precision,
        timer: Callable[[OpenCLEngine, Workload], float] = device_seconds,
    ) -> None:
        graph, output = work.graph, work.graph.outputs[0]
        graph = replace(graph, outputs=(logits_of(graph).get(output, output),))
        self._work, self._timer, self._pixels = work, timer, work.pixels()
        self._expected = OpenCLEngine(graph, device, families=[]).run(self._pixels, work.job)
        usual = OpenCLEngine(graph, device, precision)
        usual.run(self._pixels, work.job)  # a family that fails here drops out
        names = [family.name for family in usual.planner.families]
        self.engine = OpenCLEngine(graph, device, usual.precision, families=names)
        self.found: dict[str, settings.Setting] = {}

    def seconds(self) -> float:
        return statistics.median(self._timer(self.engine, self._work) for _ in range(3))

    def candidates(self) -> list[tuple[ConvBlock, Family, settings.Setting]]:
        """Every layer's likeliest alternative, then every layer's second, and so on."""
        steps = self.engine.planner.steps(self._work.shapes)
        ranked = [
            (rank, block, family, variant)
            for block, family in steps
            if family and isinstance(block, ConvBlock)
            for rank, variant in enumerate(family.variants(block))
        ]
        ranked.sort(key=lambda entry: entry[0])
        return [entry[1:] for entry in ranked if entry[3] != entry[2].setting(entry[1])]

    def search(
        self, candidates: Sequence[tuple[ConvBlock, Family, settings.Setting]], seconds: float
    ) -> Iterator[Trial]:
        deadline, best = time.monotonic() + seconds, self.seconds()
        for block, family, setting in candidates:
            if time.monotonic() > deadline:
                return
            key, before = settings.key_for(family.name, family.precision, block), family.setting(block)
            outcome = self._check(family, key, setting)
            if outcome is None and self._timer(self.engine, self._work) < GAIN * best:
                with_it = self.seconds()  # clocks drift, so the two are timed again, side by side
                self._use(family, key, before)
                if with_it < GAIN * (best := self.seconds()):
                    outcome, best, self.found[key] = "faster", with_it, setting
            self._use(family, key, setting if outcome == "faster" else before)
            yield Trial(block.name, family.name, setting, outcome or "slower")

    def _use(self, family: Family, key: str, setting: settings.Setting) -> None:
        family.tuned[key] = setting
        self.engine.replan()

    def _check(self, family: Family, key: str, setting: settings.Setting) -> str | None:
        self._use(family, key, setting)
        try:
            found = self.engine.run(self._pixels, self._work.job)
        except DeviceError:
            return "failed"
        except InputError:  # not finite
            return "wrong"
        return None if measure(found, self._expected).passes(TOLERANCE[self.engine.precision]) else "wrong"
