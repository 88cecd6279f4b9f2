"""Blocks and plans of the portable family, made without a device."""

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.families.portable import PortableFamily
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.graph import Shape
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.builder import RandomGraph
from unetcl.graph.fusion import fuse
from unetcl.validate.block_cases import block

LARGE_GPU = Hardware("gpu", compute_units=132, global_bytes=80 << 30, max_allocation=20 << 30)
SMALL_GPU = Hardware("gpu", compute_units=6, global_bytes=10**9, max_allocation=128 << 20)


def block_of(shape=Shape(1, 3, 8, 12), **options):  # noqa: B008
    """The convolution that `block_cases.block` is about, with all that can fuse into it."""
    net = RandomGraph(shape.channels)
    name = block(net, **options)
    graph = net.graph()
    steps = fuse(graph, graph.shapes(shape), [lambda found: found.name == name])
    return next(step for step in steps if isinstance(step, ConvBlock))


def plan_of(graph, hardware, pixels, precision="fp32", job=RunSpec()):  # noqa: B008
    planner = Planner(graph, hardware, precision, [PortableFamily(hardware, precision)])
    return planner.tuned(pixels, np.uint8, job)
