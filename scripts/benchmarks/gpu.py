#!/usr/bin/env python3
"""Times `model.segment` on an NVIDIA GPU beside PyTorch at its best, in one run.

Both go from a NumPy uint8 array to a new NumPy mask. PyTorch gets folded batch norms, pinned copies and one
CUDA graph for the whole job, and its fastest of: NHWC or NCHW, with or without cuDNN's fused conv-bias-ReLU,
and torch.compile. Its fp32 is strict, with TF32 off. Needs PyTorch with CUDA.
"""

import argparse
import os
import statistics
import time
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from unetcl.backends.engine import RunSpec
from unetcl.formats.open import find_model
from unetcl.formats.source import ReadOptions
from unetcl.graph import Shape
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.cost import flops
from unetcl.graph.fusion import fuse
from unetcl.graph.passes import simplify
from unetcl.images.sample import draw_sample
from unetcl.model import Model

SIZES = {"1x224x224": (1, 224, 224), "16x224x224": (16, 224, 224), "1x864x1184": (1, 864, 1184)}
LAYOUTS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


def torch_network(graph, dtype, layout, fused):
    """uint8 N×H×W×C pixels to a uint8 mask, for a network of the ZF_UNET family."""
    graph = simplify(graph)
    steps = fuse(graph, graph.shapes(Shape(1, 3, 224, 224)), [lambda block: not block.head])
    layers = [
        (
            [(source.name, source.upsampled) for source in block.sources],
            torch.tensor(block.weights()).to("cuda", dtype, memory_format=layout),
            torch.tensor(block.bias()).to("cuda", dtype),
            block.output,
            block.pool,
        )
        for block in steps
        if isinstance(block, ConvBlock)
    ]
    first = graph.input

    def forward(pixels):
        x = pixels.permute(0, 3, 1, 2).to(dtype).contiguous(memory_format=layout)
        tensors = {first: x / 256 - 0.5}
        for sources, weights, bias, output, pool in layers[:-1]:
            parts = [F.interpolate(tensors[n], scale_factor=2) if up else tensors[n] for n, up in sources]
            x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            if fused:
                x = torch.cudnn_convolution_relu(x, weights, bias, (1, 1), (1, 1), (1, 1), 1)
            else:
                x = F.conv2d(x, weights, bias, padding=1).relu_()
            tensors[output] = x
            if pool:
                tensors[pool] = F.max_pool2d(x, 2)
        return (F.conv2d(x, layers[-1][1], layers[-1][2])[:, 0] > 0).to(torch.uint8)

    return forward


def captured(forward, pixels):
    """`segment` as one CUDA graph with its copies, once with each library copying to pinned memory."""
    host = torch.from_numpy(pixels).pin_memory()
    device = host.cuda()
    for _ in range(3):
        mask = forward(device).cpu().pin_memory()
    graph, staged, result = torch.cuda.CUDAGraph(), host.numpy(), mask.numpy()
    with torch.cuda.graph(graph):
        device.copy_(host, non_blocking=True)
        mask.copy_(forward(device), non_blocking=True)
    stream = torch.cuda.current_stream()

    def by(copy):
        def segment(image, keep=(forward, device, mask)):
            copy(image)
            graph.replay()
            stream.synchronize()
            return result.copy()

        return segment

    return {
        "NumPy copy": by(lambda image: np.copyto(staged, image)),
        "threaded copy": by(lambda image: host.copy_(torch.from_numpy(image))),
    }


def peers(graph, precision, pixels, compiled):
    found = {}
    for layout_name, layout in LAYOUTS.items():
        networks = {
            style: torch_network(graph, DTYPES[precision], layout, style == "fused")
            for style in ("plain", "fused")
        }
        if compiled and layout_name == "NHWC":  # the compiler chooses layouts for itself
            torch.compiler.reset()
            networks["torch.compile"] = torch.compile(networks["plain"], dynamic=False)
        for style, forward in networks.items():
            for copy, segment in captured(forward, pixels).items():
                found[f"{layout_name} {style}, {copy}"] = segment
    return found


def median_ms(functions, pixels, turns, seconds):
    """Each function's median wall time. They take turns, so that all meet the same clocks and heat."""
    samples = {name: [] for name in functions}
    for _ in range(turns):
        for name, function in functions.items():
            function(pixels)
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                function(pixels)
                samples[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def peak_tflops(precision):
    """The card's rate on a large matrix product through cuBLAS."""
    a = torch.randn(8192, 8192, device="cuda", dtype=DTYPES[precision])
    times = median_ms({"": lambda _: ((a @ a), torch.cuda.synchronize())}, None, 1, 0.1)
    return 2 * 8192**3 / times[""] / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--weights", help="a ZF_UNET_224 file or folder; default: as for unetcl infer")
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument(
        "--families", nargs="*", default=["mma_3x3", "portable"], help="also time these alone"
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)

    source = find_model(options.weights, ReadOptions())
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    for precision in options.precision:
        print(f"{precision}: cuBLAS reaches {peak_tflops(precision):.0f} TFLOP/s")
        models = {"default": Model(source, device="gpu", precision=precision)}
        for family in options.families:
            with mock.patch.dict(os.environ, UNETCL_FAMILIES=family):
                model = Model(source, device="gpu", precision=precision)
            if model._engine.planner.families:
                models[family] = model
        for size in options.size:
            batch, height, width = SIZES[size]
            pixels = np.stack([draw_sample(seed, height, width)[0] for seed in range(batch)])
            rivals = peers(source.graph, precision, pixels, not options.no_compile)
            trial = median_ms(rivals, pixels, 1, 0.05)
            best = min(trial, key=trial.get)
            eager = min((name for name in trial if "compile" not in name), key=trial.get)
            ours = {name: model.segment for name, model in models.items()}
            times = median_ms({name: rivals[name] for name in (best, eager)} | ours, pixels, 5, 0.06)
            print(
                f"  {size}: PyTorch {times[best]:.3f} ms ({best}); uncompiled {times[eager]:.3f} ms ({eager})"
            )
            shapes = source.graph.shapes(Shape(batch, 3, height, width))
            work = sum(flops(node, shapes) for node in source.graph)
            for name, model in models.items():
                changed = np.mean(model.segment(pixels) != rivals[best](pixels))
                job = RunSpec((1 / 256,) * 3, (-0.5,) * 3, threshold=0.5)
                timings = model._engine.profile(pixels, job, merged=True, rounds=15)
                device = sum(timing.seconds for timing in timings if timing.family != "transfer")
                print(
                    f"    {name:9} {times[name]:7.3f} ms wall, {times[best] / times[name]:5.2f}× "
                    f"({times[eager] / times[name]:.2f}× uncompiled); kernels {1e3 * device:7.3f} ms, "
                    f"{work / device / 1e12:3.0f} TFLOP/s; masks differ in {changed:.1e}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
