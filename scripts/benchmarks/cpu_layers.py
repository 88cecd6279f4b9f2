"""A network's arithmetic beside the processor's peak, as a whole and layer by layer."""

import math
from itertools import groupby
from pathlib import Path

import numpy as np
import pyopencl as cl

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.families.cpu import winograd
from unetcl.backends.opencl.families.cpu.frames import Phases, phases_of
from unetcl.backends.opencl.families.cpu.taps import depth_of
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.graph import Shape, Window
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.cost import flops
from unetcl.graph.shape import Array

_SUMS, _STEPS = 12, 1 << 21


def fma_peak(device: Device, units: int, rounds: int = 9) -> float:
    """FLOP/s on so many threads, in a loop of multiply-adds that touches no memory: the best of its runs."""
    context, lanes = cl.Context([device.handle]), device.hardware.vector_width
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    source = Path(__file__).with_name("cpu_peak.cl").read_text()
    program = cl.Program(context, source).build(f"-w -Dvec=float{lanes} -DSUMS={_SUMS} -DSTEPS={_STEPS}")
    kernel, out = cl.Kernel(program, "peak"), cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4 * lanes * units)
    events = [kernel(queue, (units,), (1,), np.float32(0.5), out) for _ in range(rounds)]
    queue.finish()
    seconds = 1e-9 * min(event.profile.end - event.profile.start for event in events)
    return 2 * units * lanes * _SUMS * _STEPS / seconds


def _winograd_flops(block: ConvBlock) -> int:
    phases = phases_of(block)
    grid = Window.whole(block.input_shape if phases == Phases.OF_OUTPUT else block.shape)
    size, products = winograd.choose_method(block, grid).size, 0
    for source in block.sources:
        points = []
        for length, taps in zip(grid.size, block.kernel, strict=True):
            tiles = winograd.tiles_by_point(length, size)
            # Between them, two phases skip a point for each tap that they lack of six.
            points.append(
                2 * sum(tiles) - (6 - taps) * tiles[0] if phases else sum(tiles[source.upsampled :])
            )
        products += source.shape.channels * math.prod(points)
    return 2 * products * depth_of(block).taps * block.shape.batch * block.shape.channels


def needed_flops(engine: OpenCLEngine, shape: Shape) -> dict[str, int]:
    """Each convolution's products by its method, without Winograd's transforms. Skipped zeros count."""
    graph = engine.planner.simplified
    shapes = graph.shapes(shape)
    blocks = [step for step, _ in engine.planner.steps(shapes) if isinstance(step, ConvBlock)]
    return {
        block.name: _winograd_flops(block)
        if winograd.accepts(block, engine.planner.hardware)
        else flops(graph[block.name], shapes)
        for block in blocks
    }


def print_layers(engine: OpenCLEngine, pixels: Array, peak: float) -> None:
    spec = RunSpec((1 / 255,), (0,))
    needed = needed_flops(engine, spec.input_shape(pixels.shape))
    for layer, group in groupby(engine.profile(pixels, spec), lambda timing: timing.layer):
        _, _, kernels, times = zip(*group, strict=True)
        share = f"{needed[layer] / sum(times) / peak:4.0%}" if layer in needed else ""
        print(f"  {1e3 * sum(times):7.2f} ms {share:4} {'+'.join(kernels):28} {layer}")
