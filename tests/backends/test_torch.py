"""The NumPy oracle against PyTorch, op by op, with every setting drawn for each axis apart."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from unetcl.backends import open_engine
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import evaluate
from unetcl.graph import Node, Shape, ops
from unetcl.graph.builder import random_unet

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def pads(low, high):
    return st.tuples(*[st.integers(low, high)] * 4)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


SIZES = pairs(1, 11)
SAME = st.sampled_from(["same", "same_lower"])
RULES = st.sampled_from(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
ROUNDINGS = st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
ENGINE = open_engine(random_unet(4, 2), "torch")


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 1e-5 * max(np.abs(expected).max(), 1e-3)


def agree(op, *inputs):
    shape = op.output_shape(*(Shape(*x.shape) for x in inputs))
    if min(shape) < 1:
        assume(False)
    expected = ENGINE.apply(Node("op", op), inputs)
    assert (expected.shape, expected.dtype) == (shape, np.float32)
    assert_close(evaluate(op, *inputs), expected)


@settings(max_examples=60)
@given(SIZES, pairs(1, 4), pairs(1, 3), pads(0, 3) | SAME, pairs(1, 2), st.sampled_from([1, 2, 6]))
def test_convolution(size, kernel, stride, padding, dilation, groups):
    op = ops.Conv(normal(12, 6 // groups, *kernel), normal(12), stride, padding, dilation, groups)
    agree(op, normal(2, 6, *size))


@settings(max_examples=60)
@given(SIZES, pairs(1, 4), pairs(1, 3), pads(-1, 2), pairs(1, 2), st.sampled_from([1, 2, 6]))
def test_transposed_convolution(size, kernel, stride, crop, dilation, groups):
    op = ops.ConvTranspose(normal(12, 6 // groups, *kernel), normal(12), stride, crop, dilation, groups)
    agree(op, normal(2, 6, *size))


@settings(max_examples=150)
@given(st.data(), SIZES, st.sampled_from(["max", "average"]), pairs(1, 4), pairs(1, 3), st.booleans())
def test_pooling(data, size, kind, kernel, stride, ceil_mode):
    padding = data.draw(st.tuples(*(st.integers(0, span - 1) for span in kernel * 2)) | SAME)
    op = ops.Pool(kind, kernel, stride, padding, data.draw(st.booleans()), ceil_mode)
    agree(op, normal(2, 3, *size))


@given(pairs(4, 11), pairs(2, 4), pairs(1, 3), st.booleans(), st.booleans())
def test_pooling_with_pytorchs_own_padding(size, kernel, stride, count_padding, ceil_mode):
    x, padding = normal(1, 2, *size), (kernel[0] // 2, kernel[1] // 2)
    expected = functional.avg_pool2d(torch.tensor(x), kernel, stride, padding, ceil_mode, count_padding)
    op = ops.Pool("average", kernel, stride, padding * 2, count_padding, ceil_mode)
    assert_close(evaluate(op, x), expected.numpy())


@settings(max_examples=100)
@given(SIZES, st.sampled_from(["nearest", "linear"]), RULES, ROUNDINGS, SIZES, st.data())
def test_resize(size, mode, rule, rounding, target, data):
    x, scale = normal(2, 3, *size), data.draw(st.tuples(*[st.sampled_from([0.5, 1, 1.5, 2, 3])] * 2))
    agree(ops.Resize(mode, rule=rule, rounding=rounding, size=target), x)
    agree(ops.Resize(mode, rule=rule, rounding=rounding), x, normal(2, 1, *target))
    agree(ops.Resize(mode, scale, rule, rounding), x)


@given(pairs(2, 11), pairs(2, 20), st.booleans())
def test_bilinear_resize_is_pytorchs_interpolate(size, target, corners):
    x = normal(1, 2, *size)
    expected = functional.interpolate(torch.tensor(x), target, mode="bilinear", align_corners=corners)
    op = ops.Resize("linear", rule="align_corners" if corners else "half_pixel", size=target)
    assert_close(evaluate(op, x), expected.numpy())


@settings(max_examples=60)
@given(SIZES, pads(-2, 5), st.sampled_from(["constant", "reflect", "symmetric", "edge"]), SIZES)
def test_padding_and_cropping(size, amounts, mode, target):
    agree(ops.Pad(mode=mode, value=0.5), normal(2, 3, *size), normal(2, 1, *target))
    agree(ops.Pad(amounts, mode, -1.5), normal(2, 3, *size))


@pytest.mark.parametrize("kind", get_args(ops.ActivationKind))
def test_activation(kind):
    x = 4 * normal(2, 3, 5, 7)
    agree(ops.Activation(kind, 0.3, 1.2), abs(x) if kind == "sqrt" else x)


@pytest.mark.parametrize("kind", ["add", "subtract", "multiply", "divide", "maximum", "minimum"])
@pytest.mark.parametrize("other", [(2, 3, 1, 1), (2, 1, 5, 7)])
def test_arithmetic_broadcasts(kind, other):
    agree(ops.Binary(kind), normal(2, 3, 5, 7), normal(*other))
    agree(ops.Binary(kind), normal(*other), normal(2, 3, 5, 7))


@given(SIZES)
def test_the_other_ops(size):
    x, (a, b, c, d) = normal(2, 6, *size), normal(4, 6)
    for op in [
        ops.Identity(),
        ops.Affine(a, b),
        ops.BatchNorm(a, b, c, d * d, 0.01),
        *(ops.GroupNorm(a, b, groups, 0.01) for groups in (1, 2, 6)),
        ops.PRelu(a),
        ops.Softmax(),
        ops.ChannelNorm(a, b, 0.01),
        *(ops.AdaptivePool(kind, (3, 2)) for kind in ("max", "average")),
        ops.GlobalPool("sum"),
        ops.GlobalPool("max"),
        ops.GlobalPool("average"),
        ops.Channels((5, 0, 0, 2)),
    ]:
        agree(op, x)
    agree(ops.Concat(), x, normal(2, 1, *size))


@given(SIZES, SIZES, st.booleans())
def test_cubic_resize_is_pytorchs_bicubic(size, target, corners):
    x = normal(2, 3, *size)
    expected = functional.interpolate(torch.tensor(x), target, mode="bicubic", align_corners=corners)
    op = ops.CubicResize(rule="align_corners" if corners else "half_pixel", size=target)
    assert_close(evaluate(op, x), expected.numpy())
    agree(op, x)


def test_cubic_resize_that_excludes_the_outside_is_pillows():
    x = normal(1, 2, 5, 7)
    expected = functional.interpolate(torch.tensor(x), (11, 16), mode="bicubic", antialias=True)
    op = ops.CubicResize(rule="half_pixel", size=(11, 16), coefficient=-0.5, exclude_outside=True)
    assert_close(evaluate(op, x), expected.numpy())
    agree(op, x)


def test_shuffles_order_channels_as_pytorch_does():
    x = normal(2, 18, 6, 3)
    assert_close(evaluate(ops.PixelShuffle((3, 3)), x), torch.pixel_shuffle(torch.tensor(x), 3).numpy())
    assert_close(evaluate(ops.PixelUnshuffle((3, 3)), x), torch.pixel_unshuffle(torch.tensor(x), 3).numpy())


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@settings(max_examples=30, deadline=None)
@given(triples(4, 7), triples(1, 3), triples(1, 3), triples(1, 2), triples(0, 2), triples(0, 2), RULES)
def test_volumes(size, kernel, stride, dilation, before, after, rule):
    x, weights, (a, b) = normal(2, 6, *size), normal(6, 3, *kernel), normal(2, 6)
    within = tuple(map(min, before + after, [side - 1 for side in kernel] * 2))
    for op in [
        *(ops.Conv(weights, a, stride, padding, dilation, 2) for padding in (before + after, "same")),
        ops.ConvTranspose(weights, a, stride, before + after, dilation, 2),
        *(ops.Pool(kind, kernel, stride, within, ceil_mode=True) for kind in ("max", "average")),
        *(ops.AdaptivePool(kind, kernel) for kind in ("max", "average")),
        *(ops.Resize(mode, stride, rule) for mode in ("nearest", "linear")),
        ops.CubicResize(scale=stride, rule=rule),
        *(ops.Pad((*before, -1, *after[1:]), mode) for mode in ("constant", "reflect", "symmetric", "edge")),
        ops.GroupNorm(a, b, 2),
        ops.ChannelNorm(a, b),
        ops.BatchNorm(a, b, b, a * a),
        ops.GlobalPool("average"),
        ops.PRelu(a),
    ]:
        if min(op.output_shape(Shape(*x.shape))) > 0:
            agree(op, x)
    agree(ops.PixelShuffle(stride), wide := normal(1, 2 * int(np.prod(stride)), *size))
    agree(ops.PixelUnshuffle(stride), spread := evaluate(ops.PixelShuffle(stride), wide))
    assert_close(evaluate(ops.PixelUnshuffle(stride), spread), wide)


def test_a_whole_network_runs_from_read_only_pixels():
    pixels = normal(2, 12, 20, 3)
    pixels.flags.writeable = False
    assert_close(ENGINE.run(pixels, RunSpec()), open_engine(ENGINE.graph, "numpy").run(pixels, RunSpec()))
