"""The colours of classes, in masks and overlays."""

import colorsys
from functools import cache

import numpy as np

from unetcl.graph.shape import Array


@cache
def class_colours() -> Array:
    """256 distinct RGB rows. Class 0 is black; hues step by the golden angle, so neighbours differ."""
    colours = [
        colorsys.hsv_to_rgb(index * 0.381966 % 1, (0.9, 0.6)[index // 8 % 2], (1.0, 0.75)[index // 16 % 2])
        for index in range(255)
    ]
    table = np.rint(np.array([(0, 0, 0), *colours]) * 255).astype(np.uint8)
    table.flags.writeable = False
    return table
