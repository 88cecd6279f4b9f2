"""Models that other people trained and published, against ONNX Runtime's outputs."""

import cv2
import numpy as np
import pytest

from unetcl.backends import open_engine
from unetcl.backends.engine import RunSpec
from unetcl.formats.onnx import read_onnx
from unetcl.formats.source import ReadOptions

pytest.importorskip("onnx")

MODELS = {
    "nuclei_broad": lambda grey: ((grey - grey.mean()) / (grey.std() + 1e-6))[..., None],
    "portrait_prisma": lambda bgr: bgr[..., ::-1] / 255,
}


def check(test_data, name, device):
    folder = test_data / "models" / name
    source = read_onnx(next(folder.glob("*.onnx")), ReadOptions())
    pixels = MODELS[name](cv2.imread(str(folder / "input.png"), cv2.IMREAD_UNCHANGED).astype(np.float32))
    found = open_engine(source.graph, device).run(np.ascontiguousarray(pixels[None]), RunSpec())[0]
    expected = np.load(folder / "expected.npy")
    assert (found.shape, source.trained_size) == (expected.shape, expected.shape[:2])
    assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("name", MODELS)
def test_numpy_matches(test_data, name):
    check(test_data, name, "numpy")


@pytest.mark.parametrize("name", MODELS)
def test_opencl_matches(test_data, name, device):
    check(test_data, name, device)
