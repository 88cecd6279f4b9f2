"""One image's files. Each writer is handed pieces, and drives nothing.

To add a file: its flag in `Options`, its name in `file_names`, and its writer in `Outputs`.
"""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from unetcl.batch.options import Options
from unetcl.batch.picture import Picture, paste_thinned
from unetcl.batch.staging import Staging
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.overlay import overlay_step, write_overlay
from unetcl.images.postprocess import MAX_PIXELS, objects_writer, remove_small
from unetcl.images.write import mask_suffix, mask_writer, probability_writer
from unetcl.segment.network import Network
from unetcl.segment.pixels import Piece

_OPTIONAL = {"probabilities": "prob.npy", "objects": "objects.csv", "overlay": "overlay.png"}


def file_names(name: str, picture: Picture, network: Network, options: Options) -> dict[str, str]:
    """The image's files in the results folder, by kind."""
    suffix = mask_suffix(picture.image)
    names = {kind: f"{name}_{kind}{suffix}" for kind in _masks(network)}
    return names | {kind: f"{name}_{end}" for kind, end in _OPTIONAL.items() if getattr(options, kind)}


def _masks(network: Network) -> list[str]:
    return [f"mask_{n}" for n in range(network.mask_channels)] if network.recipe.multi_label else ["mask"]


class Outputs:
    """The files at `paths`, by kind, are complete once the block ends."""

    def __init__(
        self, paths: dict[str, Path], picture: Picture, network: Network, options: Options, staging: Staging
    ) -> None:
        self._paths, self._picture, self._network, self._options = paths, picture, network, options
        self._shape = picture.image.frames, *picture.size
        self._gathers = options.objects or options.min_size > 1
        if self._gathers and math.prod(picture.size) > MAX_PIXELS:
            raise InputError(
                f"--min-size and --objects take up to {MAX_PIXELS:,} pixels, but {picture.path} has "
                f"{math.prod(picture.size):,}. Leave them out, or split the image."
            )
        self._gathered: dict[int, tuple[Array, int]] = {}  # by frame: its masks, and the pixels that are set
        self._step = overlay_step(*picture.size)
        shown = [len(range(0, side, self._step)) if options.overlay else 0 for side in picture.size]
        self._thinned = np.empty(shown, np.uint8)
        self._set = 0  # pixels that are not class 0
        self._classes: set[int] = set()  # not all that were seen, but two if there were two
        with ExitStack() as writers:
            classes = 1 if network.recipe.multi_label else network.labels
            self._write_masks = [
                writers.enter_context(mask_writer(paths[kind], self._shape, classes, picture.image.metadata))
                for kind in _masks(network)
            ]
            if options.probabilities:
                frames, *size = picture.route().output_shape
                shape = *[frames] * (frames > 1), *size, network.classes
                staging.check_room(4 * math.prod(shape), "The probabilities", "leave out --probabilities")
                self._write_values = writers.enter_context(probability_writer(paths["probabilities"], shape))
            if options.objects:
                writer = objects_writer(paths["objects"], os.path.basename(picture.path))
                self._write_objects = writers.enter_context(writer)
            self._writers = writers.pop_all()

    def add(self, piece: Piece) -> None:
        kind, first, window, values = piece
        for frame, plane in enumerate(values, first):
            if kind == "probabilities":
                self._write_values(plane, window.top, window.left, frame)
            elif self._gathers:
                self._gather(np.atleast_3d(plane), window, frame)
            else:
                self._add_masks(np.atleast_3d(plane), window, frame)

    def _gather(self, masks: Array, window: Window, frame: int) -> None:
        """Objects are looked for in whole frames."""
        size = self._picture.size
        if frame not in self._gathered:
            self._gathered[frame] = np.empty((masks.shape[2], *size), np.uint8), 0
        whole, filled = self._gathered.pop(frame)
        whole[:, window.top : window.bottom, window.left : window.right] = np.moveaxis(masks, 2, 0)
        if (filled := filled + window.height * window.width) < math.prod(size):
            self._gathered[frame] = whole, filled
            return
        whole = remove_small(whole, self._options.min_size)
        self._add_masks(np.moveaxis(whole, 0, 2), Window(0, 0, *size), frame)
        for label, mask in enumerate(whole) if self._options.objects else ():
            self._write_objects(mask, frame, label if self._network.recipe.multi_label else None)

    def _add_masks(self, masks: Array, window: Window, frame: int) -> None:
        """h×w×masks"""
        for index, write in enumerate(self._write_masks):
            write(masks[..., index], window.top, window.left, frame)
        classes = masks[..., 0]
        if masks.shape[2] > 1:  # of several labels, the last shows
            classes = (masks * np.arange(1, masks.shape[2] + 1, dtype=np.uint8)).max(2)
        self._set += (count := int(np.count_nonzero(classes)))
        if 0 < count < classes.size:
            self._classes |= {0, -1}  # -1 stands for whichever other class it is
        elif len(self._classes) < 2:
            self._classes |= {int(classes.min()), int(classes.max())}
        if self._options.overlay and frame == 0:
            paste_thinned(self._thinned, classes, window, self._step)

    @property
    def only_class(self) -> int | None:
        return min(self._classes) if len(self._classes) == 1 else None

    @property
    def foreground(self) -> float:
        return self._set / math.prod(self._shape)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._writers.__exit__(*error)
        if self._options.overlay and not error[0]:
            picture, recipe = self._picture, self._network.recipe
            order = recipe.preprocessing.channel_order if picture.channels == 3 else "rgb"
            classes = self._network.labels + recipe.multi_label
            write_overlay(self._paths["overlay"], picture.thinned(), order, self._thinned, classes)
