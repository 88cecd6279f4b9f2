"""Blocks and small networks of volumes, for the tuned path."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.graph import Shape, Window, ops
from unetcl.graph.builder import RandomGraph
from unetcl.validate import fusion_cases as pieces
from unetcl.validate.cases import Case
from unetcl.validate.fusion_cases import case_of, normed

ODD, EVEN = Shape(2, 2, 5, 7, 9), Shape(2, 1, 4, 6, 10)


def anisotropic(net: RandomGraph, width: int, classes: int) -> str:
    """A level that halves rows and columns alone, as for thick slices, with no norm."""
    skip = net.relu(net.conv(net.input, width, (1, 3, 3)))
    x = net.relu(net.conv(net.add(ops.Pool("max", (1, 2, 2), (1, 2, 2)), skip), 2 * width))
    subject = net.conv(net.add(ops.Concat(), skip, net.add(ops.Resize("nearest", (1.0, 2.0, 2.0)), x)), width)
    net.conv(net.relu(subject), classes, (1, 1, 1))
    return subject


def pooled(net: RandomGraph, width: int, kind: Literal["max", "average"], **window: Any) -> str:
    """As in Çiçek's network, but with a norm."""
    x, ones = net.conv(net.input, width), np.ones(width, np.float32)
    x = net.relu(net.add(ops.GroupNorm(ones, net.normal(width), width), x))
    subject = net.add(ops.Pool(kind, **{"kernel": (2, 2, 2), "stride": (2, 2, 2), **window}), x)
    net.conv(subject, 8)
    return subject


def volume_cases(full: bool = False) -> Iterator[Case]:
    for inputs, outputs in (32, 32), (9, 21):
        for options in (
            {},
            {"stride": (2, 2, 2), "padding": (1,) * 6},
            {"stride": (2, 1, 1), "dilation": (2, 1, 1), "padding": (0, 1, 1, 3, 1, 1)},
            {"kernel": (2, 1, 3), "stride": (1, 2, 1)},
            {"transposed": True},
            {"transposed": True, "kernel": (3, 3, 2), "stride": (2, 1, 2), "crop": (1, 1, 0, 0, 1, 0)},
        ):
            yield case_of("volume", ODD, normed, inputs=inputs, outputs=outputs, **options)
    yield case_of("volume", Shape(3, 1, 1, 18, 20), normed, inputs=16, outputs=16, norm_groups=2)
    for stride in (1, 1, 1), (2, 2, 2):  # slices that are large enough to be cut into parts
        yield case_of("volume", Shape(1, 1, 5, 27, 38), normed, inputs=40, outputs=32, stride=stride)
    yield case_of("volume", ODD, normed, inputs=24, outputs=48, groups=3)
    far_apart = case_of("volume", Shape(1, 1, 3, 5, 30), normed, kernel=(5, 3, 3), dilation=(1, 24, 24))
    yield replace(far_apart, units=1)
    yield replace(case_of("volume", ODD, normed, mean=100), fp16=False)
    yield case_of("volume", ODD, pieces.inverted, width=20, kernel=(5, 3, 3), stride=(2, 1, 1))
    for width in 16, 5:
        yield case_of("volume", EVEN, pieces.skipped, width=width)
        yield case_of("volume", EVEN, pieces.skipped, width=width, nearest=True)
        yield case_of("volume", EVEN, pieces.preactivated, width=2 * width, groups=2)
        yield case_of("volume", ODD, pieces.residual_unit, width=width)
        yield case_of("volume", EVEN, pieces.normed_sum, width=width)
        yield case_of("volume", EVEN, anisotropic, width=width, classes=3)
    yield case_of("volume", EVEN, pieces.attended, width=8)
    for kind in "max", "average":
        yield case_of("volume", ODD, pooled, width=20, kind=kind)
        yield case_of("volume", ODD, pooled, width=8, kind=kind, kernel=(3, 3, 2), padding=(0, 1, 0, 0, 1, 1))
    job = RunSpec(window=Window(1, 9, 3, 3, 14, 8), threshold=0.5)
    yield replace(case_of("volume", Shape(1, 1, 5, 24, 22), anisotropic, width=8, classes=2), job=job)
    yield replace(case_of("kernels", EVEN, pieces.skipped, width=12), settings="each kernel")
    if full:
        yield replace(case_of("tilings", Shape(2, 1, 4, 18, 20), pieces.skipped, width=40), settings="all")
