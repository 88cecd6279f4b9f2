"""The tensor-core kernels themselves, on NVIDIA GPUs. The self-test's cases cover their epilogues."""

import os

import numpy as np
import pytest

from unetcl.backends.engine import TOLERANCE, RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.backends.opencl.runtime.pinned import MOST_LOANS
from unetcl.backends.opencl.runtime.streaming import DeliveredRun, StreamedRun
from unetcl.errors import InputError
from unetcl.graph import Graph, Shape, Window, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.validate.measure import measure


@pytest.fixture(
    params=["wgmma_3x3 fp16", "wgmma_3x3 fp32", "mma_3x3 fp16", "wgmma fp16", "wgmma fp32", "mma fp16"]
)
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
        for variant in family.variants(block) if isinstance(block, ConvBlock) else ():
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
@pytest.mark.parametrize(
    "refused", [None, DeliveredRun, StreamedRun], ids=["delivered", "streamed", "copied"]
)
def test_pixels_imported_in_the_launch_match_numpy_and_repeat(engine_for, shape, pads, refused, monkeypatch):
    if refused:
        monkeypatch.setattr(refused, "suits", lambda executable: False)
    engine = engine_for(logits(16, 2, shape[3]), guarded=True)
    pixels = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    job = RunSpec((1 / 256,) * shape[3], (-0.5,) * shape[3], pads)
    first = engine.run(pixels, job)
    assert measure(first, NumpyEngine(engine.graph).run(pixels, job)).passes(TOLERANCE[engine.precision])
    for _ in range(3):  # with another image in between, so that a stale read would show
        assert not np.array_equal(engine.run(255 - pixels, job), first)
        np.testing.assert_array_equal(engine.run(pixels, job), first)


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("window", [None, Window(3, 5, 150, 301)])
def test_a_delivered_result_is_the_downloaded_one_and_stays_the_callers(
    engine_for, threshold, window, monkeypatch
):
    graph, job = random_unet(8, 2), RunSpec((1 / 64,) * 3, (-2,) * 3, window=window, threshold=threshold)
    images = np.random.default_rng(4).integers(0, 256, (MOST_LOANS + 1, 7, 164, 700, 3), np.uint8)
    engine = engine_for(graph)
    found = [engine.run(pixels, job) for pixels in images]
    assert [type(run) for run in engine._prepared.values()] == [DeliveredRun]
    monkeypatch.setattr(DeliveredRun, "suits", lambda executable: False)
    engine.replan()
    for pixels, result in zip(images, found, strict=True):
        np.testing.assert_array_equal(result, engine.run(pixels, job), strict=True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_a_delivered_result_of_its_own(engine_for):
    pixels = np.random.default_rng(4).integers(0, 256, (1, 64, 96, 3), np.uint8)
    result = engine_for(random_unet(8, 2)).run(pixels, RunSpec((1 / 64,), (-2,)))
    expected = result.copy()
    if not (child := os.fork()):
        is_whole = np.array_equal(result, expected)
        result[:] = -1
        os._exit(not is_whole)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(result, expected)


def test_a_delivered_result_reports_an_overflow_and_the_next_is_sound(engine_for):
    engine = engine_for(random_unet(8, 2))
    job = RunSpec((1e3 if engine.precision == "fp16" else 1e37,) * 3, (0,) * 3, threshold=0.5)
    pixels = np.zeros((2, 64, 96, 3), np.uint8)
    sound = engine.run(pixels, job)
    spoilt = pixels.copy()
    spoilt[1, 40, 50] = 255
    with pytest.raises(InputError, match="overflowed"):
        engine.run(spoilt, job)
    np.testing.assert_array_equal(engine.run(pixels, job), sound)


@pytest.mark.parametrize("moment", ["_pieces", "_pause"], ids=["while copying", "while waiting"])
def test_a_run_that_is_interrupted_leaves_the_next_sound(engine_for, moment, monkeypatch):
    class Interrupt:
        def __call__(self):
            raise KeyboardInterrupt

        __iter__ = __call__

    engine, job = engine_for(logits(64, 2)), RunSpec((1 / 256,) * 3, (-0.5,) * 3, threshold=0.0)
    pixels = np.random.default_rng(5).integers(0, 256, (1, 512, 512, 3), np.uint8)
    first = engine.run(pixels, job)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*engine._prepared.values(), moment, Interrupt())
        engine.run(255 - pixels, job)
    np.testing.assert_array_equal(engine.run(pixels, job), first)


