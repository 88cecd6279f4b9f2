import numpy as np
import pytest

from tests.validate.runs import GRAPH, change, compare, failed, infer, renamed, unetcl
from unetcl.backends.numpy import NumpyEngine
from unetcl.graph.builder import random_unet
from unetcl.validate.dumps import write_dumps

X = np.random.default_rng(0).standard_normal((1, 3, 6, 10), np.float32)
LAYERS = dict(NumpyEngine(GRAPH).layers(X))
FORMS = {
    "NCHW": lambda x: x,
    "NHWC": lambda x: x.transpose(0, 2, 3, 1),
    "HWC": lambda x: x[0].transpose(1, 2, 0).astype(np.float64),
}


@pytest.fixture
def ours(tmp_path):
    write_dumps(NumpyEngine(GRAPH), X, tmp_path / "ours")
    return tmp_path / "ours"


def plain_folder(folder, layers, form="NHWC", numbered=False):
    folder.mkdir()
    for number, (name, value) in enumerate(layers.items()):
        np.save(folder / (f"{number:03d}_{name}.npy" if numbered else f"{name}.npy"), FORMS[form](value))
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_plain_folder_matches_on_either_side_in_the_models_order(ours, tmp_path, form):
    theirs = plain_folder(tmp_path / "theirs", LAYERS, form)
    for report in compare(ours, theirs), compare(theirs, ours):
        assert report["passed"] and [layer["name"] for layer in report["layers"]] == GRAPH.layers
        assert report["masks"][0]["pixels"] == 60


@pytest.mark.parametrize("forms", [("NHWC", "NHWC"), ("NCHW", "NHWC"), ("NHWC", "NCHW"), ("NCHW", "NCHW")])
def test_position_is_given_as_nchw(tmp_path, forms):
    wrong = {name: value.copy() for name, value in LAYERS.items()}
    wrong["conv_4"][0, 1, 2, 3] = wrong["conv_11"][0, 0, 0, 0] = 99
    a, b = (
        plain_folder(tmp_path / "a", wrong, forms[0], True),
        plain_folder(tmp_path / "b", LAYERS, forms[1], True),
    )
    report = compare(a, b)
    assert report["first_diverging_layer"] == "conv_4" and "[0, 1, 2, 3]" in report["verdict"]


def test_layout_that_shapes_leave_open_is_told_by_values(tmp_path):
    cube = {"cube": np.arange(27, dtype=np.float32).reshape(1, 3, 3, 3)}
    assert compare(plain_folder(tmp_path / "a", cube, "NHWC"), plain_folder(tmp_path / "b", cube, "NCHW"))[
        "passed"
    ]


def test_unnumbered_files_are_taken_in_natural_order(tmp_path):
    a, b = (plain_folder(tmp_path / str(n), {"conv_10": X * n, "conv_2": X * n}) for n in (1, 2))
    assert compare(a, b)["first_diverging_layer"] == "conv_2"


def test_layer_in_one_folder_only_fails_unless_left_out(ours, tmp_path):
    theirs = plain_folder(
        tmp_path / "theirs", {name: LAYERS[name] for name in GRAPH.layers if name != "conv_4"}
    )
    for folders in (ours, theirs), (theirs, ours):
        assert failed(compare(*folders)) == [("conv_4", "A")]
        assert compare(*folders, "--common", "--report", tmp_path / "report.html")["passed"]


def test_names_that_are_no_file_names_still_match(tmp_path):
    graph = renamed({"conv_1": "/block/conv", "conv_4": "../block:0"})
    write_dumps(NumpyEngine(graph), X, tmp_path / "ours")
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]
    theirs = plain_folder(tmp_path / "theirs", {"_block_conv": LAYERS["conv_1"]})
    assert len(compare(tmp_path / "ours", theirs, "--common")["layers"]) == 1


def test_sigmoid_may_differ_by_what_its_logits_allow(tmp_path):
    def folder(name, shift):
        logits = np.array([[[[0, 40]]]], np.float32) + shift
        return plain_folder(
            tmp_path / name, {"logits": logits, "output": 1 / (1 + np.exp(-logits))}, "NCHW", True
        )

    reference = folder("reference", 0)
    assert failed(compare(folder("near", -0.003), reference)) == []
    assert failed(compare(folder("far", -0.005), reference)) == [("logits", "A"), ("output", "A")]


def test_results_of_two_runs_are_compared_tuned_paths_and_all(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    infer("--device", device, "-o", "a")
    infer("--device", "numpy", "-o", "b")
    assert compare("a", "b")["passed"]
    change(next(tmp_path.glob("a/image/*/tuned/006_*")), (0, 0, 0, 0), 99)
    assert failed(compare("a", "b")) == [("activation_6", "A tuned")]


def test_comparing_nothing_is_an_error(ours, tmp_path):
    empty, other = plain_folder(tmp_path / "empty", {}), plain_folder(tmp_path / "other", {"dense": X})
    for args, words in [
        ((ours, empty), "holds no .npy files"),
        ((ours, other, "--common"), "no layer in common"),
        ((ours, ours), "proves nothing"),
        ((ours, tmp_path / "missing"), "is not a folder"),
        ((ours,), "is one dump folder"),
        ((ours, other, "--isolate"), "one folder"),
        ((ours, other, "--tolerance", "nan"), "finite"),
    ]:
        result = unetcl("compare", *args)
        assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize("channels_last", [False, True])
def test_volumes_are_compared_and_reported(tmp_path, channels_last):
    graph, x = (
        random_unet(2, 1, rank=3),
        np.random.default_rng(0).standard_normal((1, 3, 4, 6, 10), np.float32),
    )
    write_dumps(NumpyEngine(graph), x, tmp_path / "ours")
    (theirs := tmp_path / "theirs").mkdir()
    for name, value in NumpyEngine(graph).layers(x):
        np.save(theirs / f"{name}.npy", np.moveaxis(value, 1, -1)[0] if channels_last else value)
    report = compare(tmp_path / "ours", theirs)
    assert report["passed"] and report["masks"][0]["pixels"] == 4 * 6 * 10
    change(tmp_path / "ours/004_conv_4.npy", (0, 1, 3, 2, 5), 99)
    result = unetcl("compare", tmp_path / "ours", theirs, "--report", tmp_path / "report.html")
    assert "at [0, 1, 3, 2, 5]" in result.stdout and "n,c,z,y,x" in result.stdout
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") > 2 * len(graph.layers)
