"""What goes into a Segmenter, and what comes out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.segment.tiling import crop

Kind = Literal["mask", "probabilities"]
_SLICES_APART = 999  # pixels between the images of a batch, as nnU-Net has it


class Pixels(NamedTuple):
    """Frames of one size, read by window: a file's, or a batch of images."""

    shape: tuple[int, ...]  # N×H×W×C
    dtype: np.dtype  # uint8, uint16 or float32
    read: Callable[[slice, Window], Array]  # these frames' N×h×w×C values; several threads call it
    name: Callable[[int], str]  # of a frame, for messages
    nodata_in: np.dtype | None = None  # where NaN stands for a file's no-data: the type that it stores
    is_stack: bool = False  # the frames belong together, unlike a batch's
    held: int = 0  # the bytes that the caller holds for the image and its results meanwhile
    # Frames as the slices of volumes:
    depth: int | None = None  # of one volume; None is all of a stack, and one frame of a batch
    spacing: tuple[float, ...] | None = None  # from frame to frame, row to row and column to column
    affine: Array | None = None  # a NIfTI's, for its x, y and z
    is_zyx: bool = False  # a file's axes, which the recipe may reorder; an array's are the model's already

    @classmethod
    def of(
        cls, array: Array, names: Sequence[str] | None = None, spacing: tuple[float, ...] | None = None
    ) -> "Pixels":
        """From N×H×W×C images or N×D×H×W×C volumes. Images with a spacing between them are one volume."""
        depth = array.shape[1] if array.ndim == 5 else len(array) if spacing and len(spacing) == 3 else None
        array = array.reshape(-1, *array.shape[-3:])
        if spacing and len(spacing) == 2:
            spacing = _SLICES_APART * max(spacing), *spacing

        def read(frames: slice, window: Window) -> Array:
            return crop(array[frames], window)

        name = names.__getitem__ if names else lambda _: "The volume" if depth else "The image"
        return cls(array.shape, array.dtype, read, name, depth=depth, spacing=spacing)

    def frames(self, start: int, stop: int) -> "Pixels":
        """These frames as a stack of their own."""

        def read(frames: slice, window: Window) -> Array:
            return self.read(slice(start + frames.start, start + frames.stop), window)

        shape = stop - start, *self.shape[1:]
        return self._replace(shape=shape, read=read, name=lambda at: self.name(start + at), is_stack=True)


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

    kind: Kind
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
