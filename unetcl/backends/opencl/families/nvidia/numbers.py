"""The number formats of the tensor cores."""

import numpy as np

from unetcl.graph.shape import Array


def to_halves(values: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, order="C")
    halves[np.isinf(halves)] = np.nan  # which no ReLU hides, so it is reported
    return halves


def split_tf32(values: Array) -> tuple[Array, Array]:
    """The values rounded to tf32's 11 bits, and the exact rest."""
    high = ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return high, values - high


def to_bf16(values: Array) -> Array:
    return ((values.view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16)
