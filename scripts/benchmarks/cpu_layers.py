"""The per-layer part of cpu.py: each layer's time, and its share of the measured FMA peak."""

import math
from itertools import groupby
from pathlib import Path

import numpy as np
import pyopencl as cl

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.families.cpu.winograd import choose_method, tiles_by_point
from unetcl.backends.opencl.runtime.devices import Device, select_device
from unetcl.graph import Graph, Shape, Window
from unetcl.graph.blocks import ConvBlock
from unetcl.images.sample import draw_sample

_SUMS, _STEPS = 12, 1 << 21
_CONVOLUTIONS = "winograd", "scatter", "direct"


def fma_peak(device: Device, rounds: int) -> float:
    """FLOP/s on all cores, from a loop of multiply-adds that touches no memory: the median of its runs."""
    context, (units, lanes) = cl.Context([device.handle]), device.hardware[4:6]
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    source = Path(__file__).with_name("cpu_peak.cl").read_text()
    program = cl.Program(context, source).build(f"-w -Dvec=float{lanes} -DSUMS={_SUMS} -DSTEPS={_STEPS}")
    kernel, out = cl.Kernel(program, "peak"), cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4 * lanes * units)
    events = [kernel(queue, (units,), (1,), np.float32(0.5), out) for _ in range(rounds)]
    queue.finish()
    seconds = 1e-9 * np.median([event.profile.end - event.profile.start for event in events])
    return 2 * units * lanes * _SUMS * _STEPS / seconds


def needed_flops(block: ConvBlock, kernel: str) -> float:
    """The products that the direct kernel or else Winograd needs, without transforms. Skipped zeros count."""
    if kernel == "direct":
        return 2 * math.prod(block.shape) * block.conv.weights[0].size
    size = choose_method(block, Window.whole(block.shape)).size
    rows, columns = (tiles_by_point(length, size) for length in block.shape[2:])
    products = (
        s.shape.channels * sum(rows[s.upsampled :]) * sum(columns[s.upsampled :]) for s in block.sources
    )
    return 2 * block.shape.channels * sum(products)


def print_layers(graph: Graph, selector: str, rounds: int) -> None:
    device = select_device(selector)
    engine, peak = OpenCLEngine(graph, device), fma_peak(device, rounds)
    steps = engine.planner.steps(graph.shapes(Shape(1, 3, 224, 224)))
    blocks = {step.name: step for step, _ in steps if isinstance(step, ConvBlock)}
    timings = engine.profile(
        draw_sample(0)[0][None], RunSpec((1 / 256,), (-0.5,)), merged=True, rounds=rounds
    )
    print(
        f"{device.description}: FMA peak {peak / 1e9:.0f} GFLOP/s on {device.hardware.compute_units} threads"
    )
    total = 0.0
    for (layer, convolves), group in groupby(
        timings, lambda timing: (timing.layer, timing.kernel in _CONVOLUTIONS)
    ):
        _, _, kernels, times = zip(*group, strict=True)
        kernel, seconds = "+".join(kernels), sum(times)
        line = f"{layer:24} {kernel:16} {1e3 * seconds:6.2f} ms"
        if convolves:
            block = blocks[layer]
            total += (flops := needed_flops(block, kernel))
            line += f" {flops / seconds / peak:4.0%}  {block.input_shape} → {block.shape.channels}"
        print(line)
    seconds = sum(timing.seconds for timing in timings)
    print(f"{'all':41} {1e3 * seconds:6.2f} ms {total / seconds / peak:4.0%}  {total / 1e9:.2f} GFLOP")
