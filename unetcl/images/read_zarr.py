"""OME-Zarr 0.4 and 0.5, chunk by chunk. The store is opened read-only."""

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from unetcl.graph.shape import Array
from unetcl.images.chunks import Cell, ChunkedArray
from unetcl.images.raster import Metadata, Raster, Request, Unreadable, check_decodable, check_level, unread
from unetcl.images.read_npy import array_axes
from unetcl.images.units import MICROMETRES, SECONDS, length_unit

_AT_ONCE = 1 << 18  # values


class Multiscale(NamedTuple):
    """What a label image takes over from the level that is read."""

    zarr_format: int
    axes: list[dict[str, Any]]
    letters: str  # a Raster's, for those axes
    scale: list[float]
    translation: list[float]
    downsample: tuple[float, float]
    levels: int  # from that one down

    def at(self, downsample: tuple[float, float]) -> tuple[list[float], list[float]]:
        """The scale and the translation after resampling. A pixel's position is that of its centre."""
        grown = dict(zip("XY", np.divide(downsample, self.downsample), strict=True))
        scale = np.multiply(self.scale, [grown.get(letter, 1) for letter in self.letters])
        return scale.tolist(), (self.translation + (scale - self.scale) / 2).tolist()


def read_zarr(path: Path, request: Request) -> Raster:
    node = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if isinstance(node, zarr.Array):
        return _raster(node, array_axes(node.shape, request))
    group, notes = _image_group(node, path)
    multiscale = notes["multiscales"][0]
    datasets = multiscale["datasets"]
    arrays = [_array(group, dataset["path"]) for dataset in datasets]
    rank = arrays[0].ndim
    axes = [
        {"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx"[-rank:])
    ]
    letters = _letters(axes, rank)
    y, x = letters.index("Y"), letters.index("X")
    sizes = [(array.shape[y], array.shape[x]) for array in arrays]
    check_level(request.level, sizes)
    raster = _raster(arrays[request.level], letters)
    raster.levels, raster.colour = tuple(sizes), "bands"

    finest, _ = _transform(rank, datasets[0], multiscale)
    scale, translation = _transform(rank, datasets[request.level], multiscale)
    downsample = scale[x] / finest[x], scale[y] / finest[y]
    by_letter = {
        letter: (axis.get("unit"), step) for letter, axis, step in zip(letters, axes, scale, strict=True)
    }
    width, height, depth = (_micrometres(*by_letter.get(letter, (None, 0))) for letter in "XYZ")
    time_unit, time_step = by_letter.get("F", (None, 0))
    raster.metadata = Metadata(
        pixel_size=(width, height) if width and height else None,
        calibrated=bool(width and height),
        stack=tuple((name, raster.size(axis)) for name, axis in ("TF", "ZZ") if raster.size(axis) > 1),
        z_step=depth,
        dialect="zarr",
        unit=length_unit(by_letter["X"][0]) or "µm",
        interval=time_step * SECONDS.get(str(time_unit), 0) or None,
        band_names=tuple(str(each.get("label") or "") for each in notes.get("omero", {}).get("channels", ())),
        downsample=downsample,
        header=Multiscale(
            group.metadata.zarr_format,
            axes,
            letters,
            scale,
            translation,
            downsample,
            len(sizes) - request.level,
        ),
    )
    return raster


def _image_group(group: Any, path: Path) -> tuple[Any, dict[str, Any]]:
    notes = group.attrs.get("ome", dict(group.attrs))
    if notes.get("multiscales"):
        return group, notes
    if "bioformats2raw.layout" in notes and "plate" not in notes and "0" in group:
        if "1" in group:
            logging.getLogger("unetcl").warning(
                "%s holds several images, and only the first is read. Name another as %s.", path, path / "1"
            )
        return _image_group(group["0"], path / "0")
    inside = "a plate" if "plate" in notes else "a Zarr group with no OME-Zarr image of its own"
    pattern = "*/*/*" if "plate" in notes else "*"
    raise Unreadable(f'is {inside}. Name the images within it, as with "{path / pattern}".')


def _array(group: Any, name: str) -> Any:
    if name not in group:
        raise Unreadable(f"lists the level {name!r}, which is missing. Copy or export it again.")
    return group[name]


def _letters(axes: list[dict[str, Any]], rank: int) -> str:
    """By name where those are the usual ones, and else the last axes in space are y and x."""
    names = [str(axis.get("name")).upper() for axis in axes]
    if len(axes) != rank:
        raise Unreadable(f"names {len(axes)} axes for an array of {rank}. Export it again.")
    if "X" not in names or "Y" not in names:
        space = [n for n, axis in enumerate(axes) if axis.get("type") == "space"]
        names = [dict(zip(space[::-1], "XYZ", strict=False)).get(n, name) for n, name in enumerate(names)]
    letters = "".join(
        name if name in ("X", "Y", "Z") else "C" if name == "C" or axis.get("type") == "channel" else "F"
        for name, axis in zip(names, axes, strict=True)
    )
    if any(letters.count(letter) > 1 for letter in letters) or not {"X", "Y"} <= set(letters):
        raise Unreadable(
            f"has the axes {', '.join(names).lower()}, but y and x are needed, with t, c and z at most."
        )
    return letters


def _transform(rank: int, *owners: dict[str, Any]) -> tuple[list[float], list[float]]:
    """The scale and the translation that a level's transformations and then the image's own add up to."""
    scale, translation = np.ones(rank), np.zeros(rank)
    for step in (step for owner in owners for step in owner.get("coordinateTransformations") or ()):
        scale, translation = scale * step.get("scale", 1), translation * step.get("scale", 1)
        translation = translation + step.get("translation", 0)
    return np.where(scale > 0, scale, 1).tolist(), translation.tolist()


def _micrometres(unit: object, length: float) -> float | None:
    return length * MICROMETRES.get(length_unit(unit) or "", 0) or None


def _raster(array: Any, axes: str) -> Raster:
    if "pickle" in str(array.metadata.to_dict() | {"attributes": None}).lower():
        raise Unreadable("is packed with pickle, which can run code. Save it with another codec.")
    raster = Raster(array.shape, axes, array.dtype, unread, "array")
    raster.check()
    check_decodable(array.chunks, "a chunk")
    # Each call into zarr takes milliseconds, so small chunks are read several at a time.
    chunk = np.minimum(array.chunks, array.shape).tolist()
    for axis in [axes.index(letter) for letter in "XYZ" if letter in axes]:
        most = array.shape[axis] if axes[axis] == "Z" else min(array.shape[axis], 512)
        chunk[axis] *= max(1, min(_AT_ONCE // math.prod(chunk), -(-most // chunk[axis])))
    raster.chunk_frames = math.prod(side for side, axis in zip(chunk, axes, strict=True) if axis in "FZ")

    def decode(cell: Cell) -> Array:
        return array[tuple(slice(n * side, (n + 1) * side) for n, side in zip(cell, chunk, strict=True))]

    stored = ChunkedArray(chunk, array.dtype, decode)
    raster.read, raster.keep = stored.read, stored.keep
    return raster
