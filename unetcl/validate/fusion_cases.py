"""The pieces of deployed U-Nets whose norms, gates and pointwise ops fuse into their neighbours.

Each function builds an image's or a volume's network, and returns the convolution that the case is about.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.graph import Shape, Window, ops
from unetcl.graph.builder import RandomGraph
from unetcl.validate.cases import Case
from unetcl.validate.op_cases import ACTIVATIONS, label

RELU, SWISH, SIGMOID = ops.Activation("relu"), ops.Activation("swish"), ops.Activation("sigmoid")
LEAKY = ops.Activation("leaky_relu", 0.1)
ODD, EVEN = Shape(2, 3, 13, 19), Shape(2, 3, 10, 22)
ADD, MULTIPLY = ops.Binary("add"), ops.Binary("multiply")
Nonlinear = ops.Activation | str | None  # the string is "prelu"


def _activate(net: RandomGraph, x: str, activation: Nonlinear) -> str:
    if isinstance(activation, str):
        return net.add(ops.PRelu(net.normal(net.channels[x])), x)
    return net.add(activation, x) if activation else x


def _norm(net: RandomGraph, x: str, activation: Nonlinear = None, groups: int = 0) -> str:
    count = net.channels[x]
    norm = ops.GroupNorm(1 + net.normal(count, scale=0.3), net.normal(count, scale=0.5), groups or count)
    return _activate(net, net.add(norm, x), activation)


def _pointwise(net: RandomGraph, x: str, outputs: int) -> str:
    return net.conv(x, outputs, (1,) * net.rank)


def _halve(net: RandomGraph, x: str, kind: Any = "max") -> str:
    return net.add(ops.Pool(kind, (2,) * net.rank, (2,) * net.rank), x)


def normed(
    net: RandomGraph,
    inputs: int = 32,
    outputs: int = 32,
    *,
    activation: Nonlinear = LEAKY,
    norm_groups: int = 0,
    mean: float = 0.0,
    transposed: bool = False,
    classes: int = 3,
    **options: Any,
) -> str:
    """As in nnU-Net: a convolution between two norms, whose inputs have about this mean."""

    def norm(conv: str) -> str:
        vars(net.nodes[-1].op)["bias"] += np.float32(mean)
        return _norm(net, conv, activation, norm_groups)

    x = norm(net.conv(net.input, inputs))
    subject = (net.conv_transpose if transposed else net.conv)(x, outputs, **options)
    _pointwise(net, norm(subject), classes)
    return subject


def skipped(net: RandomGraph, width: int, nearest: bool = False) -> str:
    """A level of a decoder: one source has a norm, and the other is upsampled."""
    skip = _norm(net, net.conv(net.input, width), LEAKY)
    x = _norm(net, net.conv(skip, 2 * width, stride=(2,) * net.rank, padding=(1, 1) * net.rank), LEAKY)
    x = net.add(ops.Resize("nearest", (2.0,) * net.rank), x) if nearest else net.conv_transpose(x, width)
    subject = net.conv(net.add(ops.Concat(), x, skip), width)
    _norm(net, subject, LEAKY)
    return subject


def preactivated(net: RandomGraph, width: int, groups: int) -> str:
    """As in SegResNet: each norm comes before its convolution, and takes a sum's statistics."""
    x = skip = net.conv(net.input, width)
    for upsample in False, True:
        if upsample:
            x = _pointwise(net, _halve(net, x), width)
            x = net.add(ADD, net.add(ops.Resize("linear", (2.0,) * net.rank, "half_pixel"), x), skip)
        subject = net.conv(_norm(net, x, RELU, groups), width)
        x = net.add(ADD, subject, x)
    _pointwise(net, _norm(net, x, RELU, groups), 2)
    return subject


def residual_unit(net: RandomGraph, width: int) -> str:
    """As in MONAI's UNet: a normed branch with PReLUs is added to a convolution."""
    stride = (2,) * net.rank
    x = _norm(net, net.conv(net.input, width, stride=stride), "prelu")
    x = _norm(net, net.conv(x, width), "prelu")
    x = net.add(ADD, x, subject := net.conv(net.input, width, stride=stride))
    crop = (1,) * net.rank + (0,) * net.rank
    x = _norm(net, net.conv_transpose(x, 2, (3,) * net.rank, crop=crop), "prelu")
    net.add(ADD, net.conv(x, 2), x)
    return subject


def normed_shortcut(net: RandomGraph, width: int) -> str:
    """A convolution's normed input is also its residual, and a PReLU follows the sum."""
    x = _norm(net, net.conv(net.input, width), "prelu")
    _activate(net, net.add(ADD, subject := net.conv(x, width), x), "prelu")
    return subject


