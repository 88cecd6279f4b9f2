"""Measures a graph on an engine: whole images, and each layer."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from unetcl.backends.engine import Engine, HostEngine, RunSpec
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph import Graph, Node, Shape, Window, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.cost import flops
from unetcl.graph.shape import Array
from unetcl.segment.budget import Budget
from unetcl.segment.network import Network
from unetcl.segment.pixels import Request
from unetcl.segment.segmenter import Segmenter

if TYPE_CHECKING:
    from unetcl.backends.opencl.engine import OpenCLEngine

PATIENCE = 5.0  # seconds after which a slow engine may stop short of the runs asked for
_FEWEST_RUNS = 3
_RECIPE = Recipe(Preprocessing("zf"))  # the network alone, scaled on the device
_DEFAULT_SIZES = {2: (224, 224), 3: (64, 64, 64)}


class Workload(NamedTuple):
    network: Network
    pixel_shape: tuple[int, ...]  # N×H×W×C or N×D×H×W×C
    job: RunSpec  # for timing the layers
    shapes: dict[str, Shape]

    @classmethod
    def of(cls, source: Source, size: tuple[int, ...] | None, batch: int) -> "Workload":
        """What `predict` would do with 8-bit images of this size: by default the trained one."""
        network = Network.of(replace(source, recipe=_RECIPE))
        geometry, channels = network.geometry, source.graph.input_channels
        size = size or geometry.fixed_size or source.trained_size or _DEFAULT_SIZES[geometry.rank]
        if network.patch:  # one window, whose operations are the ones that are counted
            network = Network.of(replace(source, recipe=replace(_RECIPE, patch=size)))
        nodes = tuple(replace(node, part_of=None) for node in network.graph)  # time every node
        network = replace(network, graph=replace(network.graph, nodes=nodes))
        window = Window(*(0,) * geometry.rank, *geometry.output_size(*size))
        job = RunSpec((1 / 256,) * channels, (-0.5,) * channels, geometry.fit(*size), window)
        pixel_shape = batch, *size, channels
        return cls(network, pixel_shape, job, network.graph.shapes(job.input_shape(pixel_shape)))

    @property
    def graph(self) -> Graph:
        return self.network.graph

    def predictor(self, engine: Engine) -> Callable[[Array], Array]:
        segmenter = Segmenter(self.network, engine, Budget(self.network, engine, None))
        return partial(segmenter.run, request=Request(mask=False, probabilities=True))

    def pixels(self) -> Array:
        return np.random.default_rng(0).integers(0, 256, self.pixel_shape, np.uint8)

    def flops(self, names: Iterable[str]) -> int:
        return sum(flops(self.graph[name], self.shapes) for name in names)


class Step(NamedTuple):
    """What is timed as one: a node, several fused nodes, or a transfer, which has none."""

    name: str
    op: str
    nodes: tuple[str, ...]
    family: str
    seconds: float


def latency(
    predict: Callable[[Array], Array],
    work: Workload,
    runs: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Any]:
    """From pixels in host memory to probabilities in host memory. The first run, which builds, is apart."""
    pixels = work.pixels()
    samples: list[float] = []
    while len(samples) <= runs and (len(samples) <= _FEWEST_RUNS or sum(samples[1:]) < PATIENCE):
        start = clock()
        predict(pixels)
        samples.append(clock() - start)
    median, p95 = np.percentile(samples[1:], [50, 95]).tolist()
    batch, *size, _ = work.pixel_shape
    return {
        "runs": len(samples) - 1,
        "first_ms": 1e3 * samples[0],
        "median_ms": 1e3 * median,
        "p95_ms": 1e3 * p95,
        "images_per_s": batch / median,
        "megapixels_per_s": batch * math.prod(size) / median / 1e6,
        "gflop_per_s": work.flops(work.graph.layers[1:]) / median / 1e9,
    }


def profile(engine: Engine, work: Workload, rounds: int) -> dict[str, list[Step]]:
    """The median time of each step of the "plain" path and, on OpenCL, of the "tuned" one."""
    if isinstance(engine, HostEngine):
        return {"plain": _host_steps(engine, work, min(rounds, _FEWEST_RUNS))}
    device = cast("OpenCLEngine", engine)
    alone = {node.name: node.name for node in work.graph.nodes[1:]}
    return {
        "plain": _device_steps(device, work, alone, tuned=False, rounds=min(rounds, _FEWEST_RUNS)),
        "tuned": _device_steps(device, work, _fused_into(device, work), tuned=True, rounds=min(rounds, 15)),
    }


def _op_name(node: Node) -> str:
    match op := node.op:
        case ops.Activation() | ops.Binary():
            return op.kind
        case ops.Pool():
            return f"{op.kind}_pool"
        case ops.Conv() | ops.ConvTranspose():
            kind = "conv" if isinstance(op, ops.Conv) else "conv_transpose"
            return f"{'grouped_' * (op.groups > 1)}{kind}_{'x'.join(map(str, op.weights.shape[2:]))}"
    return "".join(f"_{char.lower()}" if char.isupper() else char for char in type(op).__name__)[1:]


def _host_steps(engine: Engine, work: Workload, rounds: int) -> list[Step]:
    x, samples = work.job.network_input(work.pixels()), []
    for _ in range(rounds):
        samples.append(np.diff([time.perf_counter() for _ in engine.layers(x)]))
    return [
        Step(node.name, _op_name(node), (node.name,), engine.kind, float(seconds))
        for node, seconds in zip(work.graph.nodes[1:], np.median(samples, 0), strict=True)
    ]


def _fused_into(engine: "OpenCLEngine", work: Workload) -> dict[str, str]:
    """For each node, the tuned step that does its work."""
    owners = {}
    for step, _ in engine.planner.steps(work.shapes):
        owners[step.name] = owner = engine.planner.simplified[step.name].part_of or step.name
        if isinstance(step, ConvBlock):
            names = *step.nodes, *step.outputs, *(step.head.nodes if step.head else ())
            owners.update(dict.fromkeys(names, owner))
    for node in reversed(work.graph.nodes[1:]):  # an upsample, say, is done by the convolution that reads it
        readers = [reader.name for reader in work.graph.readers[node.name] if reader.name in owners]
        if node.name not in owners and readers:
            owners[node.name] = owners[readers[0]]
    return owners


def _device_steps(
    engine: "OpenCLEngine", work: Workload, owners: dict[str, str], *, tuned: bool, rounds: int
) -> list[Step]:
    upload, *launches, download = engine.profile(work.pixels(), work.job, tuned=tuned, rounds=rounds)
    seconds = dict.fromkeys([] if tuned else owners, 0.0)
    families: dict[str, str] = {}
    for launch in launches:
        name = owners.get(launch.layer, launch.layer)
        seconds[name] = seconds.get(name, 0) + launch.seconds
        families.setdefault(name, launch.family)
    steps = []
    for name, total in seconds.items():
        nodes = [node for node in work.graph if owners.get(node.name) == name]
        op = "+".join(_op_name(node) for node in nodes)
        steps.append(Step(name, op, tuple(node.name for node in nodes), families.get(name, "plain"), total))
    first, last = (Step(t.kernel, "transfer", (), "transfer", t.seconds) for t in (upload, download))
    return [first, *steps, last]


def by_op(steps: Sequence[Step]) -> list[Step]:
    """The steps of each op summed, in order of first use."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.op].append(step)
    return [summed(op, group) for op, group in groups.items()]


