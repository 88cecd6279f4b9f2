"""Small pictures of tensors, as data URLs for the report."""

import base64

import cv2
import numpy as np

from unetcl.graph.shape import Array, ceil_div

MAP_SIZE = 112  # the longer side of a layer's pictures, at most
HEAT_DECADES = 4  # below the tolerance, at which a heat map turns black


def data_url(pixels: Array, suffix: str = ".png") -> str:
    """Of grey or BGR bytes."""
    encoded = base64.b64encode(cv2.imencode(suffix, pixels)[1].tobytes()).decode()
    return f"data:image/{'png' if suffix == '.png' else 'jpeg'};base64,{encoded}"


def middle_slice(values: Array, flat: int) -> Array:
    """Of a volume. An array of `flat` axes is an image already."""
    return values if values.ndim == flat else values.take(values.shape[-3] // 2, -3)


def shrink(plane: Array, size: int) -> Array:
    """By each cell's maximum, so that one wrong pixel stays in sight."""
    step = ceil_div(max(plane.shape), size)
    rows, columns = (np.arange(0, length, step) for length in plane.shape)
    return np.maximum.reduceat(np.maximum.reduceat(plane, rows, 0), columns, 1)


def stretch(values: Array) -> Array:
    """From the least to the greatest finite value, as 0 to 255."""
    values = np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)
    return ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)


def _fitted(pixels: Array, size: int) -> Array:
    height, width = pixels.shape[:2]
    scale = min(size / max(height, width), 1)
    return cv2.resize(
        pixels, (max(round(width * scale), 1), max(round(height * scale), 1)), interpolation=cv2.INTER_AREA
    )


def input_picture(image: Array) -> str:
    """Of C×H×W values: RGB if there are three channels, else their mean."""
    pixels = stretch(image[::-1].transpose(1, 2, 0) if len(image) == 3 else image.mean(0))
    return data_url(_fitted(np.ascontiguousarray(pixels), 640))


def feature_map(plane: Array) -> str:
    pixels = _fitted(stretch(plane), MAP_SIZE)
    return data_url(pixels, ".jpg" if max(pixels.shape) > 32 else ".png")


def heat_colours(errors: Array, tolerance: float) -> Array:
    """Black through blue to green on a log scale up to the tolerance; red beyond it, and for NaN."""
    with np.errstate(all="ignore"):
        level = np.nan_to_num(np.log10(errors / tolerance) / HEAT_DECADES + 1).clip(0, 1)
    stops = np.array([(0, 0, 0), (140, 60, 30), (170, 160, 30), (150, 235, 170)])  # BGR
    colours = np.stack(
        [np.interp(np.round(level * 24) / 24, np.linspace(0, 1, 4), part) for part in stops.T], -1
    )
    wrong = (~(errors <= tolerance)).astype(np.uint8)
    if max(wrong.shape) > MAP_SIZE // 2:  # one pixel would be too small to see
        wrong = cv2.dilate(wrong, np.ones((3, 3), np.uint8))
    colours[wrong > 0] = 40, 40, 255
    return colours.astype(np.uint8)


def mask_picture(mask: Array) -> str:
    hues = (np.arange(256) * 47 % 180).astype(np.uint8)
    palette = cv2.cvtColor(np.stack([hues, hues * 0 + 170, hues * 0 + 235], -1)[None], cv2.COLOR_HSV2BGR)[0]
    palette[:2] = [[0], [255]]
    return data_url(palette[shrink(mask, 640).astype(np.uint8)])


def mask_difference(mask: Array, expected: Array) -> str:
    """The reference's mask in grey, with the changed pixels in red and three times as wide."""
    differing = (mask != expected).reshape(-1, *mask.shape[-2:]).any(0)  # in any slice of a volume
    pixels = np.repeat(
        np.where(shrink(middle_slice(expected, 2), 640) > 0, 90, 20).astype(np.uint8)[..., None], 3, -1
    )
    changed = shrink(differing.astype(np.uint8), 640)
    pixels[cv2.dilate(changed, np.ones((3, 3), np.uint8)) > 0] = 40, 40, 255
    return data_url(pixels)
