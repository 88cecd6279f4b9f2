"""What goes into a Segmenter, and what comes out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.segment.tiling import crop


class Pixels(NamedTuple):
    """Frames of one size, read by window: a file's, or a batch of images."""

    shape: tuple[int, ...]  # N×H×W×C
    dtype: np.dtype  # uint8, uint16 or float32
    read: Callable[[slice, Window], Array]  # these frames' N×h×w×C values; several threads call it
    name: Callable[[int], str]  # of a frame, for messages
    nodata_in: np.dtype | None = None  # where NaN stands for a file's no-data: the type that it stores
    is_stack: bool = False  # the frames belong together, unlike a batch's
    held: int = 0  # the bytes that the caller holds for the image and its results meanwhile

    @classmethod
    def of(cls, array: Array, names: Sequence[str] | None = None) -> "Pixels":
        def read(frames: slice, window: Window) -> Array:
            return crop(array[frames], window)

        return cls(array.shape, array.dtype, read, names.__getitem__ if names else lambda _: "The image")


class Request(NamedTuple):
    """What one call wants. Its last fields override the recipe's, unless they are None."""

    mask: bool = True
    probabilities: bool = False
    tile: int | None = None
    threshold: float | None = None
    tta: bool | None = None
    resize: bool | None = None


class Piece(NamedTuple):
    """A window of a result, in one or more consecutive frames."""

    kind: Literal["mask", "probabilities"]
    frame: int  # the first
    window: Window  # a mask's is at the image's scale, and the probabilities' at the output's
    values: Array  # a mask's N×h×w class numbers, or N×h×w×C for several labels; N×h×w×C probabilities


def assembled(pieces: Iterable[Piece], shape: tuple[int, ...]) -> Array:
    """Pieces of one kind as one array, whose shape starts with N×H×W."""
    whole = None
    for _, frame, window, values in pieces:
        if values.shape[: len(shape)] == shape:
            whole = values
            continue
        if whole is None:
            whole = np.empty(shape + values.shape[len(shape) :], values.dtype)
        crop(whole[frame : frame + len(values)], window)[...] = values
    assert whole is not None
    return whole
