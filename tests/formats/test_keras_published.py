"""U-Nets that other people trained in Keras give their framework's output."""

import cv2
import numpy as np
import pytest

from unetcl.backends import open_engine
from unetcl.backends.engine import RunSpec
from unetcl.errors import ModelError
from unetcl.formats.keras import read_keras
from unetcl.formats.open import open_model
from unetcl.formats.recipe import Preprocessing
from unetcl.formats.source import ReadOptions

FILES = {
    "retina_vessels": "test_best_weights.h5",
    "pancreas_cells": "unet_pancreatic_cell_segmentation.h5",
    "solar_edge": "unet_membrane.hdf5",
}


def read(folder):
    architecture = next(map(str, folder.glob("*.json")), None)
    return read_keras(folder / FILES[folder.name], ReadOptions(architecture))


def error(folder, device):
    source, expected = read(folder), np.load(folder / "expected.npy")
    assert source.recipe.preprocessing == Preprocessing("unit", "rgb")
    engine = open_engine(source.graph, device)
    pixels = cv2.imread(str(folder / "input.png"), cv2.IMREAD_GRAYSCALE)[..., None]
    if folder.name == "retina_vessels":  # computed on six separate tiles
        pixels, expected = (
            np.stack([tile for row in np.vsplit(image, 2) for tile in np.hsplit(row, 3)])
            for image in (pixels, expected)
        )
    else:
        pixels, expected = pixels[None], expected[None]
    output = engine.run(pixels, RunSpec((1 / 255,), (0.0,)))
    assert output.shape == expected.shape
    return np.abs(output - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", FILES)
def test_numpy_matches_keras(name, test_data):
    assert error(test_data / "models" / name, "numpy") < 1e-4


@pytest.mark.parametrize("name", FILES)
def test_opencl_matches_keras(name, test_data, device):
    assert error(test_data / "models" / name, device) < 1e-4


def test_weights_alone_point_to_the_architecture_beside_them(test_data):
    with pytest.raises(ModelError, match=r"--architecture .*test_architecture\.json"):
        read_keras(test_data / "models" / "retina_vessels" / "test_best_weights.h5", ReadOptions())


def test_a_3d_network_reads_the_same_from_keras_and_from_onnx(test_data):
    pytest.importorskip("onnx")
    volume = np.random.default_rng(0).random((1, 7, 9, 11, 1), np.float32)
    sources = [open_model(test_data / "volumes" / f"meshnet.{end}", cache=False) for end in ("h5", "onnx")]
    keras, onnx = (open_engine(source.graph, "numpy").run(volume, RunSpec()) for source in sources)
    assert keras.shape == (1, 7, 9, 11, 3)
    assert np.abs(keras - onnx).max() < 1e-4 * np.abs(onnx).max()
