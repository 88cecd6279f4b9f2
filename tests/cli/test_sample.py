import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from unetcl.cli import main
from unetcl.images.sample import draw_sample

FILES = ["sample.npy", "sample.png", "sample_truth.png"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sample(*args):
    return CliRunner().invoke(main, ["sample", *args])


def test_png_array_and_truth_agree():
    report = json.loads(sample("new/a.b.png", "--seed", "4", "--size", "40x72", "--json").stdout)
    assert [Path(report[key]).name for key in ("image", "array", "truth")] == [
        "a.b.png",
        "a.b.npy",
        "a.b_truth.png",
    ]
    image, mask = draw_sample(4, 40, 72)
    np.testing.assert_array_equal(cv2.imread(report["image"]), image)
    np.testing.assert_array_equal(np.load(report["array"]), image, strict=True)
    np.testing.assert_array_equal(cv2.imread(report["truth"], cv2.IMREAD_UNCHANGED), mask * 255)


@pytest.mark.parametrize("deleted", [None, *FILES])
def test_an_earlier_sample_is_replaced(deleted):
    assert sample().exit_code == sample().exit_code == 0
    if deleted:
        os.remove(deleted)
    assert sample("--seed", "1").exit_code == 0
    assert sorted(os.listdir()) == FILES
    np.testing.assert_array_equal(np.load("sample.npy"), draw_sample(1)[0])


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("edited", [False, True])
def test_a_users_file_or_an_edited_sample_stops_all_writing(name, edited):
    if edited:
        sample()
    with open(name, "ab") as file:
        file.write(b"mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = sample("--seed", "1")
    assert (result.exit_code, f"{name} exists" in result.stderr) == (2, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["sample", "sample.npy", "."])
def test_other_ways_to_name_the_file(name):
    assert sample(name).exit_code == 0
    assert sorted(os.listdir()) == FILES


@pytest.mark.parametrize("args", [["a.jpg"], ["--size", "0x5"], ["--size", "99999x9"], ["--seed", "-1"]])
def test_a_wrong_call_writes_nothing(args):
    assert (sample(*args).exit_code, os.listdir()) == (2, [])


def test_a_place_that_cannot_be_written_is_named():
    Path("file").touch()
    result = sample("file/a.png")
    assert (result.exit_code, "a.png cannot be written" in result.stderr) == (2, True)
