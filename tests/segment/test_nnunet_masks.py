import json

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import unetcl
from tests.segment.nnunet_cases import DATA, NAMES, assert_like_nnunet, expected


def case(name):
    """The pixels in z, y, x, their spacing, and what turns a mask to the file's order."""
    files = sorted((DATA / name / "images").glob("case_*"))
    if name == "png":
        return np.asarray(Image.open(files[0])), None, np.asarray
    if name == "tiff":
        spacing = json.loads(files[0].with_name("case.json").read_text())["spacing"]
        return np.stack(list(map(tifffile.imread, files)), -1), spacing, np.asarray
    images = [nibabel.load(file) for file in files]
    pixels = np.stack([np.asarray(image.dataobj).T for image in images], -1)
    return pixels, images[0].header.get_zooms()[::-1], np.transpose


ARRAYS = [name for name in NAMES if name != "smaller_than_patch"]  # that one is reoriented, so needs its file


@pytest.mark.parametrize("name", ARRAYS)
def test_masks_and_probabilities_are_nnunets(name):
    model, (pixels, spacing, turn) = unetcl.load(DATA / name / "model", device="numpy"), case(name)
    assert_like_nnunet(turn(model.segment(pixels, spacing=spacing, tta=False)), expected(name)["no_tta"])
    found, reference = model.predict(pixels, spacing=spacing), expected(name)["probabilities"]
    difference = np.abs(found.reshape(-1, *found.shape[-3:])[::3, ::3, ::3] - reference)
    # With several folds, nnU-Net's fp16 sums are not followed, and differ where their weights underflow.
    assert np.percentile(difference, 95 if name == "residual_regions" else 100) < 1e-3


@pytest.mark.parametrize("name", ["old_lowres_anisotropic", "slices"])
def test_a_device_blends_and_decides_as_nnunet_does(name, device):
    model, (pixels, spacing, turn) = unetcl.load(DATA / name / "model", device=device), case(name)
    assert_like_nnunet(turn(model.segment(pixels, spacing=spacing)), expected(name)["mask"])


def test_one_fold_can_be_chosen_by_number_or_by_its_path():
    pixels, spacing, turn = case("residual_regions")
    folder, reference = DATA / "residual_regions" / "model", expected("residual_regions")["fold_1"]
    model = unetcl.load(folder, folds=[1], device="numpy")
    assert_like_nnunet(turn(model.segment(pixels, spacing=spacing)), reference)
    mask = model.segment(pixels, spacing=spacing, tta=False)
    for path in folder / "fold_1", folder / "fold_1" / "checkpoint_final.pth":
        found = unetcl.load(path, device="numpy").segment(pixels, spacing=spacing, tta=False)
        np.testing.assert_array_equal(found, mask)


def test_a_volume_without_a_spacing_gets_a_notice(caplog):
    unetcl.load(DATA / "plain" / "model", device="numpy").segment(np.ones((9, 9, 9)), tta=False)
    assert "has no spacing" in caplog.text


def test_a_spacing_in_the_wrong_unit_is_refused_at_once():
    with pytest.raises(unetcl.InputError, match="same unit"):
        unetcl.load(DATA / "plain" / "model", device="numpy").segment(np.ones((9, 9, 9)), spacing=1000)


def test_an_empty_volume_gives_a_mask_of_its_size():
    model = unetcl.load(DATA / "residual_regions" / "model", device="numpy")
    assert model.segment(np.zeros((3, 4, 5, 2)), spacing=1.2, tta=False).shape == (3, 4, 5)
