"""What GDAL reads for unetcl: VRT and other formats of maps, and the sidecars of everyday ones."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from unetcl.graph.shape import Array
from unetcl.images.chunks import KEPT_BYTES
from unetcl.images.colour import settle_alpha
from unetcl.images.maps import Place, gdal, place_of
from unetcl.images.raster import (
    TIFF_STARTS,
    UNKNOWN,
    Box,
    Raster,
    Request,
    Unreadable,
    check_level,
    damaged,
    extent,
)

# Formats whose pixels are in local files. GDAL's others include web services and catalogues of URLs.
_DRIVERS = (
    "VRT GTiff PNG JPEG BMP GIF WEBP PNM JP2OpenJPEG HFA ENVI EHdr GenBin PAux AAIGrid GRASSASCIIGrid XYZ "
    "netCDF HDF5 HDF5Image GRIB GPKG MBTiles NITF PCIDSK PCRaster RST SAGA GSAG GSBG GS7BG SRTMHGT DTED "
    "USGSDEM BT ERS RRASTER ILWIS KEA BAG ZMap RMF ISCE ROI_PAC VICAR FITS"
)
_REMOTE = re.compile(r"://|/vsi|^\s*[\\/]{2}", re.I)
_VARIABLE = re.compile(r'(?:NETCDF|HDF5|GPKG):"([^"]+)":[^"]*', re.I)  # one of a file's several rasters
_FILE_FIELD = re.compile(
    r"^source(filename|dataset)$|^dempath$|^[xyz]_dataset$|^overview_file$|_dataset_filename"
)
_MOST_NESTED = 16


class _Dataset:
    """A dataset at one size. GDAL lets one thread at a time use it."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self._lock, self._cache = threading.Lock(), KEPT_BYTES
        self.file = resources.enter_context(_open_local(os.path.abspath(path), set(), 0))
        self.size: tuple[int, int] = self.file.shape

    def keep(self, size: int) -> None:
        self._cache = max(size, KEPT_BYTES)

    def read(self, box: Box) -> Array:
        bands, dtypes = self.file.indexes[box[0]], self.file.dtypes
        out = np.empty(extent(box), np.result_type(*dtypes))
        for part in [slice(None)] if len(set(dtypes)) == 1 else [slice(n, n + 1) for n in range(len(bands))]:
            self._call(self.file.read, box[1:], bands[part], out=out[part])
        return out

    def valid(self, box: Box) -> Array:
        return self._call(self.file.read_masks, box, 1, out_shape=extent(box))

    def _call(self, read: Any, box: Box, bands: Any, **options: Any) -> Array:
        """At an overview's size, GDAL reads that overview."""
        rows, columns = (
            (part.start * full / size, part.stop * full / size)
            for part, full, size in zip(box, self.file.shape, self.size, strict=True)
        )
        with self._lock, gdal(self._cache) as rasterio:
            try:
                return read(bands, window=rasterio.windows.Window.from_slices(rows, columns), **options)
            except rasterio.errors.RasterioIOError as error:
                raise damaged(error.__cause__ or error) from None


