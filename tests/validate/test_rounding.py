"""`compare` in fp16, on a network that magnifies rounding. A processor stores fp16 when it is made to."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.backends.opencl.helpers import plant
from tests.validate.runs import compare, failed, infer
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph


def magnifying():
    """fp16 keeps two figures of what it holds beside an offset of 200."""
    net, ones = RandomGraph(3), np.ones(8, np.float32)
    x = net.conv(net.add(ops.Affine(ones, 200 * ones), net.conv(net.input, 8)), 8, (1, 1))
    x = net.relu(net.add(ops.GroupNorm(ones, 0 * ones, 8), x))
    x = net.relu(net.conv(net.add(ops.Pool("max", (2, 2), (2, 2)), x), 8))
    net.conv(net.add(ops.Resize("nearest"), x), 3, (1, 1))
    return net.graph()


@pytest.fixture
def run(device, monkeypatch, tmp_path):
    def in_fp16(self, graph, chosen, precision, **options):
        start(self, graph, chosen, precision, families=None if chosen.kind == "gpu" else [])

    start = OpenCLEngine.__init__
    monkeypatch.setattr(OpenCLEngine, "__init__", in_fp16)
    monkeypatch.chdir(tmp_path)

    def run():
        infer("--device", device, "--precision", "fp16", graph=magnifying(), size=(24, 32))
        assert json.loads(Path("results/run.json").read_text())["devices"][0]["precision"] == "fp16"
        return select_device(device).kind

    return run


def test_sound_kernels_pass_though_rounding_takes_them_past_the_usual_tolerance(run):
    label, report = run(), compare("--no-torch")
    assert report["passed"] and "rounding explains" in report["verdict"]
    last = report["layers"][-1]["checks"][label]
    assert last["error"] > 1e-2 and last["rounded"] and report["masks"][0]["changed"]
    assert compare("--no-torch", "--isolate")["passed"]
    assert not compare("--no-torch", "--tolerance", 1e-2)["passed"]


@pytest.mark.parametrize("folder", [".", "tuned"])
def test_a_fault_smaller_than_the_rounding_that_has_built_up_is_still_found(run, folder):
    label = run()
    dumps = {
        path.stem.split("_", 1)[1]: path for path in Path("results/image", label, folder).glob("*_*.npy")
    }
    if not (name := next((name for name in ("conv_7", "activation_8") if name in dumps), None)):
        pytest.skip("this device's kernels fuse that layer into the next")
    path = dumps[name]
    np.save(path, np.load(path) * np.float32(1.02))
    report = compare("--no-torch")
    assert failed(report)[0] == (name, label if folder == "." else f"{label} tuned")


def test_a_planted_fault_is_found_and_isolated(run, device, monkeypatch):
    plant(monkeypatch, device, "layers/pool.cl", "y < down.stop", "y < down.stop - 1")
    label = run()
    assert compare("--no-torch")["first_diverging_layer"] == "pool_6"
    assert failed(compare("--no-torch", "--isolate")) == [("pool_6", label)]


def test_a_wrong_mask_is_still_found(run):
    path = f"results/image/{run()}/mask.png"
    mask = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
    cv2.imwrite(path, np.roll(mask, 3, 1) % 3)
    assert "the mask of" in compare("--no-torch")["verdict"]
