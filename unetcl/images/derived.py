"""Rasters that are made of others: at another pixel size, turned, or with several files as their bands."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unetcl.graph.shape import Array
from unetcl.images.raster import Box, Metadata, Raster, extent


def resampled(raster: Raster, height: int, width: int, exact: bool = False) -> Raster:
    """Averaged or interpolated, box by box, as Pillow's bilinear filter would do to the whole image.

    Where values are codes and not amounts, as a palette's and no-data are, the nearest is taken: `exact`.
    """
    has_gaps = bool(raster.nodata or raster.valid or (raster.alpha and raster.metadata.geotags))
    exact = exact or has_gaps or raster.palette is not None or raster.dtype.kind == "b"
    sizes = {raster.axes.index("Y"): height, raster.axes.index("X"): width}

    def read(box: Box) -> Array:
        taps = {axis: _taps(box[axis], raster.shape[axis], size, exact) for axis, size in sizes.items()}
        needed = {axis: slice(int(at.min()), int(at.max()) + 1) for axis, (at, _) in taps.items()}
        values = raster.read(tuple(needed.get(axis, part) for axis, part in enumerate(box)))
        for axis, (places, weights) in taps.items():
            places = places - needed[axis].start
            weights = weights.reshape(*weights.shape, *[1] * (values.ndim - axis - 1))
            parts = (values.take(at, axis) for at in places)
            values = next(parts) if exact else sum(map(np.multiply, parts, weights))
        return (values if exact or raster.dtype.kind == "f" else np.rint(values)).astype(raster.dtype)

    return replace(
        raster,
        shape=tuple(sizes.get(axis, size) for axis, size in enumerate(raster.shape)),
        read=read,
        valid=raster.valid and resampled(raster.valid, height, width, True),
        metadata=raster.metadata.coarser(raster.size("X") / width, raster.size("Y") / height),
    )


def _taps(part: slice, old: int, new: int, exact: bool) -> tuple[Array, Array]:
    """For each tap of the filter, the old position and the weight for each new position."""
    centres = (np.arange(part.start, part.stop) + 0.5) * old / new
    reach = 0 if exact else max(old / new, 1)
    places = centres.astype(np.int64) + np.arange(-math.ceil(reach), math.ceil(reach) + 1)[:, None]
    weights = np.maximum((reach or 1) - abs(places + 0.5 - centres), 0) * (places >= 0) * (places < old)
    return places.clip(0, old - 1), (weights / weights.sum(0)).astype(np.float32)


def turned(raster: Raster, like: Metadata) -> Raster:
    """A NIfTI with its axes swapped and flipped, if that puts it on the other's grid. Else it as it is."""
    assert like.affine is not None and raster.metadata.affine is not None
    turn = np.rint(np.linalg.pinv(raster.metadata.affine) @ like.affine)  # from the other's voxels to these
    steps = turn[:3, :3]
    turn[:3, 3] = (steps.sum(1) < 0) * (np.array([raster.size(axis) for axis in "XYZ"]) - 1)
    metadata = replace(raster.metadata, affine=raster.metadata.affine @ turn)
    if not (np.array_equal(steps @ steps.T, np.eye(3)) and metadata.same_grid(like)):
        return raster
    flipped = tuple(
        raster.axes.index(axis) for axis, step in zip("XYZ", steps.sum(1), strict=True) if step < 0
    )

    def read(box: Box) -> Array:
        mirrored = (
            slice(size - part.stop, size - part.start) for part, size in zip(box, raster.shape, strict=True)
        )
        return np.flip(
            raster.read(tuple(part if n in flipped else box[n] for n, part in enumerate(mirrored))), flipped
        )

    names = str.maketrans("XYZ", "".join("XYZ"[axis] for axis in abs(steps).argmax(1)))
    return replace(raster, axes=raster.axes.translate(names), read=read, metadata=metadata)


def joined(rasters: Sequence[Raster]) -> Raster:
    """The bands of rasters of one size, one after another, with the first one's metadata."""
    first = rasters[0]
    shape = (*map(first.size, "FZYX"), sum(raster.size("C") for raster in rasters))
    dtype = np.result_type(*(raster.dtype for raster in rasters))

    def read(box: Box) -> Array:
        volumes, slices, rows, columns, bands = box
        out = np.empty((*extent(box[:4]), shape[4]), dtype)
        for target, volume in zip(out, range(volumes.start, volumes.stop), strict=True):
            frame = volume * shape[1] + slices.start
            parts = [raster.gather(frame, len(target), rows, columns) for raster in rasters]
            np.concatenate(parts, axis=3, out=target)
        return out[..., bands]

    held = sum(raster.held for raster in rasters)
    metadata = replace(first.metadata, band_names=())
    return Raster(shape, "FZYXC", dtype, read, "array", metadata=metadata, held=held)
