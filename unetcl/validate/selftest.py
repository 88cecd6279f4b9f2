"""Runs the seeded cases on a device, with guarded buffers, against NumPy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unetcl.backends.engine import TOLERANCE, Precision, wrong_pixels
from unetcl.backends.numpy import NumpyEngine, evaluate
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning import settings
from unetcl.backends.opencl.planning.family import FAMILIES, choose_families
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.errors import DeviceError, InputError
from unetcl.graph import Graph, Shape
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.builder import random_unet
from unetcl.validate.block_cases import block_cases
from unetcl.validate.cases import Case
from unetcl.validate.measure import (
    KERNEL_TOLERANCE,
    Difference,
    logits_of,
    measure,
    peak_of,
    squashed_tolerance,
)
from unetcl.validate.op_cases import op_cases

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")
_WHOLE = "network", "overflow", "norm", "gate", "map"  # the groups that every suite runs on the tuned path


class Suite(NamedTuple):
    """Tuned families at one precision; or, with none, the plain kernels in one layout."""

    families: tuple[str, ...]
    precision: Precision
    lanes: int = 8

    @property
    def name(self) -> str:
        return "+".join(self.families) or f"plain/{self.lanes}"

    def cases(self, full: bool = False) -> Iterator[Case]:
        blocks = (case for case in block_cases(full) if case.fp16 or self.precision == "fp32")
        if len(self.families) == 1:
            return blocks
        networks = (case for case in blocks if case.group in _WHOLE)
        return networks if self.families else iter([*op_cases(full), *networks])


class Outcome(NamedTuple):
    taken: bool  # False: the family leaves this case to others, and it was not run
    error: float = 0.0
    failure: str | None = None


class _Wrong(Exception):
    """A case has failed."""


def suites(
    device: Device, families: Sequence[str] = (), precision: Precision | None = None, full: bool = False
) -> list[Suite]:
    """Of the named families, or of all: those that the device can run."""
    hardware, found = device.hardware, []
    for each in [precision] if precision else PRECISIONS:
        usual = choose_families(
            hardware, each, [n for n, entry in FAMILIES.items() if entry[2] == device.kind]
        )
        # A CPU never runs a model in fp16, so it spends time on that only when asked to.
        if each == "fp16" and device.kind == "cpu" and not (full or precision or families):
            continue
        if not families or "plain" in families:
            lanes = usual[0].layout(random_unet(depth=1)).lanes if usual else 8
            others = (1, 4, 8, 16) if full and each == "fp32" else ()  # what other devices use
            found += [Suite((), each, count) for count in dict.fromkeys([lanes, *others])]
        names = [name for name in families or FAMILIES if choose_families(hardware, each, [name])]
        found += [Suite((name,), each) for name in names]
        together = tuple(name for name in names if FAMILIES[name][2] == device.kind)
        if len(together) > 1:
            found.append(Suite(together, each))
    return found


def run_case(case: Case, device: Device, suite: Suite) -> Outcome:
    graph, subject = case.graph()
    whole = suite.families or case.group in _WHOLE
    check, errors, setting = _check_tuned if whole else _check_layers, [], None
    try:
        for setting, engine in _engines(case, graph, subject, device, suite):  # noqa: B007
            errors += [check(case, engine, shape) for shape in (case.shape, *case.more_shapes)]
    except (_Wrong, DeviceError) as failure:
        return Outcome(True, np.inf, f"{failure}, with {setting}" if setting else str(failure))
    return Outcome(bool(errors), max(errors, default=0.0))


def _engines(
    case: Case, graph: Graph, subject: str, device: Device, suite: Suite
) -> Iterator[tuple[settings.Setting | None, OpenCLEngine]]:
    """An engine for each setting that the case tries; none if no family takes its subject."""

    def create() -> OpenCLEngine:
        return OpenCLEngine(
            graph, device, suite.precision, threads=case.units, families=suite.families, guarded=True
        )

    engine, pixels = create(), case.pixels(case.shape)
    if not suite.families:
        engine.planner.layout = Layout(suite.lanes, suite.precision == "fp16")
        yield None, engine
        return
    for each in engine.planner.families:
        each.hardware = each.hardware._replace(compute_units=case.units or each.hardware.compute_units)
    steps = engine.planner.steps(graph.shapes(case.job.input_shape(pixels.shape)))
    block, family = next(((step, family) for step, family in steps if step.name == subject), (None, None))
    if not isinstance(block, ConvBlock) or family is None:
        return
    if case.settings == "chosen":
        yield None, engine
        return
    key, seen = settings.key_for(family.name, suite.precision, block), set[tuple[str, str]]()
    for setting in family.variants(block):
        engine = create()
        for each in engine.planner.families:
            each.tuned = {key: setting}
        launches = engine.planner.tuned(pixels.shape, pixels.dtype, case.job).launches
        kernels = {(launch.program.file, launch.kernel) for launch in launches}
        if case.settings == "all" or not kernels <= seen:
            seen |= kernels
            yield setting, engine


def _require(what: str, difference: Difference, tolerance: float) -> float:
    if not difference.passes(tolerance):
        raise _Wrong(f"{what}: {difference} (tolerance {tolerance:.0e})")
    return difference.error


def _check_layers(case: Case, engine: OpenCLEngine, shape: Shape) -> float:
    """Each plain kernel against NumPy, on the very input that the kernel had."""
    x = np.moveaxis(case.pixels(shape), -1, 1)
    found, errors = dict(engine.layers(x)), []
    for node in engine.graph:
        expected = evaluate(node.op, *(found[name] for name in node.inputs)) if node.inputs else x
        difference = measure(found[node.name], expected)
        errors.append(_require(f"layer {node.name}", difference, KERNEL_TOLERANCE[engine.precision]))
    return max(errors)


def _check_tuned(case: Case, engine: OpenCLEngine, shape: Shape) -> float:
    """Every tensor that survives fusion; then the job's result, twice."""
    graph, job, pixels = engine.graph, case.job, case.pixels(shape)
    try:
        result = engine.run(pixels, job)
    except InputError as error:
        if case.overflows:
            return 0.0
        raise _Wrong(f"{error} The input was finite: a kernel read memory that was never written.") from None
    oracle, x = NumpyEngine(graph), job.network_input(pixels)
    expected = dict(oracle.layers(x))
    if not np.isfinite(expected[graph.outputs[0]]).all():
        raise _Wrong("a NaN or an infinity did not reach the output")
    tolerances = dict.fromkeys(expected, TOLERANCE[engine.precision])
    for name, logits in logits_of(graph).items():
        tolerances[name] = squashed_tolerance(
            tolerances[name], peak_of(expected[logits]), peak_of(expected[name])
        )
    errors = [
        _require(f"layer {name}", measure(value, expected[name]), tolerances[name])
        for name, value in engine.tuned_tensors(x)
    ]
    output, tolerance = expected[graph.outputs[0]], tolerances[graph.outputs[0]]
    wanted = np.moveaxis(output, 1, -1)[(slice(None), *(job.window.slices if job.window else ()))]
    if job.threshold is None:
        scale = peak_of(output) / max(peak_of(wanted), 1e-12)  # a window is judged as the whole would be
        _require("the result (N×H×W×C)", measure(result, wanted), tolerance * scale)
    elif wrong := wrong_pixels(result, wanted, job.threshold, tolerance * peak_of(output)):
        raise _Wrong(f"{wrong} of {result.size} mask pixels are wrong")
    if engine.run(pixels, job).tobytes() != result.tobytes():
        raise _Wrong("the same input gave different bits the second time")
    return max(errors)
