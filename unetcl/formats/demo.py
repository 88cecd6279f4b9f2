"""The demo model: the full-size ZF_UNET_224, whose large kernels are drawn from seeds instead of stored."""

from dataclasses import replace

import numpy as np

from unetcl.files import resource
from unetcl.formats import memo
from unetcl.formats.cached import cached
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph.shape import Array

FORMAT = "unetcl demo"  # stored in manifests, where it tells the demo from the user's models
NOTE = (
    "This is the demo model, which finds ellipses: these are not the published ZF_UNET_224 weights. "
    "Run `unetcl extract-weights` for those, or choose a model with -w."
)
TRAINED = resource("weights/demo.npz")
WIDTHS = (32, 64, 128, 256, 512, 1024)


def sha256() -> str:
    return memo.sha256(TRAINED)


def open_demo() -> Source:
    return replace(cached(sha256(), build_demo), path=None)


def build_demo() -> Source:
    """The seeded kernels, and what scripts/fixtures/train_demo.py trained around them."""
    from unetcl.formats.zf_unet import SIZE, zf_unet_graph

    with np.load(TRAINED) as trained:
        graph = zf_unet_graph({**seeded_kernels(), **trained})
    return Source("demo", graph, FORMAT, sha256(), Recipe(Preprocessing("zf", "bgr")), SIZE, (NOTE,))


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
        drawn = np.empty((3, 3, inputs, outputs), np.float32)
        for tap in np.ndindex(3, 3):  # tap by tap, to keep the float64 draws small
            drawn[tap] = random.uniform(-limit, limit, (inputs, outputs))
        # Laid out in memory as the graph wants it. In slices, this is twice as fast as one transposition.
        oihw = np.empty((outputs, inputs, 3, 3), np.float32)
        for start in range(0, inputs, 16):
            oihw[:, start : start + 16] = drawn[:, :, start : start + 16].transpose(3, 2, 0, 1)
        kernels[f"conv2d_{number}/kernel"] = oihw.transpose(2, 3, 1, 0)
    return kernels
