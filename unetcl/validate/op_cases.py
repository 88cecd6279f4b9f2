"""Every op, for the plain kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, get_args

import numpy as np

from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph
from unetcl.validate.cases import Case

SHAPE = Shape(2, 19, 7, 10)
VOLUME = Shape(2, 10, 5, 6, 7)
ACTIVATIONS = [
    ops.Activation(kind, *constants.get(kind, ()))
    for constants in [
        {
            "leaky_relu": (0.3,),
            "clip": (-0.5, 1.5),
            "elu": (1.6732632, 1.050701),
            "hard_sigmoid": (0.2, 0.5),
            "hard_swish": (1 / 6, 0.5),
        }
    ]
    for kind in get_args(ops.ActivationKind)
    if kind not in ("sqrt", "exp")  # the others take any value
]


def op_cases(full: bool = False) -> Iterator[Case]:
    for cases in _convolutions, _pools, _norms, _pointwise, _resizes, _pads, _joins, _shuffles, _volumes:
        for case in cases():
            yield case
            if full and case.shape.rank == 2 and case.group != "unshuffle":
                for batch, height, width in (1, 33, 18), (3, 12, 67):
                    shape = Shape(batch, case.shape.channels, height, width)
                    yield replace(case, name=f"{case.name} on {shape}", shape=shape)


def label(**options: Any) -> str:
    return " ".join(f"{key}={str(value).replace(' ', '')}" for key, value in options.items())


def _case(name: str, op: ops.Op, shape: Shape = SHAPE, **fields: Any) -> Case:
    return Case(name, shape, lambda net: net.add(op, net.input), **fields)


def _like(net: RandomGraph, op: ops.Op, pads: ops.Pads) -> str:
    """The op, with a second input whose size differs by the pads."""
    return net.add(op, net.input, net.add(ops.Pad(pads), net.input))


def _convolution(net: RandomGraph, method: Callable[..., str], **options: Any) -> str:
    return method(net, net.input, **options)


def _convolutions() -> Iterator[Case]:
    def case(method: Callable[..., str], inputs: int = 11, **options: Any) -> Case:
        options = {"outputs": 19, **options}
        name = f"{method.__name__} {label(inputs=inputs, **options)}"
        return Case(name, Shape(2, inputs, 9, 14), partial(_convolution, method=method, **options))

    conv, transpose = RandomGraph.conv, RandomGraph.conv_transpose
    for kernel, stride, dilation, padding in product(
        [(3, 3), (1, 3), (4, 2)], [(1, 1), (2, 1), (2, 3)], [(1, 1), (1, 2)], ["same", (2, 0, 1, 3)]
    ):
        yield case(conv, kernel=kernel, stride=stride, dilation=dilation, padding=padding)
    yield case(conv, kernel=(2, 4), stride=(1, 2), padding="same_lower")
    yield case(conv, kernel=(7, 7), stride=(2, 2), padding=(3, 3, 3, 3))
    yield case(conv, kernel=(3, 3), dilation=(12, 18))
    for (inputs, outputs), kernel in product([(1, 1), (3, 32), (16, 5), (67, 33)], [(1, 1), (3, 3)]):
        yield case(conv, inputs, outputs=outputs, kernel=kernel, padding=ops.NO_PADS)
    for inputs, outputs, groups in (6, 21, 3), (64, 64, 4), (19, 19, 19), (5, 15, 5), (34, 17, 17):
        yield case(conv, inputs, outputs=outputs, groups=groups)
        yield case(
            conv, inputs, outputs=outputs, groups=groups, kernel=(5, 2), stride=(1, 2), dilation=(2, 1)
        )
        yield case(transpose, inputs, outputs=outputs, groups=groups, kernel=(3, 2))
    for kernel, stride, crop in product(
        [(2, 2), (3, 3), (4, 3)], [(2, 2), (1, 3)], [ops.NO_PADS, (1, 0, 0, 1), (0, 1, -1, 2)]
    ):
        yield case(transpose, kernel=kernel, stride=stride, crop=crop)
    yield case(transpose, kernel=(3, 2), dilation=(2, 3), crop=(2, 1, 1, 0))


def _pools() -> Iterator[Case]:
    kinds: Any = "max", "average"
    for kind, rows, columns, down, across, top, left in product(
        kinds, *[(1, 3)] * 2, *[(1, 2)] * 2, *[(0, 1)] * 2
    ):
        # A window of one pixel can lie wholly in the padding, where it has no maximum. It gets zeros.
        pads, kernel, stride = (top, left, top, left), (rows, columns), (down, across)
        name = f"pool {kind} {label(kernel=kernel, stride=stride, padding=pads[:2])}"
        if kind == "max" and (top >= rows or left >= columns):
            yield Case(name, SHAPE, partial(_pad_then, pads=pads, op=ops.Pool(kind, kernel, stride)))
        else:
            yield _case(name, ops.Pool(kind, kernel, stride, pads, count_padding=True))
    paddings: Any = ops.NO_PADS, (1, 0, 0, 1), "same", "same_lower"
    for kind, kernel, padding, ceil in product(kinds, [(2, 2), (4, 3)], paddings, [False, True]):
        name = f"pool {kind} {label(kernel=kernel, padding=padding, ceil_mode=ceil)}"
        # All below zero, so that padding read as zero would win.
        yield _case(name, ops.Pool(kind, kernel, (2, 3), padding, ceil_mode=ceil), adjust=lambda x: x - 9)
    yield _case(
        "pool average counted ceil_mode", ops.Pool("average", (3, 4), (2, 3), (1, 1, 0, 0), True, True)
    )
    for kind, size in product(kinds, [(3, 4), (9, 1)]):
        yield _case(f"pool {kind} adaptive {label(size=size)}", ops.AdaptivePool(kind, size))
    yield _case("pool average adaptive, large", ops.AdaptivePool("average", (2, 3)), Shape(1, 5, 67, 70))
    yield _case("global_pool sum", ops.GlobalPool("sum"))
    for kind, shape in product(kinds, [SHAPE, Shape(1, 3, 1, 5), Shape(1, 2, 67, 70)]):
        yield _case(f"global_pool {kind} of {shape}", ops.GlobalPool(kind), shape, adjust=lambda x: x - 9)


def _pad_then(net: RandomGraph, pads: ops.Pads, op: ops.Op) -> str:
    return net.add(op, net.add(ops.Pad(pads), net.input))


def _batch_norm(net: RandomGraph, epsilon: float) -> str:
    gamma, beta, mean = net.normal(3, SHAPE.channels)
    variance = np.geomspace(1e-4, 4, SHAPE.channels, dtype=np.float32)  # where it is small, epsilon counts
    return net.add(ops.BatchNorm(gamma, beta, mean, variance, epsilon), net.input)


def _group_norm(net: RandomGraph, groups: int) -> str:
    gamma, beta = net.normal(2, net.channels[net.input])
    return net.add(ops.GroupNorm(gamma, beta, groups, 1e-3), net.input)


def _channel_norm(net: RandomGraph) -> str:
    gamma, beta = net.normal(2, net.channels[net.input])
    return net.add(ops.ChannelNorm(gamma, beta, 1e-3), net.input)


def _norms() -> Iterator[Case]:
    for channels in 1, 19, 150:
        shape = SHAPE._replace(channels=channels)
        yield Case(f"channel_norm {label(channels=channels)}", shape, _channel_norm, adjust=lambda x: x + 3)
    for epsilon in 1e-3, 1e-5, 0.0:
        yield Case(f"batch_norm {label(epsilon=epsilon)}", SHAPE, partial(_batch_norm, epsilon=epsilon))
    for groups, shape in product([1, 3, 21], [Shape(2, 21, 5, 6), Shape(1, 21, 67, 70)]):
        name, build = f"group_norm {label(groups=groups)} of {shape}", partial(_group_norm, groups=groups)
        yield Case(name, shape, build, adjust=lambda x: x / 4 + 1)


def _pointwise() -> Iterator[Case]:
    for op in ACTIVATIONS:
        yield _case(f"activation {op.kind}", op, adjust=lambda x: x * 2)
        yield _case(f"activation {op.kind} of large values", op, adjust=lambda x: x**5)
    yield _case("activation sqrt", ops.Activation("sqrt"), adjust=np.abs)
    yield _case("activation exp", ops.Activation("exp"))
    count = SHAPE.channels
    yield Case(
        "affine", SHAPE, lambda net: net.add(ops.Affine(net.normal(count), net.normal(count)), net.input)
    )
    yield Case("prelu", SHAPE, lambda net: net.add(ops.PRelu(net.normal(count)), net.input))
    yield _case("identity", ops.Identity())
    for channels in 1, 2, 19:
        yield _case(f"softmax {label(channels=channels)}", ops.Softmax(), SHAPE._replace(channels=channels))
    yield _case("softmax of large values", ops.Softmax(), adjust=lambda x: x * 50 + 200)


def _resizes() -> Iterator[Case]:
    modes: Any = "nearest", "linear"
    rules: Any = "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"
    roundings: Any = "ceil", "round_prefer_floor", "round_prefer_ceil"
    for mode, rule, scale in product(modes, rules, [(2, 2), (3, 1), (0.5, 1.7)]):
        yield _case(f"resize {mode} {rule} {label(scale=scale)}", ops.Resize(mode, scale, rule))
    for rule, outside in product(rules, [False, True]):
        cubic = ops.CubicResize(scale=(2, 0.7), rule=rule, coefficient=-0.5, exclude_outside=outside)
        yield _case(f"resize cubic {rule} {label(exclude_outside=outside)}", cubic)
    for rounding in roundings:
        yield _case(f"resize nearest {rounding}", ops.Resize("nearest", (2, 4), rounding=rounding))
    for mode in modes:
        op = ops.Resize(mode, rule="pytorch_half_pixel")
        yield _case(f"resize {mode} to one row", replace(op, size=(1, 13)))
        yield Case(f"resize {mode} to another's size", SHAPE, partial(_like, op=op, pads=(3, -1, 2, -2)))


def _pads() -> Iterator[Case]:
    modes: Any = "constant", "reflect", "symmetric", "edge"
    for mode, pads in product(modes, [(1, 2, 3, 0), (-1, 2, 3, -4), (0, 25, 16, 1)]):
        yield _case(f"pad {mode} {label(pads=pads)}", ops.Pad(pads, mode, 1.5))
    yield Case("pad to another's size", SHAPE, partial(_like, op=ops.Pad(), pads=(3, -1, 0, -2)))


def _slices(net: RandomGraph, counts: tuple[int, ...]) -> list[str]:
    picks = [net.rng.integers(0, SHAPE.channels, count) for count in counts]
    return [net.add(ops.Channels(tuple(map(int, pick))), net.input) for pick in picks]


def _concat(net: RandomGraph, counts: tuple[int, ...]) -> str:
    return net.add(ops.Concat(), *_slices(net, counts))


def _binary(net: RandomGraph, kind: Any, operands: str) -> str:
    a, b = _slices(net, (1 if operands == "one channel" else 19, 19))
    if operands == "one pixel":
        b = net.add(ops.GlobalPool("max"), b)
    if operands == "one row":
        a = net.add(ops.Resize("nearest", (1, 1), size=(1, 1)), a)
        b = net.add(ops.Pool("max", (2, 1), (1000, 1)), b)
    return net.add(ops.Binary(kind), a, b)


def _joins() -> Iterator[Case]:
    for counts in (16, 16), (3, 5), (17, 1, 9), (1, 1, 1, 33), (16, 3, 13, 16, 1, 2, 5), (2,) * 15:
        yield Case(f"concat {label(channels=counts)}", SHAPE, partial(_concat, counts=counts))
    yield Case("concat of one tensor twice", SHAPE, lambda net: net.add(ops.Concat(), net.input, net.input))
    for indices in (18,), (2, 1, 0), tuple(range(1, 19)):
        yield _case(f"channels {indices[0]} to {indices[-1]}", ops.Channels(indices))
    kinds = "add", "subtract", "multiply", "divide", "maximum", "minimum"
    for kind, operands in product(kinds, ["equal shapes", "one channel", "one pixel", "one row"]):
        build = partial(_binary, kind=kind, operands=operands)
        yield Case(f"binary {kind} {operands}", SHAPE, build, adjust=lambda x: x + np.copysign(0.5, x))


def _shuffles() -> Iterator[Case]:
    for factors, shape in ((2, 3), Shape(2, 114, 3, 5)), ((3, 2, 1), Shape(2, 30, 2, 3, 5)):
        yield _case(f"shuffle {label(factors=factors)}", ops.PixelShuffle(factors), shape)
    for factors, shape in ((2, 3), Shape(2, 19, 4, 15)), ((3, 2, 1), Shape(2, 5, 6, 4, 5)):
        yield _case(f"unshuffle {label(factors=factors)}", ops.PixelUnshuffle(factors), shape)


def _gated(net: RandomGraph, gate: ops.Op) -> str:
    return net.add(ops.Binary("multiply"), net.add(gate, net.input), net.input)


def _volumes() -> Iterator[Case]:
    """Two volumes, so that a tap which leaves one is seen in the other."""
    conv, transpose = RandomGraph.conv, RandomGraph.conv_transpose
    convolutions: list[tuple[Callable[..., str], dict[str, Any]]] = [
        (conv, {}),
        (conv, {"kernel": (1, 3, 2), "stride": (2, 1, 3)}),
        (conv, {"kernel": (3, 2, 1), "stride": (3, 2, 1), "padding": (2, 0, 1, 1, 3, 0), "groups": 2}),
        (conv, {"kernel": (3, 1, 2), "dilation": (2, 1, 3), "groups": VOLUME.channels}),
        (transpose, {}),
        (transpose, {"kernel": (3, 2, 1), "stride": (2, 1, 3), "crop": (1, 0, 0, -1, 1, 2), "groups": 2}),
        (transpose, {"kernel": (2, 1, 3), "stride": (3, 2, 1), "dilation": (2, 1, 1)}),
    ]
    for method, options in convolutions:
        build = partial(_convolution, method=method, outputs=VOLUME.channels, **options)
        yield Case(f"volume {method.__name__} {label(**options)}", VOLUME, build)
    modes: Any = "constant", "reflect", "symmetric", "edge"
    for op in [
        ops.Pool("max", (3, 2, 1), (2, 1, 3), (1, 1, 0, 0, 0, 0), ceil_mode=True),
        ops.Pool("average", (2, 3, 2), (2, 2, 1), "same"),
        ops.Pool("average", (3, 1, 2), (1, 2, 2), (1, 0, 0, 2, 0, 1), count_padding=True),
        ops.AdaptivePool("average", (2, 4, 3)),
        ops.GlobalPool("max"),
        ops.GlobalPool("average"),
        ops.Resize("nearest", (2, 1, 3)),
        ops.Resize("linear", (1.5, 2, 0.5), "half_pixel"),
        ops.CubicResize(size=(7, 4, 9), rule="align_corners"),
        *(ops.Pad((2, -1, 0, 6, 1, -2), mode, 1.5) for mode in modes),
        ops.Softmax(),
        ops.Channels((9, 0, 3)),
    ]:
        yield _case(f"volume {op}", op, VOLUME, adjust=lambda x: x - 3)
    for groups in 2, VOLUME.channels:
        yield Case(f"volume group_norm {label(groups=groups)}", VOLUME, partial(_group_norm, groups=groups))
    yield Case("volume channel_norm", VOLUME, _channel_norm)
    for gate in ops.GlobalPool("max"), ops.Channels((4,)), ops.AdaptivePool("max", (5, 1, 7)):
        yield Case(f"volume times {gate}", VOLUME, partial(_gated, gate=gate))
