"""One image's files. Each writer is handed pieces, and drives nothing.

To add a file: its flag in `Options`, its name in `file_names`, and its writer in `Outputs`.
"""

import logging
import math
import threading
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from unetcl.batch.drafts import Drafts
from unetcl.batch.picture import Picture
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.canvas import scratch
from unetcl.images.overlay import FrameOverlay, VolumeOverlay
from unetcl.images.raster import Metadata, needs_extra
from unetcl.images.write import mask_suffix, mask_writer, probability_writer
from unetcl.memory import free_bytes, resident_bytes
from unetcl.segment.network import Network
from unetcl.segment.pixels import Piece

if TYPE_CHECKING:
    from unetcl.images.objects.frames import Planes

_LEAST_ROOM = 16 << 20  # bytes for the table of objects, which the picture's own reserve covers


def file_names(name: str, picture: Picture) -> dict[str, str]:
    """The image's files in the results folder, by kind."""
    network, options = picture.network, picture.options
    suffix = mask_suffix(picture.image, _classes(network), options.format)
    if options.polygons and picture.image.metadata.geotags and not find_spec("rasterio"):
        raise InputError(needs_extra("--polygons on a map", "geo"))
    wanted = {
        "probabilities": options.probabilities and ("prob.tif" if options.format == "tif" else "prob.npy"),
        "objects": options.lists_objects and "objects.csv",
        "instances": options.instances and "instances.tif",
        "polygons": options.polygons and "objects.geojson",
        "overlay": options.overlay and "overlay.png",
    }
    names = {kind: f"{name}_{kind}{suffix}" for kind in _masks(network)}
    return names | {kind: f"{name}_{end}" for kind, end in wanted.items() if end}


def _masks(network: Network) -> list[str]:
    return [f"mask_{n}" for n in range(network.mask_channels)] if network.recipe.multi_label else ["mask"]


def _classes(network: Network) -> int:
    return 1 if network.recipe.multi_label else network.labels


