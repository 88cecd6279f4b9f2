import json

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from tests.images.files import Pillow, noise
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
