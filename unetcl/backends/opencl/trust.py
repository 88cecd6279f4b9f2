"""Checks each path of a tuned family against NumPy at its first use on a device, and remembers."""

import json
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache as memoized
from pathlib import Path
from typing import Any

import numpy as np

from unetcl import cache
from unetcl.backends.engine import FLOOR, TOLERANCE, Precision, wrong_pixels
from unetcl.backends.numpy import evaluate
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.planning.trials import Attempt, choose_attempts
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.backends.opencl.runtime.helpers import Helpers
from unetcl.backends.opencl.runtime.trial import packed_plan, run_plan
from unetcl.errors import DeviceError, DeviceMemoryError
from unetcl.graph import Graph, Shape, ops
from unetcl.graph.shape import Array

log = logging.getLogger("unetcl")
RETRY_SECONDS = 24 * 3600  # a failure may have had a passing cause, such as a full disk
_LARGEST = 1e4  # of a trial's values, beyond which fp16 might rightly overflow


class Trust:
    """What is known of the families' paths on one device, at one precision."""

    def __init__(self, device: Device, precision: Precision) -> None:
        self._device, self._precision = device, precision
        self._sound: set[tuple[str, str]] = set()

    def doubt(self, planner: Planner, plan: Plan, helpers: Helpers) -> tuple[str, str] | None:
        """A family of this plan that must not be used, and why. If there is none, its programs are built."""
        unknown = {}
        for family in planner.families:
            paths = {path for path in plan.paths_of(family.name) if (family.name, path) not in self._sound}
            verdicts = self._verdicts(family) if paths else {}
            if failed := [verdicts[path] for path in sorted(paths) if verdicts.get(path)]:
                return family.name, failed[0]["problem"]
            self._sound.update((family.name, path) for path in paths & set(verdicts))
            unknown[family] = paths - set(verdicts)
        if any(unknown.values()):
            helpers.expect_calls()
        helpers.build(plan.programs)
        for family in reversed(planner.families):  # a family's trials may lean on those behind it
            if unknown[family] and (problem := self._check(planner, plan, family, unknown[family], helpers)):
                return family.name, problem
        helpers.finish_builds()
        return None

    def _entry(self, family: Family) -> Path:
        device, code = self._device, cache.code_of("kernels", "backends", "graph")
        driver = device.description, device.handle.platform.version, device.handle.version
        return cache.entry("trust", *driver, family.name, self._precision, code)

    def _verdicts(self, family: Family) -> dict[str, Any]:
        """For each path that has been tried: None, or a recent problem and its time."""
        stored = json.loads((cache.read(self._entry(family)) or b"{}")[:])
        return {
            path: verdict
            for path, verdict in stored.items()
            if not verdict or 0 <= time.time() - verdict["time"] < RETRY_SECONDS
        }

    def _check(
        self, planner: Planner, plan: Plan, family: Family, paths: set[str], helpers: Helpers
    ) -> str | None:
        attempts = choose_attempts(planner, plan, family, paths)
        helpers.build(program for attempt in attempts for program in attempt.plan.programs)
        trials = [_Trial(attempt) for attempt in attempts]
        helpers.finish_builds()
        problem, verdicts = None, dict[str, Any].fromkeys(paths)
        for trial, outcome in [(trial, trial.start(helpers)) for trial in trials if trial.is_fair]:
            if problem := trial.problem(outcome, TOLERANCE[self._precision]):
                verdict = {"problem": problem, "time": time.time()}
                verdicts = dict.fromkeys(paths & trial.attempt.paths, verdict)
                break
        else:
            self._sound.update((family.name, path) for path in paths)
            for path in paths.difference(*(trial.attempt.paths for trial in trials if trial.is_fair)):
                log.debug("No small trial takes this path of the %s kernels: %s", family.name, path)
        cache.write(self._entry(family), json.dumps(self._verdicts(family) | verdicts).encode())
        return problem


class _Trial:
    """An attempt with seeded inputs, and what NumPy makes of them."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, graph, plan, rng = attempt, attempt.graph, attempt.plan, np.random.default_rng(0)
        if attempt.job and plan.pixels:
            batch, channels, *size = attempt.inputs[graph.input]
            self._inputs = [rng.integers(0, 256, (batch, *size, channels)).astype(plan.pixels.dtype)]
            given = {graph.input: attempt.job.network_input(self._inputs[0])}
            shapes = graph.shapes(attempt.inputs[graph.input])
            self._expected = {"": np.moveaxis(_computed(graph, shapes, given, graph.outputs)[0], 1, -1)}
        else:
            given = {name: rng.standard_normal(shape, np.float32) for name, shape in attempt.inputs.items()}
            for name in given:  # some kernels skip a ReLU's zeros
                if isinstance(op := graph[name].op, ops.Activation) and op.kind == "relu":
                    given[name] = evaluate(op, given[name])
            # One step may read a concatenation whole and another through its parts, so these must agree.
            for name in [node.name for node in graph.nodes if node.name in given]:
                parts = {other: values for other, values in given.items() if other != name}
                if isinstance(graph[name].op, ops.Concat) and _follows_from(graph, name, parts):
                    given[name] = _computed(graph, plan.graph_shapes, parts, (name,))[0]
            self._inputs = [plan.layout.pack(values) for values in given.values()]
            names = tuple(name for name in plan.ready if name not in given)
            self._expected = dict(zip(names, _computed(graph, plan.graph_shapes, given, names), strict=True))
        # Noise may not suit a layer, such as a division or a root.
        self.is_fair = all(np.abs(values).max() < _LARGEST for values in self._expected.values())

    def start(self, helpers: Helpers) -> Future[list[dict[str, Array]]]:
        plan = self.attempt.plan
        try:
            binaries = {program: helpers.programs.binary(program) for program in plan.programs}
        except DeviceError as error:
            (failed := Future[list[dict[str, Array]]]()).set_exception(error)
            return failed
        return helpers.call(run_plan, packed_plan(plan), binaries, self._inputs)

    def problem(self, outcome: Future[list[dict[str, Array]]], tolerance: float) -> str | None:
        try:
            runs = outcome.result()
        except DeviceMemoryError:
            raise
        except DeviceError as error:
            return str(error)
        threshold = self.attempt.job and self.attempt.job.threshold
        for found in runs:
            for name, expected in self._expected.items():
                peak = max(float(np.abs(expected).max()), FLOOR)
                if threshold:
                    if wrong_pixels(found[name], expected, threshold, tolerance * peak):
                        return "They gave a wrong mask on a test network."
                elif not (gap := float(np.abs(found[name] - expected).max()) / peak) <= tolerance:
                    return f"They are off by {gap:.1e} on a test network."
        return None


def _follows_from(graph: Graph, name: str, given: Mapping[str, Array]) -> bool:
    """Whether a value is a function of the given ones, with no convolution between."""

    @memoized
    def follows(name: str) -> bool:
        node = graph[name]
        return name in given or (
            not isinstance(node.op, ops.Input | ops.Conv) and all(map(follows, node.op.operands(node.inputs)))
        )

    return follows(name)


def _computed(
    graph: Graph, shapes: Mapping[str, Shape], given: Mapping[str, Array], names: tuple[str, ...]
) -> list[Array]:
    @memoized
    def value(name: str) -> Array:
        if name in given:
            return given[name]
        node = graph[name]
        read = node.op.operands(node.inputs)
        sized = (np.broadcast_to(np.float32(0), shapes[other]) for other in node.inputs[len(read) :])
        return evaluate(node.op, *map(value, read), *sized)

    return [value(name) for name in names]
