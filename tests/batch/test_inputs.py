import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batch.commands import assert_masks, counts, draw, infer, listing
from unetcl.batch.inputs import Found, find_inputs
from unetcl.batch.names import result_names
from unetcl.images.detect import companions


def test_a_folder_gives_its_images_and_names_what_it_leaves_out():
    expected = {"a_mask.png": draw("in/a.png"), "Grüße [1]_mask.png": draw("in/Grüße [1].PNG", seed=1)}
    draw("in/.hidden.png")
    draw("in/sub/b.png")
    Path("in/photo.heic").write_text("")
    assert "*.heic" in infer("in").stderr
    assert_masks(expected)


def test_recursive_mirrors_the_folders_and_follows_no_loop():
    expected = {"a_mask.png": draw("in/a.png"), "x/y/a_mask.png": draw("in/x/y/a.png", seed=1)}
    draw("in/.git/c.png")
    os.symlink("..", "in/x/up")
    infer("in", "--recursive")
    assert_masks(expected)


def test_a_glob_is_mirrored_from_where_it_starts_and_an_image_runs_once():
    expected = {"x/a_mask.png": draw("in/x/a.png"), "y/z/a_mask.png": draw("in/y/z/a.png", seed=1)}
    draw("in/x/b.bmp")
    assert counts("in/**/*.png", "in/x/a.png") == (2, 0, 0)
    assert_masks(expected)


def test_clashing_stems_use_the_whole_name_and_then_the_path():
    expected = {
        "a.bmp_mask.png": draw("one/a.bmp"),
        "one/a.png_mask.png": draw("one/a.png", seed=1),
        "two/a.png_mask.png": draw("two/a.png", seed=2),
        "b_mask.png": draw("two/b.png", seed=3),
    }
    infer("one", "two")
    assert_masks(expected)
    assert counts("one", "two") == (0, 4, 0)


def test_a_later_run_does_not_replace_another_images_results():
    expected = {"a_mask.png": draw("a.png"), "a.bmp_mask.png": draw("a.bmp", seed=1)}
    for name in "a.png", "a.bmp", "a.png", "a.bmp":
        infer(name, "--no-dump", "--no-overlay")
    assert_masks(expected)


@pytest.mark.parametrize("first_is_kept", [True, False])
def test_an_image_of_the_same_name_from_another_folder_gets_results_of_its_own(first_is_kept):
    expected = {"a_mask.png": draw("day1/a.png"), "day2/a.png_mask.png": draw("day2/a.png", 13, seed=1)}
    infer("day1")
    if not first_is_kept:
        shutil.rmtree("day1")
    assert "are day2/a.png_*" in infer("day2").stderr
    assert_masks(expected)
    assert counts("day2") == (0, 1, 0)


def test_images_that_were_moved_keep_their_results_names():
    expected = {"a_mask.png": draw("old/a.png")}
    infer("old")
    os.rename("old", "new")
    infer("new")
    assert_masks(expected)


@given(st.sets(st.from_regex(r"([xy]/){0,2}a(\.png|\.bmp){1,2}", fullmatch=True), min_size=1, max_size=8))
def test_every_image_gets_a_name_of_its_own_inside_the_results(paths):
    names = result_names([Found(path, os.path.abspath(path), Path(path).name) for path in sorted(paths)], {})
    assert len(set(names)) == len(paths)
    assert not any(name.startswith(("/", ".")) for name in names)


@pytest.mark.parametrize("output", ["in", "in/results"])
def test_unetcls_own_results_are_no_inputs(output):
    draw("in/a.png")
    draw("in/truth_mask.png")
    infer("in/a.png", "-o", output, "--probabilities")
    assert counts("in", "--recursive", "-o", "elsewhere") == (2, 0, 0)
    assert counts(*Path("in").rglob("*.png"), "-o", "elsewhere") == (0, 2, 0)
    assert listing("elsewhere") == ["a_mask.png", "run.json", "truth_mask_mask.png"]


def test_arguments_that_give_nothing_are_named():
    draw("in/sub/a.png")
    assert "Add --recursive" in infer("in", status=2).stderr
    assert "No image matches *.jpg" in infer("*.jpg", status=2).stderr
    assert counts("in/sub", "gone.png", status=1) == (1, 0, 1)


@pytest.mark.parametrize("end", ["tfw", "TIFW", "wld", "tab", "RPB", "tif.aux.xml", "tif.msk", "csv"])
def test_a_folder_is_searched_for_sidecars_only_if_its_listing_shows_one(end):
    draw("in/a.tif")
    Path(f"in/a.{end}").write_text("<SRS>")
    assert find_inputs(["in"]).images[0].sidecars == bool(companions("in/a.tif")) == (end != "csv")
