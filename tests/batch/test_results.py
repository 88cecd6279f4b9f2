"""Resuming, and what can go wrong with a results folder."""

import errno
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from tests.batch import zoo
from tests.batch.commands import (
    assert_masks,
    counts,
    draw,
    draw_folder,
    infer,
    listing,
    read,
    start,
    use_model,
)
from unetcl.batch.options import Settings
from unetcl.batch.record import Record
from unetcl.batch.results import open_results
from unetcl.batch.stages import Stages

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
RECORD = Path("results/.unetcl/record.jsonl")


def test_the_same_command_skips_what_is_done_and_redoes_what_changed():
    expected = draw_folder(4)
    assert counts("in") == (4, 0, 0)
    assert counts("in", "--threads", 1, "--max-memory", "99G") == (0, 4, 0)
    expected["001_mask.png"] = draw("in/001.png", 13, seed=77)
    Path("results/002_mask.png").unlink()
    Path("results/003_mask.png").write_bytes(b"")
    assert counts("in") == (3, 1, 0)
    assert_masks(expected)
    use_model(zoo.passing(5))
    assert counts("in") == (4, 0, 0)


@pytest.mark.parametrize(
    "flags",
    [
        ["--threshold", 0.7],
        ["--preprocess", "minmax"],
        ["--mean", 0.1],
        ["--tta"],
        ["--overlay"],
        ["--min-size", 2],
    ],
)
def test_other_options_redo_everything(flags):
    draw_folder(2)
    infer("in")
    assert counts("in", *flags) == (2, 0, 0)
    assert counts("in", *flags) == (0, 2, 0)
    assert counts("in") == (2, 0, 0)


def test_a_copy_of_the_results_is_still_unetcls():
    draw_folder(2)
    infer("in")
    shutil.copytree("results", "copy", copy_function=shutil.copyfile)
    assert counts("in", "-o", "copy") == (0, 2, 0)


def test_a_record_of_version_1_is_read():
    RECORD.parent.mkdir(parents=True)
    entry = '{"name": "a", "image": "/a.png", "stamp": "1:2:3", "settings": "x", '
    entry += '"files": {"a_mask.png": [4, 5, 6]}}'
    RECORD.write_text(f'{{"format_version": 1}}\n{entry}\n')
    assert Record(Path("results")).latest == {
        "a": ("a", "/a.png", "1:2:3", "x", {"a_mask.png": (4, 5, 6)}, "")
    }


def test_a_damaged_record_is_mended_and_a_newer_one_refused():
    draw_folder(2)
    infer("in")
    RECORD.write_bytes(b"\xff" + RECORD.read_bytes() + b'[]\n{"name": "0')
    draw("in/new.png")
    assert counts("in") == (1, 2, 0)
    assert counts("in") == (0, 3, 0)
    RECORD.write_text('{"format_version": 2}\n')
    assert "newer unetcl" in infer("in", status=2).stderr


def test_the_record_does_not_grow_without_end():
    draw_folder(1)
    infer("in")
    header, line = RECORD.read_text().splitlines(keepends=True)
    RECORD.write_text(header + line * 500)
    assert counts("in") == (0, 1, 0)
    assert len(RECORD.read_text().splitlines()) <= 3


@pytest.mark.parametrize("name", ["a_mask.png", "a_overlay.png", "a/notes.txt", "a", "run.json"])
def test_a_file_that_unetcl_did_not_write_is_never_replaced(name):
    draw("a.png")
    Path("results", name).parent.mkdir(parents=True)
    Path("results", name).write_text('{"mine": 1}')
    assert "unetcl did not write it" in infer("a.png", status=2).stderr
    assert listing() == [name] and Path("results", name).read_text() == '{"mine": 1}'


def test_a_mask_that_was_edited_is_kept_beside_the_new_one():
    expected = draw_folder(1)
    infer("in")
    draw("results/000_mask.png", seed=5)
    expected["000_mask.edited-1.png"] = read("results/000_mask.png")
    assert "is kept as 000_mask.edited-1.png" in infer("in").stderr
    assert_masks(expected)


def test_an_edit_anywhere_in_a_large_result_is_kept():
    draw("in/a.npy", 600, 600)
    infer("in", "--probabilities")
    edited = np.load("results/a_prob.npy")
    edited[-1, -1] = 7
    np.save("results/a_prob.npy", edited)
    infer("in", "--probabilities")
    np.testing.assert_array_equal(np.load("results/a_prob.edited-1.npy"), edited)


@pytest.mark.parametrize("change", ["model", "image", "option"])
def test_files_of_an_earlier_run_never_pass_for_new_ones(change):
    draw("in/a.png")
    infer("in", "--objects")
    table = Path("results/a_objects.csv").read_bytes()
    assert infer("in", "--overlay").stderr == ""  # the table still holds
    if change == "model":
        use_model(zoo.passing(5))
    elif change == "image":
        draw("in/a.png", seed=1)
    assert "a_objects.outdated-1.csv" in infer("in", *["--tta"] * (change == "option")).stderr
    assert listing() == ["a_mask.png", "a_objects.outdated-1.csv", "a_overlay.outdated-1.png", "run.json"]
    assert Path("results/a_objects.outdated-1.csv").read_bytes() == table


def test_earlier_dumps_and_the_mask_of_an_image_that_now_fails_are_pointed_out():
    draw("in/a.png")
    infer("in/a.png", "--no-overlay")
    draw("in/a.png", seed=1)
    assert "dumps in results/a are from an earlier run" in infer("in").stderr.replace(os.sep, "/")
    Path("in/a.png").write_text("no image")
    assert "a_mask.png is from an earlier run" in infer("in", status=2).stderr


