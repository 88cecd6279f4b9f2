"""Packed weights, used in NumPy as the kernels use them, must give the convolution."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.backends.opencl.families.portable.blocks import block_of
from unetcl.backends.numpy import evaluate
from unetcl.backends.opencl.families.portable import packing
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.graph import Shape, ops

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
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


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
    staged, fused = packing.staged_weights(block, 4), packing.fused_weights(block, quads)
    assert fused.shape == (2 * 16 + 8, 36 * 32)
    own, spare = np.split(fused[16 + 9], [32 * 32])  # slab 1, input 9
    for q, item in np.ndindex(quads, items):
        outputs = staged[:, 1, 9, 4 * (q * items + item) :][:, :4]
        np.testing.assert_allclose(own.reshape(quads, 32, items, 4)[q, :, item], outputs[:32], atol=1e-6)
        np.testing.assert_allclose(spare.reshape(quads, 4, items, 4)[q, :, item], outputs[32:], atol=1e-6)


@given(st.booleans(), pairs, pairs, pairs, st.tuples(*[st.integers(0, 2)] * 4), st.integers(1, 9))
def test_general_steps_and_weights_give_any_convolution(transposed, kernel, stride, dilation, pads, channels):
    options = {
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "crop" if transposed else "padding": pads,
    }
    block = block_of(Shape(1, channels, 7, 9), inputs=(), outputs=3, transposed=transposed, **options)
    assume(min(block.shape) > 0)
    x = random(1, channels, 7, 9)
    padded = np.pad(pad_axis(x[0], 0, 4), [(0, 0), (0, 40), (0, 40)])  # positions below zero wrap into zeros
    steps, bounds = packing.general_steps(block), packing.general_bounds(block)
    weights = packing.general_weights(block)[0, :, :3]
    rows, columns, phases = packing.general_grid(block)
    step_y, step_x, top, left = (1, 1, 0, 0) if transposed else (*stride, *pads[:2])
    found = np.zeros((rows, phases[0], columns, phases[1], 3))
    for phase, (phase_y, phase_x) in enumerate(np.ndindex(phases)):
        for step in range(bounds[phase], bounds[phase + 1]):
            down, right, quad, source = steps[step]
            at = np.ix_(np.arange(rows) * step_y - top + down, np.arange(columns) * step_x - left + right)
            values = padded[4 * quad : 4 * quad + 4].transpose(1, 2, 0)[at] * (source != packing.NO_SOURCE)
            found[:, phase_y, :, phase_x] += values @ weights[4 * step : 4 * step + 4]
    found = found.reshape(rows * phases[0], -1, 3)[: block.shape.height, : block.shape.width] + block.bias()
    expected = evaluate(block.folded[0], evaluate(block.conv, x))[0].transpose(1, 2, 0)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_padding_lanes_get_zero_terms_so_that_any_activation_leaves_them_zero():
    bias, scale, shift = packing.epilogue_terms(block_of(outputs=10)).transpose(1, 0, 2).reshape(3, 16)
    assert bias[:10].all() and (scale[:10] == 1).all()
    assert not (bias[10:].any() or scale[10:].any() or shift.any())
