"""What a node costs: arithmetic and stored numbers."""

import math

import numpy as np

from unetcl.graph import ops
from unetcl.graph.graph import Node
from unetcl.graph.shape import Shape


def flops(node: Node, shapes: dict[str, Shape]) -> int:
    """Floating-point operations by the textbook method, whatever a kernel really does.

    A multiply-add is two. A convolution's bias is left out, as is usual, and any activation is one a value.
    """
    op, values = node.op, math.prod(shapes[node.name])
    match op:
        case ops.Conv():
            return 2 * values * math.prod(op.weights.shape[1:])
        case ops.ConvTranspose():
            source = shapes[node.inputs[0]]
            return 2 * source.batch * math.prod(source.size) * op.weights.size
        case ops.Pool():
            return values * math.prod(op.kernel)
        case ops.GlobalPool() | ops.AdaptivePool():
            return math.prod(shapes[node.inputs[0]])
        case ops.CubicResize():
            return (2 * 4 ** shapes[node.name].rank - 1) * values
        case ops.Resize(mode="linear"):
            return (2 * 2 ** shapes[node.name].rank - 1) * values  # a product for each corner, and their sum
    return values * _PER_VALUE.get(type(op), 0)


_PER_VALUE: dict[type[ops.Op], int] = {
    ops.Activation: 1,
    ops.Binary: 1,
    ops.PRelu: 1,
    ops.Affine: 2,
    ops.BatchNorm: 2,
    ops.Softmax: 4,
    ops.GroupNorm: 6,
    ops.ChannelNorm: 6,
}


def parameters(node: Node) -> int:
    """The numbers in the node's arrays. A convolution always has a bias here, even one of zeros."""
    return sum(value.size for value in vars(node.op).values() if isinstance(value, np.ndarray))
