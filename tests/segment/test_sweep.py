import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unetcl
from tests.batch import zoo
from unetcl.backends.canvas import HostCanvas, Room
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.errors import DeviceMemoryError
from unetcl.graph import Graph, Node, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.model import Model
from unetcl.segment.network import Network

MONAI = Path(__file__).parents[1] / "data" / "monai"
EXPECTED = np.load(MONAI / "expected.npz")


def plain():
    return random_unet(width=1, depth=1, inputs=1, outputs=2, rank=3)


def valid_and_anisotropic():
    net = RandomGraph(1, rank=3)
    x = net.relu(net.conv(net.input, 2, (3, 1, 3), padding=(0,) * 6))
    x = net.conv(net.add(ops.Pool("max", (1, 2, 3), (1, 2, 3)), x), 2, (1, 3, 1))
    net.conv_transpose(x, 1, (1, 2, 3), stride=(1, 2, 3))
    return net.graph()


def coarse_output():
    net = RandomGraph(1, rank=3)
    net.conv(net.conv(net.input, 2, stride=(2, 1, 2)), 3)
    return net.graph()


def aligned_corners():
    net = RandomGraph(1, rank=3)
    x = net.conv(net.add(ops.Pool("average", (2, 2, 2), (2, 2, 2)), net.input), 2)
    net.conv(net.add(ops.Resize("linear", (2.0, 2.0, 2.0), "align_corners"), x), 1)
    return net.graph()


def identity(rank=3):
    return Graph((Node("x", ops.Input.of(1, rank)), Node("y", ops.Identity(), ("x",))), ("y",))


def model_of(graph, device="numpy", max_memory=None, **recipe):
    source = zoo.source_of(graph)
    return Model(
        replace(source, recipe=source.recipe.overridden(**recipe)), device=device, max_memory=max_memory
    )


def with_room(nbytes):
    return mock.patch.object(HostCanvas, "room", lambda *_: Room(nbytes, np.inf))


sizes = st.tuples(*[st.integers(1, 22)] * 3)


@pytest.mark.parametrize("make", [plain, valid_and_anisotropic, coarse_output, aligned_corners])
@settings(max_examples=8)
@given(size=sizes, tile=st.integers(7, 14), flips=st.sampled_from([(), (0,), (1, 2)]))
def test_tiles_equal_the_whole_volume(make, size, tile, flips):
    model, volume = model_of(make(), activation="none", tta=True, flip_axes=flips), zoo.noise(*size)
    whole = model.predict(volume)
    np.testing.assert_allclose(model.predict(volume, tile=tile), whole, atol=1e-5 * np.abs(whole).max())
    assert model.segment(volume, tile=tile).shape == size


@pytest.mark.parametrize("make", [valid_and_anisotropic, aligned_corners])
def test_tiles_on_a_device_equal_the_whole_volume(make, device):
    volume = zoo.noise(14, 9, 20)
    tiled = model_of(make(), device, tta=True, flip_axes=(0,)).predict(volume, tile=8)
    np.testing.assert_allclose(tiled, model_of(make(), tta=True, flip_axes=(0,)).predict(volume), atol=1e-4)


def test_flips_are_the_mean_over_the_flipped_volumes():
    model, volume = model_of(plain()), zoo.noise(5, 6, 7)
    sets = [(), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]
    mean = np.mean([np.flip(model.predict(np.flip(volume, axes)), axes) for axes in sets], 0)
    np.testing.assert_allclose(model.predict(volume, tta=True), mean, atol=1e-6)


def test_a_batch_of_volumes_gives_each_its_own_result():
    model, volumes = model_of(plain()), zoo.noise(2, 4, 6, 8, 1)
    for batch in volumes, volumes / 255:
        np.testing.assert_allclose(model.predict(batch), [model.predict(one) for one in volumes], atol=1e-5)
        np.testing.assert_array_equal(model.segment(batch), model.predict(batch).argmax(-1))


@pytest.mark.parametrize(
    ("name", "patch", "overlap"),
    [("image", (16, 24), 0.25), ("volume", None, None), ("dense", (12, 8, 4), 0.7)],
)
def test_patches_are_monais_gaussian_sliding_window(name, patch, overlap, device, caplog):
    pixels, reference = EXPECTED[name], EXPECTED[f"{name}_probabilities"]
    model = unetcl.load(MONAI / f"unet_{pixels.ndim}d.onnx", device=device, patch=patch, overlap=overlap)
    np.testing.assert_allclose(model.predict(pixels), reference, atol=1e-4)
    assert (model.segment(pixels) == reference.argmax(-1)).mean() > 0.999
    assert ("--patch" in caplog.text) == (patch is None)


def test_a_global_2d_network_beyond_its_size_gets_a_notice_that_names_patch(caplog):
    model = unetcl.load(MONAI / "unet_2d.onnx", device="numpy")
    model.segment(zoo.noise(16, 16))
    assert not caplog.text
    model.segment(zoo.noise(32, 32))
    assert "--patch 16x16" in caplog.text


@settings(max_examples=12)
@given(
    size=sizes, spacing=st.tuples(*[st.sampled_from([0.6, 1, 1.7])] * 3), overlap=st.sampled_from([0, 0.5])
)
def test_columns_change_nothing_but_the_memory(size, spacing, overlap):
    def result():
        model = model_of(identity(), patch=(6, 5, 8), overlap=overlap, spacing=(1.0,))
        return model.predict(zoo.noise(*size), spacing=spacing)

    whole = result()
    with with_room(1500):
        np.testing.assert_allclose(result(), whole, atol=1e-6)


def shrinking():
    net = RandomGraph(1, rank=3)
    net.conv(net.input, 2, (3, 1, 5), padding=(0,) * 6)
    return net.graph()


