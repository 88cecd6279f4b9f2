"""What a TIFF says of its place on a map, its pixel size, its stack and its bands."""

import logging
import math
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from unetcl.images.raster import Metadata
from unetcl.images.units import MICROMETRES, SECONDS, length_unit

# Pixel scale, tie points, transformation, the three GeoKey tags, and a satellite's polynomial model.
GEOTAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
GDAL_NOTES, GDAL_NODATA = 42112, 42113
SMALLER_COPY, VALIDITY = 1, 4  # bits of a page's subfile type
_FINEST_PRINT = 20.0  # µm; a smaller pixel was measured by an instrument


def read_geotags(tiff: Any, page: Any) -> tuple[tuple[Any, ...], ...]:
    return tuple(_copied(tiff, page.tags[code]) for code in GEOTAGS if code in page.tags)


def read_nodata(page: Any) -> tuple[float, ...]:
    """GDAL's value for missing pixels: one for all bands, or one colour."""
    colour = [item.text or "" for item in _gdal_items(page) if item.get("name") == "NODATA_VALUES"]
    try:
        values = tuple(
            map(float, (colour or [page.tags.valueof(GDAL_NODATA, "")])[0].replace(",", ".").split())
        )
    except ValueError:
        return ()
    return values if len(values) in (1, page.samplesperpixel) else ()


def read_metadata(tiff: Any, group: list[Any], stack: tuple[tuple[str, int], ...], name: str) -> Metadata:
    """Of the series that are read together, at their full resolution."""
    page = group[0].keyframe
    unit = MICROMETRES.get({2: "inch", 3: "cm", 4: "mm", 5: "µm"}.get(page.tags.valueof(296, 2), ""))
    size = _pair(*(_pixel_side(page.tags.valueof(code), unit) for code in (282, 283)))
    if tiff.is_svs and (side := _length(page.description.partition("|MPP = ")[2].partition("|")[0], 1)):
        size = side, side
    named = {item.get("sample"): item.text for item in _gdal_items(page) if item.get("role") == "description"}
    names = tuple(named.get(str(band)) or "" for band in range(page.samplesperpixel)) if named else ()
    calibrated = size is not None and max(size) < _FINEST_PRINT
    metadata = Metadata(read_geotags(tiff, page), size, calibrated, stack, band_names=names)
    if tiff.is_ome:
        images = _xml(tiff.ome_metadata).findall(".//{*}Pixels")
        if len(images) != len(tiff.series):  # a file of a set lists the images of all
            return _from_ome(metadata, images[0], name) if images else metadata
        own = [pixels for pixels, series in zip(images, tiff.series, strict=True) if series in group]
        first, *others = (_from_ome(metadata, pixels, name) for pixels in own)
        if all(_scales(other) == _scales(first) for other in others):
            return first
        logging.getLogger("unetcl").warning(
            "%s holds series that differ in pixel size or frame interval, which one mask cannot, so it gets "
            "none. Save each series as a file of its own to keep them.",
            name,
        )
        return replace(first, pixel_size=None, calibrated=False, z_step=None, interval=None)
    return _from_imagej(metadata, tiff.imagej_metadata or {}, page, name) if tiff.is_imagej else metadata


def _scales(metadata: Metadata) -> tuple[Any, ...]:
    return metadata.pixel_size, metadata.z_step, metadata.interval


def _from_imagej(metadata: Metadata, notes: dict[str, Any], page: Any, name: str) -> Metadata:
    labels, channels = notes.get("Labels", ()), notes.get("channels", 1)
    metadata = replace(
        metadata,
        dialect="imagej",
        interval=_length(notes.get("finterval"), SECONDS.get(str(notes.get("tunit", "s")))),
        band_names=tuple(map(str, labels[:channels])) if isinstance(labels, list) and channels > 1 else (),
    )
    if not (unit := length_unit(notes.get("unit"))):
        if str(notes.get("unit", "")).strip().lower() not in ("", "pixel", "pixels", "px"):
            logging.getLogger("unetcl").warning(
                "%s gives its pixel size in %r, a unit that unetcl does not know, so the results lose it. "
                "Use one such as um or mm.",
                *(name, notes["unit"]),
            )
        return metadata
    x, y, z = (MICROMETRES[length_unit(notes.get(key)) or unit] for key in ("unit", "yunit", "zunit"))
    size = _pair(_pixel_side(page.tags.valueof(282), x), _pixel_side(page.tags.valueof(283), y))
    step = notes.get("spacing", 1 if "Z" in dict(metadata.stack) else None)  # ImageJ leaves out a step of 1
    step = str(step).lstrip("-")  # of a stack that was taken from the top
    return replace(metadata, pixel_size=size, calibrated=bool(size), z_step=_length(step, z), unit=unit)


def _from_ome(metadata: Metadata, pixels: ElementTree.Element, name: str) -> Metadata:
    units = [length_unit(pixels.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "XYZ"]
    x, y, z = (
        _length(pixels.get(f"PhysicalSize{axis}"), MICROMETRES.get(unit or ""))
        for axis, unit in zip("XYZ", units, strict=True)
    )
    metadata = replace(
        metadata,
        dialect="ome",
        z_step=z,
        interval=_length(pixels.get("TimeIncrement"), SECONDS.get(pixels.get("TimeIncrementUnit", "s")))
        or _interval_of_planes(pixels, name),
        band_names=tuple(channel.get("Name", "") for channel in pixels.findall("{*}Channel")),
    )
    return (
        replace(metadata, pixel_size=(x, y or x), calibrated=True, unit=units[0] or "µm") if x else metadata
    )


def _interval_of_planes(pixels: ElementTree.Element, name: str) -> float | None:
    """Many microscopes state each plane's time, and no interval."""
    stamps = {
        _length(plane.get("TheT"), 1) or 0: (
            _length(plane.get("DeltaT"), SECONDS.get(plane.get("DeltaTUnit", "s"))) or 0
        )
        for plane in pixels.findall("{*}Plane[@DeltaT]")
        if plane.get("TheZ") == plane.get("TheC") == "0"
    }
    times = [seconds for _, seconds in sorted(stamps.items())]
    if len(times) < 2 or times[-1] <= times[0]:
        return None
    interval = (times[-1] - times[0]) / max(stamps)
    if all(abs(seconds - times[0] - n * interval) <= 0.1 * interval for n, seconds in stamps.items()):
        return interval
    logging.getLogger("unetcl").warning(
        "The frames of %s are not evenly spaced in time, so the results have no interval.", name
    )
    return None


def _xml(text: Any) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text)
    except (ElementTree.ParseError, TypeError):
        return ElementTree.Element("unreadable")


def _gdal_items(page: Any) -> list[ElementTree.Element]:
    return _xml(page.tags.valueof(GDAL_NOTES)).findall("Item") if GDAL_NOTES in page.tags else []


def _pair(width: float | None, height: float | None) -> tuple[float, float] | None:
    return (width, height) if width and height else None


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
