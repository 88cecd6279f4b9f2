"""The tensor-core kernel itself, on NVIDIA GPUs. The self-test's cases cover its epilogues."""

import numpy as np
import pytest

from unetcl.backends.engine import TOLERANCE, Job
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.devices import select_device
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.graph import Graph, Shape
from unetcl.graph.builder import random_unet
from unetcl.validate.measure import measure


@pytest.fixture(params=["wgmma fp16", "wgmma fp32", "mma fp16"])
def engine_for(request, device):
    name, precision = request.param.split()

    def make(graph, **options):
        engine = OpenCLEngine(graph, select_device(device), precision, families=[name], **options)
        if not engine.planner.families:
            pytest.skip(f"this device cannot run {name}")
        return engine

    return make


def logits(*sizes):
    graph = random_unet(*sizes)
    return Graph(graph.nodes[:-1], (graph.nodes[-2].name,))


def test_every_tiling_of_every_layer_matches_numpy(engine_for):
    engine = engine_for(logits(32, 2, 3, 2), guarded=True)
    x = np.random.default_rng(0).standard_normal((2, 3, 40, 56), np.float32)
    tensors = dict(NumpyEngine(engine.graph).layers(x))
    for block, family in engine.planner.steps(engine.graph.shapes(Shape(*x.shape))):
        for variant in family.variants(block):
            family.setting = lambda block, variant=variant: variant
            found = engine.apply_block(block, family, tensors)
            for name in block.outputs:
                error = measure(found[name], tensors[name]).error
                assert error < {"fp32": 1e-5, "fp16": 2e-3}[engine.precision], (name, variant)


@pytest.mark.parametrize(
    ("shape", "pads"),
    [
        ((2, 37, 53, 3), (0, 0, 3, 3)),
        ((1, 5, 7, 1), (3, 9, 4, 300)),
        ((3, 21, 601, 4), (2, 1, 1, 2)),
        ((1, 300, 700, 3), (0, 0, 0, 0)),
    ],
)
@pytest.mark.parametrize("guarded", [True, False], ids=["from the device", "streamed"])
def test_pixels_imported_in_the_launch_match_numpy_and_repeat(engine_for, shape, pads, guarded):
    engine = engine_for(logits(16, 2, shape[3]), guarded=guarded)
    pixels = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    job = Job((1 / 256,) * shape[3], (-0.5,) * shape[3], pads)
    first = engine.run(pixels, job)
    assert measure(first, NumpyEngine(engine.graph).run(pixels, job)).passes(TOLERANCE[engine.precision])
    for _ in range(3):  # with another image in between, so that a stale read would show
        assert not np.array_equal(engine.run(255 - pixels, job), first)
        np.testing.assert_array_equal(engine.run(pixels, job), first)


@pytest.mark.parametrize("groups", [1, 2000])
def test_it_needs_no_number_of_work_groups_to_run_at_once(engine_for, groups):
    engine = engine_for(logits(32, 3))
    engine.planner.families[0].hardware = engine.device.hardware._replace(compute_units=groups)
    pixels, job = (
        np.random.default_rng(2).integers(0, 256, (2, 96, 160, 3), np.uint8),
        Job((1 / 256,) * 3, (-0.5,) * 3),
    )
    expected = NumpyEngine(engine.graph).run(pixels, job)
    for _ in range(3):
        assert measure(engine.run(pixels, job), expected).passes(TOLERANCE[engine.precision])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_split_fp32_keeps_the_range_of_fp32(engine_for, scale):
    graph = logits(32, 1)
    conv = graph.nodes[1]
    conv.op.bias[:] = 0
    engine = engine_for(Graph(graph.nodes[:2], (conv.name,)))
    if engine.precision != "fp32":
        pytest.skip("fp16 has a range of its own")
    pixels = np.random.default_rng(3).standard_normal((1, 9, 13, 3), np.float32) * np.float32(scale)
    found, expected = (
        each.run(pixels, Job()) / np.float32(scale) for each in (engine, NumpyEngine(engine.graph))
    )
    assert measure(found, expected).passes(1e-5)
