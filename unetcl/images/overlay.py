"""A picture of a mask over its image: the first frame, or three orthogonal slices of a volume."""

import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from unetcl.files import replacing
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.canvas import Canvas
from unetcl.images.palette import class_colours
from unetcl.images.png import PngEncoder
from unetcl.images.read import Image

MAX_SIDE = 4096
_PANEL, _GAP = 512, 8  # pixels: a volume's longest side, and the space between its slices
_READ_AT_ONCE = 1 << 22  # voxels


def overlay_step(height: int, width: int) -> int:
    """An overlay shows every n-th pixel, to stay within MAX_SIDE."""
    return math.ceil(max(height, width) / MAX_SIDE)


class FrameOverlay:
    """Keeps what it shows of a mask's pieces."""

    def __init__(self, image: Image, read: Callable[[int, Window], Array]) -> None:
        self._image, self._read, self._step = image, read, overlay_step(image.height, image.width)
        self._labels = np.empty([-(-side // self._step) for side in (image.height, image.width)], np.uint8)

    def add(self, labels: Array, frame: int, window: Window) -> None:
        """d×h×w labels from that frame on."""
        if frame == 0:
            self._paste(self._labels, _colour_numbers(labels[0]), window)

    def write(self, path: Path, order: str) -> None:
        pixels = None
        for window in self._image.windows():
            part = self._read(0, window)[..., :3]
            pixels = np.empty((*self._labels.shape, part.shape[2]), part.dtype) if pixels is None else pixels
            self._paste(pixels, part, window)
        assert pixels is not None
        write_overlay(path, pixels, order, self._labels)

    def _paste(self, thin: Array, values: Array, window: Window) -> None:
        step = self._step
        part = values[-window.top % step :: step, -window.left % step :: step]
        thin[-(-window.top // step) :, -(-window.left // step) :][: part.shape[0], : part.shape[1]] = part


class VolumeOverlay:
    """Shows, along each axis of the first volume, the slice with the most foreground."""

    def __init__(self, image: Image, canvas: Canvas) -> None:
        self._image, self._canvas = image, canvas
        self._counts = [np.zeros(size, np.int64) for size in canvas.shape]
        self._counting = threading.Lock()

    def add(self, labels: Array, frame: int, window: Window) -> None:
        if len(labels := _colour_numbers(labels[: max(self._image.depth - frame, 0)])):
            corner, on = (frame, window.top, window.left), labels != 0
            self._canvas.write(labels, corner)
            by_row = np.count_nonzero(on, axis=2)
            found = by_row.sum(1), by_row.sum(0), on.sum((0, 1), dtype=np.uint32)
            with self._counting:
                for counts, start, more in zip(self._counts, corner, found, strict=True):
                    counts[start : start + len(more)] += more

    def write(self, path: Path, order: str) -> None:
        image, sizes = self._image, self._canvas.shape
        spacing = image.spacing if image.spacing and image.metadata.z_step else (1, 1, 1)
        lengths = np.multiply(sizes, spacing)
        shown = np.maximum(np.rint(lengths / lengths.max() * _PANEL), 1).astype(int)
        taken = [((np.arange(n) + 0.5) * size / n).astype(int) for n, size in zip(shown, sizes, strict=True)]
        panels = []
        for axis, counts in enumerate(self._counts):
            fullest = np.flatnonzero(counts == counts.max())
            places = [*taken[:axis], fullest[len(fullest) // 2, None], *taken[axis + 1 :]]
            readers = lambda box: image.read_volume(0, box)[..., :3], self._canvas.read
            panels.append([self._upright(_sampled(read, places), axis) for read in readers])
        pixels, labels = zip(*panels, strict=True)
        colours = _viewable(
            np.concatenate([panel.reshape(-1, 1, panel.shape[2]) for panel in pixels]), order, 1
        )
        parts = np.split(colours, np.cumsum([panel.size for panel in labels])[:-1])
        pictures = [part.reshape(*panel.shape, -1) for part, panel in zip(parts, labels, strict=True)]
        write_overlay(path, _side_by_side(pictures), "rgb", _side_by_side(labels))

    def _upright(self, values: Array, axis: int) -> Array:
        """A NIfTI's slice has the head or else the front at the top, and the patient's right at right."""
        panel, affine = values.squeeze(axis), self._image.metadata.affine
        if affine is None:
            return panel
        down, across = (affine[:3, 2 - other] for other in range(3) if other != axis)
        if abs(down).argmax() < abs(across).argmax():
            panel, down, across = panel.swapaxes(0, 1), across, down
        return panel[:: -1 if max(down, key=abs) > 0 else 1, :: 1 if max(across, key=abs) > 0 else -1]


def _sampled(read: Callable[[tuple[slice, ...]], Array], places: list[Array]) -> Array:
    """The values at these positions on z, y and x, read in boxes of a few million."""
    slices, rows, columns = places
    across = int(columns[-1] - columns[0]) + 1
    bands = _runs(rows, _READ_AT_ONCE // across)
    stacks = _runs(slices, _READ_AT_ONCE // (across * (int(rows[-1] - rows[0]) + 1)))

    def sample(*at: Array) -> Array:
        values = read(tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in at))
        for number, axis in enumerate(at):
            values = values.take(axis - axis[0], number)
        return values

    return np.concatenate([np.hstack([sample(stack, band, columns) for band in bands]) for stack in stacks])


def _runs(places: Array, span: int) -> list[Array]:
    """Rising positions, in groups that each lie within a span."""
    return np.split(places, np.flatnonzero(np.diff((places - places[0]) // max(span, 1))) + 1)


def _side_by_side(panels: Sequence[Array]) -> Array:
    height = max(map(len, panels))
    margins = [
        [((height - len(each)) // 2, (height - len(each) + 1) // 2), (0, _GAP), (0, 0)] for each in panels
    ]
    padded = [np.pad(each, margin[: each.ndim]) for each, margin in zip(panels, margins, strict=True)]
    return np.hstack(padded)[:, :-_GAP]


def _colour_numbers(labels: Array) -> Array:
    """There are 255 colours, which higher labels use again."""
    return (
        labels if labels.dtype == np.uint8 else np.where(labels, (labels - 1) % 255 + 1, 0).astype(np.uint8)
    )


def write_overlay(path: Path, pixels: Array, order: str, labels: Array) -> None:
    """A PNG of H×W×C `pixels` in `order`, with each of the H×W uint8 `labels` but 0 tinted and outlined."""
    picture = _viewable(pixels, order, math.ceil(max(labels.shape) / 512))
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


def _viewable(pixels: Array, order: str, step: int) -> Array:
    """8-bit RGB, or the first band as grey. Deeper values seldom fill their range, and are stretched.

    Every `step`-th row and column decides how far.
    """
    if pixels.shape[2] == 3:
        pixels = pixels[..., ::-1] if order == "bgr" else pixels
    else:
        pixels = pixels[..., :3] if pixels.shape[2] > 3 else pixels[..., :1]
    if pixels.dtype == np.uint8:
        return pixels
    sample = pixels[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, (0.1, 99.9)) if sample.size else (0, 1)
    out: Array = np.empty(pixels.shape, np.uint8)
    band = max(1, 2**18 // out.shape[1])
    for top in range(0, len(out), band):
        rows = (pixels[top : top + band].astype(np.float64) - low) * (255 / (high - low or 1))
        out[top : top + band] = np.nan_to_num(rows).clip(0, 255).round()
    return out
