"""Checks a tuned family at its first use on a device, a driver or a kernel source, and remembers."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unetcl import __version__, cache
from unetcl.backends.engine import FLOOR, TOLERANCE, RunSpec
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.errors import DeviceError, DeviceMemoryError, InputError, ShapeError
from unetcl.files import resource
from unetcl.graph import Graph, ops

if TYPE_CHECKING:
    from unetcl.backends.opencl.engine import OpenCLEngine

RETRY_SECONDS = 24 * 3600  # a failure may have had a passing cause, such as a full disk
_PIXELS = 1, 16, 24  # batch, height and width of the trial
_WIDE = 512  # channels
_JOB = RunSpec((1 / 64,), (-2,))  # for 8-bit pixels, which some kernels read from host memory themselves


class Trust:
    """What is known of one engine's families."""

    def __init__(self) -> None:
        self._sound: set[str] = set()

    def doubt(self, engine: "OpenCLEngine", plan: Plan) -> tuple[str, str] | None:
        """A family of this plan that must not be used, and why. The later families are tried first."""
        used = {launch.family for launch in plan.launches}
        names = [family.name for family in engine.planner.families if family.name in used]
        for index, name in reversed(list(enumerate(names))):
            if (checked := _checked(name, plan)) not in self._sound:
                if problem := _verdict(engine, names[index:], plan):
                    return name, problem
                self._sound.add(checked)
        return None


def _is_wide(plan: Plan) -> bool:
    """Whether it has the CPU's kernel for the widest layers, which only a wide trial reaches."""
    return any(launch.kernel == "scatter" for launch in plan.launches)


def _checked(family: str, plan: Plan) -> str:
    """What a verdict is about."""
    return f"{family}, wide" if _is_wide(plan) else family


def _verdict(engine: "OpenCLEngine", names: list[str], plan: Plan) -> str | None:
    path = _entry(engine, _checked(names[0], plan))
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
    sources = sorted(
        (name, (status := os.stat(os.path.join(folder, name))).st_size, status.st_mtime_ns)
        for folder, _, names in os.walk(resource("kernels"))
        for name in names
    )
    device = engine.device
    key = device.description, device.handle.platform.version, family, engine.precision, sources
    return cache.entry("trust", __version__, *key)


def _trials(engine: "OpenCLEngine", names: list[str], plan: Plan) -> Iterator[tuple[int, "OpenCLEngine"]]:
    """Tiny networks that the first family works on, each with the count of programs that only it needs."""
    needed, threads = {launch.program for launch in plan.launches}, engine.planner.hardware.compute_units
    for graph in _networks(engine.planner.simplified, plan):
        trial = type(engine)(
            graph, engine.device, engine.precision, threads=threads, families=names, guarded=True
        )
        try:
            launches = trial.planner.tuned((*_PIXELS, graph.input_channels), np.uint8, _JOB).launches
        except ShapeError:
            continue
        if any(launch.family == names[0] for launch in launches):
            extra = len({launch.program for launch in launches} - needed)
            yield extra, trial
            if not extra:
                return


def _networks(model: Graph, plan: Plan) -> Iterator[Graph]:
    """A U-Net as wide as the model, then the model's own first layers, then wider U-Nets."""
    from unetcl.graph.builder import RandomGraph, random_unet

    def unet(width: int) -> Graph:
        ends = model.input_channels, plan.shapes[model.outputs[0]].channels
        *nodes, _ = random_unet(width, 1, *ends, bottom=_WIDE * _is_wide(plan))
        return Graph(tuple(nodes), (nodes[-1].name,))  # its logits

    convolutions = [index for index, node in enumerate(model) if isinstance(node.op, ops.Conv)]
    if convolutions:
        yield unet(min(plan.shapes[model.nodes[convolutions[0]].name].channels, 64))
    # With seeded weights, because trained ones may magnify rounding, or overflow on noise.
    net, nodes = RandomGraph(1), []
    for node in model.nodes[: [*convolutions[4:], len(model.nodes)][0]]:
        op = node.op
        if isinstance(op, ops.Conv | ops.ConvTranspose):
            weights = net.normal(*op.weights.shape, scale=(2 / op.weights[0].size) ** 0.5)
            op = replace(op, weights=weights, bias=net.normal(len(weights), scale=0.2))
        elif isinstance(op, ops.Binary) and op.kind == "divide":
            break
        elif isinstance(op, ops.BatchNorm | ops.Affine):
            op = ops.Affine(*(0.7 + net.normal(2, plan.shapes[node.name].channels, scale=0.1)))
        nodes.append(replace(node, op=op))
    if len(nodes) > 1:
        yield Graph(tuple(nodes), (nodes[-1].name,))
    yield from map(unet, (32, 64))


def _run(trial: "OpenCLEngine") -> str | None:
    """What is wrong with the trial's output, if anything."""
    from unetcl.backends.numpy import NumpyEngine

    pixels = np.random.default_rng(0).integers(0, 256, (*_PIXELS, trial.graph.input_channels), np.uint8)
    try:
        found = trial.run(pixels, _JOB)
    except DeviceMemoryError:
        raise
    except DeviceError as error:
        return str(error)
    except InputError:
        return "They gave NaN on a test network."
    expected = NumpyEngine(trial.graph).run(pixels, _JOB)
    gap = float(np.abs(found - expected).max() / max(np.abs(expected).max(), FLOOR))
    return None if gap <= TOLERANCE[trial.precision] else f"They are off by {gap:.1e} on a test network."
