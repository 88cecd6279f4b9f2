"""One volume on its way to the network: cropped, scaled, turned and resampled as its slabs are read."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from unetcl.backends.canvas import Taps
from unetcl.errors import InputError
from unetcl.formats.recipe import Recipe
from unetcl.graph.shape import Array, Size, Window
from unetcl.segment import resample
from unetcl.segment.blend import Slabs
from unetcl.segment.crop import nonzero_box, outside
from unetcl.segment.describe import sized
from unetcl.segment.measure import Steps
from unetcl.segment.network import Network
from unetcl.segment.pixels import Pixels
from unetcl.segment.prepare import Preparation
from unetcl.segment.preprocess import Scaling
from unetcl.segment.volume import Orientation, Volume, orientation_to, whole

Say = Callable[[str, str], None]  # takes a notice and its kind
_MOST_GROWTH, _SMALL = 1000, 1 << 24  # past both, a resampled volume comes from a spacing in the wrong unit


def model_axes(pixels: Pixels, recipe: Recipe, rank: int) -> Orientation:
    """The order in which the model takes a file's axes. A 2-D network's slices stay along z."""
    if not pixels.is_zyx:
        return Orientation()
    letters = recipe.axes or ("zyx" if pixels.affine is None else "xyz")
    return Orientation(tuple(map("zyx".index, letters if rank == 3 else "z" + letters.replace("z", ""))))


def network_axes(pixels: Pixels, recipe: Recipe, rank: int) -> Orientation:
    turned = Orientation()
    if recipe.orient and pixels.affine is not None:
        turned = orientation_to(recipe.orient, pixels.affine)
    turned = turned.then(model_axes(pixels, recipe, rank).axes)
    return turned.then(recipe.transpose) if recipe.transpose else turned


class Course(NamedTuple):
    """From a cropped volume to the network's grid, and from its outputs to the result."""

    grid: resample.Resampled
    back: list[Taps]  # to the volume's voxels if it is resampled, else to the outputs as they are

    @classmethod
    def of(cls, pixels: Pixels, size: Size, network: Network, recipe: Recipe, say: Say) -> "Course":
        """`size` is on the network's axes."""
        grid, back = _grid(pixels, size, network, recipe, say), []
        for length, positions, order, axis in zip(
            grid.size, grid.back, grid.back_orders, network.axes, strict=True
        ):
            outputs = axis.outputs(length)
            if recipe.resize:
                back.append(resample.resizing(outputs, len(positions)))
                continue
            if not recipe.spacing:
                positions = np.arange(outputs)
            elif axis.step != 1:
                positions = (positions + 0.5) / float(axis.step) - 0.5
            back.append(resample.interpolation(positions, outputs, order if (positions % 1).any() else 0))
        return cls(grid, back)


def _grid(pixels: Pixels, size: Size, network: Network, recipe: Recipe, say: Say) -> resample.Resampled:
    rank, name = network.graph.rank, pixels.name(0)
    if recipe.resize and network.trained_size:
        return resample.to_size(size, (*size[: 3 - rank], *network.trained_size))
    if not recipe.spacing:
        return resample.unchanged(size)
    if not (found := pixels.spacing or recipe.resampling.assumed):
        if recipe.resampling.convention == "monai":
            raise InputError(
                f"{name} does not say how large its voxels are, so it cannot be resampled to "
                f"{sized(recipe.spacing)}. Save it as NIfTI or as a TIFF with its pixel size."
            )
        say(f"{name} has no spacing, so it is taken to have the model's, and is not resampled.", "spacing")
        return resample.unchanged(size)
    spacing = network_axes(pixels, recipe, rank).of(found)
    wanted = recipe.spacing * rank if len(recipe.spacing) == 1 else recipe.spacing
    wanted = (*spacing[: 3 - len(wanted)], *wanted)
    new = resample.spaced_size(size, spacing, wanted, recipe.resampling)
    if math.prod(new) > max(_MOST_GROWTH * math.prod(size), _SMALL):
        raise InputError(
            f"{name} has a spacing of {sized(spacing)}, so at {sized(wanted)} it would have {sized(new)} "
            "voxels. Are both in the same unit?"
        )
    return resample.to_spacing(size, spacing, wanted, recipe.resampling)


class Scan:
    """The values of one volume, for a network of this rank whose axes are `axes`."""

    def __init__(
        self, pixels: Pixels, axes: Orientation, recipe: Recipe, rank: int, say: Say, of_file: Scaling | None
    ) -> None:
        self._axes, size, channels = axes, pixels.shape[:3], pixels.shape[3]
        raw = Volume(size, channels, lambda box: pixels.read(box.slices[0], box.plane))
        self.box = nonzero_box(raw) if recipe.crop else whole(size)
        read, gaps = Preparation(pixels, recipe, size, say, rank == 3, of_file).volume()
        self.unstepped = Volume(size, channels, read).cropped(self.box)
        self.held = math.prod(self.box.size) * bool(recipe.masked)
        if recipe.masked:
            self.unstepped = self.unstepped.changed(
                partial(_blanked, outside(raw.cropped(self.box)), recipe.masked)
            )
        self._ready = self.unstepped.changed(Steps(recipe.before, axes, self.unstepped))
        if gaps or recipe.masked:
            self._ready = self._ready.changed(lambda _, values: np.nan_to_num(values, False, 0, 0, 0))

    def slabs(self, grid: resample.Resampled) -> Slabs:
        bounds = grid.bounds(self._ready, self._axes)
        return lambda box: (self._axes.gather(self._ready, grid.source(box)), grid.passes(box, bounds))


def _blanked(where: Array, channels: tuple[int, ...], box: Window, values: Array) -> Array:
    """With NaN, which statistics leave out and which ends as zero."""
    for channel in channels:
        values[..., channel][where[box.slices]] = np.nan
    return values
