import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.batch import zoo
from tests.batch.commands import counts, infer, listing, scratch, use_model  # noqa: F401
from tests.segment.nnunet_cases import DATA, NAMES, assert_like_nnunet, expected
from unetcl.graph import Graph, Node, ops

MONAI = DATA.parent / "monai"


def read(path):
    if str(path).endswith(".gz"):
        return np.asarray(nibabel.load(path).dataobj)
    return tifffile.imread(path) if str(path).endswith(".tif") else np.asarray(Image.open(path))


def nnunet(name, *arguments, **options):
    return infer(*arguments, "-w", DATA / name / "model", **options)


def shifting(*kernel):
    """A network whose output is the input one step further along its first axis."""
    weights = np.zeros((1, 1, *kernel), np.float32)
    weights.flat[-1] = 20
    conv = ops.Conv(weights, np.float32([-10]), padding="same")
    return Graph((Node("x", ops.Input.of(1, len(kernel))), Node("y", conv, ("x",))), ("y",))


def shifted(values, axis):
    result = np.roll(values > 127, -1, axis)
    np.moveaxis(result, axis, 0)[-1] = 0
    return result


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_gives_nnunets_own_mask(name):
    first = min((DATA / name / "images").glob("case_*"))
    nnunet(name, first, "--no-dump")
    mask = Path("results", first.name.replace("0000", "mask"))
    assert_like_nnunet(read(mask), expected(name)["mask"])
    if first.suffix == ".gz":
        np.testing.assert_array_equal(nibabel.load(mask).affine, nibabel.load(first).affine)


@pytest.mark.parametrize("kernel", [(1, 1), (1, 1, 1)])
def test_floats_are_scaled_alike_in_all_of_a_files_volumes(kernel):
    conv = ops.Conv(np.ones((1, 1, *kernel), np.float32), np.zeros(1, np.float32))
    use_model(Graph((Node("x", ops.Input.of(1, len(kernel))), Node("y", conv, ("x",))), ("y",)))
    nibabel.save(
        nibabel.Nifti1Image(np.ones((6, 5, 4, 1), "f4") * np.float32([0.9, 200]), np.eye(4)), "a.nii"
    )
    infer("a.nii", "--no-dump", "--preprocess", "unit", "--activation", "none", "--probabilities")
    np.testing.assert_allclose(np.unique(np.load("results/a_prob.npy")), [0.9 / 255, 200 / 255], rtol=1e-6)


def test_a_case_is_done_again_when_its_spacing_is_corrected():
    shutil.copytree(DATA / "tiff" / "images", "in")
    flags = "in", "-w", DATA / "tiff" / "model", "--no-tta"
    assert [counts(*flags), counts(*flags)] == [(1, 0, 0), (0, 1, 0)]
    Path("in/case.json").write_text('{"spacing": [1.5, 1.25, 1.25]}')
    assert counts(*flags) == (1, 0, 0)


def test_a_case_is_all_its_files_and_is_done_again_when_any_changes():
    shutil.copytree(DATA / "residual_regions" / "images", "in")
    flags = "in", "-w", DATA / "residual_regions" / "model", "--no-tta"
    assert counts(*flags) == (1, 0, 0)
    assert listing() == ["case_mask.nii.gz", "run.json"]
    assert_like_nnunet(read("results/case_mask.nii.gz"), expected("residual_regions")["no_tta"])
    assert counts(*flags) == (0, 1, 0)
    shutil.copy("in/case_0000.nii.gz", "in/case_0001.nii.gz")
    assert counts(*flags) == (1, 0, 0)
    assert counts(*flags, "--folds", "1") == (1, 0, 0)


def test_a_spacing_in_micrometres_is_converted_as_simpleitk_does():
    scan = nibabel.load(DATA / "slices" / "images" / "case_0000.nii.gz")
    small = nibabel.Nifti1Image(scan.dataobj, scan.affine * [1000, 1000, 1000, 1])
    small.header.set_xyzt_units("micron")
    nibabel.save(small, "a.nii.gz")
    nnunet("slices", "a.nii.gz", "--no-dump")
    assert_like_nnunet(read("results/a_mask.nii.gz"), expected("slices")["mask"])


def test_a_missing_channel_is_never_made_up():
    shutil.copy(DATA / "residual_regions" / "images" / "case_0000.nii.gz", ".")
    assert "channel" in nnunet("residual_regions", "case_0000.nii.gz", status=2).stderr
    Image.fromarray(zoo.noise(40, 40)).save("grey_0000.png")
    assert "1 of the model's 3 channels" in nnunet("png", "grey_0000.png", status=2).stderr


def test_a_picture_is_not_taken_for_a_volume():
    Image.fromarray(zoo.noise(40, 40)).save("slice.png")
    assert "is no volume" in nnunet("plain", "slice.png", status=2).stderr


def test_the_flags_match_a_monai_pipeline():
    flags = "--clip -60,160 --preprocess none --mean -60 --std 220 --orient ras --spacing 1.5,1.2,2"
    result = infer(
        MONAI / "scan.nii.gz", "-w", MONAI / "unet_3d.onnx", *flags.split(), "--probabilities", "--no-dump"
    )
    reference = np.load(MONAI / "expected.npz")["scan_probabilities"]
    np.testing.assert_allclose(np.load("results/scan_prob.npy"), reference, atol=1e-4)
    np.testing.assert_array_equal(read("results/scan_mask.nii.gz"), reference.argmax(-1))
    assert "turned to RAS; spacing 1.5×1.2×2; windows of 8×12×8 that overlap by 0.5" in result.stdout


