"""One image. tests/jobs has the rest."""

import csv
import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from tests.batch import zoo
from tests.batch.commands import draw, infer, listing, read, report, scratch, start, use_model  # noqa: F401
from unetcl.cli import main
from unetcl.graph import ops


def compare(verdict="NOT CHECKED"):
    """The default is what compare says where nothing fails, but only NumPy ran."""
    output = CliRunner().invoke(main, ["compare", "--no-torch"]).stdout
    assert verdict in output and "FAIL" not in output, output


def test_one_image_gets_a_mask_an_overlay_and_dumps_and_a_report():
    mask = draw("a.png")
    text = infer("a.png").stdout
    assert {"a_mask.png", "a_overlay.png", "run.json", "a/input.npy", "a/numpy/000_input.npy"} < set(
        listing()
    )
    np.testing.assert_array_equal(read("results/a_mask.png"), mask)
    np.testing.assert_array_equal(read("results/a/numpy/mask.png"), mask)
    assert np.load("results/a/input.npy").shape == (1, 1, 14, 18)
    for fact in "model", "unit (0 to 1)", "NumPy", "12×16", "Time", "a_mask.png (", "3 layers from numpy":
        assert fact in text
    compare()


def test_two_devices_each_run_the_image_and_are_compared(device):
    use_model(zoo.plain())
    draw("a.png", 30, 41)
    text = infer("a.png", "--device", device).stdout
    assert "0 of 1,230 mask pixels differ" in text and "building or loading kernels" in text
    run = json.loads(Path("results/run.json").read_text())
    assert [entry["selector"] for entry in run["devices"]] == ["numpy", device]
    assert run["format_version"] == 1 and len(run["dumps"]["devices"]) == 2
    compare("PASS")


@pytest.mark.parametrize("size", [(101, 75), (5, 7), (1, 1)])
def test_any_size_gets_a_mask_of_that_size(size):
    mask = draw("a.png", *size)
    infer("a.png")
    np.testing.assert_array_equal(read("results/a_mask.png"), mask)


def test_a_large_images_dumps_cover_one_stated_window():
    mask = draw("a.png", 600, 700)
    assert "rows 172 to 428, columns 222 to 478" in infer("a.png").stdout
    np.testing.assert_array_equal(
        np.load("results/a/input.npy")[0, 0, 1:-1, 1:-1] > 0.5, mask[172:428, 222:478] > 0
    )
    np.testing.assert_array_equal(read("results/a/numpy/mask.png"), mask)
    compare()


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (zoo.plain, ["--tta", "--min-size", 3]),
        (zoo.plain, ["--resize"]),
        (zoo.residual, ["--threshold", 0.3]),
        (zoo.instance_norm, ["--tile", 16]),
        (zoo.fixed_size, []),
        (zoo.half_size, []),
        (zoo.growing, []),
    ],
)
def test_compare_passes_whatever_the_options(make, flags):
    use_model(make(), trained_size=(16, 24))
    draw("a.png", 30, 41)
    infer("a.png", *flags)
    assert read("results/a_mask.png").shape[:2] == (30, 41)
    compare()


def test_dumps_are_replaced_whole_but_keep_the_users_files():
    draw("a.png")
    infer("a.png")
    Path("results/a/numpy/notes.txt").write_text("mine")
    use_model(zoo.passing())
    assert report("a.png")["images"]["done"] == 1
    names = "000_input.npy", "001_affine_1.npy", "index.json", "mask.png", "notes.txt"
    assert listing("results/a") == ["input.npy", *(f"numpy/{name}" for name in names)]


def test_probabilities_threshold_and_activation():
    draw("a.png")
    logits = read("a.png") / 255 * 10 - 5
    infer("a.png", "--no-dump", "--no-overlay", "--probabilities", "--threshold", 0.9, "--tile", 5)
    assert listing() == ["a_mask.png", "a_prob.npy", "run.json"]
    np.testing.assert_allclose(np.load("results/a_prob.npy")[..., 0], 1 / (1 + np.exp(-logits)), atol=1e-6)
    np.testing.assert_array_equal(read("results/a_mask.png") > 0, logits > np.log(9))
    infer("a.png", "--no-dump", "--probabilities", "--activation", "none")
    np.testing.assert_allclose(np.load("results/a_prob.npy")[..., 0], logits, atol=1e-5)


