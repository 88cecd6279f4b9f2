"""Layers that exporters spell out in several nodes, and volumes, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.formats.onnx_models import Net, agree, normal, onnx, read
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import ModelError
from unetcl.graph import ops

VOLUME, VOLUMES = ("n", 4, "d", "h", "w"), [(4, 6, 8), (5, 9, 7)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


def kinds(graph):
    return [type(node.op) for node in graph.nodes[1:]]


def centred(net, x, axes, epsilon=0.1):
    """As in ConvNeXt's own code."""
    x = net.Sub(x, net.ReduceMean(x, axes=axes))
    return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=axes), epsilon)))


def by_moments(net, x, axes):
    """As in TensorFlow: x * gain + (beta - mean * gain), with the variance as a difference."""
    mean = net.ReduceMean(x, axes=axes)
    variance = net.Relu(net.Sub(net.ReduceMean(net.Mul(x, x), axes=axes), net.Mul(mean, mean)))
    gain = net.Mul(net.Reciprocal(net.Sqrt(net.Add(variance, 0.1))), normal(4, 1, 1))
    return net.Add(net.Mul(x, gain), net.Sub(normal(1, 4, 1, 1), net.Mul(mean, gain)))


def in_groups(net, x):
    return net.Reshape(x, net.Concat([1, 2, 2], net.Slice(net.Shape(x), [2], [4]), axis=0))


def channels_last(net, build):
    return net.Transpose(build(net.Transpose("x", perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])


NORMS = {
    "channels": (ops.ChannelNorm, lambda n: n.Mul(centred(n, "x", [1]), normal(4, 1, 1))),
    "channels_by_moments": (ops.ChannelNorm, lambda n: by_moments(n, "x", [1])),
    "layer": (ops.ChannelNorm, lambda n: channels_last(n, lambda x: n.LayerNormalization(x, *normal(2, 4)))),
    "instance": (ops.GroupNorm, lambda n: centred(n, "x", [2, 3])),
    "instance_by_moments": (ops.GroupNorm, lambda n: by_moments(n, "x", [2, 3])),
    "one_group": (ops.GroupNorm, lambda n: centred(n, "x", [1, 2, 3])),
    "two_groups": (
        ops.GroupNorm,
        lambda n: n.Reshape(centred(n, in_groups(n, "x"), [2, 3, 4]), n.Shape("x")),
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_spelled_out_norm_is_one_op(folder, name):
    kind, build = NORMS[name]
    build(net := Net())
    assert kinds(agree(folder, net)) == [kind]


def epsilon_outside(net):
    x = net.Sub("x", net.ReduceMean("x", axes=[1]))
    return net.Div(x, net.Add(net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[1]), 1e-6)), 1e-5))


def style(net):
    """Cellpose 3's."""
    vector = net.Flatten(net.GlobalAveragePool("x"))
    vector = net.Div(vector, net.Pow(net.ReduceSum(net.Pow(vector, 2.0), [1]), 0.5))
    return net.Add("x", net.Unsqueeze(net.Gemm(vector, normal(4, 4)), [2, 3]))


def split_attention(net):
    gate = net.Softmax(net.Reshape(net.GlobalMaxPool("x"), [1, 2, 2, 1, 1]), axis=1)
    return net.ReduceSum(net.Mul(in_groups(net, "x"), gate), [1], keepdims=0)


def channel_attention(net):
    row = net.Conv(
        net.Reshape(net.GlobalAveragePool("x"), [1, 1, 4]), normal(1, 1, 3), normal(1), pads=[1, 1]
    )
    return net.Mul("x", net.Reshape(row, [1, 4, 1, 1]))


