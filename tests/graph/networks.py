"""Small random networks with branches, for properties of the passes."""

import numpy as np
from hypothesis import strategies as st

from unetcl.backends.numpy import NumpyEngine
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph

SHAPE = Shape(1, 2, 12, 16)
POOL = ops.Pool("max", (2, 2), (2, 2))
# Each keeps the size, and may read an earlier tensor as well as the last.
STEPS = {
    "conv": lambda net, x, earlier: net.conv(x, 2),
    "1x1": lambda net, x, earlier: net.conv(x, 2, (1, 1)),
    "dilated": lambda net, x, earlier: net.conv(x, 2, (2, 3), dilation=(3, 1)),
    "padded": lambda net, x, earlier: net.conv(net.add(ops.Pad((2, 0, 0, 1)), x), 2, padding=(0, 1, 0, 0)),
    "mirrored": lambda net, x, earlier: net.conv(
        net.add(ops.Pad((2, 0, 0, 2), "reflect"), x), 2, padding=ops.NO_PADS
    ),
    "norm": lambda net, x, earlier: net.batch_norm(x),
    "relu": lambda net, x, earlier: net.relu(x),
    "dropout": lambda net, x, earlier: net.add(ops.Identity(), x),
    "add": lambda net, x, earlier: net.add(ops.Binary("add"), x, earlier),
    "restart": lambda net, x, earlier: net.conv(earlier, 2),
    "skip": lambda net, x, earlier: net.conv(
        net.add(ops.Concat(), net.add(ops.Resize("nearest"), net.add(POOL, x)), earlier), 2
    ),
    "linear": lambda net, x, earlier: net.add(ops.Resize("linear", rule="half_pixel"), net.add(POOL, x)),
    "cubic": lambda net, x, earlier: net.add(ops.CubicResize(rule="half_pixel"), net.add(POOL, x)),
    "shuffled": lambda net, x, earlier: net.add(
        ops.PixelShuffle((2, 4)), net.conv(net.add(ops.PixelUnshuffle((2, 4)), x), 16)
    ),
    "transposed": lambda net, x, earlier: net.conv_transpose(
        net.conv(x, 2, stride=(2, 2)), 2, (3, 4), crop=(0, 1, 1, 1)
    ),
}


@st.composite
def networks(draw, steps=STEPS):
    net = RandomGraph(SHAPE.channels)
    tensors = [net.input]
    for step in draw(st.lists(st.sampled_from(sorted(steps)), min_size=3, max_size=9)):
        tensors.append(steps[step](net, tensors[-1], draw(st.sampled_from(tensors))))
    return net.graph()


def tensors_of(graph):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    return dict(NumpyEngine(graph).layers(x))
