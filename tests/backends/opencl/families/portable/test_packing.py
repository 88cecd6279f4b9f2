"""Packed weights, used in NumPy as the kernels use them, must give the convolution."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.backends.opencl.families.portable.blocks import block_of
from unetcl.backends.numpy import evaluate
from unetcl.backends.opencl.families.portable import inputs, packing
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph
from unetcl.graph.fusion import fuse

# Lavin and Gray's input and output transforms, by tile size.
SPREAD = {
    2: np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]]),
    4: np.array(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ]
    ),
}
COLLECT = {
    2: np.array([[1, 1, 1, 0], [0, 1, -1, 1]]),
    4: np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]),
}
triples = st.tuples(*[st.integers(1, 3)] * 3)


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_weights_give_the_convolution_with_the_upsampled_source_first(tile):
    block = block_of(inputs=(5, 34), outputs=37, upsampled=(1,))
    x = random(1, 39, tile + 2, tile + 2)
    ordered = np.concatenate([pad_axis(x[0, 5:], 0, 32), pad_axis(x[0, :5], 0, 32)])
    points, products = SPREAD[tile] @ ordered @ SPREAD[tile].T, np.zeros((64, tile + 2, tile + 2))
    for weights, (row, column) in zip(packing.staged_weights(block, tile), packing.slots(tile), strict=True):
        products[:, row, column] = (points[:, row, column] @ weights).ravel()
    found = COLLECT[tile] @ products @ COLLECT[tile].T
    expected = evaluate(ops.Conv(block.weights(), np.zeros(37, np.float32)), x)[0]
    np.testing.assert_allclose(found, pad_axis(expected, 0, 32), atol=1e-4)


@pytest.mark.parametrize(("tile", "live"), [(2, 9), (4, 25)])
def test_the_points_that_an_upsampled_tile_leaves_zero_are_stored_last(tile, live):
    upsampled = random(4, 4).astype(np.float64).repeat(2, 0).repeat(2, 1)[1 : tile + 3, 1 : tile + 3]
    points = SPREAD[tile] @ upsampled @ SPREAD[tile].T
    assert [abs(points[slot]) > 1e-9 for slot in packing.slots(tile)] == [
        n < live for n in range(points.size)
    ]


@pytest.mark.parametrize("quads", [1, 2])
def test_fused_weights_hand_each_work_item_its_point_and_outputs(quads):
    block, items = block_of(inputs=(11,), outputs=40), 8 // quads
    staged, fused = packing.staged_weights(block, 4), packing.fused_weights(block, 32, quads)
    assert fused.shape == (2 * 16 + 8, 36 * 32)
    own, spare = np.split(fused[16 + 9], [32 * 32])  # slab 1, input 9
    for q, item in np.ndindex(quads, items):
        outputs = staged[:, 1, 9, 4 * (q * items + item) :][:, :4]
        np.testing.assert_allclose(own.reshape(quads, 32, items, 4)[q, :, item], outputs[:32], atol=1e-6)
        np.testing.assert_allclose(spare.reshape(quads, 4, items, 4)[q, :, item], outputs[32:], atol=1e-6)


@given(
    st.sampled_from([None, 0, 1]),
    triples,
    triples,
    triples,
    st.tuples(*[st.integers(0, 2)] * 6),
    st.integers(1, 9),
)
def test_general_steps_and_weights_give_any_convolution(joined, kernel, stride, dilation, pads, channels):
    transposed, size = joined is not None, (5, 7, 6)
    options = {"stride": stride, "dilation": dilation, "crop" if transposed else "padding": pads}
    net = RandomGraph(channels, rank=3)
    (net.conv_transpose if transposed else net.conv)(net.input, 3, kernel, **options)
    graph, x = net.graph(), random(1, channels, *size)
    assume(min(graph.nodes[-1].op.output_size(Shape(*x.shape))) > 0)
    (block,) = fuse(graph, graph.shapes(Shape(*x.shape)), [lambda block: True])
    padded = np.pad(pad_axis(x[0], 0, 4), [(0, 0), *[(0, 12)] * 3])  # positions below zero wrap into zeros
    steps, bounds = packing.general_steps(block, joined), packing.general_bounds(block, joined)
    weights = np.concatenate(packing.general_weights(block, joined), 1)
    grid, phases = inputs.phase_grid(block), inputs.phases(block)
    starts = [
        np.arange(n) if transposed else np.arange(n) * by - pad
        for n, by, pad in zip(grid, stride, pads, strict=False)
    ]
    found = np.zeros((*np.multiply(grid, phases), 3))
    for number, phase in enumerate(np.ndindex(phases)):
        own = found[tuple(slice(at, None, by) for at, by in zip(phase, phases, strict=True))]
        for step in range(*bounds[0 if joined else number]):
            down, right, quad, slice_and_operand = steps[step]
            offset = slice_and_operand >> 3, down, right
            values = np.moveaxis(padded[4 * quad : 4 * quad + 4], 0, -1)[np.ix_(*map(np.add, starts, offset))]
            own += values @ weights[4 * step : 4 * step + 4, 8 * number if joined else 0 :][:, :3]
    expected = np.moveaxis(evaluate(graph.nodes[-1].op, x)[0], 0, -1)
    np.testing.assert_allclose(found[tuple(map(slice, expected.shape))] + block.bias(), expected, atol=1e-4)


@given(st.integers(2, 9), st.integers(1, 12), st.integers(1, 20))
def test_each_slab_of_a_grouped_convolution_reads_all_of_its_groups(groups, group_inputs, group_outputs):
    channels, outputs = groups * group_inputs, groups * group_outputs
    block = block_of(Shape(1, channels, 1, 1), inputs=(), outputs=outputs, groups=groups, kernel=(1, 1))
    x, grouping = random(1, channels, 1, 1), inputs.Grouping.of(block)
    found = [
        pad_axis(x.ravel(), 0, 8)[8 * grouping.first_block(32 * slab, channels) :][: 8 * grouping.blocks]
        @ weights[: 8 * grouping.blocks]
        for slab, weights in enumerate(packing.general_weights(block, 0))
    ]
    expected = evaluate(block.folded[0], evaluate(block.conv, x)).ravel()
    np.testing.assert_allclose(np.ravel(found)[:outputs] + block.bias(), expected, atol=1e-4)


def test_padding_lanes_get_zero_terms_so_that_any_activation_leaves_them_zero():
    bias, _, scale, shift = packing.epilogue_terms(block_of(outputs=10)).transpose(1, 0, 2).reshape(4, 16)
    assert bias[:10].all() and (scale[:10] == 1).all()
    assert not (bias[10:].any() or scale[10:].any() or shift.any())
