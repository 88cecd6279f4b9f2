#!/usr/bin/env python3
"""Times unetcl on the CPU beside ncnn, OpenVINO and ONNX Runtime. It needs Linux and the `bench` extra.

  scripts/benchmarks/cpu.py                        every part, on the demo model
  scripts/benchmarks/cpu.py predict -w model.h5    one part, on other ZF_UNET_224 weights
  scripts/benchmarks/cpu.py models --models DIR    the published models in DIR/<name>/

Engines take turns in one process, in fp32 on all cores, and their outputs must agree. unetcl is timed from
8-bit pixels to probabilities; the peers are handed their input already scaled and transposed.
The exit status is 1 if a target is missed.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cpu_peers as peers
import cpu_startup as startup
import numpy as np
from cpu_layers import print_layers

from unetcl import Model
from unetcl.formats.demo import open_demo
from unetcl.formats.open import open_model
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import ReadOptions, Source
from unetcl.graph import Graph, Shape, ops
from unetcl.graph.builder import random_unet
from unetcl.graph.output import with_activation
from unetcl.graph.shape import Array
from unetcl.images.sample import draw_sample

THREADS = len(os.sched_getaffinity(0))
MODEL_SIZES = {
    "retina_vessels": (48, 48),
    "pancreas_cells": (168, 232),
    "nuclei_broad": (512, 512),
    "solar_edge": (256, 256),
    "portrait_prisma": (256, 256),
}
_TURN = 0.25  # seconds that an engine runs before the next one's turn
_REST = 0.1  # lets the last engine's threads stop spinning


class Row(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool


def take_turns(engines: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, float]:
    """Each engine's median milliseconds."""
    times: dict[Any, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(_REST)
            stop = time.perf_counter() + _TURN
            while (start := time.perf_counter()) < stop:
                engine()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: float(np.median(values)) for name, values in times.items()}


def race(
    what: str, model: Model, pixels: Array, x: Array, others: dict[str, peers.Peer], rounds: int, goal: float
) -> Row:
    ours = model.predict(pixels)
    for name, peer in others.items():
        if not (error := np.abs(peer(x)[0].transpose(1, 2, 0) - ours).max() / np.abs(ours).max()) < 1e-3:
            raise SystemExit(f"{what}: {name} differs from unetcl by {error:.1e} of the peak.")
    engines = {"unetcl": partial(model.predict, pixels)} | {name: partial(p, x) for name, p in others.items()}
    times = take_turns(engines, rounds)
    ratio = min(times[name] for name in others) / times["unetcl"]
    listed = ", ".join(f"{name} {value:.2f}" for name, value in times.items())
    return Row(what, f"{ratio:.2f}× ({listed} ms)", f"{goal}× the fastest peer", ratio >= goal)


def network_input(pixels: Array, divisor: float = 256, shift: float = -0.5) -> Array:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / divisor + shift, np.float32)


def race_all(what: str, source: Source, pixels: Array, args: argparse.Namespace, goal: float) -> Row:
    graph, x = with_activation(source.graph), network_input(pixels)
    exported = peers.write_onnx(graph, Shape(*x.shape), args.folder / "model.onnx")
    others = {
        "ncnn": peers.ncnn(graph, x, args.folder / "ncnn", THREADS),
        "OpenVINO": peers.openvino(exported, THREADS),
        "ONNX Runtime": peers.onnx_runtime(exported, THREADS),
    }
    return race(what, Model(source, device=args.device), pixels, x, others, args.rounds, goal)


def predict(args: argparse.Namespace) -> Iterator[Row]:
    for height, width in (224, 224), (608, 864):
        yield race_all(f"predict {height}×{width}", args.source, draw_sample(0, height, width)[0], args, 2.4)


def zeros(args: argparse.Namespace) -> list[Row]:
    """How the time depends on the image. With a leaky ReLU in place of each ReLU, nothing is skipped."""
    graph, leaky = args.source.graph, ops.Activation("leaky_relu", 0.01)
    nodes = (replace(n, op=leaky) if getattr(n.op, "kind", "") == "relu" else n for n in graph)
    model, dense = (
        Model(source, device=args.device)
        for source in (args.source, Source("leaky", Graph(tuple(nodes), graph.outputs), ""))
    )
    images = {f"sample {seed}": draw_sample(seed)[0] for seed in range(4)}
    images["noise"] = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    engines = {name: partial(model.predict, pixels) for name, pixels in images.items()}
    engines["no zeros"] = partial(dense.predict, images["sample 0"])
    for engine in engines.values():
        engine()
    print(", ".join(f"{name} {ms:.1f}" for name, ms in take_turns(engines, args.rounds).items()), "ms")
    return []


