"""Activations, by name and as layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unetcl.formats.keras.settings import check_settings
from unetcl.formats.keras.site import Site, Tensor, Unsupported, WrongAxes, real
from unetcl.graph import ops

NAMED = {
    "relu": ops.Activation("relu"),
    "relu6": ops.Activation("clip", 0.0, 6.0),
    "leaky_relu": ops.Activation("leaky_relu", 0.2),
    "elu": ops.Activation("elu", 1.0, 1.0),
    "selu": ops.Activation("elu", 1.6732632423543772, 1.0507009873554805),
    "swish": ops.Activation("swish"),
    "silu": ops.Activation("swish"),
    "gelu": ops.Activation("gelu"),
    "tanh": ops.Activation("tanh"),
    "sigmoid": ops.Activation("sigmoid"),
    "hard_sigmoid": ops.Activation("hard_sigmoid", 1 / 6, 0.5),
    "hard_swish": ops.Activation("hard_swish", 1 / 6, 0.5),
    "hard_silu": ops.Activation("hard_swish", 1 / 6, 0.5),
    "softplus": ops.Activation("softplus"),
    "mish": ops.Activation("mish"),
    "exponential": ops.Activation("exp"),
}
_SOFTMAX = ("softmax", "softmax_v2")
LARGEST = float(np.finfo(np.float32).max)


def activate(site: Site, x: Tensor, activation: Any) -> Tensor:
    """Apply an `activation` setting: a name, a serialised function or a serialised layer."""
    if isinstance(activation, dict):
        if (kind := activation["class_name"]) in LAYERS:
            check_settings(kind, activation["config"])
            return LAYERS[kind](site, x, activation["config"])
        activation = activation["config"] if kind == "function" else kind
    require_known(name := _plain_name(activation))
    if name == "linear":
        return x
    if name in _SOFTMAX:
        return softmax(site, x)
    if name == "hard_sigmoid" and site.dialect.version < (3,):
        return site.add(ops.Activation("hard_sigmoid", 0.2, 0.5), x)
    return site.add(NAMED[name], x)


def require_known(activation: Any) -> None:
    if isinstance(activation, str) and _plain_name(activation) not in (*NAMED, "linear", *_SOFTMAX):
        raise Unsupported(f"its activation is {activation!r}")


def _plain_name(activation: Any) -> str:
    return str(activation or "linear").rpartition(">")[2]  # "Custom>mish"


def softmax(site: Site, x: Tensor, axis: Any = -1) -> Tensor:
    if axis is None or [x.axis(index) for index in (axis if isinstance(axis, list) else [axis])] != ["c"]:
        raise WrongAxes("its softmax is over pixels, not over channels")
    return site.add(ops.Softmax(), x)


def _relu(site: Site, x: Tensor, config: dict[str, Any]) -> Tensor:
    if real(config.get("threshold", 0)):
        raise Unsupported("it has a threshold")
    slope, limit = real(config.get("negative_slope", 0)), config.get("max_value")
    if slope:
        x = site.add(ops.Activation("leaky_relu", slope), x)
    if limit is not None:
        return site.add(ops.Activation("clip", -LARGEST if slope else 0.0, real(limit)), x)
    return x if slope else site.add(NAMED["relu"], x)


def _leaky_relu(site: Site, x: Tensor, config: dict[str, Any]) -> Tensor:
    return site.add(
        ops.Activation("leaky_relu", real(config.get("negative_slope", config.get("alpha", 0.3)))), x
    )


def _prelu(site: Site, x: Tensor, config: dict[str, Any]) -> Tensor:
    shared = {x.axis(index) for index in config.get("shared_axes") or () if index is not None}
    if set(x.axes) - shared - {"c"}:
        raise Unsupported("it has a slope for each pixel, where shared_axes would give one for each channel")
    (slope,) = site.weights(tuple(1 if axis in shared else x.channels for axis in x.axes))
    return site.add(ops.PRelu(np.broadcast_to(slope.ravel(), x.channels).copy()), x)


LAYERS: dict[str, Callable[[Site, Tensor, dict[str, Any]], Tensor]] = {
    "Activation": lambda site, x, config: activate(site, x, config["activation"]),
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    "PReLU": _prelu,
    "ELU": lambda site, x, config: site.add(ops.Activation("elu", real(config.get("alpha", 1)), 1.0), x),
    "Softmax": lambda site, x, config: softmax(site, x, config.get("axis", -1)),
}
