"""Tells independent labels from classes, where a model's channels are sigmoids and could be either."""

import numpy as np

from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.segment.pixels import Pixels
from unetcl.segment.tiling import middle

_SAMPLES = {2: (1, 512, 512), 3: (32, 128, 128)}  # frames, rows and columns, by the network's rank
_STRAY_SHARE = 0.01


def sample_of(pixels: Pixels, rank: int) -> Pixels:
    """The middle of the first image or volume."""
    depth, *most = _SAMPLES[rank]
    frames = pixels.depth or (pixels.shape[0] if pixels.is_stack else 1)
    first = max(frames - depth, 0) // 2
    stack, part = pixels.frames(first, min(first + depth, frames)), middle(pixels.shape[1:3], tuple(most))

    def read(frames: slice, window: Window) -> Array:
        top, left = part.top + window.top, part.left + window.left
        return stack.read(frames, Window(top, left, top + window.height, left + window.width))

    return stack._replace(shape=(stack.shape[0], *part.size, stack.shape[-1]), read=read, depth=None)


def are_exclusive(probabilities: Array) -> bool:
    """Whether the channels add up to about one nearly everywhere, as those of classes do."""
    return bool(np.mean(np.abs(probabilities.sum(-1) - 1) > 0.5) <= _STRAY_SHARE)
