import numpy as np
import pytest
from hypothesis import given

from tests.graph.networks import networks, tensors_of
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph
from unetcl.graph.passes import drop_identities, project_before_upsampling, simplify


@given(networks())
def test_a_tensor_that_keeps_its_name_keeps_its_value(graph):
    simple = simplify(graph)
    before, after = tensors_of(graph), tensors_of(simple)
    for name, value in after.items():
        np.testing.assert_allclose(value, before[name], atol=1e-5)
    np.testing.assert_allclose(after[simple.outputs[0]], before[graph.outputs[0]], atol=1e-5)


def test_identities_zero_padding_and_unused_layers_go():
    net = RandomGraph(2)
    net.relu(net.input)
    conv = net.conv(
        net.add(ops.Pad((1, 2, 3, 4)), net.add(ops.Identity(), net.input)), 2, padding=(1, 0, 0, 1)
    )
    net.add(ops.Identity(), conv)
    simple = simplify(net.graph())
    assert [node.name for node in simple] == [net.input, conv]
    assert simple.outputs == (conv,)
    assert simple[conv].op.padding == (2, 2, 3, 5)


@pytest.mark.parametrize(
    "pad", [ops.Pad((1, 1, 1, 1), "reflect"), ops.Pad((1, 1, 1, 1), value=2), ops.Pad((1, -1, 1, 1))]
)
def test_other_padding_stays(pad):
    net = RandomGraph(2)
    net.conv(net.add(pad, net.input), 2, padding=ops.NO_PADS)
    assert len(simplify(net.graph()).nodes) == 3


def _padded_pool(net, kind, source):
    return net.add(ops.Pool(kind, (3, 2), (2, 1)), net.add(ops.Pad((1, 0, 2, 1)), source))


def _gated(net, gate):
    return net.add(ops.Binary("multiply"), net.add(gate, net.input), net.input)


def _picked(net, indices):
    return net.add(ops.Channels(indices), net.add(ops.Concat(), net.input, net.relu(net.input)))


def _projected(net, scale, channels):
    return net.conv(net.add(ops.Resize("linear", scale, "half_pixel"), net.input), channels, (1, 1))


# How to build it, and the ops that are left.
EXPORTS = {
    "padded maximum of a ReLU": (
        lambda net: _padded_pool(net, "max", net.relu(net.input)),
        "Activation Pool",
    ),
    "padded maximum of any values": (lambda net: _padded_pool(net, "max", net.input), "Pad Pool"),
    "padded average": (lambda net: _padded_pool(net, "average", net.input), "Pool"),
    "swish": (lambda net: _gated(net, ops.Activation("sigmoid")), "Activation"),
    "hard swish": (lambda net: _gated(net, ops.Activation("hard_sigmoid", 0.2, 0.5)), "Activation"),
    "another gate": (lambda net: _gated(net, ops.Activation("tanh")), "Activation Binary"),
    "cropped transpose": (
        lambda net: net.add(
            ops.Pad((-1, 0, -2, -1)), net.conv_transpose(net.input, 3, (3, 4), crop=(0, 1, -1, 0))
        ),
        "ConvTranspose",
    ),
    "one part of a concatenation": (lambda net: _picked(net, (2, 3)), "Activation"),
    "channels of two parts": (lambda net: _picked(net, (1, 2)), "Activation Concat Channels"),
    "adaptive to one pixel": (lambda net: net.add(ops.AdaptivePool("max", (1, 1)), net.input), "GlobalPool"),
    "projected upsample": (lambda net: _projected(net, (2, 1.5), 1), "Conv Resize"),
    "projected downsample": (lambda net: _projected(net, (2, 0.5), 1), "Resize Conv"),
    "widened upsample": (lambda net: _projected(net, (2, 2), 3), "Resize Conv"),
    "resize by one": (lambda net: net.relu(net.add(ops.Resize("linear", (1, 1)), net.input)), "Activation"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_what_exporters_spell_out_becomes_fewer_ops_with_the_same_result(name):
    build, left = EXPORTS[name]
    build(net := RandomGraph(2))
    graph, simple = net.graph(), project_before_upsampling(simplify(net.graph()))
    assert [type(node.op).__name__ for node in simple.nodes[1:]] == left.split()
    found, expected = (tensors_of(each)[each.outputs[0]] for each in (simple, graph))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "size", "goes"),
    [
        (ops.Pad(), (6, 8), True),
        (ops.Pad(), (6, 9), False),
        (ops.Resize("linear", rule="half_pixel"), (6, 8), True),
        (ops.Resize("nearest"), (7, 8), False),
    ],
)
def test_a_layer_that_fits_a_skip_goes_at_the_sizes_where_it_changes_nothing(op, size, goes):
    net = RandomGraph(2)
    grown = net.conv_transpose(net.add(ops.Pool("max", (2, 2), (2, 2)), net.input), 2)
    last = net.relu(fitted := net.add(op, grown, net.input))
    graph = drop_identities(net.graph(), net.graph().shapes(Shape(1, 2, *size)))
    assert graph[last].inputs == (grown if goes else fitted,)


def test_a_pad_that_shifts_stays_though_it_keeps_the_size():
    net = RandomGraph(2)
    net.relu(shifted := net.add(ops.Pad((1, 0, -1, 0)), net.input))
    assert shifted in drop_identities(net.graph(), net.graph().shapes(Shape(1, 2, 4, 4)))
