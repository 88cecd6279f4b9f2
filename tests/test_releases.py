"""What each release stored still opens, and what it offered is still there.

scripts/fixtures/record_release.py made the fixtures, with the release itself.
"""

import inspect
import json
import tarfile
from operator import attrgetter
from pathlib import Path

import click
import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import unetcl
from unetcl.cli import main

RELEASES = sorted((Path(__file__).parent / "data/releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=attrgetter("name"))
BATCH = "infer images/a.png images/b.png -w model -o batch --device cpu --probabilities --json"


@pytest.fixture
def interface(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """The release's folder, as if its commands had run here."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(release / "stored.tar.xz") as tar:
        tar.extractall(filter="data")
    for path in Path().rglob("*.json*"):
        path.write_text(path.read_text().replace("{folder}", json.dumps(str(Path.cwd()))[1:-1]))
    for record in Path().glob("*/.unetcl/record.jsonl"):  # unpacking gave the images new change times
        header, *entries = map(json.loads, record.read_text().splitlines())
        for entry in entries:
            status = Path(entry["image"]).stat()
            entry["stamp"] = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        record.write_text("".join(json.dumps(line) + "\n" for line in [header, *entries]))


def unetcl_command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_every_flag_is_still_there(interface):
    context = click.Context(main)
    for name, flags in interface["commands"].items():
        parameters = main.get_command(context, name).params
        options = {flag: option for option in parameters for flag in option.opts + option.secondary_opts}
        for flag, then in flags.items():
            assert flag in options, (name, flag)
            option = options[flag]
            assert (0 if option.is_flag else option.nargs) == then["values"], (name, flag)
            assert set(then["choices"]) <= set(getattr(option.type, "choices", then["choices"])), (name, flag)


def test_every_name_and_parameter_is_still_there(interface):
    assert set(interface["names"]) <= {name for name in unetcl.__all__ if hasattr(unetcl, name)}
    assert set(interface["members"]) <= set(dir(unetcl.Model))
    for name, then in interface["parameters"].items():
        parameters = inspect.signature(attrgetter(name)(unetcl)).parameters
        for position, (parameter, kind, _) in enumerate(then):
            assert parameter in parameters, (name, parameter)
            assert kind == "KEYWORD_ONLY" or list(parameters)[position] == parameter, (name, parameter)
        required = {p.name for p in parameters.values() if p.default is p.empty and "VAR" not in p.kind.name}
        assert required <= {parameter for parameter, _, was_required in then if was_required}, name


def test_its_model_folder_gives_its_results(stored):
    model = unetcl.load("model", device="numpy")
    image = cv2.imread("images/b.png")[..., :: 1 if model.channel_order == "bgr" else -1]
    np.testing.assert_allclose(model.predict(image), np.load("batch/b_prob.npy"), atol=1e-4)


def test_its_batch_is_resumed(stored):
    before = cv2.imread("batch/b_mask.png")
    Path("batch/b_mask.png").unlink()
    images = json.loads(unetcl_command(BATCH))["images"]
    assert (images["done"], images["skipped"]) == (1, 1)
    np.testing.assert_array_equal(cv2.imread("batch/b_mask.png"), before)


def test_its_record_still_tells_its_results_from_edited_ones(stored):
    Path("batch/a_mask.png").write_bytes(b"corrected by hand")
    unetcl_command(f"{BATCH} --tta")
    assert [path.read_bytes() for path in Path("batch").glob("*edited*")] == [b"corrected by hand"]


def test_its_run_is_compared_and_a_fault_in_it_found(stored):
    assert "PASS" in unetcl_command("compare checked --no-torch")
    layer, file = list(json.loads(Path("checked/a/cpu/index.json").read_text())["layers"].items())[3]
    np.save(f"checked/a/cpu/{file}", np.load(f"checked/a/cpu/{file}") * np.float32(1.01))
    assert f"First diverging layer: {layer}" in unetcl_command("compare checked --no-torch", status=1)


def test_its_dumps_agree_with_new_ones_which_can_replace_them(stored):
    unetcl_command("infer images/a.png -w model -o today --device numpy")
    assert "PASS" in unetcl_command("compare checked/a/cpu today/a/numpy")
    unetcl_command("infer images/a.png -w model -o checked --device numpy")
    assert sorted(path.name for path in Path("checked/a").iterdir() if path.is_dir()) == ["numpy"]


def test_its_samples_are_recognised_as_samples(stored):
    before = Path("images/a.png").read_bytes()
    unetcl_command("sample images/a.png --seed 3")
    assert Path("images/a.png").read_bytes() != before
