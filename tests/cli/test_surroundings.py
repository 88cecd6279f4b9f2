"""Shells, pipes and home folders as users have them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.batch.commands import assert_masks, command, counts, draw, infer, read, scratch  # noqa: F401
from unetcl.cli import main

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and links")


def program(*arguments):
    return [sys.executable, "-m", "unetcl", *command(*arguments, "--no-dump", "--no-overlay")]


def test_a_pipe_that_lacks_a_character_gets_it_spelled_out():
    expected = {"細胞_mask.png": draw("細胞.png")}
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(program("細胞.png"), capture_output=True, env=env, check=True)
    assert b"\\u7d30\\u80de_mask.png" in done.stdout
    assert_masks(expected)


@posix
@pytest.mark.parametrize("streams", [">&- 2>&-", "no reader"])
def test_streams_that_are_closed_lose_no_results(streams):
    mask = draw("a.png")
    line = program("a.png", "--threshold", -1)  # which gets a notice
    if streams == "no reader":
        reader, writer = os.pipe()
        os.close(reader)
        subprocess.run(line, stdout=writer, stderr=writer, check=True)
        os.close(writer)
    else:
        subprocess.run(["sh", "-c", f'"$@" {streams}', "sh", *line], check=True)
    assert_masks({"a_mask.png": np.full_like(mask, 255)})


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_log_loses_no_results_but_is_reported():
    expected = {"a_mask.png": draw("a.png")}
    with open("/dev/full", "w") as log:
        done = subprocess.run(program("a.png"), stdout=log, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "could not be printed" in done.stderr and "Traceback" not in done.stderr
    assert_masks(expected)


@pytest.mark.parametrize("output", [["--output=~/out"], ["-o", "~/out"], ["-o~/out"]])
def test_a_tilde_that_the_shell_left_means_home(output, monkeypatch):
    mask = draw("home/a.png")
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, os.path.abspath("home"))
    infer("~/a.png", "--no-dump", *output)
    np.testing.assert_array_equal(read("home/out/a_mask.png"), mask)
    assert not Path("~").exists()


@pytest.mark.parametrize(
    "words", ["--mean 0.485, 0.456, 0.406", "--std 0.2 0.2", "--mean [0.5, -1e-3]", "--channels 0 ,1"]
)
def test_a_list_that_the_shell_split_is_refused_before_anything_is_written(words):
    draw("a.png")
    infer("a.png", *words.split(), status=2)
    assert not Path("results").exists()


@posix
@pytest.mark.parametrize("pattern", ["in/**/*.png", "in/**", "**/sub/**/?.png"])
def test_a_glob_goes_round_no_loop_of_links(pattern):
    draw("in/sub/a.png")
    os.symlink("..", "in/sub/up")
    os.symlink(".", "in/sub/here")
    assert counts(pattern, "-o", ".results") == (1, 0, 0)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--channels", "red,", "green,", "blue"], "without spaces"),
        (["--head", "0", "edges"], "repeat --head"),
        (["-o", "out.png"], "takes a folder"),
        (["-o", ""], "empty"),
        (["m.onnx"], "with -w"),
    ],
)
def test_a_misplaced_argument_is_refused_before_anything_is_written(words, advice):
    draw("a.png")
    Path("m.onnx").touch()
    assert advice in infer("a.png", *words, status=2).stderr
    assert sorted(os.listdir()) == ["a.png", "m.onnx", "model"]


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'infer'?" in CliRunner().invoke(main, ["infr"]).stderr


@pytest.mark.parametrize("flags", [[], ["--patch", "8x8"]])
def test_a_picture_cannot_be_oriented(flags):
    draw("a.png")
    assert infer("a.png", "--orient", "RAS", *flags).stderr.count("has no orientation") == 1
