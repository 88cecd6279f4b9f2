"""Hand-written models, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.formats.onnx_models import FREE, SIZES, Net, agree, helper, normal, onnx, read, reference
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import ModelError, ShapeError
from unetcl.graph import Shape, ops

END = 2**63 - 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def padding(data, kernel, stride):
    """ONNX Runtime's 'same' is the specification's only where the kernel covers the stride."""
    modes = ["VALID", *["SAME_UPPER", "SAME_LOWER"] * all(np.greater_equal(kernel, stride))]
    explicit = st.tuples(*(st.integers(0, span - 1) for span in kernel * 2)).map(lambda pads: {"pads": pads})
    return data.draw(explicit | st.sampled_from(modes).map(lambda mode: {"auto_pad": mode}))


@given(st.data(), pairs(1, 3), pairs(1, 3), pairs(1, 2), st.sampled_from([1, 2, 4]))
def test_convolution(folder, data, kernel, stride, dilation, groups):
    net, pads = Net(), padding(data, kernel, stride)
    options = {"strides": stride, "group": groups, "dilations": dilation if "pads" in pads else [1, 1]}
    net.Conv("x", normal(8, 4 // groups, *kernel), normal(8), **options, **pads)
    agree(folder, net)


@settings(max_examples=60)
@given(st.data(), pairs(1, 4), pairs(1, 3), pairs(1, 2), st.sampled_from([1, 2, 4]))
def test_transposed_convolution(folder, data, kernel, stride, dilation, groups):
    net, extra = Net(), data.draw(st.tuples(*(st.integers(0, step - 1) for step in stride)))
    options = {"strides": stride, "group": groups, "dilations": dilation, **padding(data, kernel, stride)}
    net.ConvTranspose("x", normal(4, 8 // groups, *kernel), normal(8), output_padding=extra, **options)
    agree(folder, net)


@pytest.mark.parametrize("mode", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("shape", [(10, 14), (11, 13), (12, 16)])
def test_transposed_convolution_to_a_given_shape(folder, mode, shape):
    net = Net((1, 4, 5, 7))
    net.ConvTranspose("x", normal(4, 2, 4, 4), strides=[2, 2], output_shape=shape, auto_pad=mode)
    agree(folder, net, [(5, 7)])


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["MaxPool", "AveragePool"]), pairs(1, 3), pairs(1, 3), st.booleans())
def test_pooling(folder, data, op, kernel, stride, ceil_mode):
    net, options = Net(opset=19), padding(data, kernel, stride)
    if op == "AveragePool":
        options["count_include_pad"] = data.draw(st.integers(0, 1))
    getattr(net, op)("x", kernel_shape=kernel, strides=stride, ceil_mode=int(ceil_mode), **options)
    agree(folder, net)


@settings(max_examples=60)
@given(
    st.sampled_from(["nearest", "linear"]),
    st.sampled_from(
        ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners", "tf_half_pixel_for_nn"]
    ),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.tuples(*[st.sampled_from([0.5, 1.0, 2.0, 4.0])] * 2),
)
def test_resize(folder, mode, rule, rounding, scale):
    assume(rule != "tf_half_pixel_for_nn" or (mode, rounding) == ("nearest", "floor"))
    assume(rule != "align_corners" or mode == "linear")  # float32 decides the ties there
    net = Net(opset=13)
    net.Resize("x", "", [1, 1, *scale], mode=mode, coordinate_transformation_mode=rule, nearest_mode=rounding)
    agree(folder, net)


def size_of(net, x):
    return net.Slice(net.Shape(x), [2], [4])


def same_padding(net, value):
    """As timm pads for a 3×3 window of stride 2."""
    total = net.Add(net.Mod(size_of(net, "x"), 2), 1)
    half = net.Div(total, 2)
    return net.Pad("x", net.Concat([0, 0], half, [0, 0], net.Sub(total, half), axis=0), value)


def halved(net):
    return net.MaxPool("x", kernel_shape=[2, 2], strides=[2, 2])


def upsampled_by_ratio(net):
    low = halved(net)
    ratio = net.Div(net.Cast(net.Shape("x"), to=1), net.Cast(net.Shape(low), to=1))
    return net.Upsample(low, ratio, mode="linear")


def pooled_branch(net):
    return net.Concat("x", net.Expand(net.GlobalMaxPool("x"), net.Shape("x")), axis=1)


def stacked(net):
    return net.Concat(*(net.Unsqueeze(x, [0]) for x in ("x", net.Tanh("x"), net.Relu("x"))), axis=0)


def branch(net):
    def only(op):
        return helper.make_graph(
            [helper.make_node(op, ["x"], [op])], op, [], [helper.make_empty_tensor_value_info(op)]
        )

    return net.If(
        net.Equal(net.Gather(net.Shape("x"), 1), 4), then_branch=only("Tanh"), else_branch=only("Sin")
    )


def function(net):
    leak = helper.make_node("LeakyRelu", ["a"], ["b"])
    leak.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="leak"))
    nodes, opsets = [leak, helper.make_node("Mul", ["a", "b"], ["c"])], [helper.make_opsetid("", net.opset)]
    net.functions.append(helper.make_function("local", "Block", ["a"], ["c"], nodes, opsets, ["leak"]))
    return net.Block(net.Block("x", domain="local", leak=0.3), domain="local")


MODELS = {
    "upsample_7": (7, lambda n: n.Upsample("x", scales=[1.0, 1.0, 2.0, 3.0])),
    "upsample_9": (9, lambda n: n.Upsample("x", [1.0, 1, 3, 2], mode="linear")),
    "upsample_by_a_ratio": (9, upsampled_by_ratio),
    "resize_10": (10, lambda n: n.Resize("x", [1.0, 1, 1.5, 2.5], mode="linear")),
    "resize_axes": (18, lambda n: n.Resize("x", "", [3.0, 2], axes=[3, 2], mode="linear")),
    "resize_to_a_constant": (13, lambda n: n.Resize("x", "", "", [1, 4, 10, 11], mode="linear")),
    "pad_attributes": (7, lambda n: n.Pad("x", pads=[0, 0, 1, 2, 0, 0, 3, 0], value=0.5)),
    "pad_axes": (18, lambda n: n.Pad("x", [1, 2, 3, 0], "", [-1, -2], mode="edge")),
    "same_convolution": (13, lambda n: n.Conv(same_padding(n, 0.0), normal(2, 4, 3, 3), strides=[2, 2])),
    "same_pool": (13, lambda n: n.MaxPool(same_padding(n, -np.inf), kernel_shape=[3, 3], strides=[2, 2])),
    "slice_attributes": (9, lambda n: n.Slice("x", starts=[1, 2, 1], ends=[3, -1, END], axes=[1, 2, 3])),
    "reversed_channels": (13, lambda n: n.Slice("x", [-1], [-END], [1], [-1])),
    "gathered_channel": (13, lambda n: n.Unsqueeze(n.Gather("x", -2, axis=1), [1])),
    "split": (13, lambda n: n.Sub(*n.Split("x", [1, 3], axis=1, outputs=2))),
    "split_evenly": (18, lambda n: n.Max(*n.Split("x", axis=1, num_outputs=2, outputs=2))),
    "grey_to_colour": (13, lambda n: n.Tile(n.ReduceSum("x", [1]), [1, 3, 1, 1])),
    "grey_times_colour": (13, lambda n: n.Mul(n.ReduceMean("x", axes=[1]), normal(3, 1, 1))),
    "channel_maximum": (13, lambda n: n.ReduceMax(n.Slice("x", [1], [4], [1]), axes=[1])),
    "sum_of_a_stack": (13, lambda n: n.ReduceSum(stacked(n), [0], keepdims=0)),
    "mean_of_a_stack": (13, lambda n: n.Squeeze(n.ReduceMean(stacked(n), axes=[-5]), [0])),
    "pooled_branch": (13, pooled_branch),
    "depth_to_space": (13, lambda n: n.DepthToSpace(n.Conv("x", normal(8, 4, 1, 1)), blocksize=2)),
    "pixel_shuffle": (13, lambda n: n.DepthToSpace(n.Conv("x", normal(8, 4, 1, 1)), blocksize=2, mode="CRD")),
    "batch_norm": (7, lambda n: n.BatchNormalization("x", *normal(3, 4), normal(4) ** 2)),
    "group_norm_18": (18, lambda n: n.GroupNormalization("x", *normal(2, 2), num_groups=2)),
    "group_norm_21": (21, lambda n: n.GroupNormalization("x", *normal(2, 4), num_groups=2)),
    "scaled_instance_norm": (13, lambda n: n.Sub(2.0, n.InstanceNormalization("x", *normal(2, 4)))),
    "constants": (13, lambda n: n.Div(n.Sub(normal(1, 4, 1, 1), n.Neg("x")), normal(4, 1, 1))),
    "sum": (13, lambda n: n.Sum(1.5, "x", n.Abs("x"), n.Pow("x", 2.0))),
    "bounds": (13, lambda n: n.Min(n.Max(-0.5, "x"), 0.7)),
    "clip_attributes": (7, lambda n: n.Clip("x", max=0.3)),
    "defaults": (13, lambda n: n.HardSigmoid(n.Selu(n.Elu(n.LeakyRelu(n.Dropout("x")))))),
    "hard_swish": (13, lambda n: n.Div(n.Mul("x", n.Clip(n.Add("x", 3.0), 0.0, 6.0)), 6.0)),
    "swish_by_exp": (13, lambda n: n.Div("x", n.Add(n.Exp(n.Neg("x")), 1.0))),
    "nearly_swish": (13, lambda n: n.Mul("x", n.Sigmoid(n.Mul("x", 1.01)))),
    "branch": (13, branch),
    "function": (17, function),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(folder, name):
    opset, build = MODELS[name]
    net = Net(FREE, opset)
    build(net)
    agree(folder, net, SIZES[2:] if name == "upsample_by_a_ratio" else SIZES)


@pytest.mark.parametrize("dims", [(1, 9, 14, 4), ("n", "h", "w", 4), ("n", "h", "w", "c")])
def test_channels_last_input_and_output(folder, dims):
    net = Net(dims, 11)
    x = net.Conv(net.Transpose(net.Mul("x", normal(4)), perm=[0, 3, 1, 2]), normal(3, 4, 3, 2))
    x = net.Pad(net.Transpose(x, perm=[0, 2, 3, 1]), [0, 1, 0, 0, 0, 2, 3, 0])
    net.Softmax(net.MatMul(net.Concat(x, net.PRelu(x, normal(3)), axis=-1), normal(6, 2)), axis=3)
    agree(folder, net, SIZES[:1], channels_last=True)


def test_one_channel_is_transposed_by_a_reshape(folder):
    net = Net((1, 9, 14, 1))
    x = net.Conv(net.Reshape("x", [-1, 1, 9, 14]), normal(1, 1, 3, 3))
    net.Reshape(x, [-1, 7, 12, 1])
    agree(folder, net, SIZES[:1], channels_last=True)


def test_fixed_sizes_become_scales_and_other_tensors_sizes(folder):
    net = Net((1, 4, 8, 12))
    pooled = net.AveragePool("x", kernel_shape=[8, 12])
    net.Concat(*(net.Resize(x, "", "", [1, 4, 8, 12]) for x in (halved(net), pooled)), axis=1)
    graph = agree(folder, net, [(8, 12)])
    assert graph.shapes(Shape(1, 4, 30, 20))[graph.outputs[0]] == (1, 8, 30, 20)
    assert any(isinstance(node.op, ops.GlobalPool) for node in graph)


def test_a_size_frozen_inside_a_model_declared_free_is_found(folder):
    net = Net()
    net.Add("x", net.Resize(halved(net), "", "", [1, 4, 96, 96]))
    assert read(folder, net).trained_size == (96, 96)


def test_a_crop_with_no_op_of_its_own_runs_only_where_it_is_right(folder):
    net = Net()
    low = net.MaxPool(net.Conv("x", normal(4, 4, 5, 5)), kernel_shape=[2, 2], strides=[2, 2])
    up = net.Resize(low, "", [1.0, 1, 2, 2])
    net.Concat(net.Slice("x", [0, 0], size_of(net, up), [2, 3]), up, axis=1)
    graph = agree(folder, net, [(16, 24), (10, 8)])
    with pytest.raises(ShapeError):
        graph.shapes(Shape(1, 4, 17, 24))


def test_a_model_that_runs_at_one_remainder_only(folder):
    net = Net()
    low = net.MaxPool("x", kernel_shape=[32, 32], strides=[32, 32])
    net.Add(net.Slice("x", [3, 3], [-4, -4], [2, 3]), net.Resize(low, "", [1.0, 1, 32, 32]))
    agree(folder, net, [(39, 71)])


@pytest.mark.parametrize("op", ["ArgMax", "LogSoftmax"])
def test_a_final_decision_is_left_out_with_a_note(folder, op):
    net = Net()
    getattr(net, op)(net.Conv("x", normal(3, 4, 1, 1)), axis=1)
    source, x = read(folder, net), normal(1, 4, 5, 6)
    mask = NumpyEngine(source.graph).run(x.transpose(0, 2, 3, 1), RunSpec(threshold=0.5))
    expected = reference(net.model(), x)
    assert np.array_equal(mask, expected[:, 0] if op == "ArgMax" else expected.argmax(1))
    assert op in source.notes[0]
    net.Relu(net.nodes[-1].output[0])
    with pytest.raises(ModelError, match="only at the model's end"):
        read(folder, net)
