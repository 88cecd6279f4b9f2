import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.backends.opencl.helpers import offer, plant, toy_family
from tests.validate.runs import GRAPH, change, compare, failed, infer, renamed, unetcl
from unetcl.backends.opencl import trust
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.builder import random_unet
from unetcl.validate.dumps import dump_bytes


@pytest.fixture(autouse=True)
def in_tmp(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dumps(device):
    infer("--device", device)
    return Path("results/image") / select_device(device).kind


def test_sound_run_passes_at_every_layer_and_on_the_tuned_path(dumps):
    report = compare("--no-torch")
    assert report["passed"] and [layer["name"] for layer in report["layers"]] == GRAPH.layers
    tuned = [layer["name"] for layer in report["layers"] if f"{dumps.name} tuned" in layer["checks"]]
    assert {"activation_3", "activation_6", GRAPH.outputs[0]} <= set(tuned) and "conv_1" not in tuned
    assert [mask["pixels"] for mask in report["masks"]] == [12 * 14, 12 * 14, 11 * 14]


def test_estimate_of_the_dumps_size_is_near(dumps):
    written = sum(path.stat().st_size for path in dumps.rglob("*.npy"))
    assert written <= dump_bytes(GRAPH, Shape(1, 3, 12, 14)) < written + 40 * 4096


def test_one_wrong_value_is_found_with_its_position(dumps):
    change(dumps / "004_conv_4.npy", (0, 2, 5, 7), 99)
    change(dumps / "008_conv_8.npy", (0, 0, 0, 0), 99)
    report = compare("--no-torch")
    assert failed(report) == [("conv_4", dumps.name), ("conv_8", dumps.name)]
    assert report["layers"][4]["checks"][dumps.name]["position"] == [0, 2, 5, 7]
    assert unetcl("compare", "--no-torch").stdout.endswith("First diverging layer: conv_4\n")
    assert compare("--no-torch", "--tolerance", 1000)["passed"]


@pytest.mark.parametrize("folder", [".", "tuned"])
@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: change(path, (0, 0, 0, 0), np.nan), "NaN"),
        (lambda path: np.save(path, np.load(path)[:, :1]), "shape 1×1×12×14, expected 1×4×12×14"),
        (lambda path: path.unlink(), "missing dump"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "unreadable dump"),
        (lambda path: np.save(path, np.array([print]), allow_pickle=True), "unreadable dump"),
    ],
)
def test_spoilt_dump_fails_at_any_tolerance(dumps, folder, spoil, problem):
    spoil(dumps / folder / "006_activation_6.npy")
    report = compare("--no-torch", "--tolerance", 1000, "--report", "report.html")
    assert report["first_diverging_layer"] == "activation_6" and problem in report["verdict"]


@pytest.mark.parametrize(
    "remove",
    [
        shutil.rmtree,
        lambda dumps: (dumps / "index.json").unlink(),
        lambda dumps: (dumps / "mask.png").unlink(),
    ],
)
def test_missing_folder_index_or_mask_fails(dumps, remove):
    remove(dumps)
    assert "missing" in compare("--no-torch")["verdict"]


def test_wrong_mask_fails(dumps):
    mask = cv2.imread(str(dumps / "mask.png"), cv2.IMREAD_UNCHANGED)
    mask[3, 4] ^= 255
    cv2.imwrite(str(dumps / "mask.png"), mask)
    assert "(1 of 154 differ)" in compare("--no-torch")["verdict"]
    assert compare("--no-torch", "--mask-tolerance", 0.01)["passed"]


def test_isolation_tells_the_faulty_kernel_from_those_after_it(device, monkeypatch):
    plant(monkeypatch, device, "layers/pool.cl", "y < down.stop", "y < down.stop - 1")
    infer("--device", device)
    label, report = select_device(device).kind, compare("--no-torch")
    assert report["first_diverging_layer"] == "pool_7" and ("conv_8", label) in failed(report)
    assert failed(compare("--no-torch", "--isolate")) == [("pool_7", label)]


def test_fault_in_the_tuned_path_alone_is_found_and_isolated(device, monkeypatch):
    offer(monkeypatch, toy_family("faulty", gain=1.01))
    monkeypatch.setattr(trust.Trust, "doubt", lambda *args: None)
    infer("--device", device)
    side, report = f"{select_device(device).kind} tuned", compare("--no-torch")
    assert failed(report)[:2] == [("conv_1", side), ("activation_3", side)]
    assert failed(compare("--no-torch", "--isolate")) == [
        (name, side) for name in GRAPH.layers if name.startswith("conv_")
    ]


@pytest.mark.parametrize(("gain", "suggested"), [(1, False), (1.0002, True), (1.01, False)])
def test_a_near_miss_suggests_isolation(dumps, gain, suggested):
    np.save(dumps / "001_conv_1.npy", np.load(dumps / "001_conv_1.npy") * np.float32(gain))
    report = compare("--no-torch")
    assert (report["passed"], "--isolate" in "".join(report["notes"])) == (gain == 1, suggested)


def test_isolation_passes_on_sound_kernels(dumps):
    report = compare("--no-torch", "--isolate")
    assert report["passed"] and f"{dumps.name} tuned" in report["layers"][3]["checks"]


def test_isolation_states_the_tolerance_of_fused_kernels_too(dumps):
    text = unetcl("compare", "--no-torch", "--isolate").stdout
    assert "tolerance 1e-05" in text and f"{dumps.name} tuned: tolerance 0.0001" in text


