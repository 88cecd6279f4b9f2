#!/usr/bin/env python
"""How near the plain kernels come to the memory's bandwidth: each op beside the driver's own buffer copy.

    python scripts/benchmarks/plain.py [--device gpu] [--precision fp16] [--side 512] [--batch 8]

An op's bytes are those that it must read and write; a norm reads its input twice.
"""

import argparse
import math
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.runtime.devices import Device, select_device
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph

CHANNELS = 32
TRANSFERS = "upload", "import_pixels", "export_result", "download"
Build = Callable[[RandomGraph, str], str]


def alone(op: ops.Op) -> Build:
    return lambda net, x: net.add(op, x)


def norm(net: RandomGraph, x: str) -> str:
    return net.relu(net.add(ops.GroupNorm(*net.normal(2, CHANNELS), CHANNELS), x))


# The spatial axes, how to build it, and its bytes in units of the input.
CASES: dict[str, tuple[int, Build, float]] = {
    "instance norm + ReLU": (2, norm, 3),
    "norm + ReLU + residual": (2, lambda net, x: net.add(ops.Binary("add"), norm(net, x), x), 3),
    "swish": (2, alone(ops.Activation("swish")), 2),
    "GELU": (2, alone(ops.Activation("gelu")), 2),
    "global pool": (2, alone(ops.GlobalPool("average")), 1),
    "max pool 2×2": (2, alone(ops.Pool("max", (2, 2), (2, 2))), 1.25),
    "max pool 3×3": (2, alone(ops.Pool("max", (3, 3), (2, 2), (1, 1, 1, 1))), 1.25),
    "bilinear 2×": (2, alone(ops.Resize("linear", rule="half_pixel")), 5),
    "cubic 2×": (2, alone(ops.CubicResize(rule="half_pixel")), 5),
    "reflect pad": (2, alone(ops.Pad((1, 1, 1, 1), "reflect")), 2),
    "concat": (2, lambda net, x: net.add(ops.Concat(), x, x), 4),
    "channel shuffle": (2, alone(ops.Channels((*range(0, CHANNELS, 2), *range(1, CHANNELS, 2)))), 2),
    "pixel shuffle": (2, alone(ops.PixelShuffle((2, 1))), 2),
    "layer norm": (2, lambda net, x: net.add(ops.ChannelNorm(*net.normal(2, CHANNELS)), x), 2),
    "softmax + global pool": (2, lambda net, x: net.add(ops.GlobalPool("max"), net.add(ops.Softmax(), x)), 3),
    "3-D norm + ReLU": (3, norm, 3),
    "max pool 2×2×2": (3, alone(ops.Pool("max", (2, 2, 2), (2, 2, 2))), 1.125),
    "trilinear 2×": (3, alone(ops.Resize("linear", (2, 2, 2), "half_pixel")), 9),
}


def copy_rate(device: Device, nbytes: int) -> float:
    """Bytes read and written in a second."""
    context = cl.Context([device.handle])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    source, target = (cl.Buffer(context, cl.mem_flags.READ_WRITE, nbytes) for _ in range(2))
    cl.enqueue_copy(queue, source, np.ones(nbytes, np.uint8))
    events = [cl.enqueue_copy(queue, target, source) for _ in range(5)]
    queue.finish()
    return 2e9 * nbytes / min(event.profile.end - event.profile.start for event in events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--precision", default="fp16", choices=["fp16", "fp32"])
    parser.add_argument("--lanes", type=int, default=8)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--only", default="", help="part of an op's name")
    args = parser.parse_args()
    device, layout = select_device(args.device), Layout(args.lanes, args.precision == "fp16")
    nbytes = layout.nbytes(Shape(args.batch, CHANNELS, args.side, args.side))
    peak = copy_rate(device, nbytes)
    print(f"{device.description}: {nbytes >> 20} MiB are copied at {peak / 1e9:.0f} GB/s")
    for name, (rank, build, traffic) in CASES.items():
        if args.only not in name:
            continue
        net = RandomGraph(CHANNELS, rank=rank)
        build(net, net.input)
        engine = OpenCLEngine(net.graph(), device, args.precision, families=[])
        engine.planner.layout = layout
        size = (args.side,) * 2 if rank == 2 else (16, args.side // 4, args.side // 4)
        pixels = np.resize(np.arange(251, dtype=np.uint8), (args.batch, *size, CHANNELS))
        timings = engine.profile(pixels, RunSpec((1 / 64,), (-2,), threshold=0.5), merged=True, rounds=3)
        seconds = math.fsum(each.seconds for each in timings if each.kernel not in TRANSFERS)
        rate = traffic * nbytes / seconds
        print(f"{name:24}{seconds * 1e6:9.0f} µs{rate / 1e9:7.0f} GB/s{rate / peak:6.0%}")


if __name__ == "__main__":
    main()
