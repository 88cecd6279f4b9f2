"""An image file, opened for a model."""

from typing import Self

import numpy as np

from unetcl.batch.options import Options
from unetcl.batch.record import stamp_of
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.overlay import overlay_step
from unetcl.images.read import open_image
from unetcl.segment.pixels import Pixels
from unetcl.segment.prepare import Prepared
from unetcl.segment.route import Route
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.tiling import crop

_SMALL = 1 << 22  # values in an image that is read at once
_STREAMED = (b"II", b"MM", b"\x93N")  # how TIFF and .npy start


class Picture:
    """A small image is read at once, and its file closed."""

    def __init__(self, path: str, segmenter: Segmenter, options: Options) -> None:
        self.path, self.segmenter, self.options = path, segmenter, options
        self._preprocessing = segmenter.network.source.recipe.preprocessing
        self.channels = segmenter.network.graph.input_channels
        try:
            self.stamp = stamp_of(path)  # before reading, so that a change meanwhile is seen next time
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        self.image = open_image(path, self.channels, self._preprocessing.channel_order, options.channels)
        self.size = self.image.height, self.image.width
        self._pixels: Array | None = None
        if self.image.frames == 1 and self.size[0] * self.size[1] * self.channels <= _SMALL:
            with self.image:
                self._pixels = self.image.read()
        self.held = self._bytes_held()

    @property
    def in_memory(self) -> bool:
        return self._pixels is not None

    @property
    def array(self) -> Array:
        """A small image's H×W×C pixels."""
        assert self._pixels is not None
        return self._pixels

    @property
    def pixels(self) -> Pixels:
        image = self.image

        def read(frames: slice, window: Window) -> Array:
            if self._pixels is not None:
                return crop(self._pixels[None], window)
            first, *others = (image.read(frame, window) for frame in range(image.frames)[frames])
            return np.stack([first, *others]) if others else first[None]

        def name(frame: int) -> str:
            return f"{self.path}, frame {frame + 1}" if image.frames > 1 else self.path

        return Pixels(
            (image.frames, *self.size, self.channels), image.dtype, read, name, None, True, self.held
        )

    def route(self) -> Route:
        return self.segmenter.route_of(self.pixels, self.options.request)

    def first_frame(self) -> Prepared:
        return self.route().preparation(self.pixels).frames(0, 1)

    def thinned(self) -> Array:
        """The first frame at the overlay's resolution, with the channels that it shows."""
        step = overlay_step(*self.size)
        if self._pixels is not None:
            return self._pixels[::step, ::step, :3]
        shape = *(len(range(0, side, step)) for side in self.size), min(self.channels, 3)
        thin = np.empty(shape, self.image.dtype)
        for window in self.image.windows():
            paste_thinned(thin, self.image.read(0, window)[..., :3], window, step)
        return thin

    def _bytes_held(self) -> int:
        """About what the image and its results take while it is worked on, the tiles aside."""
        options, raster, classes = self.options, self.image.raster, self.segmenter.network.classes
        pixels, depth = self.size[0] * self.size[1], self.image.dtype.itemsize
        stored = raster.size("C") * raster.dtype.itemsize
        each = 7 if options.min_size > 1 or options.objects else 0
        if self.in_memory:
            each += stored + 8 * self.channels + 1 + 4 * classes * options.probabilities
        else:
            with open(self.path, "rb") as file:
                each += 0 if file.read(2) in _STREAMED else stored
        if self.segmenter.network.recipe.resize:
            each += max((depth + 4) * self.channels, 4 * classes + 16)
        shown = pixels // overlay_step(*self.size) ** 2 if options.overlay else 0
        return pixels * each + shown * (3 * depth + 5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.image.close()


def middle(size: tuple[int, ...], most: tuple[int, ...]) -> Window:
    """A window of at most this size, in the middle of an image."""
    top, left = (max(length - side, 0) // 2 for length, side in zip(size, most, strict=True))
    return Window(top, left, min(top + most[0], size[0]), min(left + most[1], size[1]))


def paste_thinned(thin: Array, values: Array, window: Window, step: int) -> None:
    """Put a window's values into an array that holds every `step`-th row and column."""
    part = values[-window.top % step :: step, -window.left % step :: step]
    thin[-(-window.top // step) :, -(-window.left // step) :][: part.shape[0], : part.shape[1]] = part
