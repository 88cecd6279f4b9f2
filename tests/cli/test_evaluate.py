import json

import nibabel
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from rasterio import Affine

from tests.images.files import Pillow, noise, save_map
from unetcl.cli import main

PREDICTED, TRUE = np.zeros((2, 16, 24), np.uint8)
PREDICTED[:8, :8], TRUE[:8, 2:12] = 1, 1  # 48 pixels agree, 16 are extra and 32 are missed
SCORES = {"dice": 96 / 144, "iou": 48 / 96, "precision": 48 / 64, "recall": 48 / 80}


def save(path, values, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        image = Pillow.fromarray(values)
        if palette:
            image.putpalette(palette)
        image.save(path, **options)
    return path


def run(*args):
    return CliRunner().invoke(main, ["evaluate", *map(str, args)], catch_exceptions=False)


def report(*args, status=0):
    result = run(*args, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def pairs(result, root):
    return {
        tuple(image[side][len(str(root)) + 1 :] for side in ("prediction", "truth"))
        for image in result["images"]
    }


@pytest.mark.parametrize(
    ("name", "values", "palette"),
    [
        ("t.png", TRUE, None),
        ("t.png", TRUE * 255, None),
        ("t.png", TRUE * np.uint16(65535), None),
        ("t.png", TRUE > 0, None),
        ("t.png", TRUE, [0, 0, 0, 128, 0, 0]),
        ("t.png", TRUE, [255, 255, 255, 128, 0, 0]),
        ("t.png", 1 - TRUE, [255, 255, 255, 0, 0, 0]),
        ("t.png", np.dstack([TRUE] * 3), None),
        ("t.png", np.dstack([TRUE * np.uint16(255)] * 3).astype(np.uint8), None),
        ("t.png", np.dstack([TRUE * 255, 0 * TRUE, 0 * TRUE]), None),
        ("t.png", np.dstack([TRUE * 255] * 4), None),
        ("t.gif", TRUE * 255, None),
        ("t.bmp", TRUE * 255, None),
        ("t.jpg", TRUE * 255, None),
        ("t.tif", TRUE, [0, 0, 0, 0, 200, 0]),
        ("t.tif", TRUE.astype(np.float32), None),
        ("t.npy", TRUE > 0, None),
        ("t.npy", TRUE.astype(np.int64), None),
    ],
)
def test_every_way_to_store_labels_scores_alike(tmp_path, name, values, palette):
    result = report(save(tmp_path / "p.png", PREDICTED * 255), save(tmp_path / name, values, palette))
    (scores,) = result["images"][0]["classes"]
    assert {key: scores[key] for key in ("class", *SCORES)} == pytest.approx({"class": 1, **SCORES})


def test_classes_stacks_and_ignored_pixels(tmp_path):
    predicted, true = noise(3, 20, 30) % 4, noise(3, 20, 30, seed=1) % 4
    true[:, :5] = 255
    for name, stack in ("p.tif", predicted), ("t.tif", true):
        tifffile.imwrite(tmp_path / name, stack, photometric="minisblack")
    classes = report(tmp_path / "p.tif", tmp_path / "t.tif", "--ignore", 255)["images"][0]["classes"]
    ours, theirs = predicted[:, 5:], true[:, 5:]
    expected = {
        n: ((ours == n) & (theirs == n)).sum() / ((ours == n) | (theirs == n)).sum() for n in (1, 2, 3)
    }
    assert {each["class"]: each["iou"] for each in classes} == pytest.approx(expected)
    assert "--ignore" in run(tmp_path / "p.tif", tmp_path / "t.tif").stderr


def test_summary_and_empty_masks(tmp_path):
    for name, predicted, true in ("a", PREDICTED, TRUE), ("b", 0 * TRUE, TRUE), ("c", 0 * TRUE, 0 * TRUE):
        save(tmp_path / f"p/{name}_mask.png", predicted * 255)
        save(tmp_path / f"t/{name}.png", true)
    result = report(tmp_path / "p", tmp_path / "t")
    assert [image["classes"][0]["dice"] for image in result["images"]] == [96 / 144, 0, None]
    (summary,) = result["classes"]
    assert (summary["images"], summary["mean"]["dice"], summary["pooled"]["dice"]) == (2, 48 / 144, 96 / 224)
    lines = [line.split() for line in run(tmp_path / "p", tmp_path / "t").stdout.splitlines()]
    assert lines[1] == ["a_mask.png", "a.png", "1", "0.6667", "0.5000", "0.7500", "0.6000"]


def test_names_are_matched_and_the_rest_listed(tmp_path):
    expected = {
        ("p/a_mask.png", "t/a.png"),
        ("p/b_mask.png", "t/b_truth.png"),
        ("p/c_mask.png", "t/C_GT.tif"),
        ("p/d.bmp_mask.png", "t/d.bmp"),
        ("p/d.png_mask.png", "t/d.png"),
        ("p/e.png", "t/mask_e.png"),
        ("p/f_mask.png", "t/f_mask.png"),
        ("p/g.1_mask.png", "t/g.1.npy"),
        ("p/x/h_mask.png", "t/x/h.png"),
        ("p/y/h_mask.png", "t/y/h.png"),
        ("p/z/i_mask.png", "t/i_label.png"),
    }
    ignored = (
        "p/a_overlay.png p/a_prob.npy p/a/input.npy p/a/cpu/mask.png p/a/cpu/001_conv.npy t/._a.png t/b.png"
    )
    for name in [*sum(expected, ()), *ignored.split(), "p/only_mask.png", "t/other.png"]:
        save(tmp_path / name, TRUE)
    result = report(tmp_path / "p", tmp_path / "t")
    assert pairs(result, tmp_path) == expected
    assert result["unmatched_predictions"] == [str(tmp_path / "p/only_mask.png")]
    assert result["unmatched_truth"] == [str(tmp_path / "t/other.png")]
    assert f"No truth for: {tmp_path / 'p/only_mask.png'}" in run(tmp_path / "p", tmp_path / "t").stdout


@pytest.mark.parametrize(
    ("predictions", "truth", "mask"),
    [
        ("results", "", "results/a_mask.png"),
        ("results", "a_truth.png", "results/a_mask.png"),
        ("results/a_mask.png", "", "results/a_mask.png"),
        ("", "", "a_mask.png"),
    ],
)
def test_photos_and_results_may_lie_with_the_truth(tmp_path, predictions, truth, mask):
    for name in "a.png", "a.npy", "a_truth.png", mask:
        save(tmp_path / name, TRUE)
    assert pairs(report(tmp_path / predictions, tmp_path / truth), tmp_path) == {(mask, "a_truth.png")}


def test_one_bad_pair_is_reported_and_the_rest_scored(tmp_path):
    for name, values in ("p/a.png", TRUE), ("t/a.png", TRUE), ("p/b.png", TRUE), ("t/b.png", TRUE.T):
        save(tmp_path / name, values)
    result = report(tmp_path / "p", tmp_path / "t", status=1)
    assert len(result["images"]) == 1
    assert "is 16×24" in result["failed"][0]["error"]


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("a.npy", TRUE / 2, "threshold them"),
        ("a.npy", np.full(TRUE.shape, np.nan), "class numbers are whole"),
        ("a.png", noise(16, 24, 3), "colours and no class numbers"),
        ("b.png", TRUE, "No prediction has a partner"),
        ("a_overlay.png", TRUE, "holds no masks"),
    ],
)
def test_what_cannot_be_scored_is_an_error(tmp_path, name, values, words):
    save(tmp_path / "p/a_mask.png", TRUE)
    save(tmp_path / "t" / name, values)
    result = run(tmp_path / "p", tmp_path / "t")
    assert (result.exit_code, words in result.stderr) == (2, True), result.output


