"""ZF_UNET_224 against Keras 2.1.3: every layer, on every backend and both OpenCL paths."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from unetcl.backends import open_engine
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.formats.keras import read_keras
from unetcl.formats.recipe import Preprocessing
from unetcl.formats.source import ReadOptions

DATA = Path(__file__).parent / "data" / "zf_unet"
LOGITS = "conv2d_23"
SCALING = RunSpec((1 / 256,) * 3, (-0.5,) * 3)


def error(found, expected):
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()


def pixels(path):
    return cv2.imread(str(path))[None]


def network_input(path):
    return np.ascontiguousarray((pixels(path) / 256 - 0.5).transpose(0, 3, 1, 2), np.float32)


def up_to_logits(graph):
    return replace(graph, nodes=graph.nodes[:-1], outputs=(LOGITS,))


@pytest.fixture(scope="module")
def reference(test_data):
    return test_data / "zf_unet"


@pytest.fixture(scope="module")
def full_size(stand_in):
    return read_keras(stand_in, ReadOptions())


@pytest.fixture(scope="module", params=["narrow_weights.h5", "narrow_model.h5"])
def narrow(request):
    folder = DATA if (DATA / request.param).exists() else request.getfixturevalue("reference")
    return read_keras(folder / request.param, ReadOptions())


@pytest.fixture(params=["numpy", "torch"])
def host(request):
    if request.param == "torch":
        pytest.importorskip("torch")
    return request.param


def check_against_samples(tensors, reference):
    """Compare with the 509 values of each layer that Keras gave. Returns the layers' names."""
    samples, names = np.load(reference / "ellipse_layers.npz"), []
    peak_logit = np.abs(np.load(reference / "ellipse_logits.npy")).max()
    for name, tensor in tensors:
        if name != "input_1":
            values = tensor[0].transpose(1, 2, 0).ravel()
            found = values[np.arange(509) * (values.size - 1) // 508]
            tolerance = 1e-4 * peak_logit / 4 if name == "activation_23" else 1e-4  # the sigmoid's slope
            assert error(found, samples[name]) < tolerance, name
            names.append(name)
        if name == LOGITS:
            assert error(tensor[0].transpose(1, 2, 0), np.load(reference / "ellipse_logits.npy")) < 1e-4
    return names


def check_layer_path(engine, reference):
    names = check_against_samples(engine.layers(network_input(reference / "ellipse.png")), reference)
    assert len(names) == 84
    assert names == list(np.load(reference / "ellipse_layers.npz"))
    logits = next(x for name, x in engine.layers(network_input(reference / "wide.png")) if name == LOGITS)
    assert error(logits[0].transpose(1, 2, 0), np.load(reference / "wide_logits.npy")) < 1e-4


def check_narrow(source, device):
    engine = open_engine(up_to_logits(source.graph), device)
    expected = np.load(DATA / "narrow_ellipse_logits.npy")
    layers = dict(engine.layers(network_input(DATA / "ellipse.png")))
    assert error(layers[LOGITS][0].transpose(1, 2, 0), expected) < 1e-4
    assert error(engine.run(pixels(DATA / "ellipse.png"), SCALING)[0], expected) < 1e-4


def test_every_layer_matches_keras_on_the_host(full_size, reference, host):
    check_layer_path(open_engine(full_size.graph, host), reference)


def test_every_layer_matches_keras_on_opencl(full_size, reference, device):
    check_layer_path(open_engine(full_size.graph, device), reference)


def test_tuned_path_matches_keras(full_size, reference, device):
    engine = open_engine(up_to_logits(full_size.graph), device)
    names = check_against_samples(engine.tuned_tensors(network_input(reference / "ellipse.png")), reference)
    assert LOGITS in names
    assert len(names) >= 22  # each 3×3 convolution leaves at least one tensor
    for image in "ellipse", "wide":
        logits = engine.run(pixels(reference / f"{image}.png"), SCALING)[0]
        assert error(logits, np.load(reference / f"{image}_logits.npy")) < 1e-4


def test_fp16_stays_close_to_keras(full_size, reference, device):
    if select_device(device).kind != "gpu":
        pytest.skip("fp16 is for GPUs")
    engine = open_engine(up_to_logits(full_size.graph), device, "fp16")
    for image in "ellipse", "wide":
        logits = engine.run(pixels(reference / f"{image}.png"), SCALING)[0]
        expected = np.load(reference / f"{image}_logits.npy")
        assert error(logits, expected) < 1e-2
        assert np.mean((logits > 0) != (expected > 0)) < 1e-4


def test_narrow_files_match_keras_on_the_host(narrow, host):
    check_narrow(narrow, host)


def test_narrow_files_match_keras_on_opencl(narrow, device):
    check_narrow(narrow, device)


def test_family_is_recognised(narrow):
    assert (narrow.recipe.preprocessing, narrow.trained_size) == (Preprocessing("zf", "bgr"), (224, 224))
    assert narrow.notes == ()
