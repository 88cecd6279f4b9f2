from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.networks import POOL, SHAPE, STEPS, networks, tensors_of
from unetcl.backends.numpy import evaluate
from unetcl.graph import Node, Shape, ops
from unetcl.graph.blocks import ConvBlock, MapBlock, Scaling
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.graph.fusion import fuse
from unetcl.graph.passes import simplify

TAKERS = [
    lambda block: True,
    lambda block: not block.head and not block.pool,
    lambda block: len(block.sources) == 1 and not block.residual,
    lambda block: block.is_same_3x3 and not block.after,
    lambda block: not block.features,
    lambda block: not block.scaling,
]
MAP_TAKERS = [lambda block: True, lambda block: False, lambda block: not block.scaling and not block.op]


def gated(net, x, earlier):
    squeezed = net.relu(net.batch_norm(net.conv(net.add(ops.GlobalPool("average"), x), 3, (1, 1))))
    gate = net.add(ops.Activation("sigmoid"), net.conv(squeezed, 2, (1, 1)))
    return net.add(ops.Binary("multiply"), gate, x)


WHOLE_STEPS = {
    "instance norm": lambda net, x, earlier: net.relu(net.add(ops.GroupNorm(*net.normal(2, 2), 2), x)),
    "group norm": lambda net, x, earlier: net.add(ops.GroupNorm(*net.normal(2, 2), 1), x),
    "gate": gated,
    "prelu": lambda net, x, earlier: net.add(ops.PRelu(net.normal(2)), x),
    "attention": lambda net, x, earlier: net.add(ops.Binary("multiply"), x, net.conv(earlier, 1)),
    "dense": lambda net, x, earlier: net.conv(
        net.add(ops.PRelu(net.normal(4)), net.batch_norm(net.add(ops.Concat(), x, earlier))), 2
    ),
    "upsampled concat": lambda net, x, earlier: net.conv(
        net.add(ops.Resize("nearest"), net.add(ops.Concat(), net.add(POOL, x), net.add(POOL, earlier))), 2
    ),
}


def fused(graph, shape=SHAPE, accepts=TAKERS[0]):
    return fuse(graph, graph.shapes(shape), [accepts])


def applied(x, *steps):
    for op in filter(None, steps):
        x = evaluate(op, x)
    return x


def scale_and_shift(scaling, x):
    if norm := scaling.norm:
        groups = x.reshape(len(x), norm.groups, -1)
        mean, variance = (
            each.repeat(x.shape[1] // norm.groups, 1) for each in (groups.mean(2), groups.var(2))
        )
        scale = norm.gamma / np.sqrt(variance + norm.epsilon)
        return scale, norm.beta - mean * scale
    scale = x.mean((2, 3))
    for weights, bias, activation in scaling.dense:
        scale = applied((scale @ weights.T + bias)[..., None, None], activation)[..., 0, 0]
    return scale, 0 * scale


def run_steps(steps, tensors):
    """Adds what each step writes, as its class's docstring defines it."""
    scalings = {}

    def read(name, prologue, upsampled=False):
        x = tensors[name]
        if prologue and prologue.scaling:
            scale, shift = scalings[prologue.scaling]
            x = x * scale[..., None, None] + shift[..., None, None]
        x = applied(x, prologue.affine, prologue.activation) if prologue else x
        return x.repeat(1 + upsampled, 2).repeat(1 + upsampled, 3)

    def convolved(block, x):
        x = evaluate(replace(block.conv, weights=block.weights(), bias=block.bias()), x)
        if block.residual:
            residual = read(block.residual, block.residual_prologue)
            x = x + (convolved(block.shortcut, residual) if block.shortcut else residual)
        return applied(x, block.activation, block.prelu, block.after)

    for step in steps:
        sources = [read(s.name, s.prologue, s.upsampled) for s in getattr(step, "sources", ())]
        if isinstance(step, Node):
            tensors[step.name] = evaluate(step.op, *(tensors[name] for name in step.inputs))
        elif isinstance(step, MapBlock):
            tensors[step.name] = applied(evaluate(step.op or ops.Identity(), *sources), step.activation)
        elif isinstance(step, ConvBlock):
            output = convolved(step, np.concatenate(sources, 1))
            tensors[step.outputs[0]] = convolved(step.head, output) if step.head else output
            if step.pool:
                tensors[step.pool] = evaluate(POOL, output)
        if scaling := step if isinstance(step, Scaling) else getattr(step, "scaling", None):
            scalings[scaling] = scale_and_shift(scaling, tensors[scaling.source])


@settings(max_examples=300)
@given(networks(STEPS | WHOLE_STEPS), st.sampled_from(TAKERS), st.sampled_from(MAP_TAKERS))
def test_steps_compute_what_the_graph_does(graph, accepts, accepts_map):
    graph = simplify(graph)
    expected = tensors_of(graph)
    tensors = {graph.input: expected[graph.input]}
    run_steps(fuse(graph, graph.shapes(SHAPE), [accepts], [accepts_map]), tensors)
    assert graph.outputs[0] in tensors
    for name, value in tensors.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5 * (1 + np.abs(value).max()))


@pytest.mark.parametrize("middle", ["instance norm", "gate"])
def test_a_norm_or_a_gate_between_convolutions_costs_no_step(middle):
    net = RandomGraph(2)
    net.conv(WHOLE_STEPS[middle](net, net.conv(net.input, 2), None), 2)
    first, second = fused(net.graph())
    assert second.inputs == first.outputs and second.scalings == (first.scaling,)


def test_a_volumes_convolution_has_its_slices_in_the_batch():
    net = RandomGraph(2, rank=3)
    net.conv(net.input, 5, (3, 1, 2), stride=(2, 1, 3), padding=(1, 0, 0, 1, 0, 1))
    (block,) = fused(net.graph(), Shape(2, 2, 7, 4, 9))
    assert (block.shape, block.depth) == ((8, 5, 4, 3), (3, 2, 1, 1, 7, 4))
    assert (block.kernel, block.pads, block.weights().shape) == ((1, 2), (0, 0, 0, 1), (5, 2, 3, 1, 2))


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


def test_a_residual_is_read_after_the_batch_norm_that_a_later_convolution_folds():
    net = RandomGraph(2)
    first, second = net.conv(net.input, 2), net.conv(net.conv(net.input, 2), 2)
    net.add(ops.Binary("add"), first, normed := net.batch_norm(second))
    _, shortcut, summing = fused(net.graph())
    assert (shortcut.output, summing.residual, summing.residual_prologue) == (normed, normed, None)


def test_a_later_reader_of_that_residual_finds_it_stored():
    net = RandomGraph(2)
    first, second = net.conv(net.input, 2), net.conv(net.input, 2)
    total = net.add(ops.Binary("add"), first, normed := net.batch_norm(second))
    net.conv(net.add(ops.Concat(), total, normed), 2)
    assert fused(net.graph())[-1].inputs == (total, normed)


def test_a_projected_shortcut_costs_no_step():
    net = RandomGraph(2)
    first, second = net.conv(net.input, 4), net.conv(net.input, 4, (1, 1))
    net.relu(net.add(ops.Binary("add"), first, net.batch_norm(second)))
    (block,) = fused(graph := net.graph())
    expected = tensors_of(graph)
    run_steps([block], tensors := {graph.input: expected[graph.input]})
    np.testing.assert_allclose(tensors[block.output], expected[block.output], atol=1e-5)
