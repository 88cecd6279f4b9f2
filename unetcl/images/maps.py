"""Places on a map, through rasterio. unetcl carries them as GeoTIFF tags, which need no GDAL to copy."""

import errno
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from unetcl.cores import usable_cores
from unetcl.errors import InputError
from unetcl.graph.shape import Array
from unetcl.images.chunks import KEPT_BYTES
from unetcl.images.raster import Metadata, needs_extra
from unetcl.images.tiff_metadata import read_geotags

Geotags = tuple[tuple[Any, ...], ...]
_DEGREES = "EPSG:4326"  # rasterio puts the longitude first

# A file can name others, by URL too. `read_gdal` refuses those; this is for whatever it cannot see.
_OFFLINE = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "CPL_VSIL_CURL_ALLOWED_EXTENSIONS": ".none",
    "GDAL_HTTP_PROXY": "none://offline",  # curl gives up on the scheme, before any connection
    "GDAL_HTTPS_PROXY": "none://offline",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
}


def has_gdal() -> bool:
    return find_spec("rasterio") is not None


@contextmanager
def gdal(cache: int = KEPT_BYTES, **settings: str) -> Iterator[Any]:
    """Yields rasterio, with GDAL kept off the network and its cache within so many bytes."""
    if not has_gdal():
        raise InputError(needs_extra("Working with a map's coordinates", "geo"))
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with rasterio.Env(GDAL_CACHEMAX=cache, GDAL_NUM_THREADS=str(usable_cores()), **_OFFLINE, **settings):
        yield rasterio


class Place(NamedTuple):
    """As rasterio has it: a transform, or ground control points, or a satellite's polynomials."""

    crs: Any
    transform: Any
    gcps: Any
    rpcs: Any

    @classmethod
    def of(cls, dataset: Any) -> "Place":
        points, crs = dataset.gcps
        transform = None if dataset.transform.is_identity else dataset.transform
        return cls(dataset.crs or crs, transform, None if transform else points or None, dataset.rpcs)

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        t = self.transform
        return (math.hypot(t.a, t.d), math.hypot(t.b, t.e)) if t else None

    @property
    def unit(self) -> str:
        name = self.crs.units_factor[0] if self.crs else ""
        return {"metre": "m", "unknown": ""}.get(name, name)

    @property
    def on_earth(self) -> bool:
        known = self.crs and (self.crs.is_geographic or self.crs.is_projected)
        return bool(known if self.transform or self.gcps else self.rpcs)

    def degrees(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The longitude and latitude of positions in pixels, counted from the image's corner."""
        with gdal():
            from rasterio.warp import transform

            east, north = transform(self._system, _DEGREES, *self._placed(x, y))
        return np.asarray(east), np.asarray(north)

    def is_mirrored(self, x: float, y: float) -> bool:
        """Whether a ring there winds the other way in degrees than in pixels, as it does if north is up."""
        east, north = self.degrees(np.add(x, (0, 1, 0)), np.add(y, (0, 0, 1)))
        (a, b), (c, d) = (east[1:] - east[0] + 180) % 360 - 180, north[1:] - north[0]
        return bool(a * d < b * c)

    def cut_at_antimeridian(self, polygons: list[list[Any]]) -> dict[str, Any]:
        """A geometry in degrees, as RFC 7946 wants it, from polygons in pixels."""
        placed = [
            [np.stack(self._placed(*np.transpose(ring)), 1).tolist() for ring in rings] for rings in polygons
        ]
        with gdal():
            from rasterio.warp import transform_geom

            return transform_geom(self._system, _DEGREES, {"type": "MultiPolygon", "coordinates": placed})

    @property
    def _system(self) -> Any:
        return self.crs if self.transform or self.gcps else _DEGREES

    def _placed(self, x: Array, y: Array) -> tuple[Array, Array]:
        if t := self.transform:
            return t.a * x + t.b * y + t.c, t.d * x + t.e * y + t.f
        with gdal() as rasterio:
            return rasterio.transform.xy(self.gcps or self.rpcs, y, x, offset="ul")

    def geotags(self) -> Geotags:
        if not any(self):
            return ()
        with gdal() as rasterio, rasterio.MemoryFile() as memory:
            memory.open("GTiff", 1, 1, 1, dtype="uint8", **self._asdict()).close()
            with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
                return read_geotags(tiff, tiff.pages[0])


def place_of(geotags: Geotags) -> Place:
    tifffile.imwrite(
        file := io.BytesIO(), np.zeros((1, 1), np.uint8), extratags=[(*tag, True) for tag in geotags]
    )
    with gdal() as rasterio, rasterio.MemoryFile(file.getvalue()) as memory, memory.open() as dataset:
        return Place.of(dataset)


def coarser_geotags(geotags: Geotags, across: float, down: float) -> Geotags:
    """For pixels that are so many times as wide and as high."""
    place = place_of(geotags)
    for point in place.gcps or ():
        point.col, point.row = point.col / across, point.row / down
    if rpcs := place.rpcs:  # these count from the first pixel's centre
        rpcs.samp_off, rpcs.samp_scale = (rpcs.samp_off + 0.5) / across - 0.5, rpcs.samp_scale / across
        rpcs.line_off, rpcs.line_scale = (rpcs.line_off + 0.5) / down - 0.5, rpcs.line_scale / down
    if t := place.transform:
        place = place._replace(
            transform=type(t)(t.a * across, t.b * down, t.c, t.d * across, t.e * down, t.f)
        )
    return place.geotags()


def with_coarser_pixels(metadata: Metadata, across: float, down: float) -> Metadata:
    geotags = metadata.geotags and coarser_geotags(metadata.geotags, across, down)
    return replace(metadata.coarser(across, down), geotags=geotags)


def write_cog(path: Path, source: Path, block: int) -> None:
    """Puts a GeoTIFF with overviews into the order of a Cloud Optimized GeoTIFF."""
    with gdal(GDAL_PAM_ENABLED="NO", GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR") as rasterio:
        from rasterio.shutil import copy

        options = {"overviews": "FORCE_USE_EXISTING", "bigtiff": "IF_SAFER", "blocksize": block, "level": 1}
        try:
            with rasterio.open(source.absolute(), driver="GTiff") as dataset:
                copy(dataset, path.absolute(), driver="COG", compress="DEFLATE", **options)
            # GDAL may only print that a write failed. It repeats each block's last four bytes after it.
            with tifffile.TiffFile(path) as tiff:
                spans = np.hstack([(page.dataoffsets, page.databytecounts) for page in tiff.pages])
                whole = spans.all() and spans.sum(0).max() + 4 <= tiff.filehandle.size
        except Exception as error:  # GDAL's errors have no public base class, and do not give the cause
            raise OSError(errno.ENOSPC, f"GDAL says: {error}") from error
    if not whole:
        raise OSError(errno.ENOSPC, "a write was cut short")