def projected(net: RandomGraph, width: int, stride: int, norm: bool = False) -> str:
    """As in a ResNet's first blocks: the residual is a 1×1 convolution of the branch's input."""
    x = net.conv(net.input, 24)
    x, strides = _norm(net, x, LEAKY) if norm else net.relu(x), (stride,) * net.rank
    subject = net.conv(net.relu(net.conv(x, width, stride=strides)), width)
    shortcut = net.conv(x, width, (1,) * net.rank, stride=strides)
    net.relu(net.add(ADD, net.batch_norm(subject), net.batch_norm(shortcut)))
    return subject


def normed_sum(net: RandomGraph, width: int) -> str:
    """As in nnU-Net's residual encoder: both sides of a sum have a norm."""
    x = _norm(net, net.conv(net.input, width), LEAKY)
    subject = net.conv(x, 2 * width, stride=(2,) * net.rank, padding=(1, 1) * net.rank)
    shortcut = _norm(net, _pointwise(net, _halve(net, x, "average"), 2 * width))
    net.add(LEAKY, net.add(ADD, _norm(net, subject), shortcut))
    return subject


def _excite(net: RandomGraph, x: str, hidden: int, activation: ops.Activation) -> str:
    gate = net.add(activation, _pointwise(net, net.add(ops.GlobalPool("average"), x), hidden))
    return net.add(MULTIPLY, net.add(SIGMOID, _pointwise(net, gate, net.channels[x])), x)


def inverted(net: RandomGraph, width: int, hidden: int = 5, **options: Any) -> str:
    """As in EfficientNet: a depthwise convolution, a squeeze-excite gate and a projection."""
    x = net.conv(net.input, 16)
    wide = net.add(SWISH, net.batch_norm(_pointwise(net, x, width)))
    subject = net.conv(wide, width, groups=width, **options)
    gated = _excite(net, net.add(SWISH, net.batch_norm(subject)), hidden, SWISH)
    projected = net.batch_norm(_pointwise(net, gated, 16))
    if "stride" not in options:
        net.add(ADD, projected, x)
    return subject


def attended(net: RandomGraph, width: int) -> str:
    """A gate of one channel, as in Attention U-Net, added to a gate of one pixel, as in scSE."""
    x = net.relu(subject := net.conv(net.input, width))
    guide = net.add(ops.Resize("nearest", (2.0,) * net.rank), _pointwise(net, _halve(net, x), 8))
    gate = net.add(SIGMOID, _pointwise(net, net.relu(net.add(ADD, guide, _pointwise(net, x, 8))), 1))
    net.conv(net.add(ADD, net.add(MULTIPLY, x, gate), _excite(net, x, 3, RELU)), 4)
    return subject


def dense(net: RandomGraph, inputs: tuple[int, ...], activation: Nonlinear = RELU, **options: Any) -> str:
    """As in DenseNet: a batch norm and an activation between a concatenation and its convolution."""
    x = net.add(ops.Concat(), *(net.conv(net.input, channels) for channels in inputs))
    subject = net.conv(_activate(net, net.batch_norm(x), activation), 24, **options)
    _activate(net, subject, activation)
    return subject


def grown(net: RandomGraph, layers: int, last: int = 8) -> str:
    """DenseNet's block: each layer reads all before it. Then they are joined again, in another order."""
    features = [net.conv(net.input, 16)]
    for width in *[8] * layers, last:
        x = net.add(ops.Concat(), *features)
        features.append(subject := net.conv(net.relu(net.batch_norm(x)), width))
    joined = net.add(ops.Concat(), features[1], features[1], net.add(ops.Concat(), *features))
    net.conv(_norm(net, joined, RELU), 2)
    return subject


def resampled(net: RandomGraph, op: ops.Op, norm: bool = False) -> str:
    """A pool or a resize between two convolutions."""
    subject = net.conv(net.input, 19)
    x = net.add(op, _norm(net, subject, LEAKY) if norm else net.relu(subject))
    net.conv(_norm(net, x, RELU) if norm else x, 5)
    return subject


def combined(net: RandomGraph, kind: Any, activation: Nonlinear) -> str:
    """A binary op of two activated tensors, one of them positive, and an activation."""
    subject = net.conv(net.input, 11)
    first, second = _activate(net, _norm(net, subject), activation), net.add(SIGMOID, _norm(net, subject))
    _activate(net, net.add(ops.Binary(kind), first, second), activation)
    return subject