@pytest.mark.parametrize(
    ("file", "flags", "axis"),
    [
        ("a.nii.gz", "", 0),
        ("a.nii.gz", "--axes zyx", 2),
        ("a.tif", "", 0),
        ("a.tif", "--axes xyz", 2),
        ("a.npy", "--axes xyz", 0),
    ],
)
def test_a_network_gets_the_axes_in_the_order_of_the_files_own_library(file, flags, axis):
    values = zoo.noise(5, 6, 7)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "a.nii.gz")
    tifffile.imwrite("a.tif", values)
    np.save("a.npy", values)
    use_model(shifting(3, 1, 1))
    infer(file, *flags.split(), "--no-dump")
    (mask,) = Path("results").glob("a_mask.*")
    np.testing.assert_array_equal(read(mask) > 0, shifted(values, axis))


@pytest.mark.parametrize(("flags", "axis"), [("", 0), ("--axes zyx", 1)])
def test_a_2d_network_takes_a_nifti_slice_by_slice(flags, axis):
    values = zoo.noise(5, 6, 7)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "a.nii.gz")
    use_model(shifting(3, 1))
    infer("a.nii.gz", *flags.split())
    np.testing.assert_array_equal(read("results/a_mask.nii.gz") > 0, shifted(values, axis))


def test_each_volume_of_a_series_runs_alone():
    values = zoo.noise(5, 6, 7, 2)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "a.nii.gz")
    use_model(shifting(1, 1, 3))
    infer("a.nii.gz", "--no-dump", "--probabilities")
    np.testing.assert_array_equal(read("results/a_mask.nii.gz") > 0, shifted(values, 2))
    found = np.load("results/a_prob.npy")[..., 0]
    np.testing.assert_array_equal(np.moveaxis(found, 0, 3) > 0.5, shifted(values, 2))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("statistics", [None, "frame", "stack"])
def test_statistics_are_a_frames_or_the_stacks(rank, statistics):
    values = zoo.noise(5, 6, 7) // np.uint8([1, 2, 3, 4, 5])[:, None, None]
    tifffile.imwrite("a.tif", values)
    use_model(Graph((Node("x", ops.Input.of(1, rank)), Node("y", ops.Identity(), ("x",))), ("y",)))
    flags = ["--clip", "10,200", "--preprocess", "zscore", "--activation", "none", "--probabilities"]
    infer("a.tif", "--no-dump", *flags, *["--statistics", statistics] * bool(statistics))
    over = (1, 2) if (statistics or ("frame" if rank == 2 else "stack")) == "frame" else None
    clipped = values.clip(10, 200)
    scaled = (clipped - clipped.mean(over, keepdims=True)) / clipped.std(over, keepdims=True)
    np.testing.assert_allclose(np.load("results/a_prob.npy")[..., 0], scaled, atol=1e-5)


def test_a_clip_below_zero_is_printed_legibly():
    tifffile.imwrite("a.tif", zoo.noise(5, 6, 7))
    use_model(Graph((Node("x", ops.Input.of(1, 3)), Node("y", ops.Identity(), ("x",))), ("y",)))
    assert "clipped to [-1000, -200]" in infer("a.tif", "--no-dump", "--clip", "-1000,-200").stdout


def test_a_volumes_dumps_cover_one_stated_window():
    result = nnunet("plain", DATA / "plain" / "images" / "case_0000.nii.gz", "--no-tta")
    assert json.loads(Path("results/run.json").read_text())["dumps"]["window"] == [4, 4, 4, 20, 20, 20]
    assert np.load("results/case/input.npy").shape == (1, 1, 16, 16, 16)
    assert "slices 4 to 20, rows 4 to 20, columns 4 to 20" in result.stdout


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--patch 8x8", "takes DxHxW"),
        ("--patch 8xax8", "not a list of numbers"),
        ("--overlap 1", "below 1"),
        ("--orient RAR", "one each of"),
        ("--clip 5,1", "a low and a higher"),
        ("--spacing 1,0,1", "positive"),
        ("--spacing 1,2", "one number or three"),
        ("--folds 0", "no such folder"),
    ],
)
def test_a_flag_that_cannot_be_met_is_refused_before_anything_is_written(flags, said):
    assert said in infer(MONAI / "scan.nii.gz", "-w", MONAI / "unet_3d.onnx", *flags.split(), status=2).stderr
    assert not Path("results").exists()


def test_pieces_that_are_written_on_several_threads_give_the_same_files(monkeypatch):
    use_model(shifting(3, 1, 1))
    monkeypatch.setattr("unetcl.segment.blend.RESULT_VALUES", 100)
    voxels = np.random.default_rng(0).integers(0, 256, (30, 20, 25), np.uint8)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "a.nii.gz")
    flags = "a.nii.gz", "--no-dump", "--tile", 8, "--probabilities"
    infer(*flags, "-o", "alone")
    monkeypatch.setattr("unetcl.batch.stages.Stages._writing_threads", lambda *_: 4)
    infer(*flags)
    assert np.array_equal(read("results/a_mask.nii.gz"), shifted(voxels, 0))
    for name in "a_mask.nii.gz", "a_overlay.png", "a_prob.npy":
        assert Path("results", name).read_bytes() == Path("alone", name).read_bytes()


@pytest.mark.filterwarnings("error")
def test_a_fault_met_while_the_devices_open_is_told_once():
    use_model(shifting(3, 1, 1))
    voxels = np.random.default_rng(0).integers(0, 256, (60, 60, 60), np.uint8)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "a.nii.gz")
    Path("a.nii.gz").write_bytes(Path("a.nii.gz").read_bytes()[:-5000])
    assert infer("a.nii.gz", "--no-dump", status=2).stderr.count("cut short") == 1
    assert not listing()
