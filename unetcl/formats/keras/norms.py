"""Layers that normalise or rescale."""

import numpy as np

from unetcl.formats.keras.site import Site, Tensor, Unsupported, WrongAxes, real, whole
from unetcl.formats.notices import OWN_STATISTICS
from unetcl.graph import ops
from unetcl.graph.shape import Array


def _axes(site: Site) -> list[str]:
    axis = site.config.get("axis", -1)
    return (
        [] if axis is None else [site.x.axis(index) for index in (axis if isinstance(axis, list) else [axis])]
    )


def _parameters(site: Site, length: int, statistics: int = 0) -> list[Array]:
    """Gamma, beta and the moving statistics; the first two may be switched off."""
    scale, center = (bool(site.config.get(key, True)) for key in ("scale", "center"))
    arrays = iter(site.weights(*[(length,)] * (scale + center + statistics)))
    gamma = next(arrays) if scale else np.ones(length, np.float32)
    return [gamma, next(arrays) if center else np.zeros(length, np.float32), *arrays]


def _need_channel_axis(site: Site) -> None:
    if _axes(site) != ["c"]:
        raise WrongAxes(f"its axis, {site.config.get('axis')}, is not that of the channels")


def _epsilon(site: Site) -> float:
    if (epsilon := real(site.config.get("epsilon", 1e-3))) < 0:
        raise ValueError("its epsilon is negative")
    return epsilon


def batch_norm(site: Site) -> Tensor:
    _need_channel_axis(site)
    if (mode := site.config.get("mode")) not in (None, 0, 2):  # Keras 1's; 2 is always in training mode
        raise Unsupported(f"its mode is {mode!r}")
    gamma, beta, mean, variance = _parameters(site, site.x.channels, statistics=2)
    epsilon = _epsilon(site)
    frozen = site.config.get("freeze") or (
        site.dialect.freezes_norms and not site.config.get("trainable", True)
    )
    if mode == 2 or (site.training and not frozen):
        site.draft.notes.append(OWN_STATISTICS)
        return site.add(ops.GroupNorm(gamma, beta, site.x.channels, epsilon), site.x)
    if site.dialect.version < (1, 0, 7):  # kept the standard deviation
        variance, epsilon = np.square(variance + np.float32(epsilon)), 0.0
    if (variance + epsilon <= 0).any():
        raise ValueError("its variance is not positive")
    return site.add(ops.BatchNorm(gamma, beta, mean, variance, epsilon), site.x)


def group_norm(site: Site) -> Tensor:
    _need_channel_axis(site)
    channels, groups = site.x.channels, site.config.get("groups", -1)
    gamma, beta = _parameters(site, channels)
    op = ops.GroupNorm(gamma, beta, channels if groups == -1 else whole(groups, 1), _epsilon(site))
    return site.add(op, site.x)


def layer_norm(site: Site) -> Tensor:
    _need_channel_axis(site)
    gamma, beta = _parameters(site, site.x.channels)
    return site.add(ops.ChannelNorm(gamma, beta, _epsilon(site)), site.x)


def instance_norm(site: Site) -> Tensor:
    """TensorFlow Addons' is a group norm. That of keras-contrib adds epsilon to the standard deviation."""
    if "groups" in site.config:
        return group_norm(site)
    x, each_channel = site.x, site.config.get("axis") is not None
    if each_channel:
        _need_channel_axis(site)
    groups = x.channels if each_channel else 1
    gamma, beta = _parameters(site, groups)
    ones, zeros = np.ones(x.channels, np.float32), np.zeros(x.channels, np.float32)

    def mean(values: Tensor) -> Tensor:
        pooled = site.add(ops.GlobalPool("average"), values)
        return pooled if each_channel else site.mix(pooled, ones[None] / x.channels)

    # The deviation is the mean of centred * (centred / deviation). Squares could overflow in fp16.
    centred = site.add(ops.Binary("subtract"), x, mean(x))
    standard = site.add(ops.GroupNorm(ones, zeros, groups, 1e-20), x)
    deviation = mean(site.add(ops.Binary("multiply"), centred, standard))
    normal = site.add(ops.Binary("divide"), centred, site.affine(deviation, 1, _epsilon(site)))
    return site.affine(normal, _along_channels(gamma, x), _along_channels(beta, x))


def rescaling(site: Site) -> Tensor:
    x = site.x
    scale, shift = (constant(site.config.get(*setting)) for setting in (("scale", 1), ("offset", 0)))
    return site.affine(x, _along_channels(scale, x), _along_channels(shift, x))


def constant(value: object) -> Array:
    """A number, a list, or an array as Keras 3 serialises it."""
    return np.asarray(value["config"]["value"] if isinstance(value, dict) else value, np.float64)


def _along_channels(values: Array, x: Tensor) -> Array:
    return values.reshape([-1 if axis == "c" else 1 for axis in x.axes]) if values.ndim == 1 else values


def normalization(site: Site) -> Tensor:
    x = site.x
    if axes := _axes(site):
        _need_channel_axis(site)
    if site.config.get("mean") is None:
        shape = (x.channels,) if axes else ()
        mean, variance, _ = site.weights(shape, shape, ())
    else:
        mean, variance = constant(site.config["mean"]), constant(site.config["variance"])
    mean, deviation = _along_channels(mean, x), _along_channels(np.sqrt(variance).clip(1e-7), x)
    if site.config.get("invert"):
        return site.affine(x, deviation, mean)
    return site.affine(x, 1 / deviation, -mean / deviation)