NO_NORMS = {
    "epsilon_outside_the_root": epsilon_outside,
    "groups_that_alternate": lambda n: n.Reshape(centred(n, in_groups(n, "x"), [1, 3, 4]), n.Shape("x")),
    "root_mean_square": lambda n: n.Mul(
        "x", n.Pow(n.Add(n.ReduceMean(n.Mul("x", "x"), axes=[1]), 0.1), -0.5)
    ),
    "response_norm": lambda n: n.Mul("x", n.ReduceL2("x", axes=[2, 3])),
    "unit_length": lambda n: n.Div("x", n.ReduceL2("x", axes=[1])),
    "style": style,
    "split_attention": split_attention,
    "channel_attention": channel_attention,
    "maximum_in_groups": lambda n: n.ReduceMax(in_groups(n, "x"), axes=[2], keepdims=0),
    "one_group_picked": lambda n: n.Gather(in_groups(n, "x"), 1, axis=2),
    "strided_view": lambda n: n.Add(
        "x", n.Gather(n.Reshape(n.GlobalMaxPool("x"), [-1]), [[[[3]], [[2]], [[1]], [[0]]]])
    ),
    "padded_channels": lambda n: n.Pad("x", [0, 1, 2, 0, 0, 2, 0, 1], 0.5),
    "every_other_pixel": lambda n: n.Slice("x", [1, 0], [2**62, -1], [2, 3], [2, 3]),
    "missing_level": lambda n: n.Concat(
        n.Relu("x"), n.ConstantOfShape(n.Mul(n.Shape("x"), [1, 0, 1, 1])), axis=1
    ),
}


@pytest.mark.parametrize("name", NO_NORMS)
def test_other_arithmetic_runs_as_it_is_written(folder, name):
    NO_NORMS[name](net := Net())
    assert not {ops.GroupNorm, ops.ChannelNorm} & set(kinds(agree(folder, net)))


def test_a_pooling_frozen_inside_a_model_declared_free_gives_its_size_and_becomes_global(folder):
    net = Net()
    low = net.MaxPool("x", kernel_shape=[2, 2], strides=[2, 2])
    vector = net.Flatten(net.AveragePool(low, kernel_shape=[5, 7], strides=[5, 7]))
    net.Add("x", net.Unsqueeze(net.Gemm(vector, normal(4, 4)), [2, 3]))
    assert ops.GlobalPool in kinds(agree(folder, net, [(10, 14)]))
    assert read(folder, net).trained_size == (10, 14)


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_norm_in_training_mode_uses_each_images_own_statistics(folder, opset):
    net, x, gamma = Net(opset=opset), normal(2, 4, 5, 6) + 3, normal(4)
    mode = {"training_mode": 1, "outputs": 3} if opset > 13 else {"outputs": 5}
    net.BatchNormalization("x", gamma, *np.ones((3, 4), np.float32), epsilon=0.5, **mode)
    source = read(folder, net)
    normal_x = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 0.5)
    found = list(NumpyEngine(source.graph).layers(x))[-1][1]
    np.testing.assert_allclose(found, normal_x * gamma[:, None, None] + 1, atol=1e-5)
    assert "training mode" in source.notes[0]


def test_standardised_weights(folder):
    net, ones = Net(), np.ones(2, np.float32)
    flat, _, _ = net.BatchNormalization(normal(1, 2, 36), ones, ones, ones, ones, training_mode=1, outputs=3)
    net.Conv("x", net.Reshape(flat, [2, 4, 3, 3]))
    agree(folder, net)


@settings(max_examples=150)
@given(st.data())
def test_any_reshape_transpose_and_reshape_is_right_or_refused(folder, data):
    split = [
        data.draw(st.sampled_from(ways)) for ways in ([[12], [2, 6], [3, 2, 2]], [[6], [3, 2]], [[8], [2, 4]])
    ]
    lengths = [1, *(n for axis in split for n in axis)]
    order = [0, *data.draw(st.permutations(range(1, len(lengths))))]
    cuts = sorted(data.draw(st.lists(st.integers(1, len(order)), min_size=2, max_size=2)))
    merged = [int(np.prod(part)) for part in np.split(np.take(lengths, order), cuts)]
    net = Net((1, 12, 6, 8))
    x = net.Transpose(net.Reshape(net.Conv("x", normal(12, 12, 1, 1)), lengths), perm=order)
    net.Conv(net.Reshape(x, [1, *merged]), normal(2, merged[0], 1, 1))
    try:
        agree(folder, net, [(6, 8)])
    except ModelError as error:
        assert "cannot run" in str(error)