def dice(*args):
    return {each["class"]: each["pooled"]["dice"] for each in report(*args)["classes"]}


def painted(*colours):
    return np.uint8(colours)[TRUE]


@pytest.mark.parametrize(
    ("values", "palette", "options", "notice"),
    [
        (TRUE, [255, 255, 255, 0, 0, 0], {}, "palette"),
        (1 - TRUE, [0, 0, 0, 0, 0, 0], {"transparency": 1}, ""),
        (painted((0, 0, 0, 0), (0, 0, 0, 255)), None, {}, ""),
        (painted((0, 0), (0, 255)), None, {}, ""),
        (painted((255, 255, 255, 0), (255, 0, 0, 255)), None, {}, ""),
        (painted((0, 0, 0, 0), (255, 255, 255, 0)), None, {}, ""),
        (painted((68, 1, 84, 255), (253, 231, 36, 255)), None, {}, ""),
        (painted((255, 255, 255), (0, 0, 200)), None, {}, ""),
        (painted((0, 0, 127), (127, 0, 0)), None, {}, "commonest"),
    ],
)
def test_a_perfect_prediction_scores_one_against_painted_labels(tmp_path, values, palette, options, notice):
    files = save(tmp_path / "p.png", TRUE * 255), save(tmp_path / "t.png", values, palette, **options)
    assert dice(*files) == {1: 1}
    said = run(*files).stderr
    assert notice in said if notice else not said


