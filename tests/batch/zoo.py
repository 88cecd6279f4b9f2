"""Tiny random networks, one for each way in which real U-Nets treat sizes. Each takes one channel."""

from functools import cache

import numpy as np

from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.model import Model

POOL = ops.Pool("max", (2, 2), (2, 2))
VALID = {"padding": (0, 0, 0, 0)}


def plain():
    return random_unet(width=3, depth=2, inputs=1)


def valid():
    """Ronneberger's: no padding, and skips cropped by fixed amounts."""
    net = RandomGraph(1)
    skip = net.relu(net.conv(net.conv(net.input, 3, **VALID), 3, **VALID))
    deep = net.conv_transpose(net.conv(net.conv(net.add(POOL, skip), 4, **VALID), 4, **VALID), 3)
    net.conv(net.add(ops.Concat(), net.add(ops.Pad((-4, -4, -4, -4)), skip), deep), 1, **VALID)
    return net.graph()


def valid_centred():
    """The same, with each skip cropped to whatever size it meets."""
    net = RandomGraph(1)
    top = net.conv(net.input, 3, **VALID)
    middle = net.relu(net.conv(net.add(POOL, top), 3, **VALID))
    x = net.conv(net.add(POOL, middle), 3, **VALID)
    for skip in middle, top:
        x = net.conv_transpose(x, 3)
        x = net.conv(net.add(ops.Concat(), net.add(ops.Pad(), skip, x), x), 3, **VALID)
    return net.graph()


def residual():
    """Strided "same" convolutions, whose padding depends on the size, and a transposed 3×3."""
    net = RandomGraph(1)
    top = net.conv(net.input, 3, (2, 2))
    x = net.relu(net.conv(top, 4, stride=(2, 2)))
    x = net.add(ops.Binary("add"), x, net.conv(x, 4, dilation=(2, 3)))
    net.conv(net.add(ops.Binary("add"), top, net.conv_transpose(x, 3, (3, 3), crop=(0, 0, 1, 1))), 2, (1, 1))
    return net.graph()


def without_skips():
    """Any size runs, and gives an output that is rounded up. Its strides differ by axis."""
    net = RandomGraph(1)
    x = net.conv(net.relu(net.conv(net.input, 3, (5, 3), stride=(2, 3))), 3, stride=(2, 1))
    net.conv(net.add(ops.Resize("linear", (4, 3), "half_pixel"), x), 1)
    return net.graph()


def padded_to_skip():
    """The common PyTorch U-Net, which pads the upsampled tensor to its skip's size."""
    net = RandomGraph(1)
    top = net.conv(net.add(ops.Pad((1, 1, 1, 1), "reflect"), net.input), 3, **VALID)
    x = net.conv_transpose(net.conv(net.add(POOL, net.conv(net.add(POOL, top), 3)), 3), 3)
    net.conv(net.add(ops.Concat(), top, net.add(ops.Pad(), net.conv_transpose(x, 3), top)), 1)
    return net.graph()


def attention():
    """A ResNet's stem, and a gate on the skip."""
    net = RandomGraph(1)
    stem = net.relu(net.conv(net.input, 3, (7, 7), stride=(2, 2), padding=(3, 3, 3, 3)))
    deep = net.conv(net.add(ops.Pool("max", (3, 3), (2, 2), (1, 1, 1, 1)), stem), 3)
    up = net.add(ops.Resize("linear", rule="half_pixel"), deep)
    gate = net.add(ops.Activation("sigmoid"), net.conv(net.add(ops.Binary("add"), stem, up), 1, (1, 1)))
    net.conv(net.add(ops.Resize("nearest"), net.add(ops.Binary("multiply"), stem, gate)), 3)
    return net.graph()


def half_size():
    net = RandomGraph(1)
    net.conv(net.add(POOL, net.conv(net.input, 3)), 1)
    return net.graph()


def double_size():
    net = RandomGraph(1)
    net.conv(net.conv_transpose(net.conv(net.input, 3), 3), 1)
    return net.graph()


def growing():
    """An output larger than its input."""
    net = RandomGraph(1)
    net.conv_transpose(net.conv(net.input, 3), 1, (5, 5), stride=(1, 1))
    return net.graph()


def stretched_to_skip():
    net = RandomGraph(1)
    top = net.conv(net.input, 3)
    deep = net.add(ops.Resize("linear", rule="half_pixel"), net.conv(net.add(POOL, top), 3), top)
    net.conv(net.add(ops.Concat(), top, deep), 1)
    return net.graph()


def aligned_corners():
    """The common PyTorch U-Net with `nn.Upsample(align_corners=True)`, padded to each skip's size."""
    net = RandomGraph(1)
    top = net.conv(net.input, 3)
    middle = net.relu(net.conv(net.add(POOL, top), 3))
    x = net.conv(net.add(POOL, middle), 3)
    for skip in middle, top:
        x = net.add(ops.Pad(), net.add(ops.Resize("linear", rule="align_corners"), x), skip)
        x = net.conv(net.add(ops.Concat(), skip, x), 3)
    return net.graph()


def aligned_to_skip():
    """Aligned corners on the way down, to the nearest pixel on the way up, and all by other ratios."""
    net = RandomGraph(1)
    top = net.conv(net.input, 3)
    x = net.conv(net.add(ops.Resize("linear", (0.5, 0.25), "align_corners"), top), 3, stride=(3, 1))
    x = net.add(ops.Resize("nearest", rule="align_corners", rounding="round_prefer_ceil"), x, top)
    net.conv(net.add(ops.Concat(), top, x), 1)
    return net.graph()


def aligned_valid():
    net = RandomGraph(1)
    top = net.conv(net.input, 3, **VALID)
    x = net.add(ops.Resize("linear", rule="align_corners"), net.conv(net.add(POOL, top), 3, **VALID))
    net.conv(net.add(ops.Concat(), net.add(ops.Pad(), top, x), x), 1, **VALID)
    return net.graph()


def instance_norm():
    net = RandomGraph(1)
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    net.conv(net.add(ops.GroupNorm(ones, zeros, 3), net.conv(net.input, 3)), 1)
    return net.graph()


def fixed_size():
    """Runs at 16×24 only."""
    net = RandomGraph(1)
    top = net.conv(net.input, 3)
    net.conv(net.add(ops.Concat(), top, net.add(ops.Resize("nearest", size=(16, 24)), net.add(POOL, top))), 1)
    return net.graph()


DRIFTING = [stretched_to_skip, aligned_corners, aligned_to_skip, aligned_valid]
LOCAL = [plain, valid, valid_centred, residual, without_skips, padded_to_skip, attention]
LOCAL += [half_size, double_size, growing, *DRIFTING]


def passing(*steps):
    """Its logit is 10 × (pixel − 0.5), passed through `steps`: ops, or a valid convolution's size."""
    net = RandomGraph(1)
    x = net.add(ops.Affine(np.float32([10]), np.float32([-5])), net.input)
    for step in steps:
        if isinstance(step, int):
            weights = np.zeros((1, 1, step, step), np.float32)
            weights[0, 0, step // 2, step // 2] = 1
            step = ops.Conv(weights, np.zeros(1, np.float32))
        x = net.add(step, x)
    return net.graph()


def source_of(graph, method="unit", **fields):
    return Source("tiny", graph, "test", "0" * 64, Recipe(Preprocessing(method)), **fields)


@cache
def model_of(make, device="numpy", **options):
    return Model(source_of(make()), device=device, **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
