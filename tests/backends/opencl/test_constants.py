"""Packed weights are shared by key between an engine's plans, so a key must say all that they depend on."""

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning.family import choose_families
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.validate.measure import measure

RELU = ops.Activation("relu")
HOPPER = Hardware("gpu", compute_units=132, max_allocation=1 << 34, nvidia_capability=(9, 0))


def wide_join():
    """On a CPU, which of the two sources is multiplied last depends on the image's size."""
    net = RandomGraph(3)
    skip = net.add(RELU, net.conv(net.input, 512))
    low = net.add(RELU, net.conv(net.input, 512, stride=(2, 2)))
    joined = net.add(ops.Concat(), skip, net.add(ops.Resize("nearest"), low))
    net.batch_norm(net.add(RELU, net.conv(joined, 16)))
    return net.graph()


@pytest.mark.parametrize("make", [wide_join, lambda: random_unet(24, 1)], ids=["wide join", "unet"])
@pytest.mark.parametrize(
    ("hardware", "precision"),
    [(Hardware("cpu"), "fp32"), (Hardware("gpu"), "fp32"), (HOPPER, "fp16"), (HOPPER, "fp32")],
    ids=["cpu", "portable", "wgmma fp16", "wgmma fp32"],
)
def test_one_key_stands_for_the_same_bytes_at_every_size(make, hardware, precision):
    planner, seen = Planner(make(), hardware, precision, choose_families(hardware, precision)), {}
    for shape in (1, 2, 2), (1, 6, 6), (3, 6, 8), (1, 16, 16), (2, 30, 14), (1, 200, 120):
        for launch in planner.tuned((*shape, 3), np.uint8, RunSpec()).launches:
            for constant in (arg for arg in launch.args if isinstance(arg, Constant)):
                values = constant.make().tobytes()
                assert seen.setdefault(constant.key, values) == values, (constant.key, shape)
    assert seen


@pytest.mark.parametrize("sides", [(6, 16), (16, 6)])
def test_a_result_does_not_depend_on_the_size_before_it(device, sides):
    engine = OpenCLEngine(wide_join(), select_device(device))
    for side in sides:
        pixels = np.random.default_rng(side).standard_normal((1, side, side, 3), np.float32)
        assert measure(
            engine.run(pixels, RunSpec()), NumpyEngine(engine.graph).run(pixels, RunSpec())
        ).passes(1e-4)
