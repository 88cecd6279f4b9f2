import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.formats.onnx_models import Net, normal
from unetcl.cli import main
from unetcl.formats.source import Source
from unetcl.formats.store import write_store
from unetcl.graph.builder import random_unet


@pytest.fixture
def model(tmp_path):
    net = Net(("n", 3, "h", "w"))
    skip = net.Relu(net.Conv("x", normal(8, 3, 3, 3), pads=[1] * 4, name="first"), name="relu")
    low = net.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Concat(net.Resize(low, "", [1.0, 1, 2, 2]), skip, axis=1)
    net.Softmax(net.Conv(x, normal(2, 16, 3, 3), pads=[1] * 4, name="last"), axis=1, name="classes")
    (path := tmp_path / "small.onnx").write_bytes(net.model().SerializeToString())
    return str(path)


def test_json_holds_figures_worked_out_by_hand(model):
    report = json.loads(CliRunner().invoke(main, ["inspect", model, "--size", "9x20", "--json"]).stdout)
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert (report["input"], report["outputs"]) == ([1, 3, 10, 20], {"classes": [1, 2, 10, 20]})
    assert report["parameters"] == 8 * 28 + 2 * 145
    assert layers["first"]["flops"] == 2 * 27 * 8 * 200
    assert (report["stride"], report["receptive_field"]) == ([2, 2], [6, 6])
    for name, kernel in {"x": None, "first": "tuned", "relu": "fused", "classes": "plain"}.items():
        assert layers[name]["kernels"] == {"cpu": kernel, "gpu": kernel}


def test_the_table_needs_no_opencl(model):
    code = "import sys; sys.modules['pyopencl'] = None; from unetcl.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "inspect", model], capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stderr
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "first Conv 3×3 8×256×256 224 28.31 tuned tuned" in rows
    assert "Receptive field 6×6" in rows


def test_a_missing_model_is_a_clear_error(tmp_path):
    result = CliRunner().invoke(main, ["inspect", str(tmp_path / "absent.onnx")])
    assert result.exit_code == 2
    assert "does not exist" in result.stderr


def test_a_volume_has_three_sides_throughout(tmp_path):
    write_store(Source("deep", random_unet(4, 1, rank=3), "a test"), tmp_path / "model")
    text = CliRunner().invoke(main, ["inspect", str(tmp_path / "model"), "--size", "5x6x8"]).stdout
    assert "C×D×H×W" in text and "3×6×6×8, for an image of 5×6×8" in text
    assert "Conv 3×3×3  " in text and "Pool max 2×2×2 stride 2" in text