def read_gdal(path: Path, request: Request, resources: ExitStack) -> Raster:
    dataset = _Dataset(path, resources)
    file = dataset.file
    if not file.count:
        raise Unreadable(
            f"holds {len(file.subdatasets)} rasters. Make a VRT of one, with gdal_translate -of VRT."
        )
    if any("complex" in name for name in file.dtypes):
        raise Unreadable("holds complex values, but pixels must be integers or real numbers.")
    with gdal():
        levels = [tuple(-(-side // factor) for side in file.shape) for factor in (1, *file.overviews(1))]
        kinds = [kind.name for kind in file.colorinterp]
    check_level(request.level, levels)
    height, width = dataset.size = levels[request.level]
    raster = Raster((file.count, height, width), "CYX", np.result_type(*file.dtypes), dataset.read)
    raster.levels, raster.keep = tuple(levels), dataset.keep
    raster.metadata = raster.metadata.coarser(file.width / width, file.height / height)
    if kinds[-1] == "alpha" and len(kinds) > 1:
        raster.alpha, kinds = "straight", kinds[:-1]
    if kinds == ["red", "green", "blue"]:
        raster.colour = "rgb"
    elif kinds == ["palette"]:
        raster.palette = np.array([colour[:3] for _, colour in sorted(file.colormap(1).items())], np.uint8)
    return _described(raster, dataset)


def annotate(raster: Raster, path: Path, resources: ExitStack) -> Raster:
    """Adds what GDAL finds beside or within a file whose pixels another reader has."""
    dataset = _Dataset(path, resources)
    dataset.size = raster.size("Y"), raster.size("X")
    return _described(raster, dataset)


def _described(raster: Raster, dataset: _Dataset) -> Raster:
    file, bands = dataset.file, raster.size("C")
    with gdal():
        geotags = (place := Place.of(file)).geotags() or raster.metadata.geotags
        if place.crs and not place_of(geotags).on_earth and place.on_earth:
            logging.getLogger("unetcl").warning(
                "GeoTIFF cannot hold the coordinate system of %s, so the results have its grid alone. "
                "Assign the system to them in your GIS, or reproject the image with gdalwarp first.",
                file.name,
            )
        names = tuple(name or "" for name in file.descriptions)
        marks = {flag.name for flag in file.mask_flag_enums[0]}
        if file.count == bands and any(value is not None for value in file.nodatavals):
            raster.nodata = tuple(file.nodatavals)
    raster.metadata = replace(
        raster.metadata, geotags=geotags, band_names=names * any(names) or raster.metadata.band_names
    )
    if geotags:
        raster.orientation = 1  # GDAL places the pixels as they are stored
    settle_alpha(raster)
    if marks.isdisjoint({"all_valid", "alpha"}) and marks != {"nodata"}:
        raster.valid = Raster(dataset.size, "YX", np.dtype(np.uint8), dataset.valid)
    return raster


def _open_local(path: str, seen: set[str], depth: int) -> Any:
    """Opens a dataset, once it is clear that it leads GDAL to local files of known formats only."""
    seen.add(path)
    if depth > _MOST_NESTED:
        raise Unreadable(f"nests VRTs more than {_MOST_NESTED} deep. Flatten it with gdal_translate.")
    for sidecar in (path + end for end in (".msk", ".MSK", ".ovr", ".OVR")):  # GDAL would take any format
        if os.path.exists(sidecar) and not _start(sidecar).startswith(TIFF_STARTS):
            raise Unreadable(f"has {sidecar} beside it, which is no TIFF. Remove that.")
    if os.path.exists(notes := f"{path}.aux.xml") and b"OVERVIEW_FILE" in Path(notes).read_bytes().upper():
        raise Unreadable(f"takes its overviews from a file that {notes} names. Remove that.")
    if b"<VRTDataset" in _start(path):
        for source, raw in _sources(path):
            if not os.path.isfile(source):
                raise Unreadable(f"needs {source}, which is missing. Put it there, or build the VRT again.")
            if not raw and source not in seen:
                _open_local(source, seen, depth + 1).close()
    with gdal() as rasterio:
        try:
            return rasterio.io.DatasetReader(Path(path), driver=_DRIVERS.split())
        except rasterio.errors.RasterioIOError as error:
            if "not recognized" not in str(error):
                raise damaged(error) from None
            raise Unreadable(f"needs {path}, which {UNKNOWN}" if depth else UNKNOWN) from None


def all_sources(path: str) -> list[str]:
    """The files that a VRT is made of, however deep. Opening it tells what is wrong with any."""
    found, waiting = set[str](), [path]
    while waiting:
        with suppress(OSError, ElementTree.ParseError, Unreadable):
            if b"<VRTDataset" in _start(name := waiting.pop()):
                waiting += (new := {source for source, _ in _sources(name) if os.path.isfile(source)} - found)
                found |= new
    return sorted(found)


def _sources(path: str) -> Iterator[tuple[str, bool]]:
    """The files that a VRT names, and for each whether it is mere bytes."""
    waiting = [(ElementTree.parse(path).getroot(), False, False)]
    while waiting:
        element, in_notes, in_raw_band = waiting.pop()
        # To GDAL, case and namespaces mean nothing, and an attribute is as good as a child.
        tag = element.tag.rpartition("}")[2].lower()
        fields = {name.rpartition("}")[2].lower(): value for name, value in element.items()}
        name = fields.get("key", fields.get("name", "")) if tag in ("mdi", "argument") else tag
        for key, text in {**fields, name.lower(): (element.text or "").strip()}.items():
            names_file = text and _FILE_FIELD.search(key)
            is_text = (
                in_notes or key == "description" or ("srs" in key and "[" in text)
            )  # which may cite a URL
            if _REMOTE.search(text) and (names_file or not is_text):
                raise Unreadable(
                    f"names {text}, but unetcl reads local files only. Copy the data with gdal_translate."
                )
            if names_file:
                file = variable[1] if (variable := _VARIABLE.fullmatch(text)) else text
                relative = fields.get("relativetovrt", str(int(in_raw_band))) != "0"
                yield (
                    os.path.abspath(os.path.join(os.path.dirname(os.path.realpath(path)) * relative, file)),
                    in_raw_band,
                )
        raw = fields.get("subclass", "").lower() == "vrtrawrasterband"
        waiting += [(child, in_notes or tag == "metadata", raw) for child in element]


def _start(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(1024)
