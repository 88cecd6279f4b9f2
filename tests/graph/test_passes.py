import numpy as np
import pytest
from hypothesis import given

from tests.graph.networks import networks, tensors_of
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph
from unetcl.graph.passes import simplify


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