def test_an_empty_plot_is_an_empty_mask(tmp_path):
    purple = painted((68, 1, 84), (68, 1, 84))
    assert dice(save(tmp_path / "p.png", 0 * TRUE), save(tmp_path / "t.png", purple)) == {1: None}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("t.png", TRUE * np.arange(1, 25, dtype=np.uint16)),
        ("t.png", TRUE * 128),
        ("t.npy", TRUE * np.arange(70000, 70024)),
        ("t.png", TRUE[..., None] * (noise(16, 24, 3) | 1)),
    ],
)
def test_binary_merges_instances_and_is_suggested(tmp_path, name, values):
    files = save(tmp_path / "p.png", TRUE * 255), save(tmp_path / name, values)
    for pair in files, files[::-1]:
        assert "--binary" in run(*pair).stderr
        assert dice(*pair, "--binary") == {1: 1}


def test_inverted_labels_are_named(tmp_path):
    result = run(save(tmp_path / "p.png", TRUE * 255), save(tmp_path / "t.png", 255 - TRUE * 255))
    assert "inverse" in result.stderr


def test_negative_labels_can_be_ignored(tmp_path):
    true = TRUE.astype(int)
    true[:, :2] = -1
    files = save(tmp_path / "p.png", PREDICTED), save(tmp_path / "t.npy", true)
    assert "--ignore -1" in run(*files).stderr
    assert dice(*files, "--ignore", -1) == {1: 96 / 128}


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("mark", ["value", "nan", "mask"])
def test_no_data_on_either_side_is_not_scored(tmp_path, side, mark):
    files, valid = [tmp_path / "p.tif", tmp_path / "t.tif"], np.indices(TRUE.shape)[1] >= 2
    for number, values in enumerate([PREDICTED, TRUE]):
        if number != side:
            save_map(files[number], values)
        elif mark == "mask":
            save_map(files[number], values, valid)
        else:
            filler = np.uint8(255) if mark == "value" else np.float32("nan")
            save_map(files[number], np.where(valid, values, filler), nodata=float(filler))
    assert dice(*files) == {1: 96 / 128}


@pytest.mark.parametrize(
    ("image", "truth"),
    [
        ("case_00{}_0000", "case_00{}"),
        ("2{}_training", "2{}_manual1"),
        ("Image_0{}L", "Image_0{}L_1stHO"),
        ("im000{}", "im000{}.ah"),
        ("aachen_{}_19_leftImg8bit", "aachen_{}_19_gtFine_labelIds"),
        ("10{}_sat", "10{}_mask"),
        ("0001TP_{}", "0001TP_{}_L"),
        ("volume-{}", "segmentation-{}"),
        ("img000{}", "label000{}"),
        ("case_{}/imaging", "case_{}/segmentation"),
        ("t00{}", "man_seg00{}"),
        ("scan {} dapi", "outline_0{}_final"),
    ],
)
def test_the_names_of_common_data_sets_are_paired(tmp_path, image, truth):
    expected = {(f"p/{image.format(n)}_mask.png", f"t/{truth.format(n)}.png") for n in (1, 2, 3)}
    for name in sum(expected, ()):
        save(tmp_path / name, TRUE)
    assert pairs(report(tmp_path / "p", tmp_path / "t"), tmp_path) == expected


