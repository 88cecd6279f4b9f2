"""An image file, opened for a model."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from unetcl.batch.cases import other_files, spacing_beside
from unetcl.batch.options import Options
from unetcl.batch.record import stamp_of
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.canvas import CANVAS_BYTES
from unetcl.images.chunks import KEPT_BYTES
from unetcl.images.overlay import overlay_step
from unetcl.images.read import open_image
from unetcl.images.units import MICROMETRES
from unetcl.memory import free_bytes
from unetcl.segment.network import Network
from unetcl.segment.pixels import Pixels
from unetcl.segment.route import Route
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.tiling import crop

if TYPE_CHECKING:
    from unetcl.segment.sweep import Sweep

_SMALL = 1 << 22  # values in an image that is read at once
_AMPLE = 16  # times an image's size, of free memory
_ROWS_KEPT = 3072  # of decoded tiles: a row of the largest windows, with their margins
_OBJECT_PIXELS, _OBJECT_BYTES = 1 << 20, 64  # objects are found in so many at once, with so much for each


class Picture:
    """A small image is read at once, and its file closed. It needs no device until it is put `on` one."""

    def __init__(self, path: str, network: Network, options: Options, sidecars: bool = True) -> None:
        self.path, self.network, self.options, recipe = path, network, options, network.recipe
        self.channels, others = network.graph.input_channels, other_files(path, network)
        files = [path, *(other for other in others if not other.endswith(".json"))]
        try:
            # Before reading, so that a change meanwhile is seen next time.
            self.stamp = stamp_of(path, *others, sidecars=sidecars)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
        self._volumes = network.graph.rank == 3 or (recipe.channel_files and recipe.statistics == "stack")
        self._is_npy, nifti = path.lower().endswith(".npy"), path.lower().endswith((".nii", ".nii.gz"))
        slide_spacing = recipe.spacing[0] if recipe.spacing and not (network.resamples or nifti) else None
        self.image = open_image(
            list(map(Path, files)) if files[1:] else path,
            self.channels,
            recipe.preprocessing.channel_order,
            options.channels,
            volume=self._volumes,
            layout=recipe.layout,
            level=options.level,
            spacing=slide_spacing,
            sidecars=sidecars,
        )
        try:
            self._check_fit(single_slices=self._is_npy or nifti)
            self._spacing = (1.0, slide_spacing, slide_spacing) if slide_spacing else self._own_spacing()
        except InputError:
            self.image.close()
            raise
        self.size = self.image.height, self.image.width
        # Of the volumes that objects and the overlay span. To a 2-D network, a TIFF's frames stand alone.
        volumes = self._volumes or recipe.axes or self.image.metadata.dialect in ("nifti", "zarr")
        self.depth = self.image.depth if volumes else 1
        self._pixels: Array | None = None
        if self.image.frames == 1 and self.size[0] * self.size[1] * self.channels <= _SMALL:
            with self.image:
                if options.lists_objects:  # their intensities are read later
                    self.image.load()
                self._pixels = self.image.read()

    def decode_ahead(self) -> None:
        """Starts on a file that one thread must decode whole, if memory is ample. A fault recurs later."""

        def decode() -> None:
            with suppress(InputError):
                self.image.read(0, Window(0, 0, 1, 1))

        if not (self.in_memory or self.options.max_memory) and 0 < self.image.held < free_bytes() // _AMPLE:
            threading.Thread(target=decode, daemon=True).start()

    def on(self, segmenter: Segmenter) -> Self:
        self.segmenter = segmenter
        self.held = self._bytes_held()
        return self

    def _check_fit(self, single_slices: bool) -> None:
        """Refuse what would run, but not as the model was trained."""
        network, raster = self.network, self.image.raster
        if network.graph.rank == 3 and self.image.depth == 1 and not single_slices:
            raise InputError(
                f"{self.path} is no volume, but {network.name} is a 3-D network. Save the slices as one "
                "TIFF stack or NIfTI file."
            )
        if network.recipe.channel_files and raster.palette is None and raster.size("C") < self.channels:
            raise InputError(
                f"{self.path} gives {raster.size('C')} of the model's {self.channels} channels. Put them "
                f"side by side, with names that end in _0000 to _{self.channels - 1:04}."
            )

    def _own_spacing(self) -> tuple[float, ...] | None:
        """The file's, or for an nnU-Net what its own reader would find."""
        rule, metadata = self.network.recipe.resampling, self.image.metadata
        if rule.assumed and metadata.affine is None:
            return spacing_beside(self.path)
        spacing = self.image.spacing
        if spacing and rule.in_millimetres and metadata.affine is not None:
            return tuple(side * MICROMETRES[metadata.unit] / 1000 for side in spacing)
        return spacing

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

        affine = image.metadata.affine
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
            is_zyx=not self._is_npy,
        )

    def route(self) -> "Route | Sweep":
        return self.segmenter.route_of(self.pixels, self.options.request)

    def read(self, frame: int, window: Window) -> Array:
        return self.image.read(frame, window) if self._pixels is None else self._pixels[window.slices]

    def valid(self, frame: int, window: Window) -> Array:
        """Where an image that marks no-data has data."""
        if self._pixels is None:
            return self.image.valid(frame, window)
        return np.logical_not(np.isnan(self._pixels[window.slices]).all(-1))

    def _bytes_held(self) -> int:
        """About what the image and its results take while it is worked on, the tiles aside."""
        options, image, classes = self.options, self.image, self.network.classes
        pixels, depth = self.size[0] * self.size[1], image.dtype.itemsize
        stored = image.raster.size("C") * image.raster.dtype.itemsize
        if self.in_memory:
            held = pixels * (stored + 8 * self.channels + 1 + 4 * classes * options.probabilities)
        else:
            held = image.held + min(pixels * image.frames // 4, CANVAS_BYTES) + self._kept_bytes(stored)
        if options.finds_objects:
            held += min(pixels * self.depth, _OBJECT_PIXELS) * _OBJECT_BYTES
        if self.network.recipe.resize:
            held += pixels * max((depth + 4) * self.channels, 4 * classes + 16)
        shown = pixels // overlay_step(*self.size) ** 2 if options.overlay else 0
        return held + shown * (3 * depth + 5)

    def _kept_bytes(self, stored: int) -> int:
        """Has the reader keep decoded tiles. Only a GPU is so quick that decoding some twice would show."""
        image, budget = self.image, self.segmenter.budget
        if not image.raster.keep:
            return 0
        row = min(self.size[0], _ROWS_KEPT) * self.size[1] * stored
        wanted = row if budget.runner.kind in ("gpu", "cluster") else 0
        if (frames := image.raster.chunk_frames) > 1:  # or each chunk would be decoded for each of its frames
            wanted = 2 * frames * self.size[0] * self.size[1] * stored
        image.keep(kept := min(max(wanted, KEPT_BYTES), budget.image_bytes // 2))
        return min(kept, image.frames * self.size[0] * self.size[1] * stored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.image.close()
