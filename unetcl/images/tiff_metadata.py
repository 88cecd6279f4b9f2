"""Georeferencing, pixel size and stack axes: read from a TIFF, and put into its mask."""

import math
from typing import Any
from xml.etree import ElementTree

from unetcl.images.raster import Metadata

# Pixel scale, tie points, transformation, the three GeoKey tags, and a satellite's polynomial model.
GEOTAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_MICROMETRES = {
    "pm": 1e-6,
    "å": 1e-4,
    "nm": 1e-3,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
    "meter": 1e6,
    "inch": 25400.0,
}
_MICROMETRES |= dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "micron", "microns", "micrometer"), 1.0)
_FINEST_PRINT = 20.0  # µm; a smaller pixel was measured by an instrument


def read_metadata(tiff: Any, page: Any, stack: tuple[tuple[str, int], ...]) -> Metadata:
    geotags = tuple(_copied(tiff, page.tags[code]) for code in GEOTAGS if code in page.tags)
    unit = _MICROMETRES.get({2: "inch", 3: "cm", 4: "mm", 5: "um"}.get(page.tags.valueof(296, 2), ""))
    measured, z_step, dialect = False, None, "plain"
    if tiff.is_imagej:
        dialect, notes = "imagej", tiff.imagej_metadata or {}
        if named := _MICROMETRES.get(str(notes.get("unit")).lower()):
            unit, measured, z_step = named, True, _length(notes.get("spacing"), named)
    width, height = (_pixel_side(page.tags.valueof(code), unit) for code in (282, 283))
    if tiff.is_ome:
        dialect = "ome"
        across, down, z_step = _ome_sizes(tiff.ome_metadata)
        if across:
            width, height, measured = across, down or across, True
    elif tiff.is_svs and (side := _length(page.description.partition("|MPP = ")[2].partition("|")[0], 1)):
        width = height = side
    size = (width, height) if width and height else None
    calibrated = size is not None and (measured or max(size) < _FINEST_PRINT)
    return Metadata(geotags, size, calibrated, stack, z_step, dialect)  # type: ignore[arg-type]


def writer_options(metadata: Metadata, shape: tuple[int, int, int], tiled: bool) -> tuple[dict, dict]:
    """Arguments for tifffile's TiffWriter, and for its `write`, that carry the metadata over."""
    frames, *sides = shape
    stack = metadata.stack
    if math.prod(size for _, size in stack) != frames or len(dict(stack)) != len(stack):
        stack = (("Q", frames),) if frames > 1 else ()
    axes = "".join(letter for letter, _ in stack)
    notes: dict[str, Any] = {"axes": axes + "YX"}
    options: dict[str, Any] = {"shape": (*(size for _, size in stack), *sides), "metadata": notes}
    options["extratags"] = [(*tag, True) for tag in metadata.geotags]
    ome = metadata.dialect == "ome" and axes in ("", "T", "Z", "TZ", "ZT")
    imagej = metadata.dialect == "imagej" and axes in ("", "T", "Z", "TZ") and not tiled
    if size := metadata.pixel_size:
        unit, name = (1, "NONE") if imagej else (1e4, "CENTIMETER")
        if all(1e-9 < unit / side < 2**32 - 1 for side in size):
            options |= {"resolution": (unit / size[0], unit / size[1]), "resolutionunit": name}
        if imagej:
            notes["unit"] = "um"
        if ome:
            notes |= {"PhysicalSizeX": size[0], "PhysicalSizeY": size[1]}
    if metadata.z_step:
        notes["PhysicalSizeZ" if ome else "spacing"] = metadata.z_step
    return {"ome": ome, "imagej": imagej}, options


def _copied(tiff: Any, tag: Any) -> tuple[Any, ...]:
    value = tag.value
    if tag.dtype == 2:  # tifffile trims text, but the GeoKeys point into it by position
        tiff.filehandle.seek(tag.valueoffset)
        value = tiff.filehandle.read(tag.count)
    elif hasattr(value, "ravel"):
        value = tuple(value.ravel().tolist())
    return tag.code, int(tag.dtype), tag.count, value


def _length(value: Any, unit: float | None) -> float | None:
    try:
        length = float(value) * (unit or 0)
    except (TypeError, ValueError):
        return None
    return length if 0 < length < math.inf else None


def _pixel_side(resolution: Any, unit: float | None) -> float | None:
    if not isinstance(resolution, tuple) or len(resolution) != 2 or not resolution[0]:
        return None
    return _length(resolution[1] / resolution[0], unit)


def _ome_sizes(xml: str) -> list[float | None]:
    try:
        pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    except ElementTree.ParseError:
        pixels = None
    sizes = {} if pixels is None else pixels.attrib
    return [
        _length(sizes.get(key), _MICROMETRES.get(sizes.get(key + "Unit", "um").lower()))
        for key in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ")
    ]