def test_an_output_folder_that_cannot_be_written(monkeypatch):
    draw("a.png")
    assert "Choose another folder with -o" in infer("a.png", "-o", "a.png/results", status=2).stderr

    def read_only(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", read_only)
    assert "Cannot write to results: Read-only file system" in infer("a.png", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "advice"), [([], "--no-dump"), (["--no-dump", "--probabilities"], "--probabilities")]
)
def test_free_space_is_checked_first(flags, advice, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500))
    draw("a.png")
    assert advice in infer("a.png", *flags, status=2).stderr
    assert listing() == []


@posix
@pytest.mark.parametrize("limit", [9000, 15000])  # early in a dump, and in its last block
def test_a_disk_that_fills_during_the_dumps_leaves_the_earlier_ones_whole(limit):
    draw("a.png", 60, 60)
    infer("a.png")
    before = {name: Path("results", name).read_bytes() for name in listing()}
    process = start(
        "a.png", before=f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, {limit, limit})"
    )
    error = process.communicate()[1]
    assert process.returncode == 2 and "no room left" in error and "Traceback" not in error
    assert {name: Path("results", name).read_bytes() for name in listing()} == before


@posix
@pytest.mark.parametrize("slices", [4, 40])  # the writer hears of it as it closes, or as it writes
def test_a_disk_that_fills_during_a_nifti_ends_the_command(slices):
    nibabel.save(nibabel.Nifti1Image(zoo.noise(300, 300, slices), np.eye(4)), "a.nii")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    process = start("a.nii", "--no-dump", "--no-overlay", before=limit)
    try:
        error = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 2 and "no room left" in error and "Traceback" not in error
    assert listing() == []


@posix
@pytest.mark.parametrize("limit", [80, 1000])  # within each mask, and within a line of the record
def test_a_disk_that_fills_during_a_folder_leaves_whole_masks(limit):
    expected = draw_folder(12)
    process = start(
        "in", before=f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, {limit, limit})"
    )
    assert "no room left" in process.communicate()[1] and process.returncode == 2
    finished = len(listing())
    assert not (finished and limit == 80) and counts("in") == (12 - finished, finished, 0)
    assert_masks(expected)


@pytest.mark.parametrize(
    ("fault", "status"), [(OSError(errno.ENOSPC, "No space"), 2), (KeyboardInterrupt(), 1)]
)
def test_after_a_full_disk_or_ctrl_c_the_same_command_finishes(fault, status, monkeypatch):
    expected, write = draw_folder(9), Stages.write

    def failing(self, item, *rest):
        if item.name == "007":
            raise fault
        return write(self, item, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Stages, "write", failing)
        assert "same command" in infer("in", status=status).stderr
    finished = len(listing())
    assert finished and counts("in") == (9 - finished, finished, 0)
    assert_masks(expected)


KILL_AT_MOVE = """
import itertools, os, signal, sys
moves = itertools.count()
def kill(event, args):
    if event == "os.rename" and ".unetcl/" in str(args[0]) + str(args[1]) and next(moves) == {}:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


@posix
def test_a_kill_before_any_move_leaves_whole_files_and_the_next_run_goes_on():
    draw("a.png")
    infer("a.png", "--no-overlay")
    names = listing()
    for move in range(5):  # the mask, a mask in the dumps, the old dumps, the new ones, run.json
        old, new = read("results/a_mask.png"), draw("a.png", seed=move + 1)
        process = start("a.png", "--no-overlay", before=KILL_AT_MOVE.format(move))
        process.communicate()
        assert process.returncode == -9
        assert any(np.array_equal(read("results/a_mask.png"), mask) for mask in (old, new))
        assert listing() in (names, [name for name in names if not name.startswith("a/")])
        assert infer("a.png", "--no-overlay").stderr == ""
        np.testing.assert_array_equal(read("results/a/numpy/mask.png"), new)
        assert listing() == names and sorted(os.listdir(RECORD.parent)) == ["lock", "record.jsonl"]


@posix
def test_a_folder_that_was_killed_midway_is_finished():
    expected = draw_folder(12)
    process = start("in", before=KILL_AT_MOVE.format(8))
    process.communicate()
    finished = len(listing())
    assert process.returncode == -9 and 0 < finished < 12
    assert counts("in") == (12 - finished, finished, 0)
    assert_masks(expected)


def test_two_commands_at_once_take_turns():
    expected = draw_folder(6)
    with open_results(Path("results"), Settings("", "")):
        processes = [start("in"), start("in")]
        for process in processes:
            assert "Waiting for another unetcl command" in process.stderr.readline()
        assert listing() == []
    reports = sorted(process.communicate()[0] for process in processes)
    assert "0 segmented, 6 skipped" in reports[0] and "6 segmented" in reports[1]
    assert_masks(expected)


def test_an_edited_mask_among_the_dumps_is_kept():
    draw("a.png")
    infer("a.png")
    draw("results/a/numpy/mask.png", seed=1)
    edited = read("results/a/numpy/mask.png")
    for _ in range(2):
        infer("a.png")
    assert [name for name in listing() if "edited" in name] == ["a/numpy/mask.edited-1.png"]
    np.testing.assert_array_equal(read("results/a/numpy/mask.edited-1.png"), edited)