class Outputs:
    """The files at `paths`, by kind, are complete once the block ends. Several threads may add pieces."""

    def __init__(self, paths: dict[str, Path], picture: Picture, drafts: Drafts) -> None:
        network, options = picture.network, picture.options
        self._paths, self._picture, self._network, self._options = paths, picture, network, options
        image, kinds = picture.image, _masks(network)
        self._shape, self._folder = (image.frames, *picture.size), paths[kinds[0]].parent
        self._tallying = threading.Lock()
        self._set = 0  # pixels that are not class 0
        self._classes: set[int] = set()  # not all that were seen, but two if there were two
        self._overlay: FrameOverlay | VolumeOverlay | None = None
        self._planes: Planes | None = None
        if options.format:
            _note_losses(picture, options.format)
        with ExitStack() as writers:
            self._write_masks = [
                writers.enter_context(
                    mask_writer(paths[kind], self._shape, _classes(network), image.metadata)
                )
                for kind in kinds
            ]
            if options.probabilities:
                self._write_values = writers.enter_context(self._probability_writer(drafts))
            if options.overlay and picture.depth > 1:
                labels = scratch((picture.depth, *picture.size), np.uint8, self._folder)
                self._overlay = VolumeOverlay(image, writers.enter_context(labels))
            elif options.overlay:
                self._overlay = FrameOverlay(image, picture.read)
            if options.finds_objects:  # which only the whole mask tells, so it waits here
                from unetcl.images.objects import frames

                several = len(kinds) if network.recipe.multi_label else None
                self._planes = frames.Planes(image.metadata, picture.depth, several)
                shape, dtype = (
                    (image.frames * len(kinds), *picture.size),
                    np.min_scalar_type(network.labels - 1),
                )
                self._waiting = writers.enter_context(scratch(shape, dtype, self._folder))
            self._writers = writers.pop_all()

    def _probability_writer(self, drafts: Drafts) -> Any:
        picture, network, metadata = self._picture, self._network, self._picture.image.metadata
        frames, *size = self._output_shape = picture.route().output_shape
        stack: tuple[int, ...] = (frames,) * (frames > 1)
        if network.graph.rank == 3:
            volumes = picture.image.frames // picture.image.depth
            stack = (volumes,) * (volumes > 1) + (frames // volumes,)
        shape = *stack, *size, network.classes
        drafts.check_room(4 * math.prod(shape), "The probabilities", "leave out --probabilities")
        # They are on the model's axes, which may not be the file's.
        self._on_image = (
            frames == self._shape[0] and metadata.affine is None and network.recipe.axes in (None, "zyx")
        )
        if not self._on_image:
            if self._options.format == "tif" and (metadata.geotags or metadata.calibrated):
                logging.getLogger("unetcl").warning(
                    "The probabilities of %s are on the network's axes, so they have no place or pixel size.",
                    picture.path,
                )
            metadata = Metadata()
        elif tuple(size) != picture.size and self._options.format == "tif":
            from unetcl.images.maps import with_coarser_pixels

            metadata = with_coarser_pixels(metadata, picture.size[1] / size[1], picture.size[0] / size[0])
        return probability_writer(self._paths["probabilities"], shape, metadata)

    def add(self, piece: Piece) -> None:
        kind, first, window, values = piece
        frames, nodata = range(first, first + len(values)), self._picture.image.metadata.nodata
        if kind == "probabilities":
            valid = (
                np.stack([self._valid_outputs(n, window) for n in frames])
                if nodata and self._on_image
                else None
            )
            return self._write_values(values, window.top, window.left, first, valid)
        masks = values[None] if values.ndim == 3 else np.moveaxis(values, 3, 0)
        valid = np.stack([self._picture.valid(frame, window) for frame in frames]) if nodata else None
        masks = masks if valid is None else masks * valid
        if not self._planes:
            return self._add_masks(masks, first, window, valid)
        for label, mask in enumerate(masks):
            for frame, plane in zip(frames, mask, strict=True):
                self._waiting.write(plane[None], (self._planes.plane(frame, label), window.top, window.left))

    def _valid_outputs(self, frame: int, window: Window) -> Array:
        """Where the image has data under the centre of each output."""
        rows, columns = (
            ((np.arange(part.start, part.stop) + 0.5) * side / outputs).astype(int)
            for part, side, outputs in zip(
                window.slices, self._picture.size, self._output_shape[1:], strict=True
            )
        )
        under = Window(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        return self._picture.valid(frame, under)[np.ix_(rows - rows[0], columns - columns[0])]

    def _add_masks(
        self, masks: Array, frame: int, window: Window, valid: Array | None, numbers: Array | None = None
    ) -> None:
        """masks×d×h×w, from that frame on. With the objects' `numbers`, the overlay shows those."""
        for write, mask in zip(self._write_masks, masks, strict=True):
            write(mask, window.top, window.left, frame, valid)
        classes = masks[0]
        if len(masks) > 1:  # of several labels, the last shows
            classes = (masks * np.arange(1, len(masks) + 1, dtype=np.uint8)[:, None, None, None]).max(0)
        count = int(np.count_nonzero(classes))
        with self._tallying:
            self._set += count
            if 0 < count < classes.size:
                self._classes |= {0, -1}  # -1 stands for whichever other class it is
            elif len(self._classes) < 2:
                self._classes |= {int(classes.min()), int(classes.max())}
        if self._overlay:
            self._overlay.add(classes if numbers is None else numbers.max(0), frame, window)

    def _write_objects(self, planes: "Planes") -> None:
        from unetcl.images.objects.numbering import Rules
        from unetcl.images.objects.writing import ObjectFiles, write_objects

        options, image = self._options, self._picture.image
        z_step = image.spacing[0] / image.spacing[2] if image.spacing and image.metadata.z_step else 1
        room = options.max_memory - resident_bytes() if options.max_memory else free_bytes()
        room = max(room, _LEAST_ROOM)
        rules = Rules(planes.depth, options.min_size, options.split, z_step, room)

        def found(classes: Array, numbers: Array, frame: int, window: Window, valid: Array | None) -> None:
            shown = numbers[:, None] if options.instances or options.split else None
            self._add_masks(classes[:, None], frame, window, valid, shown)

        self._waiting.finish()
        files = ObjectFiles(*map(self._paths.get, ("objects", "instances", "polygons")))
        write_objects(files, self._waiting, image, planes, rules, found)

    @property
    def only_class(self) -> int | None:
        return min(self._classes) if len(self._classes) == 1 else None

    @property
    def foreground(self) -> float:
        return self._set / math.prod(self._shape)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0]:
            self._writers.__exit__(*error)
            return
        with self._writers:
            if self._planes:
                self._write_objects(self._planes)
            if self._overlay:
                order = self._network.recipe.preprocessing.channel_order
                self._overlay.write(self._paths["overlay"], order if self._picture.channels == 3 else "rgb")


def _note_losses(picture: Picture, chosen: str) -> None:
    metadata = picture.image.metadata
    lost = ["place on the map"] * bool(metadata.geotags) + [
        "no-data, which is class 0 there"
    ] * metadata.nodata
    if lost := lost * (chosen != "tif") + ["affine"] * (metadata.affine is not None):
        logging.getLogger("unetcl").warning(
            "With --format %s, the mask of %s loses its %s.", chosen, picture.path, " and its ".join(lost)
        )
