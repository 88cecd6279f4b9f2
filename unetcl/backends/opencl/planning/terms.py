"""Activations and prologues, in the forms that kernels take them."""

from typing import get_args

import numpy as np

from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import SCALING_LANES, Constant
from unetcl.graph import ops
from unetcl.graph.blocks import Nonlinearity, Prologue
from unetcl.graph.shape import Array, ceil_div

_ACTIVATION = np.dtype("i4, f4, f4")
_KINDS = {kind: number for number, kind in enumerate(get_args(ops.ActivationKind), 1)}


def activation_argument(op: Nonlinearity | None) -> Array:
    """The Activation struct of kernels/activation.cl. A PReLU's slopes travel apart from it."""
    if not isinstance(op, ops.Activation):
        return np.array((0, 0, 0), _ACTIVATION)
    return np.array((_KINDS[op.kind], op.alpha, op.beta), _ACTIVATION)


def activation_fields(op: Nonlinearity | None) -> tuple[int, ...]:
    """The same struct's bits, for one that lies among integers."""
    return tuple(activation_argument(op)[None].view("i4").tolist())


def curve_of(op: Nonlinearity | None) -> int:
    """The kind that `sloped_or_curved` is built for: 0 for an activation that is only a slope below zero."""
    return _KINDS[op.kind] if isinstance(op, ops.Activation) and op.kind not in ("relu", "leaky_relu") else 0


def slopes_of(op: Nonlinearity | None, channels: int) -> Array:
    """Each channel's slope below zero. It is not used with a curve."""
    if isinstance(op, ops.PRelu):
        return op.slope
    return np.full(channels, 1.0 if op is None else op.alpha if op.kind == "leaky_relu" else 0.0, np.float32)


def padded(channels: int) -> int:
    """The length of a row of per-channel values."""
    return ceil_div(channels, SCALING_LANES) * SCALING_LANES


def rows(*values: Array) -> Array:
    return pad_axis(np.array(values, np.float32), 1, SCALING_LANES)


def prologue_terms(prologue: Prologue | None, channels: int) -> Constant | None:
    """[scale, shift, slope][padded channels], or None if there is nothing but a scaling."""
    if not (prologue and (prologue.affine or prologue.activation)):
        return None
    affine = prologue.affine or ops.Affine(np.ones(channels), np.zeros(channels))
    return Constant(
        ("prologue", prologue.key, bool(prologue.activation)),
        lambda: rows(affine.scale, affine.shift, slopes_of(prologue.activation, channels)),
    )
