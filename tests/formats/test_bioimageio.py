import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml
from click.testing import CliRunner

import unetcl
from tests.batch import zoo
from tests.batch.commands import infer, scratch  # noqa: F401
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.cli import main
from unetcl.errors import ModelError
from unetcl.formats.open import open_model
from unetcl.formats.store import read_store, write_store
from unetcl.validate.package_test import check_package

DATA = Path(__file__).parents[1] / "data" / "bioimageio"
NAMES = sorted(path.stem for path in DATA.glob("*.zip") if path.stem != "torchscript")


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setattr("unetcl.validate.package_test.open_engine", lambda graph, *_: NumpyEngine(graph))


def unpacked(name="range_softmax", change=lambda description: None):
    shutil.unpack_archive(DATA / f"{name}.zip", folder := Path("package"))
    (path,) = folder.glob("*.yaml")
    change(description := yaml.safe_load(path.read_text()))
    path.unlink()
    (folder / "rdf.yaml").write_text(yaml.safe_dump(description))
    return folder


def refusal(path):
    with pytest.raises(ModelError) as caught:
        open_model(Path(path))
    return str(caught.value)


@pytest.mark.parametrize("name", NAMES)
def test_a_package_matches_bioimageio_core(name):
    source = open_model(DATA / f"{name}.zip")
    assert check_package(source)["match"]
    write_store(source, Path("extracted"))
    assert read_store(Path("extracted")).recipe == source.recipe


@pytest.mark.parametrize("path", ["nuclei_broad", "nuclei_broad/v0_4_9.bioimageio.yaml", "two_inputs"])
def test_a_published_package_matches_its_test_tensors(test_data, path):
    assert check_package(open_model(test_data / "packages" / path))["match"]


@pytest.mark.parametrize(
    ("name", "channels"), [("range_softmax", 1), ("fixed_channels_last", -1), ("volume_0_4", -1)]
)
def test_infer_needs_no_flags_and_takes_a_npy_on_the_packages_axes(name, channels):
    infer(unpacked(name) / "in0.npy", "-w", "package", "--probabilities")
    expected = np.moveaxis(np.load("package/out0.npy"), channels, -1)[0]
    np.testing.assert_allclose(np.load("results/in0_prob.npy"), expected, atol=1e-4)


def test_a_stack_reaches_the_network_on_the_packages_axes():
    yxzc, expected = (np.load(unpacked("volume_0_4") / name)[0] for name in ("in0.npy", "out0.npy"))
    tifffile.imwrite("a.tif", yxzc.transpose(2, 3, 0, 1), imagej=True, metadata={"axes": "ZCYX"})
    infer("a.tif", "-w", "package", "--no-dump")
    np.testing.assert_array_equal(
        tifffile.imread("results/a_mask.tif") > 0, expected[..., 0].transpose(2, 0, 1) > 0.5
    )


def test_several_outputs_have_their_names_and_their_own_steps():
    folder = unpacked("two_by_two")
    pixels = np.concatenate([np.load(folder / f"in{n}.npy")[0] for n in range(2)]).transpose(1, 2, 0)
    model = unetcl.load(folder, device="numpy")
    found = model.predict(pixels)
    for name, channels in model.outputs.items():
        expected = np.load(folder / f"{name}.npy")[0].transpose(1, 2, 0)
        np.testing.assert_allclose(found[..., channels], expected, atol=1e-3, rtol=1e-3)
    np.testing.assert_array_equal(model.segment(pixels), found[..., :2].argmax(-1))


def test_a_larger_image_runs_in_tiles_of_the_packages_size_less_its_halo():
    source = open_model(unpacked("fixed_channels_last", lambda d: d["outputs"][0].pop("postprocessing")))
    pixels = zoo.noise(24, 24, 2)
    x = ((pixels - np.float32([90, 120])) / np.float32([40, 70])).clip(-1, 1.5)
    top, bottom = (NumpyEngine(source.graph).run(x[None, at : at + 16], RunSpec())[0] for at in (0, 8))
    found = unetcl.load("package", device="numpy").predict(pixels)
    np.testing.assert_allclose(found, np.concatenate([top[:12], bottom[4:]]), atol=1e-4)


def test_a_flag_replaces_the_packages_scaling():
    pixels, folder = zoo.noise(8, 8, 2), unpacked()
    found = unetcl.load(folder, device="numpy", preprocess="unit", activation="none").predict(pixels)
    bare = unetcl.load(folder / "weights.onnx", device="numpy", preprocess="unit", activation="none")
    np.testing.assert_allclose(found, bare.predict(pixels), atol=1e-6)


def test_format_0_3_and_a_zip_with_a_top_folder_and_a_url_are_read():
    def older(description):
        description["format_version"] = "0.3.2"
        description["weights"]["onnx"]["source"] = "https://example.com/api/files/weights.onnx/content"
        del description["type"]

    (unpacked("volume_0_4", older) / "README.md").unlink()
    assert check_package(open_model(Path(shutil.make_archive("a", "zip", ".", "package"))))["match"]


