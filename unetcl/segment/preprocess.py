"""How pixels become a network's input. Every method comes down to `pixel * scale + shift` for each channel.

Ask `fixed_scaling` first, and `measure_scaling` if that gives None.
The caller reports what `fill_missing` counts and what `depth_warning` and `mean_warning` return.
"""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from unetcl.errors import InputError
from unetcl.formats.recipe import Preprocessing
from unetcl.graph.shape import Array
from unetcl.segment.statistics import Moments, percentiles

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # red, green, blue
PERCENTILES = (1.0, 99.8)
BY_RANGE = ("zf", "unit", "imagenet")  # the methods that need to know which value is white
_FORMULAS = {
    "zf": "x/256 − 0.5",
    "unit": "0 to 1",
    "none": "values as they are",
    "zscore": "mean 0 and deviation 1 in each channel",
    "minmax": "each channel's range to 0–1",
    "percentile": "each channel's percentiles {:g}–{:g} to 0–1".format(*PERCENTILES),
    "imagenet": "0 to 1, then ImageNet's mean and deviation",
}


class Scaling(NamedTuple):
    scale: tuple[float, ...]
    shift: tuple[float, ...]


def fixed_scaling(preprocessing: Preprocessing, dtype: DTypeLike, channels: int) -> Scaling | None:
    """The scaling, or None where it depends on the image. That includes floats, which may be 0–1 or 0–255."""
    if preprocessing.method == "none":
        return _finish(preprocessing, channels, 0, 1)
    if preprocessing.method in BY_RANGE and np.dtype(dtype) in (np.uint8, np.uint16):
        return _by_range(preprocessing, channels, 256 ** np.dtype(dtype).itemsize - 1)
    return None


def measure_scaling(preprocessing: Preprocessing, pieces: Callable[[], Iterable[Array]]) -> Scaling:
    """The scaling of the image that `pieces()` yields as H×W×C arrays. It is called up to three times.

    NaN and infinity are left out. The result does not depend on how the image is cut.
    """
    moments = Moments(pieces())
    channels, method = len(moments.count), preprocessing.method
    if not moments.count.any():
        raise InputError("The image has no finite pixel: every value is NaN or infinite.")
    if fixed := fixed_scaling(preprocessing, moments.dtype, channels):
        return fixed
    if method in BY_RANGE:
        return _by_range(preprocessing, channels, _float_white(method, moments.low.min(), moments.high.max()))
    zero, spread = moments.low, moments.high - moments.low
    if method == "zscore":
        zero, spread = np.where(spread > 0, moments.mean, zero), np.where(spread > 0, moments.deviation, 0)
    elif method == "percentile":
        low, high = percentiles(pieces, PERCENTILES, moments)
        zero, spread = low, np.where(high > low, high - low, spread)  # a few bright spots on a flat ground
    return _finish(preprocessing, channels, zero, np.where(spread > 1e-30, spread, 1))


def fill_missing(pixels: Array, scale: tuple[float, ...], shift: tuple[float, ...]) -> tuple[Array, int]:
    """Replaces NaN and infinity by the value that scales to 0, in a copy. Also counts the pixels touched."""
    if pixels.dtype.kind != "f" or (finite := np.isfinite(pixels)).all():
        return pixels, 0
    neutral = (-np.array(shift) / np.array(scale)).astype(pixels.dtype)
    return np.where(finite, pixels, neutral), int(np.count_nonzero(~finite.all(-1)))


def depth_warning(preprocessing: Preprocessing, dtype: DTypeLike, peak: float) -> str | None:
    """A notice for 16-bit data that its scaling may not suit. `peak` is its largest value."""
    if np.dtype(dtype) != np.uint16 or not peak:
        return None
    if preprocessing.method == "none" and preprocessing.std is None and peak > 255:
        return (
            f"16-bit values up to {int(peak)} are fed as they are. If the model expects 0–255, add --std 257."
        )
    if preprocessing.method not in BY_RANGE or peak >= 4096:
        return None
    return (
        f"The 16-bit values reach only {int(peak)} of 65535, as 12-bit data does. They fill little of the "
        "range, so the model sees a nearly black image. Try --preprocess percentile, minmax or zscore."
    )


def mean_warning(preprocessing: Preprocessing) -> str | None:
    """A notice for a mean and a deviation that seem meant in place of the method, which they follow."""
    method, mean, std = preprocessing.method, preprocessing.mean or (0,), preprocessing.std or (1,)
    if method != "none" and (max(map(abs, mean)) > 2 or max(std) > 10):
        return (
            f"--mean and --std apply after --preprocess {method} ({_FORMULAS[method]}), but these look like "
            "raw pixel values. If they are, use --preprocess none."
        )
    if method == "imagenet" and any(mean):
        return (
            "--preprocess imagenet already takes off ImageNet's mean, and --mean and --std apply after that. "
            "To use them in its place, use --preprocess unit."
        )
    return None


def describe(preprocessing: Preprocessing, channels: int) -> str:
    """One line for the user, such as "zf (x/256 − 0.5), BGR"."""
    parts = [f"{preprocessing.method} ({_FORMULAS[preprocessing.method]})"]
    for name, values in ("mean", preprocessing.mean), ("std", preprocessing.std):
        if values is not None:
            parts.append(f"{name} {','.join(f'{value:g}' for value in values)}")
    colours = {1: "grey", 3: preprocessing.channel_order.upper()}.get(channels, f"{channels} bands")
    return ", ".join([*parts, colours])


def _float_white(method: str, low: float, high: float) -> int:
    white = 1 if high < 2 else 255
    if low < -0.1 * white or high > 2 * white:
        logging.getLogger("unetcl").warning(
            "The values run from %g to %g, but --preprocess %s expects 0–1 or 0–255. Use --preprocess none "
            "if they are scaled already, or else percentile, minmax or zscore.",
            *(low, high, method),
        )
    return white


def _by_range(preprocessing: Preprocessing, channels: int, white: int) -> Scaling:
    if preprocessing.method == "zf":
        return _finish(preprocessing, channels, 128 * white / 255, 256 * white / 255)
    if preprocessing.method == "unit":
        return _finish(preprocessing, channels, 0, white)
    if channels != 3:
        raise InputError(
            f"--preprocess imagenet is for 3 channels, but the model takes {channels}. "
            "Use --preprocess unit with --mean and --std."
        )
    step = -1 if preprocessing.channel_order == "bgr" else 1
    mean, std = np.array([IMAGENET_MEAN, IMAGENET_STD])[:, ::step] * white
    return _finish(preprocessing, channels, mean, std)


def _finish(preprocessing: Preprocessing, channels: int, zero: ArrayLike, spread: ArrayLike) -> Scaling:
    """`((pixel - zero) / spread - mean) / std` as a scale and a shift."""
    mean = _per_channel("--mean", preprocessing.mean or (0,), channels)
    std = _per_channel("--std", preprocessing.std or (1,), channels)
    if not std.all():
        raise InputError("--std holds a 0, but the pixels are divided by it.")
    scale = 1 / (np.asarray(spread) * std)
    shift = 0.0 - np.asarray(zero) * scale - mean / std
    return Scaling(tuple(scale.tolist()), tuple(shift.tolist()))


def _per_channel(flag: str, values: tuple[float, ...], channels: int) -> Array:
    if len(values) not in (1, channels):
        raise InputError(
            f"{flag} has {len(values)} values, but the model takes {channels}. Give one, or one a channel."
        )
    if not np.isfinite(values).all():
        raise InputError(f"{flag} must hold finite numbers, not {','.join(map(str, values))}.")
    return np.broadcast_to(np.array(values, np.float64), channels)