def scaling(args: argparse.Namespace) -> Iterator[Row]:
    model, sides = Model(args.source, device=args.device), (224, 448, 896, 2240)
    engines = {side: partial(model.predict, draw_sample(0, side, side)[0]) for side in sides}
    for engine in reversed(engines.values()):
        engine()
    costs = {side: 1e6 * ms / side**2 for side, ms in take_turns(engines, min(args.rounds, 5)).items()}
    growth, listed = (
        max(costs.values()) / costs[224] - 1,
        ", ".join(f"{s}: {c:.0f}" for s, c in costs.items()),
    )
    yield Row("time per pixel", f"{growth:+.0%} at most ({listed} ns)", "+10% at most", growth <= 0.1)


def widths(args: argparse.Namespace) -> Iterator[Row]:
    for width, channels in *((width, 3) for width in (4, 8, 12, 16, 24, 64)), (32, 1), (32, 20):
        source = Source("random", random_unet(width, inputs=channels), "", recipe=Recipe(Preprocessing("zf")))
        pixels = np.random.default_rng(0).integers(0, 256, (224, 224, channels), np.uint8)
        yield race_all(f"width {width}, {channels} channels", source, pixels, args, 1)


def command(args: argparse.Namespace) -> Iterator[Row]:
    found = startup.measure(args.source, args.folder, THREADS, args.rounds)
    peer_seconds, peer_peak = found["peer"]
    rows = (
        ("warm", "infer, warm caches", 1),
        ("cold", "infer, empty caches", 10),
        ("checked", "infer, compare", 15),
    )
    for name, what, limit in rows:
        seconds = found[name][0]
        measured = f"{seconds / peer_seconds:.2f}× ({seconds:.2f} s, the script {peer_seconds:.2f} s)"
        yield Row(what, measured, f"under {limit}× the ONNX Runtime script", seconds < limit * peer_seconds)
    warm, cold = found["warm"][1], found["cold"][1]
    measured = f"{warm:.0f} MB ({cold:.0f} with empty caches, the script {peer_peak:.0f})"
    yield Row("infer, peak memory", measured, "under 350 MB", warm < 350)


def models(args: argparse.Namespace) -> Iterator[Row]:
    """ONNX files run as published; Keras ones are exported."""
    for name, size in MODEL_SIZES.items():
        folder = args.models / name
        file = next(path for path in folder.iterdir() if path.suffix in (".h5", ".hdf5", ".onnx"))
        architecture = next((str(path) for path in folder.glob("*.json")), None)
        graph = open_model(file, ReadOptions(architecture)).graph
        pixels = np.random.default_rng(0).integers(0, 256, (*size, graph.input_channels), np.uint8)
        x = network_input(pixels, 255, 0)
        if file.suffix != ".onnx":
            file = peers.write_onnx(graph, Shape(*x.shape), args.folder / "model.onnx")
        model = Model(Source(name, graph, ""), device=args.device, activation="none")
        others = {"ONNX Runtime": peers.onnx_runtime(file, THREADS)}
        yield race(f"{name} {size[0]}×{size[1]}", model, pixels, x, others, args.rounds, 1)


def layers(args: argparse.Namespace) -> list[Row]:
    print_layers(with_activation(args.source.graph), args.device, 5 * args.rounds)
    return []


def main() -> None:
    parts = {part.__name__: part for part in (predict, zeros, scaling, widths, command, models, layers)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("-w", "--weights", type=Path, help="a ZF_UNET_224 file; by default the demo model")
    parser.add_argument("--models", type=Path, help="by default models/ in UNETCL_TEST_DATA")
    parser.add_argument("--device", default="cpu", help="the OpenCL device, where there are several")
    parser.add_argument("--rounds", type=int, default=10, help="turns for each engine")
    args = parser.parse_args()
    args.models = args.models or Path(os.environ.get("UNETCL_TEST_DATA", ""), "models")
    chosen = args.parts or [name for name in parts if name != "models" or args.models.is_dir()]
    if not set(chosen) <= set(parts) or args.rounds < 1:
        parser.error(f"the parts are {', '.join(parts)}, and there must be at least one round")
    if "models" in chosen and not args.models.is_dir():
        parser.error(f"there is no folder {args.models}: name the published models' with --models")
    args.source, missed = open_model(args.weights) if args.weights else open_demo(), False
    with tempfile.TemporaryDirectory() as folder:
        args.folder = Path(folder)
        for row in (row for name in chosen for row in parts[name](args)):
            print(
                f"{'met' if row.met else 'MISSED':6} {row.what:26} {row.measured}; target: {row.target}",
                flush=True,
            )
            missed |= not row.met
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
