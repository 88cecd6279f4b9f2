from dataclasses import replace

import numpy as np
import pytest

from tests.batch import zoo
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import InputError
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph
from unetcl.graph.output import choose_output, with_activation

X = np.random.default_rng(0).normal(size=(1, 4, 6, 1)).astype(np.float32)


def run(graph, output=None):
    return NumpyEngine(replace(graph, outputs=(output,)) if output else graph).run(X, RunSpec())


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("channels", "activation", "expected"),
    [(1, "auto", sigmoid), (3, "auto", softmax), (3, "sigmoid", sigmoid), (3, "none", np.asarray)],
)
def test_logits_get_their_activation_and_no_new_layer(channels, activation, expected):
    net = RandomGraph(1)
    net.conv(net.input, channels)
    finished = with_activation(net.graph(), activation)
    np.testing.assert_allclose(run(finished), expected(run(net.graph())), atol=1e-6)
    assert finished.layers == net.graph().layers


@pytest.mark.parametrize("activation", ["auto", "sigmoid"])
def test_probabilities_are_not_squashed_twice(activation):
    graph = zoo.passing(ops.Activation("sigmoid"), ops.Resize("nearest"), ops.Identity())
    np.testing.assert_array_equal(run(with_activation(graph, activation)), run(graph))


def test_outputs_of_one_size_are_joined_and_smaller_ones_left_out(caplog):
    net = RandomGraph(1)
    small, first, second = net.add(zoo.POOL, net.input), net.conv(net.input, 1), net.conv(net.input, 2)
    label = net.conv(net.add(ops.GlobalPool("max"), first), 2, (1, 1))
    graph = replace(net.graph(), outputs=(small, first, label, second))
    expected = np.concatenate([sigmoid(run(graph, first)), softmax(run(graph, second))], -1)
    np.testing.assert_allclose(run(with_activation(graph)), expected, atol=1e-6)
    assert small in caplog.text and label in caplog.text


@pytest.mark.parametrize("activation", ["softmax", "relu"])
def test_an_activation_that_cannot_work_is_refused(activation):
    with pytest.raises(InputError, match="sigmoid"):
        with_activation(zoo.passing(), activation)


def three_heads():
    net = RandomGraph(1)
    outputs = net.conv(net.input, 1), net.conv(net.input, 2), net.conv(net.add(zoo.POOL, net.input), 1)
    return replace(net.graph(), outputs=outputs), ("cells", "0", "coarse")


def test_the_first_output_makes_the_mask_and_a_notice_names_the_other():
    graph, names = three_heads()
    output = choose_output(graph, names=names)
    assert (output.channels, output.mask_channels) == (3, 1)
    assert output.description == "output 'cells' (1 channel, sigmoid added)"
    assert "also gives '0'" in output.notice and "--head" in output.notice


@pytest.mark.parametrize(("head", "index"), [("coarse", 2), (2, 2), ("0", 1), ("conv_1", 0)])
def test_a_head_is_found_by_name_before_number(head, index):
    graph, names = three_heads()
    output = choose_output(graph, "none", [head], names=names)
    np.testing.assert_array_equal(run(output.graph), run(graph, graph.outputs[index]))
    assert output.notice is None and "no activation" in output.description


def test_several_heads_are_joined_in_the_order_given_and_labels_get_sigmoids():
    graph, names = three_heads()
    output = choose_output(graph, heads=["1", "cells"], multi_label=True, names=names)
    expected = sigmoid(np.concatenate([run(graph, name) for name in graph.outputs[1::-1]], -1))
    np.testing.assert_allclose(run(output.graph), expected, atol=1e-6)
    assert output.mask_channels == 3


@pytest.mark.parametrize(
    ("heads", "words"), [(["3"], "no output '3'.*0 or 'cells'"), (["cells", "coarse"], "differ in size")]
)
def test_heads_that_cannot_be_had_are_refused(heads, words):
    graph, names = three_heads()
    with pytest.raises(InputError, match=words):
        choose_output(graph, heads=heads, names=names)
