"""What to tell a user whose mask is all one class."""

import numpy as np

from unetcl.batch.picture import Picture
from unetcl.segment.pixels import Request
from unetcl.segment.route import Route
from unetcl.segment.tiling import middle

_SIDE = 512  # of the window that the output's range is taken from, in a larger image


def one_class_advice(picture: Picture) -> str:
    """The range of the output, and what to try."""
    if not isinstance(whole := picture.route(), Route):
        return "If that is wrong, check the scaling, the axes and the spacing against those of the training."
    segmenter, frame = picture.segmenter, whole.preparation(picture.pixels).frames(0, 1)
    network, channel = segmenter.network, segmenter.network.mask_channels - 1
    part = frame.part(middle(frame.size, network.geometry.fixed_size or (_SIDE, _SIDE)))
    request = Request(mask=False, probabilities=True, tta=False, resize=False)

    def output_range() -> tuple[float, float]:
        route = segmenter.route((1, *part.size, picture.channels), picture.image.dtype, request)
        assert isinstance(route, Route)
        outputs = (piece.values[..., channel] for piece in route.pieces_of(part))
        ranges = [(values.min(), values.max()) for values in outputs]
        return float(np.min(ranges)), float(np.max(ranges))

    low, high = segmenter.retrying(output_range)
    what = f"output for class {channel}" if channel else "output"
    where = "" if part.size == frame.size else " in the middle of the image"
    tries = [f"another --preprocess than {network.recipe.preprocessing.method}"]
    tries += ["the other --channel-order"] * (picture.channels == 3)
    tries += ["a --threshold within that range"] * (channel < 2 or network.recipe.multi_label)
    tries += ["--resize"] * (network.source.trained_size not in (None, frame.size))
    tries += ["a smaller --min-size"] * (picture.options.min_size > 1)
    return (
        f"The {what} runs from {low:.3g} to {high:.3g}{where}. If that is wrong, try {', or '.join(tries)}."
    )