def case_of(group: str, shape: Shape, build: Callable[..., str], **options: Any) -> Case:
    shown = {key: getattr(value, "kind", getattr(value, "mode", value)) for key, value in options.items()}
    return Case(f"{group} {build.__name__} {label(**shown)} of {shape}", shape, partial(build, **options))


def fusion_cases(full: bool = False) -> Iterator[Case]:
    yield from _norms(full)
    yield from _gates()
    yield from _maps(full)
    yield from _overflows()


def _norms(full: bool) -> Iterator[Case]:
    for inputs, outputs in (32, 64), (9, 21):
        case = partial(case_of, "norm", ODD, normed, inputs=inputs, outputs=outputs)
        yield case()
        yield case(stride=(2, 2), padding=(1, 1, 1, 1))
        yield case(kernel=(1, 1), activation="prelu")
        yield case(transposed=True, activation=None)
        yield replace(case(mean=100), fp16=False)
    yield case_of("norm", ODD, normed, inputs=24, outputs=36, norm_groups=3, groups=3, dilation=(2, 1))
    yield case_of("norm", ODD, normed, inputs=19, outputs=19, groups=19, norm_groups=1)
    yield case_of("norm", Shape(3, 3, 3, 4), normed, inputs=128, outputs=96)
    yield case_of("norm", Shape(1, 1, 70, 50), normed, inputs=16, outputs=16, classes=14)
    for width in 32, 10:
        yield case_of("norm", EVEN, skipped, width=width)
        yield case_of("norm", EVEN, skipped, width=width, nearest=True)
        yield case_of("norm", EVEN, preactivated, width=width, groups=2)
        yield case_of("norm", ODD, residual_unit, width=width)
        yield case_of("norm", EVEN, normed_sum, width=width)
        yield case_of("norm", ODD, normed_shortcut, width=width)
    yield case_of("norm", ODD, projected, width=128, stride=2)
    yield case_of("norm", EVEN, projected, width=13, stride=1, norm=True)
    job = RunSpec(window=Window(2, 5, 9, 16), threshold=0.5)
    yield replace(case_of("norm", ODD, normed, classes=5), job=job)
    yield replace(case_of("kernels", EVEN, skipped, width=24, nearest=True), settings="each kernel")
    if full:
        yield replace(case_of("tilings", Shape(2, 3, 18, 38), skipped, width=40), settings="all")


def _gates() -> Iterator[Case]:
    yield case_of("gate", ODD, inverted, width=96)
    yield case_of("gate", Shape(3, 3, 21, 38), inverted, width=20, kernel=(5, 5), stride=(2, 2))
    yield case_of("gate", EVEN, inverted, width=24, hidden=260)
    yield case_of("gate", EVEN, attended, width=32)
    yield case_of("gate", EVEN, attended, width=13)


def _maps(full: bool) -> Iterator[Case]:
    yield case_of("map", ODD, dense, inputs=(32, 16, 16))
    yield case_of("map", ODD, dense, inputs=(5, 8, 3, 12, 7), activation="prelu", kernel=(1, 1))
    yield case_of("map", ODD, grown, layers=4, last=5)
    pools = ops.Pool("max", (3, 3), (2, 2), (1, 1, 1, 1)), ops.Pool("average", (2, 3), (1, 2), (0, 1, 1, 1))
    resizes = ops.Resize("linear", rule="align_corners"), ops.Resize("nearest", (3.0, 1.5))
    for op in *pools, *resizes:
        yield case_of("map", ODD, resampled, op=op)
        yield case_of("map", ODD, resampled, op=op, norm=True)
    for kind in "add", "subtract", "multiply", "divide", "maximum", "minimum":
        yield case_of("map", ODD, combined, kind=kind, activation="prelu")
    for activation in ACTIVATIONS:  # each may cost several builds
        if activation.kind == "elu" or (full and activation.kind not in ("sqrt", "exp")):
            yield case_of("map", ODD, combined, kind="add", activation=activation)
            yield case_of("norm", ODD, normed, inputs=12, outputs=27, activation=activation)


def _overflows() -> Iterator[Case]:
    """A norm or a gate could turn an infinity, or a variance that has overflowed, back into a number."""
    for build in partial(normed, inputs=16, outputs=16), partial(inverted, width=24):
        for factor in 4e4, 1e20, 1e38:
            name = f"overflow {build.func.__name__} {label(factor=factor)}"
            adjust = partial(lambda by, x: np.sign(x) * by, np.float32(factor))
            yield Case(name, Shape(2, 3, 6, 10), build, adjust=adjust, overflows=True)
