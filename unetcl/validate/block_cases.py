"""Convolutions with the neighbours that fuse into them, and small networks, for the tuned path."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.graph import Shape, Window, ops
from unetcl.graph.builder import RandomGraph
from unetcl.graph.shape import Array
from unetcl.validate.cases import Case
from unetcl.validate.fusion_cases import EVEN, LEAKY, ODD, RELU, fusion_cases
from unetcl.validate.op_cases import ACTIVATIONS, label
from unetcl.validate.volume_cases import volume_cases

POOL = ops.Pool("max", (2, 2), (2, 2))


def block_cases(full: bool = False) -> Iterator[Case]:
    yield from _blocks(full)
    yield from _settings(full)
    yield from fusion_cases(full)
    yield from volume_cases(full)
    yield from _networks()
    yield from _overflows()
    if full:
        for case in _blocks(False):
            shapes = Shape(1, case.shape.channels, 38, 70), Shape(5, case.shape.channels, 8, 6)
            yield replace(case, name=f"{case.name} on other sizes", shape=shapes[0], more_shapes=shapes[1:])
        yield from _random_blocks(120)
        for width, shape in (4, Shape(1, 3, 96, 160)), (12, Shape(3, 3, 32, 64)), (32, Shape(1, 3, 64, 96)):
            yield Case(f"network {label(width=width, depth=5)}", shape, partial(unet, width=width, depth=5))


def block(
    net: RandomGraph,
    inputs: tuple[int, ...] = (32,),
    outputs: int = 32,
    *,
    upsampled: tuple[int, ...] = (),
    transposed: bool = False,
    residual: bool = False,
    activation: ops.Activation | None = RELU,
    norm_after: bool = False,
    pool: bool = False,
    head: int = 0,
    **options: Any,
) -> str:
    """A convolution of sources with these channel counts, each made from the input; none reads the input.

    The sources whose positions are in `upsampled` are made at half size.
    """
    sources = []
    for index, channels in enumerate(inputs):
        source = net.relu(net.conv(net.input, channels))
        if index in upsampled:
            source = net.add(ops.Resize("nearest"), net.add(POOL, source))
        sources.append(source)
    shortcut = net.relu(net.conv(net.input, outputs)) if residual else None  # bare, it would fuse the sum
    x = net.add(ops.Concat(), *sources) if len(sources) > 1 else sources[0] if sources else net.input
    subject = (net.conv_transpose if transposed else net.conv)(x, outputs, **options)
    x = subject if norm_after else net.batch_norm(subject)
    x = net.add(ops.Binary("add"), shortcut, x) if shortcut else x
    x = net.add(activation, x) if activation else x
    x = net.batch_norm(x) if norm_after else x
    x = net.add(POOL, x) if pool else x
    if head:
        net.conv(x, head, (1, 1))
    return subject


def _block(group: str, shape: Shape, **options: Any) -> Case:
    shown = {key: getattr(value, "kind", value) for key, value in options.items()}
    return Case(f"{group} {label(**shown)} of {shape}", shape, partial(block, **options))


def _blocks(full: bool) -> Iterator[Case]:
    for channels, outputs in (1, 32), (3, 32), (3, 7), (4, 64), (20, 32):
        yield _block("first", ODD._replace(channels=channels), inputs=(), outputs=outputs)
    yield _block("first", EVEN, inputs=(), pool=True)
    for channels, outputs in (4, 4), (5, 7), (19, 37), (24, 12), (32, 32), (32, 64), (64, 96), (128, 64):
        yield _block("3x3", ODD, inputs=(channels,), outputs=outputs)
    for shape in Shape(1, 3, 1, 2), Shape(3, 3, 7, 3), Shape(1, 3, 35, 41):
        yield _block("3x3", shape, inputs=(64,), outputs=64)
    yield _block("3x3", Shape(1, 3, 7, 6), inputs=(256,), outputs=256)
    yield _block("3x3", Shape(1, 3, 7, 6), inputs=(512,), outputs=32)
    for wide, narrow in ((64, 32), (13, 6)), ((32, 32, 64), (8, 16, 3)):
        for inputs, outputs in (wide, 32), (narrow, 11):
            yield _block("concat", ODD, inputs=inputs, outputs=outputs)
            yield _block("upsample", EVEN, inputs=inputs, outputs=outputs, upsampled=(0,))
            yield _block("upsample", EVEN, inputs=inputs, outputs=outputs, upsampled=(1,))
    yield _block("upsample", Shape(1, 3, 14, 6), inputs=(256, 128), outputs=128, upsampled=(0,))
    yield _block("upsample", EVEN, inputs=(16, 8), outputs=8, upsampled=(0,))
    for channels, outputs in (64, 64), (9, 21):
        sizes: dict[str, Any] = {"inputs": (channels,), "outputs": outputs}
        yield _block("upsample", EVEN, **sizes, upsampled=(0,))
        yield _block("upsample", EVEN, **sizes, upsampled=(0,), kernel=(2, 2))
        yield _block("epilogue", ODD, **sizes, activation=None)
        yield _block("epilogue", ODD, **sizes, residual=True)
        yield _block("epilogue", ODD, **sizes, norm_after=True)
        yield _block("epilogue", EVEN, **sizes, residual=True, norm_after=True, pool=True)
        yield _block("pooled", EVEN, **sizes, pool=True)
        yield _block("pooled", EVEN, **sizes, pool=True, activation=None)
        yield _block("pooled", ODD, **sizes, pool=True)
        yield _block("1x1", ODD, **sizes, kernel=(1, 1), residual=True)
        yield _block("1x1", ODD, **sizes, kernel=(1, 1), stride=(2, 2))
        yield _block("strided", ODD, **sizes, stride=(2, 2), padding=(1, 1, 1, 1))
        yield _block("strided", EVEN, **sizes, stride=(2, 1))
        yield _block("dilated", ODD, **sizes, dilation=(2, 3))
        yield _block("kernel", ODD, **sizes, padding=ops.NO_PADS)
        yield _block("kernel", ODD, **sizes, kernel=(1, 5), padding=(0, 3, 2, 1))
        for kernel, crop in ((2, 2), ops.NO_PADS), ((3, 3), (0, 0, 1, 1)), ((4, 4), (1, 1, 1, 1)):
            yield _block("transposed", Shape(2, 3, 5, 9), **sizes, transposed=True, kernel=kernel, crop=crop)
    yield _block("transposed", ODD, transposed=True, kernel=(2, 3), stride=(3, 1), crop=(0, 1, -1, 0))
    yield _block("kernel", ODD, inputs=(), outputs=64, kernel=(7, 7), stride=(2, 2), padding=(3, 3, 3, 3))
    yield _block("1x1", EVEN, inputs=(64, 32), upsampled=(0,), kernel=(1, 1))
    for channels, groups in (64, 2), (128, 32), (21, 3), (32, 32), (19, 19):
        group = "depthwise" if groups == channels else "grouped"
        yield _block(group, ODD, inputs=(channels,), outputs=channels, groups=groups)
        yield _block(
            group, ODD, inputs=(channels,), outputs=channels, groups=groups, kernel=(5, 3), stride=(2, 2)
        )
    for op in ACTIVATIONS[1:]:
        if full or op.kind in ("leaky_relu", "sigmoid"):  # each of the others may cost a build
            outputs = (
                27 if op.kind in ("sigmoid", "softplus") else 32
            )  # these two turn padding lanes non-zero
            yield _block("epilogue", ODD, outputs=outputs, activation=op)
    yield _block("concat", EVEN, inputs=(32, 16, 8, 8, 24, 5), upsampled=(0,), outputs=16)
    yield _block("concat", ODD, inputs=(8,) * 11, outputs=16)
    for outputs in 1, 2, 5, 16:
        yield _block("narrow", Shape(2, 3, 21, 38), inputs=(16,), outputs=outputs, activation=None)
    yield _block("narrow", EVEN, inputs=(32,), outputs=16, upsampled=(0,))
    yield _block("narrow", ODD, inputs=(32,), outputs=2, transposed=True, kernel=(3, 3), crop=(1, 1, 0, 0))
    # A ReLU's zeros, which may be skipped only where each compute unit has enough to do.
    yield replace(
        _block("upsample", Shape(2, 3, 26, 38), inputs=(40, 64), outputs=64, upsampled=(0,)), units=1
    )
    for outputs in 96, 155:
        yield _block("1x1", ODD, inputs=(128, 60), outputs=outputs, kernel=(1, 1), residual=True)
    # At these sizes a stride of 2 is split into phases.
    for kernel, ends in ((3, 3), (1, 1, 0, 0)), ((4, 3), (1, 0, 1, 1)):
        sizes = {"inputs": (40,), "outputs": 29, "kernel": kernel}
        yield _block("strided", Shape(2, 3, 35, 45), **sizes, stride=(2, 2), padding=ends)
        yield _block("transposed", Shape(2, 3, 15, 21), **sizes, transposed=True, crop=ends)
    for outputs, head in (32, 1), (32, 2), (64, 5), (13, 1), (16, 19):
        yield _block("head", ODD, outputs=outputs, head=head)
    yield _block("head", ODD, norm_after=True, residual=True, head=3)


def _settings(full: bool) -> Iterator[Case]:
    """Small sizes alone would never reach the kernels and tilings that a family chooses for large ones."""
    cases = [
        _block("kernels", EVEN, inputs=(64, 32), outputs=64, upsampled=(0,)),
        _block("kernels", EVEN, inputs=(21,), outputs=37, residual=True, pool=True),
    ]
    yield from (replace(case, settings="each kernel") for case in cases)
    if full:
        cases = [
            _block("tilings", Shape(2, 3, 18, 38), inputs=(128, 64), outputs=128, upsampled=(0,)),
            _block("tilings", Shape(3, 3, 14, 10), inputs=(256,), outputs=256, pool=True),
            _block("tilings", ODD, inputs=(21, 6), outputs=37, residual=True),
            _block("tilings", ODD, head=2),
            _block("tilings", ODD, inputs=(64,), outputs=64, kernel=(2, 2), transposed=True),
        ]
        yield from (replace(case, settings="all") for case in cases)


def _random_blocks(count: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    for number in range(count):
        widths = pick((32, 64, 96, 128), (8, 16, 24, 40), tuple(range(1, 40)))
        inputs = tuple(pick(*widths) for _ in range(pick(1, 1, 2, 3)))
        upsampled = tuple(index for index in range(len(inputs)) if pick(0, 0, 1))
        height, width = (int(size) * (2 if upsampled else pick(1, 2)) for size in rng.integers(2, 24, 2))
        yield _block(
            f"random {number}",
            Shape(pick(1, 1, 2, 3), 3, height, width),
            inputs=inputs,
            outputs=pick(*widths),
            upsampled=upsampled,
            kernel=pick((3, 3), (3, 3), (3, 3), (1, 1), (2, 3)),
            residual=pick(False, False, True),
            activation=pick(RELU, RELU, None, LEAKY),
            norm_after=pick(False, False, True),
            **pick({}, {"pool": True}, {"head": pick(1, 2, 3)}),
        )


def unet(net: RandomGraph, width: int, depth: int = 2, classes: int = 1) -> str:
    """ZF_UNET_224's topology. The case is about its last 3×3 convolution."""
    convolutions = []

    def twice(x: str, channels: int) -> str:
        for _ in range(2):
            convolutions.append(net.conv(x, channels))
            x = net.relu(net.batch_norm(convolutions[-1]))
        return x

    x, skips = net.input, []
    for level in range(depth):
        skips.append(twice(x, width << level))
        x = net.add(POOL, skips[-1])
    x = twice(x, width << depth)
    for level in reversed(range(depth)):
        x = twice(net.add(ops.Concat(), net.add(ops.Resize("nearest"), x), skips[level]), width << level)
    net.add(ops.Softmax() if classes > 1 else ops.Activation("sigmoid"), net.conv(x, classes, (1, 1)))
    return convolutions[-1]


