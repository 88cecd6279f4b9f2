"""A network whose answer follows the size of its input says so when it runs at another."""

import numpy as np
import pytest

from tests.formats.onnx_models import Net, normal, read
from unetcl import Model


def instance_norm(net, x):
    net.InstanceNormalization(x, *normal(2, 4))


def pyramid(net, x):
    """Adaptive pooling to two cells a side, as an exporter freezes it at 16 pixels."""
    window = [8] * (len(net.dims) - 2)
    cells = net.AveragePool(x, kernel_shape=window, strides=window)
    net.Add(x, net.Resize(cells, "", "", net.Shape(x), mode="linear"))


def squeeze(net, x):
    net.Mul(x, net.GlobalAveragePool(x))


def plain(net, x):
    net.Resize(net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), "", [1.0, 1, 2, 2])


@pytest.mark.parametrize(
    ("build", "declared", "size", "advice"),
    [
        (instance_norm, (16, 16), (32, 48), "--patch 16x16"),
        (instance_norm, (16, 16), (16, 16), None),
        (instance_norm, ("h", "w"), (32, 48), "their size with --patch"),
        (instance_norm, ("d", "h", "w"), (4, 6, 8), "their size with --patch"),
        (pyramid, (16, 16), (32, 48), "--patch 16x16"),
        (pyramid, (16, 16, 16), (16, 16, 24), "--patch 16x16x16"),
        (pyramid, (16, 16, 16), (16, 16, 16), None),
        (pyramid, ("h", "w"), (32, 48), "their size with --patch"),
        (squeeze, (16, 16), (32, 48), "--patch 16x16"),
        (squeeze, ("h", "w"), (32, 48), None),
        (plain, (16, 16), (32, 48), None),
    ],
)
def test_the_notice_names_patch(build, declared, size, advice, tmp_path, caplog):
    net = Net((1, 4, *declared))
    build(net, net.Conv("x", normal(4, 4, *[1] * len(size))))
    Model(read(tmp_path, net), device="numpy").predict(np.zeros((*size, 4), np.uint8))
    assert advice in caplog.text if advice else "--patch" not in caplog.text
