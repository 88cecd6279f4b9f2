from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.networks import POOL, SHAPE, networks, tensors_of
from unetcl.backends.numpy import evaluate
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.graph.fusion import ConvBlock, fuse
from unetcl.graph.passes import simplify

TAKERS = [
    lambda block: True,
    lambda block: not block.head and not block.pool,
    lambda block: len(block.sources) == 1 and not block.residual,
    lambda block: block.is_same_3x3 and not block.after,
]


def fused(graph, shape=SHAPE, accepts=TAKERS[0]):
    return fuse(graph, graph.shapes(shape), [accepts])


def block_output(block, x, tensors):
    """As ConvBlock's docstring defines it."""
    x = evaluate(replace(block.conv, weights=block.weights(), bias=block.bias()), x)
    x = x + tensors[block.residual] if block.residual else x
    for op in block.activation, block.after:
        x = evaluate(op, x) if op else x
    return x


@settings(max_examples=150)
@given(networks(), st.sampled_from(TAKERS))
def test_steps_compute_what_the_graph_does(graph, accepts):
    graph = simplify(graph)
    expected = tensors_of(graph)
    tensors = {graph.input: expected[graph.input]}
    for step in fused(graph, accepts=accepts):
        if not isinstance(step, ConvBlock):
            tensors[step.name] = evaluate(step.op, *(tensors[name] for name in step.inputs))
            continue
        parts = [tensors[s.name].repeat(1 + s.upsampled, 2).repeat(1 + s.upsampled, 3) for s in step.sources]
        output = block_output(step, np.concatenate(parts, 1), tensors)
        if step.head:
            tensors[step.head.output] = block_output(step.head, output, tensors)
            continue
        tensors[step.output] = output
        if step.pool:
            tensors[step.pool] = evaluate(POOL, output)
    assert graph.outputs[0] in tensors
    for name, value in tensors.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5 * (1 + np.abs(value).max()))


def test_zf_unet_becomes_22_blocks_and_a_sigmoid():
    *blocks, last = fused(random_unet(2), Shape(1, 3, 32, 64))
    assert len(blocks) == 22 and last.op.kind == "sigmoid"
    assert sum(bool(block.pool) for block in blocks) == 5
    assert sum([source.upsampled for source in block.sources] == [True, False] for block in blocks) == 5
    assert [bool(block.head) for block in blocks] == [False] * 21 + [True]


def test_with_no_taker_every_node_is_a_step():
    graph = random_unet(2, 1)
    assert fuse(graph, graph.shapes(Shape(1, 3, 4, 4)), []) == list(graph.nodes[1:])


def test_a_tensor_with_two_readers_survives():
    net = RandomGraph(2)
    conv = net.conv(net.input, 2)
    net.add(ops.Concat(), net.relu(conv), conv)
    assert fused(net.graph())[0].outputs == (conv,)


def test_batch_norm_after_an_activation_is_not_folded():
    net = RandomGraph(2)
    net.batch_norm(net.relu(net.conv(net.input, 2)))
    (block,) = fused(net.graph())
    assert block.after and not block.folded


def test_pool_of_an_odd_size_is_not_fused():
    net = RandomGraph(2)
    pool = net.add(POOL, net.conv(net.input, 2))
    assert [step.name for step in fused(net.graph(), Shape(1, 2, 5, 8))][1:] == [pool]


@pytest.mark.parametrize(
    "op", [ops.Resize("linear"), ops.Resize("nearest", (2, 3)), ops.Resize("nearest", rounding="ceil")]
)
def test_only_plain_doubling_is_fused(op):
    net = RandomGraph(2)
    resized = net.add(op, net.input)
    net.conv(resized, 2)
    assert fused(net.graph())[-1].inputs == (resized,)
