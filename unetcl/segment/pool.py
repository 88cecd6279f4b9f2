"""Chooses the devices of a run, and lets several share its work."""

import logging
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from unetcl.backends import open_engine
from unetcl.backends.canvas import Canvas
from unetcl.backends.engine import Engine, Precision, RunSpec
from unetcl.graph import Graph, Shape
from unetcl.graph.shape import Array

log = logging.getLogger("unetcl")
_SHAPES_KEPT = 256
_GPU_RUNS = 3  # under way at once, so that one's copies overlap another's kernels


class DeviceChoice(NamedTuple):
    names: tuple[str, ...] = ()  # none leaves the choice to unetcl
    precision: Precision = "fp32"
    threads: int | None = None
    max_memory: int | None = None


class EnginePool:
    """Engines that share work: each run goes to one that has room. The `spares`, GPUs, open when none has."""

    def __init__(self, engines: Sequence[Engine], spares: Sequence[Callable[[], Engine]] = ()) -> None:
        self.engines, self.runs = list(engines), sum(map(_runs, engines)) + _GPU_RUNS * len(spares)
        self.description, self.precision = engines[0].description, engines[0].precision
        self._on_host = [engine for engine in engines if engine.kind != "gpu"]
        self.kind = min(engine.kind for engine in self._on_host or engines)
        self.ignores_windows = all(engine.ignores_windows for engine in engines)
        self._spares, self._lock = list(spares), threading.Lock()
        self._idle: SimpleQueue[Engine] = SimpleQueue()
        for turn in range(_GPU_RUNS):
            for engine in engines:
                if turn < _runs(engine):
                    self._idle.put(engine)
        self._turns, self._planning = count(), threading.Lock()
        self._fits = lru_cache(_SHAPES_KEPT)(
            lambda shape: all(_ample(engine, shape) or engine.fits(shape) for engine in self.engines)
        )

    def run(self, pixels: Array, spec: RunSpec) -> Array:
        engine = self._take()
        try:
            return engine.submit(pixels, spec).result()
        finally:
            self._idle.put(engine)

    def canvas(self) -> Canvas:
        """A volume stays on one engine, and the engines take volumes in turn."""
        return self.engines[next(self._turns) % len(self.engines)].canvas()

    def _take(self) -> Engine:
        try:
            return self._idle.get_nowait()
        except Empty:
            with self._lock:
                if self._spares:
                    self.engines.append(self._spares.pop(0)())
                    for _ in range(_GPU_RUNS - 1):
                        self._idle.put(self.engines[-1])
                    return self.engines[-1]
        return self._idle.get()

    def bytes_needed(self, shape: Shape) -> int:
        return sum(engine.bytes_needed(shape) for engine in self._on_host)

    def fits(self, shape: Shape) -> bool:
        with self._planning:  # every worker asks the same at once, and each answer takes a plan
            return self._fits(shape)


def _ample(engine: Engine, shape: Shape) -> bool:
    """Whether a GPU could hold every tensor at once in fp32, with room over. That spares it a plan."""
    if engine.kind != "gpu" or not hasattr(engine, "device"):
        return False
    sizes, hardware = (
        [4 * math.prod(one) for one in engine.graph.shapes(shape).values()],
        engine.device.hardware,
    )
    # Lanes pad a thin tensor, and kernels count its vectors in 32 bits.
    return (
        4 * max(sizes) <= min(hardware.max_allocation, 1 << 34) and sum(sizes) <= hardware.global_bytes // 2
    )


def _runs(engine: Engine) -> int:
    return _GPU_RUNS if engine.kind == "gpu" else 1


def selector(engine: Engine) -> str:
    """What `open_engine` takes to open this device again."""
    return engine.device.id if hasattr(engine, "device") and engine.kind in ("cpu", "gpu") else engine.kind


def describe_engines(engines: Sequence[Engine]) -> list[dict[str, Any]]:
    """For run.json. A label is the device's kind; a second GPU's is gpu-2."""
    described = []
    for index, engine in enumerate(engines):
        number = sum(other.kind == engine.kind for other in engines[: index + 1])
        described.append(
            {
                "label": engine.kind if number == 1 else f"{engine.kind}-{number}",
                "selector": selector(engine),
                "description": engine.description,
                "precision": engine.precision,
            }
        )
    return described


def open_named(graph: Graph, choice: DeviceChoice) -> list[Engine]:
    """Each device that was named, once; or else the fastest."""
    names: Sequence[str | None] = [name.lower() for name in choice.names] or [None]
    engines = (open_engine(graph, name, *choice[1:]) for name in dict.fromkeys(names))
    return list({selector(engine): engine for engine in engines}.values())


def open_compared(graph: Graph, choice: DeviceChoice) -> list[Engine]:
    """The devices that one image is checked on. The first makes its results."""
    engines = open_named(graph, choice)
    if not choice.names and engines[0].kind == "gpu":
        engines.append(open_engine(graph, "cpu", "fp32", choice.threads, choice.max_memory))
    return engines


def open_pool(graph: Graph, choice: DeviceChoice) -> EnginePool:
    """The devices named. Unless one GPU in particular is meant, the others of its make help."""
    engines = open_named(graph, choice)
    any_gpu = "gpu" in map(str.lower, choice.names) or not (choice.names or os.environ.get("PYOPENCL_CTX"))
    gpus = [selector(engine) for engine in engines if engine.kind == "gpu"]
    if not (any_gpu and gpus):
        return EnginePool(engines)
    from unetcl.backends.opencl.runtime.devices import list_devices

    usable = {device.id: device for device in list_devices() if device.kind == "gpu" and not device.problem}
    makes = {name: (device.platform, device.handle.host_unified_memory) for name, device in usable.items()}
    others = [name for name in usable if name not in gpus and makes[name] == makes[gpus[0]]]
    return EnginePool(engines, [partial(open_engine, graph, name, *choice[1:]) for name in others])


def note_missing_gpu(engine: Engine, choice: DeviceChoice) -> None:
    if engine.kind == "cpu" and not (choice.names or os.environ.get("PYOPENCL_CTX")):
        log.warning("OpenCL offers no GPU here, so this runs on the CPU. `unetcl devices` lists what it has.")
