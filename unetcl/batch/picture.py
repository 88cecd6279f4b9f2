"""An image file, opened for a model."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from unetcl.batch.cases import other_channels, spacing_beside
from unetcl.batch.options import Options
from unetcl.batch.record import stamp_of
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.overlay import overlay_step
from unetcl.images.read import open_image
from unetcl.segment.pixels import Pixels
from unetcl.segment.route import Route
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.sweep import Sweep
from unetcl.segment.tiling import crop

_SMALL = 1 << 22  # values in an image that is read at once


class Picture:
    """A small image is read at once, and its file closed."""

    def __init__(self, path: str, segmenter: Segmenter, options: Options) -> None:
        self.path, self.segmenter, self.options = path, segmenter, options
        self._preprocessing = segmenter.network.source.recipe.preprocessing
        self.channels = segmenter.network.graph.input_channels
        network, others = segmenter.network, other_channels(path, segmenter.network)
        try:
            self.stamp = stamp_of(
                path, *others
            )  # before reading, so that a change meanwhile is seen next time
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
        recipe, nifti = network.recipe, path.lower().endswith((".nii", ".nii.gz"))
        self._volumes = network.graph.rank == 3 or (recipe.channel_files and recipe.statistics == "stack")
        slide_spacing = recipe.spacing[0] if recipe.spacing and not (network.resamples or nifti) else None
        self.image = open_image(
            [Path(path), *map(Path, others)] if others else path,
            self.channels,
            self._preprocessing.channel_order,
            options.channels,
            volume=self._volumes,
            layout=recipe.layout,
            spacing=slide_spacing,
        )
        self._spacing: tuple[float, ...] | None
        self._spacing = (1.0, slide_spacing, slide_spacing) if slide_spacing else self.image.spacing
        if recipe.channel_files:
            self._as_nnunet_reads_it()
        self.size = self.image.height, self.image.width
        self._pixels: Array | None = None
        if self.image.frames == 1 and self.size[0] * self.size[1] * self.channels <= _SMALL:
            with self.image:
                self._pixels = self.image.read()
        self.held = self._bytes_held()

    def _as_nnunet_reads_it(self) -> None:
        """It never repeats a channel, and takes no spacing from a picture or a TIFF stack."""
        raster = self.image.raster
        with ExitStack() as failing:
            failing.enter_context(self.image)
            if raster.palette is None and raster.size("C") < self.channels:
                raise InputError(
                    f"{self.path} gives {raster.size('C')} of the model's {self.channels} channels. Put them "
                    f"side by side, with names that end in _0000 to _{self.channels - 1:04}."
                )
            if self.segmenter.network.recipe.resampling.assumed and self.image.metadata.affine is None:
                self._spacing = spacing_beside(self.path)
            failing.pop_all()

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
            volume, first = divmod(frames.start, image.depth)
            if 1 < (count := frames.stop - frames.start) <= image.depth - first:
                return image.read_volume(volume, (slice(first, first + count), *window.slices))
            planes = [image.read(frame, window) for frame in range(image.frames)[frames]]
            return np.stack(planes) if planes[1:] else planes[0][None]

        affine, recipe = image.metadata.affine, self.segmenter.network.recipe
        volumes = self._volumes or affine is not None

        def name(frame: int) -> str:
            if image.frames == (image.depth if volumes else 1):
                return self.path
            return f"{self.path}, " + (
                f"volume {frame // image.depth + 1}" if volumes else f"frame {frame + 1}"
            )

        return Pixels(
            (image.frames, *self.size, self.channels),
            image.dtype,
            read,
            name,
            image.scale_dtype if image.metadata.nodata else None,
            True,
            self.held,
            image.depth if volumes else None,
            self._spacing,
            affine,
            is_zyx=bool(recipe.layout) or not self.path.lower().endswith(".npy"),
        )

    def route(self) -> Route | Sweep:
        return self.segmenter.route_of(self.pixels, self.options.request)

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
        if self.segmenter.network.recipe.resize:
            each += max((depth + 4) * self.channels, 4 * classes + 16)
        shown = pixels // overlay_step(*self.size) ** 2 if options.overlay else 0
        return self.image.held * (not self.in_memory) + pixels * each + shown * (3 * depth + 5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.image.close()


def paste_thinned(thin: Array, values: Array, window: Window, step: int) -> None:
    """Put a window's values into an array that holds every `step`-th row and column."""
    part = values[-window.top % step :: step, -window.left % step :: step]
    thin[-(-window.top // step) :, -(-window.left // step) :][: part.shape[0], : part.shape[1]] = part
