from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batch import zoo
from unetcl.backends.numpy import NumpyEngine
from unetcl.graph import Window, ops
from unetcl.graph.builder import random_unet
from unetcl.graph.geometry import Geometry
from unetcl.model import Model
from unetcl.segment.tiling import Tiling, crop

sides = st.integers(1, 75)


@pytest.mark.parametrize("make", zoo.LOCAL)
@settings(max_examples=15)
@given(height=sides, width=sides, tile=st.integers(9, 40), tta=st.booleans())
def test_tiles_equal_the_whole_image(make, height, width, tile, tta):
    model, image = zoo.model_of(make, activation="none"), zoo.noise(height, width)
    whole = model.predict(image, tta=tta)
    tiled = model.predict(image, tile=tile, tta=tta)
    np.testing.assert_allclose(tiled, whole, atol=1e-5 * np.abs(whole).max(), rtol=0)


@pytest.mark.parametrize("make", zoo.LOCAL)
@settings(max_examples=10)
@given(height=st.integers(1, 130), width=st.integers(60, 130), tile=st.integers(20, 50), tta=st.booleans())
def test_tiles_that_are_made_alike_equal_the_whole_image(make, height, width, tile, tta):
    image, source = zoo.noise(height, width), zoo.source_of(make())
    with mock.patch.object(NumpyEngine, "ignores_windows", True):
        model = Model(source, device="numpy", activation="none")
        whole, tiled = (model.predict(image, tile=side, tta=tta) for side in (None, tile))
    np.testing.assert_allclose(tiled, whole, atol=1e-5 * np.abs(whole).max(), rtol=0)


def test_an_engine_that_ignores_windows_gets_one_job_for_all_tiles(monkeypatch):
    jobs, run, image = set(), NumpyEngine.run, zoo.noise(96, 128)
    monkeypatch.setattr(NumpyEngine, "ignores_windows", True)
    monkeypatch.setattr(
        NumpyEngine, "run", lambda self, x, job: jobs.add((x.shape, job)) or run(self, x, job)
    )
    weights = np.zeros((1, 1, 5, 5), np.float32)
    weights[0, 0, 2, 2] = 1
    one = ops.Conv(weights, np.zeros(1, np.float32), padding="same")
    mask = Model(zoo.source_of(zoo.passing(one)), device="numpy").segment(image, tile=32)
    np.testing.assert_array_equal(mask, image > 127)
    assert [shape for shape, _ in jobs] == [(1, 36, 36, 1)]


@pytest.mark.parametrize("make", [zoo.plain, zoo.valid, zoo.aligned_corners, zoo.aligned_to_skip])
def test_tiles_equal_the_whole_image_where_kernels_skip_what_a_tile_does_not_need(make, device):
    image = zoo.noise(131, 150)
    whole = zoo.model_of(make).predict(image)
    for tile in 32, 45:
        np.testing.assert_allclose(zoo.model_of(make, device).predict(image, tile=tile), whole, atol=1e-4)


@pytest.mark.parametrize("make", [zoo.half_size, zoo.double_size, zoo.valid])
@pytest.mark.parametrize("tile", [1, 7])
def test_a_tiled_mask_has_the_images_size(make, tile):
    model, image = zoo.model_of(make), zoo.noise(9, 11)
    mask = model.segment(image)
    assert mask.shape == image.shape
    np.testing.assert_array_equal(model.segment(image, tile=tile), mask)


@pytest.mark.parametrize(
    "steps",
    [
        (5, 3),
        (ops.Pad((0, 0, -3, -2)),),
        (ops.Pad((-3, -1, 0, -2)), 3),
        (ops.Pad((2, 3, 1, 0)),),
        (ops.Resize("nearest"),),
    ],
)
@given(height=sides, width=sides, tile=st.none() | st.integers(9, 40))
@settings(max_examples=8)
def test_a_mask_is_never_shifted(steps, height, width, tile):
    image = zoo.noise(height, width)
    mask = Model(zoo.source_of(zoo.passing(*steps)), device="numpy").segment(image, tile=tile)
    np.testing.assert_array_equal(mask, image > 127)