def test_two_devices_are_compared_with_each_other_each_by_its_precision(dumps):
    shutil.copytree(dumps, dumps.with_name("gpu-2"))
    run = json.loads(Path("results/run.json").read_text())
    run["devices"].append({**run["devices"][0], "label": "gpu-2", "precision": "fp16"})
    run["dumps"]["devices"].append("gpu-2")
    Path("results/run.json").write_text(json.dumps(run))
    for folder in dumps, dumps.with_name("gpu-2"):
        np.save(folder / "001_conv_1.npy", np.load(folder / "001_conv_1.npy") * np.float32(1.001))
    report = compare("--no-torch")
    assert failed(report) == [("conv_1", dumps.name)]
    assert report["layers"][1]["checks"][f"gpu-2 vs {dumps.name}"]["error"] == 0


def test_numpy_against_itself_is_no_pass():
    infer("--device", "numpy")
    report = compare("--no-torch")
    assert not report["passed"] and report["verdict"].startswith("NOT CHECKED: the last run used NumPy alone")


def test_pytorch_joins_where_it_is_installed():
    pytest.importorskip("torch")
    infer("--device", "numpy")
    report = compare()
    assert report["passed"] and all("torch" in layer["checks"] for layer in report["layers"])
    assert "no kernel was checked" in report["notes"][0]


def edit_run(**fields):
    path = Path("results/run.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: shutil.rmtree("results"), "Run `unetcl infer IMAGE` first"),
        (lambda: Path("results/run.json").write_text("{"), "is damaged"),
        (lambda: edit_run(devices=7), "is damaged"),
        (lambda: edit_run(format_version=2), "newer unetcl"),
        (lambda: edit_run(dumps=None), "wrote no dumps"),
        (lambda: edit_run(model={"path": "model", "sha256": "0", "read_options": {}}), "hash differs"),
        (lambda: Path("results/image/input.npy").unlink(), "missing or damaged"),
        (lambda: np.save("results/image/input.npy", np.zeros((1, 2, 4, 4))), "cannot take 1×2×4×4"),
        (lambda: Path("results/image/numpy/index.json").write_text('{"format_version": 2}'), "newer unetcl"),
        (lambda: Path("results/image/numpy/index.json").write_text('{"format_version": 1}'), "is damaged"),
        (lambda: shutil.rmtree("model"), "name it with -w"),
    ],
)
def test_unusable_run_gets_a_clear_error(spoil, words):
    infer("--device", "numpy")
    spoil()
    result = unetcl("compare", "--no-torch")
    assert result.exit_code == 2 and words in result.stderr


def test_model_that_has_moved_can_be_named(dumps):
    Path("model").rename("moved")
    assert compare("--no-torch", "-w", "moved")["passed"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_stands_alone_and_names_stay_text(device):
    name = '../"><script>alert(1)</script>\x1b'
    infer("--device", device, graph=renamed({"conv_4": name}))
    (path,) = Path("results/image").glob("*/004_*.npy")
    change(path, (0, 0, 0, 0), 99)
    result = unetcl("compare", "--no-torch", "--report", "report.html")
    assert result.exit_code == 1 and "\x1b" not in result.stdout
    page = Page(Path("report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags and f"First diverging layer: {name}" in page.text
    assert all(link.startswith(("data:image/", "#")) for link in page.links)
    assert page.tags.count("section") == len(GRAPH.layers) and page.tags.count("img") > 2 * len(GRAPH.layers)


def test_report_replaces_a_report_but_no_other_file(dumps):
    Path("notes.html").write_text("mine")
    assert unetcl("compare", "--report", "notes.html").exit_code == 2
    assert Path("notes.html").read_text() == "mine"
    assert all(compare("--no-torch", "--report", "new/report.html")["passed"] for _ in range(2))


@pytest.mark.parametrize("classes", [2, 5])
def test_masks_of_several_classes_from_logits_agree(device, classes):
    graph = random_unet(4, 1, outputs=classes)
    infer("--device", device, graph=Graph(graph.nodes[:-1], (graph.nodes[-2].name,)))
    report = compare("--no-torch")
    assert report["passed"] and report["masks"][-1]["pixels"] == 11 * 14


def test_the_mask_of_a_model_with_two_outputs_is_that_of_the_head_asked_for(device):
    graph = random_unet(4, 1, outputs=3)
    other = Node("other", ops.Channels((1,)), (graph.nodes[-2].name,))
    for flags in [], ["--head", "other"]:
        infer("--device", device, *flags, graph=Graph((*graph.nodes, other), (*graph.outputs, "other")))
        assert compare("--no-torch")["passed"]


def test_a_volume_is_compared_isolated_and_reported(device):
    infer(
        "--device", device, "--device", "numpy", graph=random_unet(4, 1, outputs=2, rank=3), size=(6, 10, 12)
    )
    report = compare("--no-torch", "--report", "report.html")
    assert report["passed"] and "slices 0 to 6" in report["notes"][0]
    assert {mask["pixels"] for mask in report["masks"]} == {6 * 10 * 12}
    assert compare("--no-torch", "--isolate")["passed"]
    change(next(Path("results/image").glob("?pu/004_conv_4.npy")), (0, 2, 5, 7, 1), 99)
    assert "at [0, 2, 5, 7, 1]" in compare("--no-torch")["verdict"]