def summed(name: str, steps: Sequence[Step]) -> Step:
    nodes = tuple(node for step in steps for node in step.nodes)
    families = ", ".join(dict.fromkeys(step.family for step in steps))
    return Step(name, name, nodes, families, sum(step.seconds for step in steps))


def figures(step: Step, work: Workload, numpy: dict[str, float]) -> dict[str, Any]:
    """A step's figures, beside NumPy's seconds for each node. Work that was fused counts in full."""
    baseline, count = sum(numpy[name] for name in step.nodes), work.flops(step.nodes)
    return {
        "name": step.name,
        "op": step.op,
        "layers": step.nodes,
        "kernels": step.family,
        "flop": count,
        "ms": 1e3 * step.seconds,
        "numpy_ms": 1e3 * baseline if step.nodes else None,
        "speedup": baseline / step.seconds if step.nodes and step.seconds else None,
        "gflop_per_s": count / step.seconds / 1e9 if count and step.seconds else None,
    }


def tables(steps: Sequence[Step], work: Workload, numpy: Sequence[Step]) -> dict[str, Any]:
    """One path's figures for each layer, for each op, and in all."""
    seconds = {step.name: step.seconds for step in numpy}
    return {
        "layers": [figures(step, work, seconds) for step in steps],
        "ops": [figures(step, work, seconds) for step in by_op(steps)],
        "total": figures(summed("total", steps)._replace(family=""), work, seconds),
    }
