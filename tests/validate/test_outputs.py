"""`compare A.npy B.npy`, and a PyTorch module's layers as docs/checking.md dumps them."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.validate.runs import compare, unetcl
from unetcl.files import resource

RNG = np.random.default_rng(0)
IMAGE, VOLUME, SINGLE = (
    4 * RNG.standard_normal(shape, np.float32) for shape in [(3, 6, 10), (3, 3, 6, 10), (1, 6, 10)]
)


@pytest.fixture(autouse=True)
def in_tmp(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def activated(logits):
    return np.exp(logits) / (np.exp(logits).sum(0) + (len(logits) == 1))


def files(a, b):
    np.save("a.npy", a)
    np.save("b.npy", b)
    return "a.npy", "b.npy"


@pytest.mark.parametrize("logits", [IMAGE, VOLUME, SINGLE], ids=["image", "volume", "one class"])
@pytest.mark.parametrize("theirs", [lambda x: x[None], activated, lambda x: np.moveaxis(x, 0, -1)[None]])
def test_our_probabilities_match_theirs_or_their_logits_wherever_the_channels_lie(logits, theirs):
    ours = np.moveaxis(activated(logits), 0, -1)
    for report in compare(*files(ours, theirs(logits))), compare(*files(theirs(logits), ours)):
        assert report["passed"] and report["masks"][0]["pixels"] == logits[0].size
        assert ("logits" in "".join(report["notes"])) == (theirs is not activated)
    assert not compare(*files(ours[::-1], theirs(logits)), "--report", "report.html")["passed"]


def test_a_wrong_value_is_found_with_its_position():
    wrong = VOLUME.copy()
    wrong[1, 2, 3, 4] += 0.01
    assert "at [0, 1, 2, 3, 4]" in compare(*files(np.moveaxis(wrong, 0, -1), VOLUME[None]))["verdict"]
    assert compare("a.npy", "b.npy", "--tolerance", 0.01)["passed"]
    wrong[0, 0, 0, 0] = np.nan
    assert "NaN" in compare(*files(wrong, VOLUME), "--tolerance", 1000)["verdict"]


def test_masks_are_compared_pixel_by_pixel():
    mask = (SINGLE[0] > 0).astype(np.uint8)
    assert compare(*files(255 * mask, mask[None, None].astype(bool)), "--report", "report.html")["passed"]
    assert "(1 of 60 differ)" in compare(*files(mask ^ (SINGLE[0] == SINGLE.max()), mask))["verdict"]
    assert not compare(*files(2 * mask, mask))["passed"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.npy b.npy", "differ in shape"),
        ("a.npy a.npy", "proves nothing"),
        ("a.npy missing.npy", "is not a file"),
        ("a.npy .", "is not a file"),
        ("a.npy text.npy", "no array of numbers"),
        ("a.npy", "name a second"),
        ("a.npy b.npy --by-value", "two dump folders"),
    ],
)
def test_what_cannot_be_compared_gets_a_clear_error(arguments, words):
    files(IMAGE, IMAGE[:, :5])
    Path("text.npy").write_text("1, 2, 3")
    result = unetcl("compare", *arguments.split())
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_modules_layers_are_paired_by_value_and_a_difference_is_placed():
    torch = pytest.importorskip("torch")
    nn, _ = torch.nn, torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)) for n in (3, 8, 8)
    ]
    module = nn.Sequential(*blocks, nn.Conv2d(8, 2, 1))
    module(torch.randn(2, 3, 16, 24))  # gives the batch norms statistics
    torch.onnx.export(module.eval(), (torch.zeros(1, 3, 16, 24),), "model.onnx", dynamo=False)
    assert unetcl("sample", "image.png", "--size", "16x24").exit_code == 0
    assert unetcl("infer", "image.png", "-w", "model.onnx", "--device", "numpy").exit_code == 0
    page = (resource("kernels").parent / "docs/checking.md").read_text(encoding="utf-8")
    recipe = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]

    def dumped():
        for path in Path("torch_layers").glob("*"):
            path.unlink()
        exec(recipe, {"module": module, "x": torch.from_numpy(np.load("results/image/input.npy"))})
        return compare("results/image/numpy", "torch_layers", "--by-value")

    report = dumped()
    assert report["passed"] and [layer["name"] for layer in report["layers"]][:3] == ["input", "0.1", "0.2"]
    with torch.no_grad():
        module[2][0].weight *= 1.01
    assert dumped()["first_diverging_layer"] == "2.0"