@pytest.mark.parametrize(
    ("split", "order", "merged", "kind"),
    [
        ([1, 2, 6, 6, 8], [0, 2, 1, 3, 4], [1, 12, 6, 8], ops.Channels),
        ([1, 2, 2, 3, 6, 8], [0, 1, 4, 2, 5, 3], [1, 2, 12, 24], ops.PixelShuffle),
        ([1, 12, 3, 2, 2, 4], [0, 1, 3, 5, 2, 4], [1, 96, 3, 2], ops.PixelUnshuffle),
    ],
)
def test_a_shuffle_is_one_op(folder, split, order, merged, kind):
    net = Net((1, 12, 6, 8))
    net.Reshape(net.Transpose(net.Reshape(net.Conv("x", normal(12, 12, 1, 1)), split), perm=order), merged)
    assert kinds(agree(folder, net, [(6, 8)])) == [ops.Conv, kind]


@given(
    st.sampled_from(["asymmetric", "half_pixel", "align_corners"]),
    st.sampled_from([-0.5, -0.75]),
    st.integers(0, 1),
    st.tuples(*[st.sampled_from([0.5, 2.0, 3.0])] * 2),
)
def test_cubic_resizing(folder, rule, coefficient, inside, scale):
    net = Net()
    options = {
        "coordinate_transformation_mode": rule,
        "cubic_coeff_a": coefficient,
        "exclude_outside": inside,
    }
    net.Resize("x", "", [1, 1, *scale], mode="cubic", **options)
    agree(folder, net, [(10, 14)])


def triples(low, high):
    return st.lists(st.integers(low, high), min_size=3, max_size=3)


@settings(max_examples=60)
@given(
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    triples(1, 3),
    triples(1, 3),
    st.data(),
)
def test_windows_in_a_volume(folder, op, kernel, strides, data):
    pads = data.draw(st.tuples(*(st.integers(0, span - 1) for span in kernel * 2)))
    weights = [normal(4, 4, *kernel), normal(4)] if "Conv" in op else []
    assume(op != "ConvTranspose" or max(pads) < 2)  # or nothing may be left
    getattr(net := Net(VOLUME), op)("x", *weights, kernel_shape=kernel, strides=strides, pads=pads)
    agree(folder, net, VOLUMES)


IN_A_VOLUME = {
    "resize": lambda n: n.Resize("x", "", [1.0, 1, 2, 1, 3], mode="linear"),
    "resize_back": lambda n: n.Resize(
        n.MaxPool("x", kernel_shape=[2] * 3, strides=[2] * 3), "", "", n.Shape("x")
    ),
    "pad": lambda n: n.Pad("x", [0, 0, 1, 2, 0, 0, 0, 3, 0, 1], mode="reflect"),
    "crop": lambda n: n.Slice("x", [1, 2], [-1, 2**62], [2, 4]),
    "instance_norm": lambda n: n.InstanceNormalization("x", *normal(2, 4)),
    "spelled_out_norm": lambda n: centred(n, "x", [2, 3, 4]),
    "gate": lambda n: n.Mul(
        "x", n.Unsqueeze(n.MatMul(n.ReduceMax("x", axes=[2, 3, 4], keepdims=0), normal(4, 4)), [2, 3, 4])
    ),
    "pooled_branch": lambda n: n.Concat("x", n.Expand(n.GlobalAveragePool("x"), n.Shape("x")), axis=1),
    "softmax": lambda n: n.Softmax(n.PRelu("x", normal(4, 1, 1, 1)), axis=1),
}


@pytest.mark.parametrize("name", IN_A_VOLUME)
def test_volume(folder, name):
    IN_A_VOLUME[name](net := Net(VOLUME))
    assert agree(folder, net, VOLUMES).rank == 3


def test_several_inputs_are_consecutive_channels(folder):
    net = Net((1, 1, 5, 6))
    net.Sub("x", net.Conv("y", np.ones((1, 2, 1, 1), np.float32)))
    model, x = net.model(), normal(1, 3, 5, 6)
    model.graph.input.append(onnx.helper.make_tensor_value_info("y", net.kind, (1, 2, "h", "w")))
    source = read(folder, model)
    found = list(NumpyEngine(source.graph).layers(x))[-1][1]
    np.testing.assert_allclose(found[:, 0], x[:, 0] - x[:, 1] - x[:, 2], atol=1e-6)
    assert "1 for 'x', then 2 for 'y'" in source.notes[0]
    model.graph.input[1].type.tensor_type.shape.dim[2].dim_value = 10
    with pytest.raises(ModelError, match=r"'y' \(1×2×10×\?\), but they must all be images of one size"):
        read(folder, model)
