#!/usr/bin/env python3
"""Times `model.predict` in fp32 beside ONNX Runtime, OpenVINO and ncnn, which take turns in one process.

  race_cpu.py zoo/*.onnx                            as zoo.py writes them
  race_cpu.py zoo/nnunet_3d.onnx --size 64x128x128
  race_cpu.py zf_unet_224.h5 --size 224x224 --layers

It needs Linux, the `bench` extra, and `pip install --no-deps pnnx` for ncnn's converter. unetcl is timed from
8-bit pixels; the peers get their input ready-made. A peer that cannot run a model, or disagrees, is left out
and named. The exit status is 1 if unetcl's result is wrong.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cpu_layers
import cpu_peers as peers
import cpu_startup
import cv2
import numpy as np

import unetcl
from unetcl.backends.engine import TOLERANCE
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.formats.open import open_model
from unetcl.graph import Shape
from unetcl.graph.shape import Array

_TURN = 0.4  # seconds that an engine runs before the next one's turn
_REST = 0.3  # lets the last engine's threads stop spinning


def picture(shape: Shape) -> Array:
    """Smooth blobs with noise, channels last. The kernels skip zeros, so the time depends on the image."""
    noise = np.random.default_rng(0).random((math.prod(shape.size[:-1]), shape.width, shape.channels), "f4")
    smooth = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 8), None, 0, 230, cv2.NORM_MINMAX)
    return (smooth.reshape(noise.shape) + 25 * noise).astype("u1").reshape(1, *shape.size, shape.channels)


def error(found: Array, expected: Array) -> float:
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def take_turns(engines: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each engine's median seconds."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, run in engines.items():
            time.sleep(_REST)
            stop = time.perf_counter() + _TURN
            while (start := time.perf_counter()) < stop:
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def open_peers(model: Path, x: Array, threads: int) -> tuple[dict[str, Callable[[], Any]], Array, float]:
    """The peers that can run the model, ONNX Runtime's result, and the error that unetcl is allowed."""
    engines: dict[str, Callable[[], Any]] = {"ONNX Runtime": partial(peers.onnx_runtime(model, threads), x)}
    expected, allowed = engines["ONNX Runtime"](), TOLERANCE["fp32"]
    makers = {"OpenVINO": peers.openvino} | ({"ncnn": partial(peers.ncnn, x=x)} if x.ndim == 4 else {})
    for name, make in makers.items():
        try:
            if not (theirs := error((peer := make(model, threads))(x), expected)) < 1e-2:
                raise ValueError("it disagrees")
        except Exception as reason:
            print(f"{name} is left out: {reason}")
            continue
        engines[name] = partial(peer, x)
        if name == "OpenVINO":
            allowed = max(allowed, 3 * theirs)  # some networks magnify rounding, in any engine
    return engines, expected, allowed


def race(path: Path, args: argparse.Namespace, folder: Path) -> tuple[float, bool]:
    """The lead over the fastest peer, and whether the result is right."""
    source, device = open_model(path), select_device(args.device)
    if not (size := args.size or source.trained_size):
        raise SystemExit(f"{path} has no size of its own: give --size.")
    shape, exported = Shape(1, source.graph.input_channels, *size), folder / "model.onnx"
    if path.suffix == ".onnx":
        peers.resized_onnx(path, shape, exported)
    else:
        peers.write_onnx(source.graph, shape, exported)
    pixels = picture(shape)
    x = np.ascontiguousarray(np.moveaxis(pixels, -1, 1) / np.float32(255))
    engines, expected, allowed = open_peers(exported, x, args.threads)
    model = unetcl.load(
        exported, device=args.device, threads=args.threads, preprocess="unit", activation="none"
    )
    wrong = error(np.moveaxis(model.predict(pixels), -1, 1), expected)

    times = take_turns({"unetcl": partial(model.predict, pixels), **engines}, args.rounds)
    lead, peak = (
        min(times[name] for name in engines) / times["unetcl"],
        cpu_layers.fma_peak(device, args.threads),
    )
    engine = OpenCLEngine(source.graph, device, threads=args.threads)
    share = sum(cpu_layers.needed_flops(engine, shape).values()) / times["unetcl"] / peak
    print(
        f"{path.stem:19} lead {lead:.2f}, {share:.0%} of {peak / 1e9:.0f} GFLOP/s, error {wrong:.0e} of "
        f"{allowed:.0e} allowed; ms: {', '.join(f'{name} {1e3 * each:.1f}' for name, each in times.items())}",
        flush=True,
    )
    if args.layers:
        cpu_layers.print_layers(engine, pixels, peak)
    if args.command:
        cpu_startup.print_commands(exported, pixels[0], folder, args.threads, args.rounds)
    return lead, wrong <= allowed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="ONNX or Keras files")
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), help="HxW or DxHxW")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu", help="the OpenCL device, where there are several")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine")
    parser.add_argument("--layers", action="store_true", help="also time each layer")
    parser.add_argument("--command", action="store_true", help="also time `unetcl infer`, with a 2-D model")
    args, results = parser.parse_args(), []
    for path in args.models:
        with tempfile.TemporaryDirectory() as folder:
            results.append(race(path, args, Path(folder)))
    leads, right = zip(*results, strict=True)
    print(f"mean lead {statistics.geometric_mean(leads):.2f}, least {min(leads):.2f}")
    raise SystemExit(int(not all(right)))


if __name__ == "__main__":
    main()
