"""Checks a tuned family at its first use on a device, a driver or a kernel source, and remembers."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unetcl import __version__
from unetcl.backends.engine import Job
from unetcl.backends.opencl import cache, programs
from unetcl.backends.opencl.plan import Plan
from unetcl.errors import DeviceError, DeviceMemoryError, InputError
from unetcl.files import resource
from unetcl.graph import Graph, ops

if TYPE_CHECKING:
    from unetcl.backends.opencl.engine import OpenCLEngine

RETRY_SECONDS = 24 * 3600  # a failure may have had a passing cause, such as a full disk
_TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
_PIXELS = 1, 12, 20  # batch, height and width of the trial


class Trust:
    """What is known of one engine's families."""

    def __init__(self) -> None:
        self._sound: set[str] = set()

    def doubt(self, engine: "OpenCLEngine", plan: Plan) -> tuple[str, str] | None:
        """A family of this plan that must not be used, and why. The later families are tried first."""
        used = {launch.family for launch in plan.launches}
        names = [family.name for family in engine.planner.families if family.name in used]
        for index, name in reversed(list(enumerate(names))):
            if name not in self._sound:
                if problem := _verdict(engine, names[index:], plan):
                    return name, problem
                self._sound.add(name)
        return None


def _verdict(engine: "OpenCLEngine", names: list[str], plan: Plan) -> str | None:
    path = _entry(engine, names[0])
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads((cache.read(path) or b"")[:])
        if record["problem"] is None or 0 <= time.time() - record["time"] < RETRY_SECONDS:
            return record["problem"]
    if not (trial := min(_trials(engine, names, plan), key=lambda pair: pair[0], default=None)):
        return None
    problem = _run(trial[1])
    cache.write(path, json.dumps({"problem": problem, "time": time.time()}).encode())
    return problem


def _entry(engine: "OpenCLEngine", family: str) -> Path:
    folder, sources = resource("kernels"), hashlib.sha256()
    for file in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.cl")):
        sources.update(programs.read_kernel(file).encode())
    device = engine.device
    key = device.description, device.handle.platform.version, family, engine.precision, sources.hexdigest()
    return cache.entry("trust", __version__, *key)


def _trials(engine: "OpenCLEngine", names: list[str], plan: Plan) -> Iterator[tuple[int, "OpenCLEngine"]]:
    """Tiny U-Nets that the first family works on, each with the count of programs that only it would need."""
    from unetcl.graph.builder import random_unet

    graph, needed = engine.graph, {launch.program for launch in plan.launches}
    first = next((len(node.op.weights) for node in graph if isinstance(node.op, ops.Conv)), 32)
    classes = plan.shapes[engine.planner.simplified.outputs[0]].channels
    for width, depth in product(dict.fromkeys([min(first, 64), 32, 64]), (1, 2)):
        tiny = random_unet(width, depth, graph.input_channels, classes)
        logits = Graph(tiny.nodes[:-1], (tiny.nodes[-2].name,))
        threads = engine.planner.hardware.compute_units
        trial = type(engine)(
            logits, engine.device, engine.precision, threads=threads, families=names, guarded=True
        )
        launches = trial.planner.tuned((*_PIXELS, graph.input_channels), np.float32, Job()).launches
        if any(launch.family == names[0] for launch in launches):
            extra = len({launch.program for launch in launches} - needed)
            yield extra, trial
            if not extra:
                return


def _run(trial: "OpenCLEngine") -> str | None:
    """What is wrong with the trial's logits, if anything."""
    from unetcl.backends.numpy import NumpyEngine

    pixels = np.random.default_rng(0).standard_normal((*_PIXELS, trial.graph.input_channels), np.float32)
    try:
        found = trial.run(pixels, Job())
    except DeviceMemoryError:
        raise
    except DeviceError as error:
        return str(error)
    except InputError:
        return "They gave NaN on a test network."
    expected = NumpyEngine(trial.graph).run(pixels, Job())
    gap = float(np.abs(found - expected).max() / np.abs(expected).max())
    return None if gap <= _TOLERANCE[trial.precision] else f"They are off by {gap:.1e} on a test network."
