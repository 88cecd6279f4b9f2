"""The oracle against values worked out from each op's definition."""

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine, evaluate
from unetcl.errors import InputError
from unetcl.graph import Window, ops
from unetcl.graph.builder import RandomGraph

X = [[1, 2, 3], [4, 5, 6]]


def f32(*values):
    return np.array(values, np.float32)


def plane(rows):
    return f32([rows])


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.Conv(plane([[1, 10], [100, 1000]]), f32(0.5)), [[5421.5, 6532.5]]),
        (ops.Conv(plane([[1, 10]]), f32(0), padding="same"), [[21, 32, 3], [54, 65, 6]]),
        (ops.Conv(plane([[1, 10]]), f32(0), dilation=(1, 2), padding=(1, 0, 0, 0)), [[0], [31], [64]]),
        (ops.Conv(plane([[2]]), f32(0), stride=(1, 2)), [[2, 6], [8, 12]]),
        (
            ops.ConvTranspose(plane([[1, 10, 100]]), f32(0), (1, 2), (1, 1, 0, 0)),
            [[40, 405, 50, 506, 60, 600]],
        ),
        (ops.Pool("max", (2, 2), (1, 1)), [[5, 6]]),
        (ops.Pool("max", (1, 2), (1, 2), ceil_mode=True), [[2, 3], [5, 6]]),
        (ops.Pool("average", (2, 2), (2, 2), "same"), [[3, 4.5]]),
        (ops.Pool("average", (2, 2), (2, 2), "same", count_padding=True), [[3, 2.25]]),
        (ops.GlobalPool("average"), [[3.5]]),
        (ops.BatchNorm(f32(4), f32(1), f32(2), f32(3), 1.0), [[-1, 1, 3], [5, 7, 9]]),
        (ops.GroupNorm(f32(2), f32(1), 1, 13 / 12), [[-1.5, -0.5, 0.5], [1.5, 2.5, 3.5]]),
        (ops.Affine(f32(-1), f32(6)), [[5, 4, 3], [2, 1, 0]]),
        (ops.Resize("nearest", (1, 2)), [[1, 1, 2, 2, 3, 3], [4, 4, 5, 5, 6, 6]]),
        (ops.Resize("linear", (2, 0.4), "half_pixel"), [[1.75], [2.5], [4], [4.75]]),
        (ops.Resize("linear", rule="align_corners", size=(1, 5)), [[1, 1.5, 2, 2.5, 3]]),
        (ops.Pad((0, 2, -1, 0), "reflect"), [[3, 2, 1, 2, 3]]),
        (ops.Pad((0, 2, -1, 0), "symmetric"), [[2, 1, 1, 2, 3]]),
        (ops.Pad((-1, 0, 0, 2), "edge"), [[4, 5, 6, 6, 6]]),
        (ops.Pad((-1, 1, 0, -1), value=9), [[9, 4, 5]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_op_on_two_rows_of_three(op, expected):
    np.testing.assert_allclose(evaluate(op, plane(X)), plane(expected), rtol=1e-6, strict=True)


def test_nearest_resize_takes_the_pixel_on_whose_edge_it_lands():
    """As PyTorch does. ONNX Runtime divides in float32, where 16 / (32 / 30) is 14.999999."""
    found = evaluate(ops.Resize("nearest", size=(1, 32)), plane([range(30)]))
    assert found.ravel().tolist() == [x * 30 // 32 for x in range(32)]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.Activation("relu"), (0, 2)),
        (ops.Activation("leaky_relu", 0.3), (-0.3, 2)),
        (ops.Activation("clip", 0, 1.5), (0, 1.5)),
        (ops.Activation("elu", 1, 2), (-1.264241, 4)),
        (ops.Activation("swish"), (-0.268941, 1.761594)),
        (ops.Activation("gelu"), (-0.158655, 1.954500)),
        (ops.Activation("gelu_tanh"), (-0.158808, 1.954598)),
        (ops.Activation("tanh"), (-0.761594, 0.964028)),
        (ops.Activation("sigmoid"), (0.268941, 0.880797)),
        (ops.Activation("hard_sigmoid", 0.2, 0.5), (0.3, 0.9)),
        (ops.Activation("hard_swish", 0.2, 0.5), (-0.3, 1.8)),
        (ops.Activation("softplus"), (0.313262, 2.126928)),
        (ops.Activation("mish"), (-0.303401, 1.943959)),
        (ops.PRelu(f32(0.5, 9)), (-0.5, 2)),
        (ops.Softmax(), (0.047426, 0.952574)),
        (ops.Channels((1, 0)), (2, -1)),
        (ops.Conv(f32(1, 10, 100, 1000).reshape(2, 2, 1, 1), f32(0, 0)), (19, 1900)),
        (
            ops.Conv(f32(1, 10, 100, 1000).reshape(4, 1, 1, 1), f32(0, 0, 0, 0), groups=2),
            (-1, -10, 200, 2000),
        ),
    ],
)
def test_op_on_channels_of_minus_one_and_two(op, expected):
    np.testing.assert_allclose(evaluate(op, f32(-1, 2).reshape(1, 2, 1, 1)).ravel(), expected, atol=2e-6)


def test_max_pool_does_not_read_padding_as_zero():
    assert evaluate(ops.Pool("max", (3, 3), (3, 3), (1, 1, 0, 0)), -plane(X)).item() == -1


def test_run_scales_pads_crops_and_thresholds():
    engine, pixels = NumpyEngine(RandomGraph(1).graph()), np.array(X, np.uint8).reshape(1, 2, 3, 1)
    job = RunSpec((2.0,), (-1.0,), (0, 0, 0, 2), Window(1, 1, 2, 5))
    assert engine.run(pixels, job).ravel().tolist() == [9, 11, 9, 7]
    assert engine.run(pixels, job._replace(threshold=9)).tolist() == [[[0, 1, 0, 0]]]


def test_overflow_names_the_first_layer_that_is_not_finite():
    net = RandomGraph(1)
    big = net.add(ops.Affine(f32(1e38), f32(0)), net.relu(net.input))
    net.relu(big)
    with pytest.raises(InputError, match=big):
        NumpyEngine(net.graph()).run(np.full((1, 1, 1, 1), 9, np.uint8), RunSpec())