def coarse_and_fine():
    net = RandomGraph(1, rank=3)
    net.conv_transpose(net.conv(net.input, 2, (2, 1, 1), stride=(2, 1, 1)), 2, (1, 1, 2), stride=(1, 1, 2))
    return net.graph()


@pytest.mark.parametrize("make", [shrinking, coarse_and_fine])
@pytest.mark.parametrize("windows", [{"patch": (6, 5, 8)}, {"halo": (1, 1, 1)}], ids=["patches", "halo"])
def test_windows_line_up_where_the_output_is_not_the_inputs_size(make, windows):
    """Each of these windows has all that its outputs depend on."""
    volume, options = zoo.noise(14, 9, 13), {"tta": True, "flip_axes": (0, 2), "activation": "none"}
    with mock.patch.object(Network, "patch", (6, 5, 8)):
        found = model_of(make(), **windows, **options).predict(volume)
    np.testing.assert_allclose(found, model_of(make(), **options).predict(volume), atol=1e-5)


def test_resizing_is_opencvs_with_a_sweep_too():
    source, image = zoo.source_of(identity(2), trained_size=(7, 20)), zoo.noise(17, 9)
    swept = Model(replace(source, recipe=replace(source.recipe, axes="zyx")), device="numpy")
    expected = Model(source, device="numpy").segment(image, resize=True, threshold=0.62)
    np.testing.assert_array_equal(swept.segment(image, resize=True, threshold=0.62), expected)


def test_the_logits_of_a_whole_volume_are_never_held():
    net = RandomGraph(1, rank=3)
    net.conv(net.input, 40, (1, 1, 1))
    model, volume = model_of(net.graph(), patch=(4, 24, 24)), zoo.noise(160, 24, 24)
    tracemalloc.start()
    model.segment(volume)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 40 * volume.size / 3


def test_a_device_that_runs_out_of_memory_gets_narrower_columns(caplog):
    start, volume = HostCanvas.start, zoo.noise(8, 24, 24)

    def refusing(self, size, *rest):
        if np.prod(size) > 1500:
            raise DeviceMemoryError("full")
        start(self, size, *rest)

    with mock.patch.object(HostCanvas, "start", refusing):
        found = model_of(identity(), patch=(8,), activation="none").predict(volume)
    np.testing.assert_allclose(found[..., 0], volume / 255, atol=1e-6)
    assert "ran out of memory" in caplog.text


def test_a_patch_that_the_memory_limit_cannot_hold_is_refused():
    with pytest.raises(unetcl.InputError, match="memory limit"):
        model_of(plain(), max_memory="2G", patch=(1024,)).segment(zoo.noise(8, 8, 8))


def test_a_patch_that_the_network_cannot_take_is_refused_with_one_that_it_can():
    with pytest.raises(unetcl.InputError, match="Try --patch 10x8x8"):
        model_of(plain(), patch=(9, 8, 8)).segment(zoo.noise(8, 8, 8))


def test_nan_is_left_out_of_a_volumes_statistics():
    volume = zoo.noise(4, 5, 6).astype(np.float32)
    volume[0] = volume[2, 1] = np.nan
    found = model_of(identity(), method="zscore", activation="none").predict(volume)[..., 0]
    np.testing.assert_allclose(
        found, np.nan_to_num((volume - np.nanmean(volume)) / np.nanstd(volume)), atol=1e-5
    )


def test_progress_hears_of_every_window():
    shares = []
    model_of(identity(), patch=(4,), overlap=0).segment(zoo.noise(8, 4, 8), progress=shares.append)
    assert shares == [0.25, 0.5, 0.75, 1]


def test_a_gpu_is_prepared_once_for_the_shape_that_then_runs(device, monkeypatch):
    shapes, bound, canvas = [], OpenCLEngine.bound, OpenCLEngine.canvas

    def on_a_gpu(engine):
        (made := canvas(engine)).on_host = False
        return made

    monkeypatch.setattr(OpenCLEngine, "canvas", on_a_gpu)
    monkeypatch.setattr(OpenCLEngine, "bound", lambda *given: shapes.append(given[1]) or bound(*given))
    model, volume = model_of(identity(), device, patch=(4,), activation="none"), zoo.noise(4, 4, 6)
    for _ in range(2):
        np.testing.assert_allclose(model.predict(volume)[..., 0], volume / 255, atol=1e-6)
    assert shapes == [(1, 4, 4, 4, 1)] * 5


def test_a_sigmoid_comes_after_the_blend(device):
    volume = zoo.noise(5, 6, 7)
    found = model_of(identity(), device, patch=(4,), mean=(0.5,), std=(0.05,)).predict(volume)
    np.testing.assert_allclose(found[..., 0], 1 / (1 + np.exp(10 - volume / 12.75)), atol=1e-5)


def test_an_overflow_in_the_sums_is_an_error(device):
    model = model_of(identity(), device, method="none", patch=(4,), half_sums=True, activation="none")
    with pytest.raises(unetcl.InputError, match="overflowed"):
        model.segment(np.full((4, 4, 6), 1e6))


def test_windows_are_not_blamed_on_a_layer_that_is_not_there(caplog):
    source = replace(zoo.source_of(identity(2)), trained_size=(8, 8))
    Model(replace(source, recipe=source.recipe.overridden(overlap=0.25)), device="numpy").predict(
        np.ones((12, 20), np.uint8)
    )
    assert not caplog.messages

    nodes = Node("x", ops.Input.of(1, 2)), Node("y", ops.Resize("nearest", size=(8, 8)), ("x",))
    model_of(Graph(nodes, ("y",))).predict(np.ones((2, 12, 20, 1), np.uint8), spacing=(1, 1, 1))
    assert "takes only 8×8" in caplog.text
    assert "None" not in caplog.text
