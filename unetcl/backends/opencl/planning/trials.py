"""Chooses small pieces of a model which together take every path of one of its plans. It needs no device.

A path is a kernel of a program, or a branch within one that the family has noted in `Plan.paths`.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.planning import settings
from unetcl.backends.opencl.planning.family import Family, Trial
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.backends.opencl.planning.planner import Planner, Section
from unetcl.errors import ModelError
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.blocks import ConvBlock, Step, scaling_written, scalings_read
from unetcl.graph.builder import RandomGraph, reseeded
from unetcl.graph.cost import flops
from unetcl.graph.geometry import Geometry
from unetcl.graph.passes import drop_unused

_SCALED = RunSpec((1 / 64,), (-2,))  # for pixels of 0 to 255
_SIDES = 16, 32, 64, 128, 256, 512  # of the inputs at which a model's steps are tried, before its real size
_LEAST_PIXELS = 48  # fewer would all be edges, so only a layer that really is smaller is tried so
_LEAST_NORMED = 16  # pixels; a norm over fewer magnifies rounding
_MOST_FLOPS, _MOST_VALUES = 2e10, 1 << 24  # for NumPy to follow a step in about a second


class Attempt(NamedTuple):
    """A plan of seeded weights, and what it should compute. With a job it is a whole network."""

    plan: Plan
    graph: Graph
    inputs: dict[str, Shape]
    paths: set[str]
    job: RunSpec | None = None


def choose_attempts(planner: Planner, plan: Plan, family: Family, wanted: set[str]) -> list[Attempt]:
    """Attempts that take the wanted paths, where possible with no program that the plan does not need."""
    chosen, dearer, left, built = [], [], set(wanted), plan.programs
    model = reseeded(planner.simplified)
    for attempts in _networks(planner, model, plan, family), _sections(planner, model, plan, family):
        while left and (attempt := next(attempts, None)):
            if attempt.paths & left and attempt.plan.programs <= built:
                chosen.append(attempt)
                left -= attempt.paths
            elif attempt.paths & left:
                dearer.append(attempt)
    while dearer := [attempt for attempt in dearer if attempt.paths & left]:
        chosen.append(min(dearer, key=lambda attempt: len(attempt.plan.programs - built)))
        left -= chosen[-1].paths
        built |= chosen[-1].plan.programs
    return chosen


def _networks(planner: Planner, model: Graph, plan: Plan, family: Family) -> Iterator[Attempt]:
    """From pixels to a result: the family's own networks, and the model's last and first layers."""
    assert plan.pixels and plan.export
    size = (1, *(8, 16, 24)[-model.rank :])
    job = _SCALED._replace(threshold=None if plan.export.threshold is None else 0.5)
    for graph, (batch, *sides) in [*family.trials(plan), *(Trial(end, size) for end in _ends(model))]:
        small = Planner(graph, planner.hardware, family.precision, planner.families)
        small.layout = planner.layout
        for each in dict.fromkeys([_SCALED, job]):
            with suppress(ModelError):  # it does not run at that size
                pixels = batch, *sides, graph.input_channels
                tried = small.tuned(pixels, plan.pixels.dtype, each)
                if tried.export and (each.threshold is None or tried.export.source.shape.channels <= 256):
                    inputs = {graph.input: each.input_shape(pixels)}
                    yield Attempt(tried, graph, inputs, tried.paths_of(family.name), each)


def _ends(model: Graph) -> Iterator[Graph]:
    model = drop_unused(replace(model, outputs=model.outputs[:1]))
    nodes = model.nodes
    convolutions = [index for index, node in enumerate(nodes) if isinstance(node.op, ops.Conv)]
    for start in convolutions[-2:]:
        tail = nodes[start:]
        outside = {name for node in tail for name in node.inputs} - {node.name for node in tail}
        if len(outside) == 1:
            name, net = outside.pop(), RandomGraph(model.input_channels, rank=model.rank)
            yield Graph((Node(name, ops.Input.of(model.channels[name], model.rank)), *tail), model.outputs)
            # Some kernels deliver the result only if they also read the pixels, which have few channels.
            net.relu(net.conv(net.input, model.channels[name]))
            names = "trial input", "trial stem", name
            stem = [Node(names[n], node.op, names[n - 1 : n]) for n, node in enumerate(net.nodes)]
            yield Graph((*stem, *tail), model.outputs)
            break
    head = nodes[: [*convolutions[2:], len(nodes)][0]]
    yield drop_unused(Graph(head, (head[-1].name,)))


def _sections(planner: Planner, model: Graph, plan: Plan, family: Family) -> Iterator[Attempt]:
    """The model's own steps at growing sizes, the cheapest first, each with its setting in the real plan."""
    real = planner.simplified.shapes(plan.graph_shapes[model.input])
    chosen = {
        step.name: owner.setting(step)
        for step, owner in planner.steps(real)
        if owner and isinstance(step, ConvBlock)
    }
    families = [copy.copy(each) for each in planner.families]
    small = Planner(model, planner.hardware, family.precision, families)
    for shape in _input_shapes(model, real[model.input]):
        shapes = model.shapes(shape)
        steps = small.steps(shapes)
        for each in families:
            each.tuned = {
                settings.key_for(each.name, each.precision, step): chosen[step.name]
                for step, owner in steps
                if owner is each and isinstance(step, ConvBlock) and step.name in chosen
            }
        sections = _with_statistics(steps)
        own = [step for step, owner in steps if owner and owner.name == family.name]
        for step in sorted(own, key=lambda step: flops(model[step.name], shapes)):
            section = sections[step]
            if _is_worth_trying(section, model, shapes, real):
                tried, names = small.section(section, shapes)
                inputs = {name: shapes[name] for name in names}
                yield Attempt(tried, model, inputs, tried.paths_of(family.name, step.name))


def _input_shapes(model: Graph, real: Shape) -> Iterator[Shape]:
    with suppress(ModelError):  # the model has a size of its own
        geometry = Geometry.of(model)
        for side in _SIDES:
            size = (side // 2, side, side * 3 // 2)[-model.rank :]
            pixels = min(real.batch, 2), *size, real.channels
            model.shapes(shape := RunSpec(pads=geometry.fit(*size)).input_shape(pixels))
            yield shape
    yield real


def _with_statistics(steps: Section) -> dict[Step, Section]:
    """Each step, with those that compute the statistics which it reads, and the first that reads its own."""
    uses = [(step, family, scaling_written(step), scalings_read(step)) for step, family in steps]
    sections = {}
    for step, _, own, needed in uses:
        reader = next((other for other, _, _, read in uses if own in read), None)
        sections[step] = [
            (other, family)
            for other, family, written, _ in uses
            if other in (step, reader) or written in needed
        ]
    return sections


def _is_worth_trying(
    section: Section, model: Graph, shapes: dict[str, Shape], real: dict[str, Shape]
) -> bool:
    names = [name for step, _ in section for name in (step.name, *step.inputs)]
    normed = any(scalings_read(step) for step, _ in section)

    def least_pixels(name: str) -> int:
        pixels = math.prod(real[name].size)
        return min(_LEAST_PIXELS, max(pixels, _LEAST_NORMED) if normed and pixels > 1 else pixels)

    return (
        all(least_pixels(name) <= math.prod(shapes[name].size) for name in names)
        and max(math.prod(shapes[name]) for name in names) <= _MOST_VALUES
        and sum(flops(model[step.name], shapes) for step, _ in section) <= _MOST_FLOPS
    )
