"""Results as TIFF, in the dialect of their image: GeoTIFF and COG, ImageJ, OME or plain."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from unetcl.files import TEMPORARY
from unetcl.graph.shape import Array
from unetcl.images.canvas import Canvas
from unetcl.images.maps import has_gdal, write_cog
from unetcl.images.raster import Metadata, needs_extra
from unetcl.images.tiff_metadata import GDAL_NODATA, SMALLER_COPY, VALIDITY


def write_tiff(
    path: Path, canvas: Canvas, valid: Canvas | None, channels: int, palette: Array | None, metadata: Metadata
) -> None:
    """`canvas` has `channels` planes for each frame. With smaller copies it is tiled, and else in strips."""
    cog = bool(metadata.geotags) and len(canvas.levels) > 1 and canvas.shape[0] == channels
    if not (cog and has_gdal()):
        if cog:
            logging.getLogger("unetcl").warning(
                "Large maps are written as tiled GeoTIFF. %s", needs_extra("A Cloud Optimized one", "geo")
            )
        return _write(path, canvas, valid, channels, palette, metadata)
    plain = path.with_name(f"{TEMPORARY}{path.name.removeprefix(TEMPORARY)}.tif")
    try:
        _write(plain, canvas, valid, channels, palette, metadata)
        write_cog(path, plain, canvas.block[0])
    finally:
        plain.unlink(missing_ok=True)


def _write(
    path: Path, canvas: Canvas, valid: Canvas | None, channels: int, palette: Array | None, metadata: Metadata
) -> None:
    frames, tiled = canvas.shape[0] // channels, len(canvas.levels) > 1
    layers = [*canvas.levels, *(valid.levels if valid else ())]
    big = sum(layer.packed_bytes + 1024 * layer.shape[0] for layer in layers) > 2**32 - 2**25
    # GDAL wants bands within a page, and overviews and no-data on pages that ImageJ and OME do not allow.
    for_gdal = metadata.nodata or (bool(metadata.geotags) and frames == 1)
    stack = _stack(metadata, frames, tiled or metadata.dialect in ("ome", "nifti", "zarr")) + (
        ("C", channels),
    ) * (channels > 1)
    axes = "".join(letter for letter, _ in stack)
    imagej = metadata.dialect == "imagej" and axes.rstrip("C") in ("", "T", "Z", "TZ") and not for_gdal
    imagej = imagej and not (tiled or big or canvas.dtype == np.uint32)
    ome = (tiled or metadata.dialect != "plain") and set(axes) <= set("TZC") and not (for_gdal or imagej)

    first = _scales(metadata, axes + "YX", ome, imagej)
    first["extratags"] = [(*tag, True) for tag in metadata.geotags]
    common: dict[str, Any] = {"photometric": "minisblack", "metadata": None}
    if palette is not None:
        common |= {
            "colormap": palette.T.astype(np.uint16) * 257,
            "photometric": None if imagej else "palette",
        }
    if for_gdal:
        first["metadata"] = None
        if frames > 1 and (metadata.stack[1:] or metadata.interval or metadata.z_step):
            logging.getLogger("unetcl").warning(
                "To keep their no-data, a stack's results are plain pages, without its axes and their steps."
            )
        if canvas.dtype.kind == "f" and metadata.nodata:
            first["extratags"].append((GDAL_NODATA, "s", 0, "nan", True))
        if channels > 1:
            common["planarconfig"] = "separate"
    elif tiled:
        first["subifds"] = len(canvas.levels) - 1

    with tifffile.TiffWriter(path, bigtiff=big, ome=ome, imagej=imagej) as tiff:

        def write(layer: Canvas, options: dict[str, Any]) -> None:
            cut = {"tile": layer.block} if tiled else {"rowsperstrip": layer.block[0]}
            shape = (*(size for _, size in stack), *layer.shape[1:])
            options |= {"shape": shape, "dtype": layer.dtype, "compression": "zlib", "software": "unetcl"}
            tiff.write(layer.packed(strips=not tiled), **cut, **options)

        for number, level in enumerate(canvas.levels):
            write(level, common | ({"subfiletype": SMALLER_COPY} if number else first))
            if valid:
                kind = VALIDITY | (SMALLER_COPY if number else 0)
                write(valid.levels[number], {"subfiletype": kind, "photometric": "mask", "metadata": None})


def _stack(metadata: Metadata, frames: int, ome: bool) -> tuple[tuple[str, int], ...]:
    stack = metadata.stack
    if math.prod(size for _, size in stack) != frames or len(dict(stack)) != len(stack):
        stack = (("Q", frames),) if frames > 1 else ()
    if ome and not set(dict(stack)) <= set("TZ"):  # OME has no axis without a meaning
        depth = stack[-1][1] if stack[-1][0] == "Z" else 1
        stack = tuple(axis for axis in (("T", frames // depth), ("Z", depth)) if axis[1] > 1)
    return stack


def _scales(metadata: Metadata, axes: str, ome: bool, imagej: bool) -> dict[str, Any]:
    """Arguments for tifffile that carry the axes, the pixel size and the frame interval over."""
    notes: dict[str, Any] = {"axes": axes}
    options: dict[str, Any] = {"metadata": notes}
    if size := metadata.pixel_size:
        unit, name = (1, "NONE") if imagej else (1e4, "CENTIMETER")
        if all(1e-9 < unit / side < 2**32 - 1 for side in size):
            options |= {"resolution": (unit / size[0], unit / size[1]), "resolutionunit": name}
        if imagej:
            notes["unit"] = "um"
        if ome and metadata.calibrated:
            notes |= {"PhysicalSizeX": size[0], "PhysicalSizeY": size[1]}
            notes |= {"PhysicalSizeXUnit": "µm", "PhysicalSizeYUnit": "µm"}
    if metadata.z_step:
        notes["PhysicalSizeZ" if ome else "spacing"] = metadata.z_step
    if metadata.interval:
        notes["TimeIncrement" if ome else "finterval"] = metadata.interval
    return options