def _networks() -> Iterator[Case]:
    bytes_ = RunSpec((1 / 64, 1 / 100, 1 / 128), (-2, -1, -0.5))
    for width in 32, 5:
        name, build = f"network {label(width=width)}", partial(unet, width=width)
        more = Shape(2, 3, 4, 8), Shape(1, 3, 20, 12)
        yield Case(f"{name} changing sizes", Shape(1, 3, 12, 20), build, more_shapes=more)
        job = bytes_._replace(pads=(1, 0, 2, 3), threshold=0.5)
        yield Case(f"{name} uint8 padded mask", Shape(2, 3, 9, 17), build, job, np.uint8)
        job = bytes_._replace(pads=(0, 0, 2, 1), window=Window(0, 0, 70, 43))
        yield Case(f"{name} uint8 cropped", Shape(2, 3, 70, 43), build, job, np.uint8)
        yield Case(f"{name} large tiles", Shape(2, 3, 60, 44), build, bytes_, np.uint8, units=2)
        job = RunSpec((1e-4,) * 3, (-3,) * 3, (0, 0, 3, 1), Window(0, 0, 9, 19))
        yield Case(f"{name} uint16 cropped", Shape(1, 3, 9, 19), build, job, np.uint16)
        build = partial(unet, width=width, depth=1)
        for window in Window(17, 21, 22, 30), Window(0, 41, 3, 46):
            yield Case(
                f"{name} {label(window=tuple(window))}", Shape(2, 3, 38, 46), build, RunSpec(window=window)
            )
        build = partial(unet, width=width, depth=1, classes=3)
        yield Case(
            f"{name} classes mask", Shape(1, 3, 10, 14), build, bytes_._replace(threshold=0.5), np.uint8
        )


def _spoil(pixels: Array, value: float) -> Array:
    pixels[-1, -1, -1, -1] = value
    return pixels


def _overflows() -> Iterator[Case]:
    for width in 32, 5:
        build, shape = partial(unet, width=width, depth=1), Shape(2, 3, 6, 10)
        for value in np.nan, np.inf, -np.inf, 3e38:
            name = f"overflow {label(width=width, pixel=value)}"
            yield Case(
                name,
                shape,
                build,
                RunSpec(threshold=0.5),
                adjust=partial(_spoil, value=value),
                overflows=True,
            )
        # Beyond fp16 only inside the network: reported there, or else computed rightly.
        name = f"overflow {label(width=width)} of fp16"
        yield Case(
            name,
            shape,
            partial(block, inputs=(width,), outputs=width, head=1),
            adjust=lambda x: np.sign(x) * 6e4,
            overflows=True,
        )
