"""What a model's outputs mean: heads, labels and activations."""

from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import unetcl
from tests.batch import zoo
from tests.batch.commands import counts, infer, listing, read, report, scratch, use_model  # noqa: F401
from unetcl.cli import main
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph

IMAGE = np.random.default_rng(0).choice(np.uint8([0, 255]), (12, 16, 3))
ON = IMAGE > 0


def logits(*heads, sigmoid=False, rank=2):
    """Each head lists its channels as (image channel, sign). A logit is ±10."""
    net, outputs = RandomGraph(3, rank=rank), []
    for head in heads:
        weights = np.float32([np.eye(3)[channel] * 20 * sign for channel, sign in head])
        bias = np.float32([-10 * sign for _, sign in head])
        name = net.add(ops.Conv(weights.reshape(-1, 3, *[1] * rank), bias), net.input)
        outputs.append(net.add(ops.Activation("sigmoid"), name) if sigmoid else name)
    return replace(net.graph(), outputs=tuple(outputs))


@pytest.fixture
def three_heads():
    use_model(logits([(0, 1)], [(1, 1)], [(2, 1)]), output_names=("red", "green", "blue"))
    np.save("a.npy", IMAGE)


@pytest.mark.parametrize("flags", [["--no-dump"], ["--no-dump", "--probabilities"], []])
def test_the_mask_comes_from_the_first_output_and_the_others_are_named(three_heads, flags):
    result = infer("a.npy", *flags)
    np.testing.assert_array_equal(read("results/a_mask.png") > 0, ON[..., 0])
    assert "'red' (1 channel, sigmoid added)" in result.stdout
    assert result.stderr.count("'green', 'blue'") == 1 and "--head" in result.stderr
    if "--probabilities" in flags:
        np.testing.assert_array_equal(np.load("results/a_prob.npy") > 0.5, ON)


@pytest.mark.parametrize("head", ["green", 1])
def test_a_head_is_chosen_by_name_or_number(three_heads, head):
    assert infer("a.npy", "--head", head, "--probabilities").stderr == ""
    np.testing.assert_array_equal(read("results/a_mask.png") > 0, ON[..., 1])
    assert np.load("results/a_prob.npy").shape == (12, 16, 1)
    assert "2 or 'blue'" in infer("a.npy", "--head", "grey", status=2).stderr


@pytest.mark.parametrize("flags", [[], ["--head", 2], ["--head", 2, "--head", 0, "--multi-label"]])
def test_compare_follows_the_heads(three_heads, flags):
    infer("a.npy", *flags)
    output = CliRunner().invoke(main, ["compare", "--no-torch"]).stdout
    assert "NOT CHECKED" in output and "FAIL" not in output, output


def test_another_head_redoes_a_folder(three_heads):
    np.save("b.npy", IMAGE)
    assert counts("*.npy") == (2, 0, 0) and counts("*.npy") == (0, 2, 0)
    assert counts("*.npy", "--head", "blue") == (2, 0, 0)
    assert "'blue'" in report("*.npy", "--head", "blue")["output"]


def test_the_api_joins_the_outputs_for_predict_but_not_for_the_mask(three_heads):
    model = unetcl.load("model", device="numpy")
    np.testing.assert_array_equal(model.segment(IMAGE), ON[..., 0])
    np.testing.assert_array_equal(model.predict(IMAGE)[..., model.outputs["blue"]] > 0.5, ON[..., 2:])
    chosen = unetcl.load("model", device="numpy", head=["blue", 0], multi_label=True)
    np.testing.assert_array_equal(chosen.segment(IMAGE), ON[..., [2, 0]])


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("flags", [[], ["--no-dump", "--tile", 5, "--threshold", 0.3]])
def test_each_of_several_labels_gets_a_mask(sigmoid, flags):
    use_model(logits([(0, 1), (1, 1), (2, 1)], sigmoid=sigmoid))
    np.save("a.npy", IMAGE)
    assert "sigmoid" in infer("a.npy", "--multi-label", *flags).stdout
    assert "a_mask.png" not in listing()
    found = [read(f"results/a_mask_{label}.png") > 0 for label in range(3)]
    np.testing.assert_array_equal(np.stack(found, -1), ON)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(("channels", "notices"), [([(0, 1), (1, 1)], 1), ([(0, -1), (0, 1)], 0)])
def test_sigmoids_get_a_notice_unless_they_behave_as_classes(rank, channels, notices, caplog):
    model = unetcl.Model(zoo.source_of(logits(channels, sigmoid=True, rank=rank)), device="numpy")
    for _ in range(2):
        model.segment(IMAGE if rank == 2 else np.stack([IMAGE] * 4))
    assert caplog.text.count("--multi-label") == notices


def test_a_softmax_that_was_added_is_announced():
    use_model(logits([(0, 1), (1, 1)]))
    np.save("a.npy", IMAGE)
    assert "2 channels, softmax added" in infer("a.npy", "--no-dump").stdout
    assert "no activation" in infer("a.npy", "--no-dump", "--activation", "none").stdout


@pytest.mark.parametrize(
    "options",
    [
        {"weights": ["model"]},
        {"weights": b"\x08\x07"},
        {"architecture": 1},
        {"lambdas": "a=b"},
        {"device": 0},
    ],
)
def test_load_names_an_argument_of_the_wrong_type(options):
    with pytest.raises(unetcl.InputError, match=r"is given as .*, but must be"):
        unetcl.load(**{"weights": "model"} | options)
