"""The plain kernels beyond a processor's self-test: in a GPU's work-groups, and on whole volumes."""

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.errors import InputError
from unetcl.graph import Window, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.validate.op_cases import op_cases

GPU = Hardware("gpu", compute_units=4)


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("group", ["volume", "global_pool", "channel_norm", "concat", "shuffle"])
def test_ops_in_the_work_groups_and_half_storage_of_a_gpu(device, group):
    for case in op_cases():
        if case.group == group:
            graph, x = case.graph()[0], np.moveaxis(case.pixels(case.shape), -1, 1)
            engine = OpenCLEngine(graph, select_device(device), families=[], guarded=True)
            engine.planner = Planner(graph, GPU, "fp16", [])
            expected = dict(NumpyEngine(graph).layers(x))
            for name, found in engine.layers(x):
                assert_close(found, expected[name], 5e-3)


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize(
    "job",
    [
        RunSpec(pads=(0, 0, 1, 0, 1, 0), window=Window(0, 1, 2, 4, 5, 7)),
        RunSpec((0.5, 2), (1, 0), (3, 1, 0, 1, 0, 1), Window(3, 1, 0, 7, 6, 7)),
    ],
    ids=["every slice", "mirrored and cropped in depth"],
)
def test_a_volume_runs_from_pixels_to_result(device, job, threshold):
    graph, job = random_unet(4, 1, inputs=2, rank=3), job._replace(threshold=threshold)
    pixels = np.random.default_rng(0).standard_normal((2, 4, 5, 7, 2), np.float32)
    found = OpenCLEngine(graph, select_device(device), families=[], guarded=True).run(pixels, job)
    expected = NumpyEngine(graph).run(pixels, job)
    assert found.dtype == expected.dtype
    assert_close(found.astype(float), expected)


@pytest.mark.parametrize("hardware", [GPU, Hardware("cpu")], ids=["as a GPU", "as a processor"])
def test_a_norms_variance_does_not_cancel_beside_a_large_mean_or_an_outlier(device, hardware):
    net = RandomGraph(3)
    name = net.add(ops.GroupNorm(np.ones(3, np.float32), np.zeros(3, np.float32), 3), net.input)
    x = net.normal(2, 3, 90, 101) + np.float32(300)
    x[1, :, 0, 0] = 0
    engine = OpenCLEngine(net.graph(), select_device(device), families=[], guarded=True)
    engine.planner = Planner(net.graph(), hardware, "fp32", [])
    exact = x.astype(np.float64)
    assert_close(
        dict(engine.layers(x))[name],
        (exact - exact.mean((2, 3), keepdims=True)) / exact.std((2, 3), keepdims=True),
        2e-5,
    )


def test_a_mask_takes_no_softmax_but_still_shows_an_overflow(device):
    net = RandomGraph(11)
    net.add(ops.Softmax(), net.input)
    engine, job = OpenCLEngine(net.graph(), select_device(device), families=[]), RunSpec(threshold=0.5)
    pixels = net.normal(2, 3, 5, 11)
    launches = engine.planner.tuned(pixels.shape, pixels.dtype, job).launches
    assert [launch.kernel for launch in launches] == ["import_pixels", "export_result"]
    np.testing.assert_array_equal(engine.run(pixels, job), pixels.argmax(-1))
    pixels[1, 2, 3, 9] = -np.inf
    with pytest.raises(InputError, match="overflowed"):
        engine.run(pixels, job)


def test_a_convolution_that_moves_before_its_upsample_keeps_its_layers_name(device):
    net = RandomGraph(5, rank=3)
    coarse = net.add(ops.Pool("max", (1, 2, 2), (1, 2, 2)), net.input)
    gate = net.conv(net.add(ops.Resize("linear", rule="half_pixel"), coarse, net.input), 1, (1, 1, 1))
    net.add(ops.Binary("multiply"), net.input, net.add(ops.Activation("sigmoid"), gate))
    x = net.normal(2, 5, 3, 5, 7)
    expected = dict(NumpyEngine(net.graph()).layers(x))
    found = dict(OpenCLEngine(net.graph(), select_device(device), families=[]).tuned_tensors(x))
    assert list(found) == [coarse, gate, net.nodes[-1].name]
    for name, value in found.items():
        assert_close(value, expected[name])
