"""Draws images of the kind that ZF_UNET_224 and the demo model were trained on."""

import numpy as np

from unetcl.graph.shape import Array

_AREA_PER_ELLIPSE = 224 * 224
_LEAST_CONTRAST = 20


def draw_sample(seed: int, height: int = 224, width: int = 224) -> tuple[Array, Array]:
    """A noisy BGR uint8 image of light ellipses on a dark ground, and their 0/1 mask.

    There is one ellipse for every 224×224 pixels, and at least one.
    """
    random = np.random.RandomState(seed)  # its streams are the same in every NumPy
    ground = random.randint(0, 101, 3)
    image = np.full((height, width, 3), ground, np.uint8)
    mask = np.zeros((height, width), np.uint8)
    for _ in range(max(1, height * width // _AREA_PER_ELLIPSE)):
        row, column = random.randint(height), random.randint(width)
        radii, angle = random.randint(10, 57, 2), random.uniform(0, np.pi)
        reach = int(radii.max())
        box = (
            slice(max(row - reach, 0), min(row + reach + 1, height)),
            slice(max(column - reach, 0), min(column + reach + 1, width)),
        )
        down, across = np.mgrid[box] - np.array([row, column])[:, None, None]
        along = (across * np.cos(angle) + down * np.sin(angle)) / radii[0]
        athwart = (down * np.cos(angle) - across * np.sin(angle)) / radii[1]
        inside = along**2 + athwart**2 <= 1
        image[box][inside] = random.randint(ground + _LEAST_CONTRAST, 256)
        mask[box][inside] = 1
    count = int(random.uniform(0, 0.1) * height * width)
    noisy = random.randint(height, size=count), random.randint(width, size=count)
    image[noisy] = random.randint(0, 256, (count, 3), np.uint8)
    return image, mask
