"""Sizes and tiles on networks that real frameworks wrote."""

from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unetcl
from tests.batch import zoo
from tests.formats import keras_fixtures, onnx_fixtures

KERAS = ["keras3-plain", "keras3-valid", "keras3-residual", "keras3-mobilenet", "keras3-sequential"]
KERAS += ["keras3-nested", "keras1_theano-keras_1", "tf_keras-resnet"]
PUBLISHED = {
    "pancreas_cells": ("unet_pancreatic_cell_segmentation.h5", {}),
    "solar_edge": ("unet_membrane.hdf5", {}),
    "nuclei_broad": ("weights.onnx", {"preprocess": "zscore", "activation": "none"}),
    "portrait_prisma": ("prisma_nchw.onnx", {}),
}


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    return cache(lambda name: unetcl.load(keras_fixtures.unpack(f"{name}.h5", folder), device="numpy"))


@pytest.mark.parametrize("name", KERAS)
@settings(max_examples=3)
@given(short=st.integers(1, 20), extra=st.integers(1, 64), turned=st.booleans())
def test_tiles_equal_the_whole_image(keras_model, name, short, extra, turned):
    model = keras_model(name)
    tile = max(model._network.geometry.halo) + 7
    size = (short, 2 * tile + extra)[:: -1 if turned else 1]
    image = zoo.noise(*size, model.channels)
    whole = model.predict(image)
    np.testing.assert_allclose(
        model.predict(image, tile=tile), whole, atol=1e-4 * np.abs(whole).max(), rtol=0
    )
    assert model.segment(image).shape == size


@pytest.mark.parametrize("name", ["monai_script_dynamic", "nnunet_dynamo_dynamic"])
def test_global_models_take_any_size_whole_or_blended(name, tmp_path, caplog):
    pytest.importorskip("onnx")
    (tmp_path / "model.onnx").write_bytes(onnx_fixtures.load(name)[0].SerializeToString())
    model = unetcl.load(tmp_path / "model.onnx", device="numpy")
    for size in (1, 1), (45, 38):
        image = zoo.noise(*size, 3)
        assert model.segment(image).shape == model.segment(image, tile=32).shape == size
    assert "Gaussian blending" in caplog.text


@pytest.mark.parametrize("name", ["plain_script_dynamic", "valid_dynamo_dynamic"])
def test_tiles_are_exact_with_aligned_corners(name, device, tmp_path, caplog):
    pytest.importorskip("onnx")
    (tmp_path / "model.onnx").write_bytes(onnx_fixtures.load(name)[0].SerializeToString())
    oracle, model = (
        unetcl.load(tmp_path / "model.onnx", device=chosen, activation="none") for chosen in ("numpy", device)
    )
    image = zoo.noise(139, 181, 3)
    whole = oracle.predict(image)
    np.testing.assert_allclose(model.predict(image, tile=64), whole, atol=1e-5 * np.abs(whole).max(), rtol=0)
    assert "tiles" not in caplog.text


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_its_frameworks_output_in_tiles(name, test_data):
    (file, options), folder = PUBLISHED[name], test_data / "models" / name
    if file.endswith(".onnx"):
        pytest.importorskip("onnx")
    image, expected = (
        cv2.imread(str(folder / "input.png"), cv2.IMREAD_UNCHANGED),
        np.load(folder / "expected.npy"),
    )
    model = unetcl.load(folder / file, device="numpy", **options)
    output = model.predict(image[..., ::-1] if image.ndim == 3 else image, tile=max(image.shape[:2]) // 2)
    np.testing.assert_allclose(output, expected, atol=1e-4 * np.abs(expected).max(), rtol=0)
