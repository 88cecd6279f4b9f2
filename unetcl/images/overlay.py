"""A picture of a mask over its image."""

import math
from pathlib import Path

import numpy as np

from unetcl.files import replacing
from unetcl.graph.shape import Array
from unetcl.images.palette import class_colours
from unetcl.images.png import PngEncoder

MAX_SIDE = 4096


def overlay_step(height: int, width: int) -> int:
    """An overlay shows every n-th pixel, to stay within MAX_SIDE. Callers may thin out first."""
    return math.ceil(max(height, width) / MAX_SIDE)


def write_overlay(path: Path, pixels: Array, order: str, mask: Array, classes: int) -> None:
    """A PNG of H×W×C `pixels` in `order`, with each class of the H×W `mask` but 0 tinted and outlined."""
    step = overlay_step(*mask.shape)
    picture = _viewable(pixels[::step, ::step], order)
    labels = mask[::step, ::step]
    labels = (labels != 0 if classes == 1 else labels).astype(np.uint8)
    around = np.pad(labels, 1, "edge")
    with replacing(path) as temporary, temporary.open("wb") as file:
        encoder = PngEncoder(file, (*labels.shape, 3))
        for top in range(0, len(labels), 256):
            near = around[top : top + 258]
            own, rows = near[1:-1, 1:-1], picture[top : top + 256]
            edge = (own != near[:-2, 1:-1]) | (own != near[2:, 1:-1])
            edge |= (own != near[1:-1, :-2]) | (own != near[1:-1, 2:])
            fifths = ((own != 0) * np.where(edge, 5, 2)).astype(np.uint16)[..., None]
            encoder.add(
                ((rows * (5 - fifths) + class_colours().take(own, axis=0) * fifths) // 5).astype(np.uint8)
            )
        encoder.finish()


def _viewable(pixels: Array, order: str) -> Array:
    """8-bit RGB, or the first band as grey. Deeper values seldom fill their range, and are stretched."""
    if pixels.shape[2] == 3:
        pixels = pixels[..., ::-1] if order == "bgr" else pixels
    else:
        pixels = pixels[..., :3] if pixels.shape[2] > 3 else pixels[..., :1]
    if pixels.dtype == np.uint8:
        return pixels
    step = math.ceil(max(pixels.shape[:2]) / 512)
    sample = pixels[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, (0.1, 99.9)) if sample.size else (0, 1)
    out = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(out), 64):
        rows = (pixels[top : top + 64].astype(np.float64) - low) * (255 / (high - low or 1))
        out[top : top + 64] = np.nan_to_num(rows).clip(0, 255).round()
    return out
