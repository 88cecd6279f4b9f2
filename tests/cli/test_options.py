from pathlib import Path
from typing import get_args

import click
import pytest
from click.testing import CliRunner

from unetcl.cli.options import METHODS, model_options, parse_size, preprocess_options
from unetcl.formats.recipe import Preprocessing
from unetcl.formats.source import ReadOptions


def parsed(*args):
    """What a command with every shared option receives, or its error."""
    received = {}
    command = click.command("test")(model_options(preprocess_options(lambda **o: received.update(o))))
    result = CliRunner().invoke(command, args, catch_exceptions=False)
    return result.stderr if result.exit_code else received


def test_only_what_was_given_overrides_the_model():
    defaults = {"weights": None}
    assert parsed() == {**defaults, "read_options": ReadOptions(), "preprocessing": {}}
    given = parsed("--channel-order", "BGR", "--mean", "[0.5, -1,2e1]")["preprocessing"]
    assert given == {"channel_order": "bgr", "mean": (0.5, -1, 20)}
    assert get_args(Preprocessing.__annotations__["method"]) == METHODS


def test_read_options_outlive_a_change_of_folder(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    args = "--architecture", Path(__file__).name, "--lambda", "a=b=scale:1/255", "--no-flip-kernels"
    assert parsed(*args)["read_options"] == ReadOptions(__file__, {"a=b": "scale:1/255"}, False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--mean red", "one for each channel"),
        ("--mean nan", "one for each channel"),
        ("--std 1,0", "above zero"),
        ("--lambda identity", "NAME=MEANING"),
        ("--lambda a=identity --lambda a=scale:2", "two meanings"),
    ],
)
def test_a_wrong_value_is_explained(args, message):
    assert message in parsed(*args.split())


def test_sizes_are_height_then_width():
    assert {parse_size(text) for text in ("192x352", "192X352", " 192 × 352 ")} == {(192, 352)}
    assert parse_size("64") == (64, 64)
    for text in "", "x", "0x4", "-3x4", "3x4x5", "1.5x2":
        with pytest.raises(click.BadParameter):
            parse_size(text)