@pytest.mark.parametrize("groups", [1, 2000])
def test_it_needs_no_number_of_work_groups_to_run_at_once(engine_for, groups):
    engine = engine_for(logits(32, 3))
    engine.planner.families[0].hardware = engine.device.hardware._replace(compute_units=groups)
    pixels, job = (
        np.random.default_rng(2).integers(0, 256, (2, 96, 160, 3), np.uint8),
        RunSpec((1 / 256,) * 3, (-0.5,) * 3),
    )
    expected = NumpyEngine(engine.graph).run(pixels, job)
    for _ in range(3):
        assert measure(engine.run(pixels, job), expected).passes(TOLERANCE[engine.precision])


@pytest.mark.parametrize(("width", "shape"), [(32, (3, 60, 92)), (20, (1, 132, 36)), (72, (2, 44, 68))])
def test_the_tiles_of_large_inputs_match_numpy_and_repeat(engine_for, width, shape):
    engine = engine_for(logits(width, 2), guarded=True)
    engine.planner.families[0].hardware = engine.device.hardware._replace(compute_units=3)
    pixels = np.random.default_rng(6).integers(0, 256, (*shape, 3), np.uint8)
    job = RunSpec((1 / 256,) * 3, (-0.5,) * 3)
    first = engine.run(pixels, job)
    assert measure(first, NumpyEngine(engine.graph).run(pixels, job)).passes(TOLERANCE[engine.precision])
    engine.run(255 - pixels, job)
    np.testing.assert_array_equal(engine.run(pixels, job), first)


@pytest.mark.parametrize(
    ("weight", "pixel", "overflows"), [(-1e3, 1e3, False), (-1e6, 1, True), (-1, 1e6, True)]
)
def test_a_relu_hides_no_overflow_and_invents_none(engine_for, weight, pixel, overflows):
    net = RandomGraph(16)
    conv = net.conv(net.input, 32)
    net.relu(conv)
    graph = net.graph()
    graph[conv].op.weights[:] = -1
    graph[conv].op.weights[5, :, 1, 1] = weight
    engine, pixels = engine_for(graph), np.full((1, 16, 16, 16), pixel, np.float32)
    if overflows and engine.precision == "fp16":
        with pytest.raises(InputError, match="overflowed"):
            engine.run(pixels, RunSpec())
    else:
        assert not engine.run(pixels, RunSpec()).any()


def test_an_overflow_reaches_every_channel(engine_for):
    net = RandomGraph(16)
    conv = net.conv(net.input, 4)
    net.add(ops.Channels((1,)), net.relu(conv))
    graph = net.graph()
    graph[conv].op.weights[:] = -1e-3
    engine, pixels = engine_for(graph), np.zeros((1, 8, 8, 16), np.float32)
    if engine.precision != "fp16":
        pytest.skip("it is no overflow in fp32")
    pixels[0, 4, 4, 3] = 1e5
    with pytest.raises(InputError, match="overflowed"):
        engine.run(pixels, RunSpec())


def test_a_head_on_upsampled_rows_is_delivered_whole(engine_for):
    net = RandomGraph(3)
    wide = net.add(ops.Resize("nearest"), net.relu(net.conv(net.input, 32)))
    net.conv(net.relu(net.conv(wide, 32)), 1, (1, 1))
    engine, job = engine_for(net.graph(), guarded=True), RunSpec((1 / 256,) * 3, (-0.5,) * 3)
    pixels = np.random.default_rng(7).integers(0, 256, (2, 144, 200, 3), np.uint8)
    expected = NumpyEngine(engine.graph).run(pixels, job)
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
        each.run(pixels, RunSpec()) / np.float32(scale) for each in (engine, NumpyEngine(engine.graph))
    )
    assert measure(found, expected).passes(1e-5)
