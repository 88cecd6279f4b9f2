"""The demo model: the full-size ZF_UNET_224, whose large kernels are drawn from seeds instead of stored."""

from pathlib import Path

import numpy as np

from unetcl.graph.shape import Array

WIDTHS = (32, 64, 128, 256, 512, 1024)


def seeded_kernels() -> dict[str, Array]:
    """A Glorot draw for each 3×3 convolution, in Keras's names and layout."""
    channels = []
    for before, width in zip((3, *WIDTHS), WIDTHS, strict=False):
        channels += [(before, width), (width, width)]
    for width in reversed(WIDTHS[:-1]):
        channels += [(3 * width, width), (width, width)]
    kernels = {}
    for number, (inputs, outputs) in enumerate(channels, 1):
        random, limit = np.random.RandomState(number), np.sqrt(6 / (9 * (inputs + outputs)))
        kernel = np.empty((3, 3, inputs, outputs), np.float32)
        for tap in np.ndindex(3, 3):  # tap by tap, to keep the float64 draws small
            kernel[tap] = random.uniform(-limit, limit, (inputs, outputs))
        kernels[f"conv2d_{number}/kernel"] = kernel
    return kernels


def demo_parameters(trained: Path) -> dict[str, Array]:
    """Every weight: the seeded kernels, and what scripts/train_demo.py trained around them."""
    with np.load(trained) as stored:
        return {**seeded_kernels(), **stored}
