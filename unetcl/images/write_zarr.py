"""A mask as an OME-Zarr label image, with the axes and the scale of its image."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from unetcl.graph.shape import Array
from unetcl.images.canvas import Canvas
from unetcl.images.raster import Metadata
from unetcl.images.read_zarr import Multiscale

_AT_ONCE = 8  # blocks along a row that zarr is given in one call
_KINDS = {"F": "time", "C": "channel"}


def write_zarr(path: Path, canvas: Canvas, colours: Array, metadata: Metadata) -> None:
    """`colours` has a row for each class."""
    frames = canvas.shape[0]
    source = metadata.header if metadata.dialect == "zarr" else _multiscale(metadata, frames)
    letters, depth = source.letters, dict(metadata.stack).get("Z", 1)
    names = [name for name, _ in metadata.stack]
    stride = math.prod(size for _, size in metadata.stack[names.index("Z") + 1 :]) if "Z" in names else 1
    axes = [
        {"type": _KINDS.get(letter, "space")} | axis
        for letter, axis in zip(letters, source.axes, strict=True)
    ]
    group = zarr.create_group(zarr.storage.LocalStore(path), zarr_format=source.zarr_format)
    scale, shift = source.at(metadata.downsample)
    datasets = []
    for number, level in enumerate(canvas.levels):
        sizes = {"F": frames // depth, "C": 1, "Z": depth, "Y": level.shape[1], "X": level.shape[2]}
        _write_level(group, str(number), level, sizes, source, stride)
        # Each level keeps the first of two pixels, so the translation stays.
        steps = [
            step * (2**number if letter in "YX" else 1) for letter, step in zip(letters, scale, strict=True)
        ]
        transforms: list[dict[str, Any]] = [{"type": "scale", "scale": steps}]
        transforms += [{"type": "translation", "translation": shift}] * any(shift)
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    multiscale = {"name": "mask", "axes": axes, "datasets": datasets, "type": "nearest"}
    label = {
        "colors": [{"label-value": n, "rgba": [*rgb, 255]} for n, rgb in enumerate(colours.tolist()) if n]
    }
    if source.zarr_format == 2:
        version = {"version": "0.4"}
        group.attrs.update({"multiscales": [multiscale | version], "image-label": label | version})
    else:
        group.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale], "image-label": label}


def _multiscale(metadata: Metadata, frames: int) -> Multiscale:
    """For an image that is no OME-Zarr itself."""
    depth = dict(metadata.stack).get("Z", 1)
    width, height = metadata.pixel_size if metadata.calibrated and metadata.pixel_size else (None, None)
    steps = {"F": metadata.interval, "Z": metadata.z_step, "Y": height, "X": width}
    letters = "F" * (frames > depth) + "Z" * (depth > 1) + "YX"
    axes: list[dict[str, Any]] = [{"name": letter.replace("F", "T").lower()} for letter in letters]
    for letter, axis in zip(letters, axes, strict=True):
        if steps[letter]:
            axis["unit"] = "second" if letter == "F" else "micrometer"
    scale = [steps[letter] or 1.0 for letter in letters]
    return Multiscale(3, axes, letters, scale, [0.0] * len(letters), metadata.downsample, 0)


def _write_level(
    group: Any, name: str, canvas: Canvas, sizes: dict[str, int], source: Multiscale, stride: int
) -> None:
    """`stride` frames lie between two slices: more than one where a TIFF's time runs faster than its Z."""
    letters, (_, height, width) = source.letters, canvas.shape
    down, across = min(canvas.block[0], height), min(canvas.block[1], width)
    fitting = max(1, math.prod(canvas.block) // (down * across))  # fewer files for small slices
    slices = min(sizes["Z"], fitting) if stride == 1 else 1
    names = {"dimension_names": [axis["name"] for axis in source.axes]}
    array = group.create_array(
        name,
        shape=[sizes[letter] for letter in letters],
        chunks=[{"Z": slices, "Y": down, "X": across}.get(letter, 1) for letter in letters],
        dtype=canvas.dtype,
        fill_value=0,
        **({"chunk_key_encoding": {"name": "v2", "separator": "/"}} if source.zarr_format == 2 else names),
    )
    order = ["FCZYX".index(letter) for letter in letters + "".join(sorted(set("FCZ") - set(letters)))]
    corners = np.ndindex(
        sizes["F"], -(-sizes["Z"] // slices), -(-height // down), -(-width // (across * _AT_ONCE))
    )
    for time, *cell in corners:
        z, y, x = (
            slice(n * side, min((n + 1) * side, sizes[letter]))
            for n, side, letter in zip(cell, (slices, down, across * _AT_ONCE), "ZYX", strict=True)
        )
        first = (time // stride * sizes["Z"] + z.start) * stride + time % stride
        values = canvas.read((slice(first, first + z.stop - z.start), y, x))[None, None].transpose(order)
        place = {"F": slice(time, time + 1), "C": slice(1), "Z": z, "Y": y, "X": x}
        array[tuple(place[letter] for letter in letters)] = values.reshape(values.shape[: len(letters)])