def test_inspect_says_whether_the_test_tensors_match():
    def inspect(path):
        result = CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False)
        return result.exit_code, result.stdout.splitlines()[-1].removeprefix("Test tensors").strip()[:19]

    assert inspect(DATA / "range_softmax.zip") == (0, "out0 matches: 0 of ")
    folder = unpacked(change=lambda d: d["inputs"][0]["preprocessing"].append({"id": "sigmoid"}))
    assert inspect(folder) == (1, "out0 DOES NOT MATCH")
    (folder / "out0.npy").unlink()
    assert inspect(folder) == (0, "not run. The packag")


def ending_in(op, description, keep, **attributes):
    """Gives the unpacked network an output of this op on its own one, which it may `keep` too."""
    onnx = pytest.importorskip("onnx")
    graph = (model := onnx.load("package/weights.onnx")).graph
    graph.node.append(onnx.helper.make_node(op, [graph.output[0].name], ["last"], **attributes))
    graph.output.add(name="last")
    del graph.output[: int(not keep)], description["weights"]["onnx"]["sha256"]
    onnx.save(model, "package/weights.onnx")


def test_a_cast_of_class_numbers_leaves_the_scores_alone():
    def decided(description):
        ending_in("ArgMax", description, keep=False, axis=1)
        description["outputs"][0].update(data={"type": "uint8"}, postprocessing=[])

    folder = unpacked(change=decided)
    image, scores = (np.load(folder / name)[0] for name in ("in0.npy", "out0.npy"))
    mask = unetcl.load("package", device="numpy").segment(image.transpose(1, 2, 0))
    np.testing.assert_array_equal(mask, scores.argmax(0))


@pytest.mark.parametrize("op", ["ArgMax", "LogSoftmax"])
def test_test_tensors_match_though_the_last_op_is_left_out(op):
    def ended(description):
        ending_in(op, description, keep=False, axis=1)
        description["outputs"][0]["postprocessing"] = []

    folder = unpacked(change=ended)
    chances = np.load(folder / "out0.npy")
    expected = np.log(chances) if op == "LogSoftmax" else chances.argmax(1, keepdims=True)
    np.save(folder / "out0.npy", expected)
    assert check_package(open_model(folder))["match"]
    np.save(folder / "out0.npy", np.roll(expected, 1, -1))
    assert not check_package(open_model(folder))["match"]


def test_an_output_that_is_no_image_is_left_out():
    def with_a_vector(description):
        ending_in("ReduceMean", description, keep=True, axes=[2, 3], keepdims=0)
        description["outputs"].append({"id": "style", "axes": description["outputs"][0]["axes"][:2]})

    assert check_package(open_model(unpacked(change=with_a_vector)))["match"]


def weights(**fields):
    return lambda description: description["weights"]["onnx"].update(fields)


def step(id, **kwargs):
    return lambda description: description["outputs"][0]["postprocessing"].append(
        {"id": id, "kwargs": kwargs}
    )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (weights(sha256="0" * 64), "checksum"),
        (weights(source="../model/manifest.json"), "inside the package"),
        (weights(source=str(DATA / "chained.zip")), "inside the package"),
        (weights(source="https://example.com/other.onnx"), "fetches nothing"),
        (lambda d: d.update(weights={"pytorch_state_dict": {"source": "a.pt"}}), "from_torch"),
        (lambda d: d.update(format_version="0.6.0"), "0.3 to 0.5"),
        (lambda d: d.update(type="dataset"), "'dataset', but must be model"),
        (lambda d: d["inputs"][0]["axes"][1].update(channel_names=["a"]), "1 input channels"),
        (step("stardist_postprocessing"), "'stardist_postprocessing'"),
        (step("softmax", axis="x"), "the channel axis"),
        (step("scale_linear", gain=[1, 2], axis="channel"), "one number, or 3"),
    ],
)
def test_a_description_that_cannot_be_followed_is_refused_with_the_reason(change, said):
    assert said in refusal(unpacked(change=change))


def test_a_link_out_of_the_package_is_not_followed():
    (unpacked() / "weights.onnx").rename("outside.onnx")
    Path("package/weights.onnx").symlink_to("../outside.onnx")
    assert "leaves the package" in refusal("package")


@pytest.mark.parametrize(
    "text",
    [
        "a: !!python/object/apply:os.mkdir [ran]",
        "a: &a {x: 1}\nb: {<<: [*a, *a]}",
        "name: a\nname: b",
        "[" * 2000,
        "format_version: &a [*a]",
        "",
    ],
    ids=["object", "merge", "repeated", "deep", "circular", "empty"],
)
def test_yaml_builds_no_objects(text):
    Path("rdf.yaml").write_text(text)
    assert "rdf.yaml" in refusal("rdf.yaml")
    assert not Path("ran").exists()


def with_entry(name, data):
    shutil.copy(DATA / "chained.zip", "a.zip")
    with zipfile.ZipFile("a.zip", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return Path("a.zip")


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "C:/x", "..\\x"])
def test_a_zip_with_a_path_that_leaves_it_is_refused(name):
    assert "would leave" in refusal(with_entry(name, b""))


@pytest.mark.parametrize(
    ("declared", "said"), [(10, "more than it declares"), (2**31, "far more than its own size")]
)
def test_a_zip_that_lies_about_its_size_or_is_a_bomb_is_refused(declared, said):
    data = bytearray(with_entry("big", bytes(4 << 20)).read_bytes())
    struct.pack_into("<I", data, data.rfind(b"PK\x01\x02") + 24, declared)
    Path("a.zip").write_bytes(data)
    assert said in refusal("a.zip")