def test_volumes_are_scored_whole_in_any_orientation(tmp_path):
    predicted, true = noise(5, 6, 7) % 3, noise(5, 6, 7, seed=1) % 3
    both = {
        n: 2 * ((predicted == n) & (true == n)).sum() / ((predicted == n).sum() + (true == n).sum())
        for n in (1, 2)
    }
    for folder in "pt":
        (tmp_path / folder).mkdir()
    affine = np.diag([0.5, 0.7, 2.0, 1])
    nibabel.Nifti1Image(predicted, affine).to_filename(ours := tmp_path / "p/a_mask.nii.gz")
    labels = nibabel.Nifti1Image(true.astype("f4"), affine)
    for turn in [[0, 1], [1, 1], [2, 1]], [[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, -1]]:
        labels.as_reoriented(np.array(turn)).to_filename(tmp_path / "t/a.nii.gz")
        assert dice(tmp_path / "p", tmp_path / "t") == pytest.approx(both)
    assert dice(ours, save(tmp_path / "t.npy", true.T)) == pytest.approx(both)
    assert "z, y, x" in run(ours, save(tmp_path / "t.npy", true)).stderr
    nibabel.Nifti1Image(true, np.eye(4)).to_filename(tmp_path / "t.nii")
    assert "different affines" in run(ours, tmp_path / "t.nii").stderr


@pytest.mark.parametrize(
    ("image", "truth"),
    [
        ("case_{}/imaging", "case_{}/segmentation"),
        ("b_{0}/b_{0}_flair", "b_{0}/b_{0}_seg"),
        ("volume-{}", "segmentation-{}"),
        ("images/{}", "masks/{}"),
        ("imagesTr/c_{}_0000", "labelsTr/c_{}"),
    ],
)
def test_a_data_sets_images_are_not_taken_for_its_labels(tmp_path, image, truth):
    expected = {(f"p/{image.format(n)}_mask.png", f"t/{truth.format(n)}.png") for n in (1, 2)}
    for name in [*sum(expected, ()), *(f"t/{image.format(n)}.png" for n in (1, 2))]:
        save(tmp_path / name, TRUE)
    assert pairs(report(tmp_path / "p", tmp_path / "t"), tmp_path) == expected
    assert f"{truth.format(1)}.png" in run(tmp_path / "p", tmp_path / "t").stdout.replace("\\", "/")


def test_the_labels_of_another_case_are_no_partner(tmp_path):
    for name in ["p/a/1_mask", "p/a/2_mask", "p/test_3_mask", "t/a/1", "t/b/2", "t/train_3"]:
        save(tmp_path / f"{name}.png", TRUE)
    assert pairs(report(tmp_path / "p", tmp_path / "t"), tmp_path) == {("p/a/1_mask.png", "t/a/1.png")}


@pytest.mark.parametrize("stored", ["u1", "i2"])
def test_labels_that_nibabel_stored_with_a_slope_are_whole(tmp_path, stored):
    labels, files = np.uint8([0, 1, 7, 13])[noise(5, 6, 7) % 4], (tmp_path / "p.nii", tmp_path / "t.nii")
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), files[0])
    nibabel.save(nibabel.Nifti1Image(labels * 1.0, np.eye(4), dtype=stored), files[1])
    assert dice(*files) == {1: 1, 7: 1, 13: 1}
    nibabel.save(nibabel.Nifti1Image(labels / 13, np.eye(4), dtype=stored), files[1])
    assert "probabilities" in run(*files).stderr


@pytest.mark.parametrize("name", ["t.webp", "t.gif"])
def test_soft_edges_in_webp_or_a_grey_palette(tmp_path, name):
    disc = (np.hypot(*np.mgrid[-30:34, -30:50]) < 15) * np.uint8(255)
    Pillow.fromarray(disc).resize((160, 128)).resize((80, 64)).save(tmp_path / name)
    assert dice(save(tmp_path / "p.png", disc), tmp_path / name) == {1: 1}


@pytest.mark.parametrize(
    ("values", "profile", "notice"),
    [
        (np.where(TRUE, 1, np.nan), {}, "could be background"),
        (np.where(TRUE, 1, -9999.0), {"nodata": -9999}, "could be background"),
        (TRUE * 255, {"nodata": 255}, "only background"),
        (TRUE, {"transform": Affine(10, 0, 6e5, 0, -10, 4e6)}, "differently on the map"),
    ],
)
def test_a_map_whose_score_would_mislead_gets_a_notice(tmp_path, values, profile, notice):
    save_map(tmp_path / "p.tif", PREDICTED)
    save_map(tmp_path / "t.tif", values, **profile)
    assert notice in run(tmp_path / "p.tif", tmp_path / "t.tif").stderr