def test_an_output_at_half_scale_is_spread_over_the_pixels_that_it_came_from():
    image = np.zeros((7, 9), np.uint8)
    image[2, 5] = image[6, 8] = 255
    expected = np.zeros_like(image)
    expected[2:4, 4:6] = expected[6, 8] = 1
    model = Model(zoo.source_of(zoo.passing(zoo.POOL)), device="numpy")
    assert model.predict(image).shape == (4, 5, 1)
    np.testing.assert_array_equal(model.segment(image), expected)


def test_tiles_take_few_shapes_and_no_halo_past_the_edge():
    tiling = Tiling(Geometry.of(random_unet(width=1)), 8192, 5000, side=1024)
    tiles = [tiling.tile(target) for target in tiling.targets()]
    assert len({(tile.source.height, tile.source.width, *tile[1:]) for tile in tiles}) == 9
    assert tiles[0] == (Window(0, 0, 1216, 1216), (0, 0, 0, 0), Window(0, 0, 1024, 1024), None)
    assert tiles[6] == (Window(832, 832, 2240, 2240), (0, 0, 0, 0), Window(192, 192, 1216, 1216), None)
    assert tiling.largest_input() == (1408, 1408)


@given(height=sides, width=sides, side=st.integers(1, 40))
def test_blending_tiles_that_agree_changes_nothing(height, width, side):
    tiling = Tiling(Geometry.of(zoo.instance_norm()), height, width, side=max(side, (height + width) // 20))
    truth = zoo.noise(1, height, width, 2).astype(np.float32)
    total = np.zeros_like(truth)
    for window, values in tiling.blend(crop(truth, target) for target in tiling.targets()):
        crop(total, window)[:] += values
    np.testing.assert_allclose(total, truth, rtol=1e-5)


def test_a_global_model_gets_gaussian_blending_and_says_so(caplog):
    model, image = Model(zoo.source_of(zoo.instance_norm()), device="numpy"), zoo.noise(16, 28)
    left, right = model.predict(image[:, :16]), model.predict(image[:, 12:])
    assert "blending" not in caplog.text
    bell = np.exp(-0.5 * ((np.arange(16) - 7.5) / 2) ** 2)[:, None]
    shared = (left[:, 12:] * bell[12:] + right[:, :4] * bell[:4]) / (bell[12:] + bell[:4])
    expected = np.concatenate([left[:, :12], shared, right[:, 4:]], 1)
    np.testing.assert_allclose(model.predict(image, tile=16), expected, atol=1e-6)
    assert "Gaussian blending" in caplog.text and "groupnorm" in caplog.text


@pytest.mark.parametrize("size", [(1, 1), (16, 24), (9, 60), (50, 31)])
def test_a_model_of_one_size_takes_any(size):
    model, image = zoo.model_of(zoo.fixed_size), zoo.noise(*size)
    output = model.predict(image)
    assert output.shape == (*size, 1)
    np.testing.assert_allclose(output[:4, :4], model.predict(image[:16, :24])[:4, :4], atol=1e-6)


@pytest.mark.parametrize("make", zoo.DRIFTING)
def test_pytorch_resizes_each_tile_as_part_of_the_whole_image(make, caplog):
    pytest.importorskip("torch")
    image = zoo.noise(37, 51)
    whole = zoo.model_of(make).predict(image)
    np.testing.assert_allclose(zoo.model_of(make, "torch").predict(image, tile=14), whole, atol=1e-5)
    assert not caplog.text


def test_aligned_corners_stretch_a_ramp_from_end_to_end_across_the_tiles():
    graph = zoo.passing(ops.Resize("linear", rule="align_corners"))
    ramp = np.arange(256, dtype=np.uint8)[None]
    output = Model(zoo.source_of(graph), device="numpy", activation="none").predict(ramp, tile=20)
    np.testing.assert_allclose(output[1, :, 0], np.linspace(-5, 5, 512), atol=1e-5)


@pytest.mark.parametrize("make", zoo.DRIFTING)
@settings(max_examples=15)
@given(width=st.integers(60, 400), side=st.integers(1, 3))
def test_the_halo_and_the_largest_input_allow_for_drift(make, width, side):
    geometry = Geometry.of(make())
    side *= geometry.stride[1]
    tiling = Tiling(geometry, 1, width - width % geometry.stride[1], side=side)
    tiles = map(tiling.tile, tiling.targets())
    widest = max(tile.source.width + sum(tile.pads[1::2]) for tile in tiles)
    assert widest <= min(tiling.largest_input()[1], side + 2 * geometry.halo[1])