def test_objects_are_whole_across_tiles_and_small_ones_are_removed():
    image = np.zeros((20, 20), np.uint8)
    image[2:14, 4:8] = image[17, 17] = 255
    cv2.imwrite("a.png", image)
    infer("a.png", "--tile", 5, "--min-size", 30, "--objects")
    (row,) = csv.DictReader(Path("results/a_objects.csv").read_text().splitlines())
    assert (row["area"], row["centroid_x"], row["top"]) == ("48", "5.50", "2")
    assert np.count_nonzero(read("results/a_mask.png")) == 48


def test_a_stack_gets_a_stack_of_masks():
    stack = zoo.noise(3, 20, 30)
    tifffile.imwrite("a.tif", stack, photometric="minisblack")
    infer("a.tif", "--tile", 16, "--probabilities")
    np.testing.assert_array_equal(tifffile.imread("results/a_mask.tif") > 0, stack > 127)
    np.testing.assert_array_equal(np.load("results/a_prob.npy")[..., 0] > 0.5, stack > 127)
    compare()


def test_an_overlay_drawn_from_pieces_is_that_of_the_whole_image(monkeypatch):
    monkeypatch.setattr("unetcl.images.overlay.MAX_SIDE", 20)
    draw("a.npy", 50, 59)
    infer("a.npy", "--no-dump", "-o", "whole")
    monkeypatch.setattr("unetcl.batch.picture._SMALL", 0)
    infer("a.npy", "--no-dump", "--tile", 7)
    assert read("results/a_overlay.png").shape == (17, 20, 3)
    np.testing.assert_array_equal(read("results/a_overlay.png"), read("whole/a_overlay.png"))


def test_channels_choose_a_band():
    bands = zoo.noise(9, 11, 4)
    np.save("a.npy", bands)
    assert "--channels" in infer("a.npy", status=2).stderr
    infer("a.npy", "--channels", 2)
    np.testing.assert_array_equal(read("results/a_mask.png") > 0, bands[..., 2] > 127)


def test_a_mask_of_one_class_gets_a_warning_with_the_outputs_range():
    use_model(zoo.passing(ops.Activation("clip", 0.6, 0.8)))
    draw("a.png")
    warning = infer("a.png").stderr
    assert "all class 1" in warning and "0.6 to 0.8" in warning and "--threshold" in warning
    assert "all class" not in infer("a.png", "--threshold", 0.7).stderr


def test_twelve_bit_data_and_nan_are_reported():
    cv2.imwrite("a.png", zoo.noise(8, 8).astype(np.uint16) * 16)
    assert "a.png: The 16-bit values" in infer("a.png").stderr
    assert "16-bit" not in infer("a.png", "--preprocess", "minmax").stderr
    np.save("b.npy", np.array([[np.nan, 1, 0]], np.float32))
    assert "b.npy: NaN or infinity in 1 of" in infer("b.npy").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "missing.png does not exist"),
        (["text.png"], "not an image"),
        (["a.png", "--resize"], "trained"),
        (["a.png", "--max-memory", "lots"], "such as 4G"),
        (["a.png", "--max-memory", "10M"], "the memory limit is 10M"),
        (["a.png", "--threshold", "nan"], "must be a number"),
        (["a.png", "--channels", "red"], "band numbers"),
        (["a.png", "--mean", "1,2"], "--mean has 2 values"),
        (["a.png", "--scheduler", ""], "address is empty"),
        (["a.png", "--dump", "--scheduler", "tcp://127.0.0.1:1"], "Leave out"),
    ],
)
def test_a_wrong_call_is_explained_and_writes_nothing(arguments, message):
    draw("a.png")
    Path("text.png").write_text("hello")
    assert message in infer(*arguments, status=2).stderr
    assert not os.path.exists("results")


def test_without_opencl_numpy_stands_in_and_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr("unetcl.backends.opencl.runtime.devices._discover", list)
    mask = draw("a.png")
    assert "No OpenCL driver" in infer("a.png", device=None).stderr
    np.testing.assert_array_equal(read("results/a/numpy/mask.png"), mask)
    assert "no GPU" in infer("a.png", device="gpu", status=2).stderr


def test_no_dump_imports_only_what_it_needs_and_needs_no_home():
    mask = draw("a.png")
    heavy = {"h5py", "onnx", "rich", "tifffile", "dask", "torch", "unetcl.validate", "concurrent.futures"}
    before = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)))"
    nowhere = str(Path("a.png/home").absolute())  # cannot be made, even by root
    env = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "UNETCL_CACHE_DIR"], nowhere)
    process = start("a.png", "--no-dump", before=before, env=env)
    assert process.communicate()[0].endswith("set()\n") and process.returncode == 0
    np.testing.assert_array_equal(read("results/a_mask.png"), mask)
