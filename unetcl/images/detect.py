"""Which reader a file needs, by its content, and what lies beside it."""

import itertools
import logging
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from zlib_ng import zlib_ng

from unetcl.images.raster import (
    TIFF_STARTS,
    UNKNOWN,
    Raster,
    Request,
    Unreadable,
    check_level,
    damaged,
    needs_extra,
)
from unetcl.images.read_picture import picture_reader

_PICTURES = "png apng jpg jpeg jpe jfif bmp dib webp gif avif jp2 j2k pbm pgm ppm pnm"
_TIFFS = "tif tiff btf tf8 svs ndpi scn qptiff"
_MAPS = "vrt img ntf nitf hgt dt0 dt1 dt2 bil bip bsq sdat ers"
_MAYBE_MAPS = "dem asc rst pix grd gpkg nc grb grb2 grib"  # in a folder, these are as often something else
_WITHOUT_HEADER_FILES = frozenset(f"{_PICTURES} {_TIFFS} npy nii gz".split())
_IMAGE_NAME = re.compile(
    rf"\.(?:{'|'.join(f'{_PICTURES} {_TIFFS} {_MAPS} npy nii zarr'.split())}|nii\.gz)\Z", re.I
)
# Must match every ending that `_sidecar_ends` gives.
_SIDECAR_NAME = re.compile(r"(?:w|\.wld|\.tab|\.rpb|_rpc\.txt|\.aux\.xml|\.msk)\0", re.I)
_START = 1024  # bytes that tell a format
_SMALL_FILE = 120 << 10
_TO_NIFTI = "Convert it to NIfTI, as with SimpleITK's ReadImage and WriteImage."
_OTHERS = {
    rb".{128}DICM": "is DICOM. Convert its series to NIfTI first: dcm2niix -z y -o OUTPUT DICOM_FOLDER.",
    rb"NRRD\d": f"is NRRD. {_TO_NIFTI}",
    rb"ObjectType = ": f"is a MetaImage. {_TO_NIFTI}",
    rb".{344}ni1\0": f"is the header of a pair of .hdr and .img files. {_TO_NIFTI}",
    rb"....ftyp(?!(?:....){0,6}avi[fs])": "is HEIC or video. Save it as PNG, JPEG or TIFF.",
    rb"\Z": "is empty. Copy or export it again.",
}
_OTHER = re.compile(b"|".join(b"(%s)" % mark for mark in _OTHERS), re.DOTALL)


def is_image_name(path: Path | str) -> bool:
    """Whether a file met in a folder is meant to be an image. Its content decides how it is read."""
    return _IMAGE_NAME.search(str(path)) is not None


def any_sidecar(names: Iterable[str]) -> bool:
    """Whether one of a folder's files may be a sidecar. If none is, no image need look for its own."""
    return _SIDECAR_NAME.search("\0".join([*names, ""])) is not None


def is_store(folder: Path | str) -> bool:
    """Whether a folder is Zarr, and so one image."""
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("zarr.json", ".zgroup", ".zarray"))


def advice_for_folder(folder: str) -> str | None:
    """For one with no image that unetcl reads, such as a DICOM series, from its first few files."""
    for path in itertools.islice(Path(folder).glob("[!.]*"), 20):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    if (start := file.read(_START)) and (advice := _advice(start)):
                        return f"holds no images: {path.name} {advice}"
    return None


def _advice(start: bytes) -> str | None:
    other = _OTHER.match(start)
    return list(_OTHERS.values())[(other.lastindex or 0) - 1] if other else None


def stem_of(path: Path | str) -> str:
    """The name without its suffix, which for a.nii.gz has two parts."""
    name = os.path.basename(path)
    return os.path.splitext(name[:-3] if name.lower().endswith(".nii.gz") else name)[0]


def open_raster(path: Path, request: Request, resources: ExitStack) -> Raster:
    """What the reader leaves open is closed with `resources`."""
    try:
        file = resources.enter_context(path.open("rb", buffering=8192))  # spares a system call
    except (IsADirectoryError, PermissionError):  # Windows raises the second for a folder
        if not is_store(path):
            raise
        if not find_spec("zarr"):
            raise Unreadable("is Zarr. " + needs_extra("Reading it", "zarr")) from None
        from unetcl.images.read_zarr import read_zarr

        raster = read_zarr(path, request)
    else:
        raster = _read_file(path, file, request, resources)
    raster.check()
    check_level(request.level, raster.levels or [(raster.size("Y"), raster.size("X"))])
    return raster


def _read_file(path: Path, file: BinaryIO, request: Request, resources: ExitStack) -> Raster:
    start = file.read(_START)
    file.seek(0)
    if advice := _advice(start):
        raise Unreadable(advice)
    if read := picture_reader(start):
        data = _contents(file)
        raster = read(data, str(path))
        # GeoJP2's box holds a small TIFF, and GMLJP2's a label.
        inside = start[4:8] == b"jP  " and (b"\xb1\x4b\xf8\xbd\x08\x3d" in data or b"gml.data" in data)
        return _with_sidecars(raster, path, request, resources, [path.name] if inside else [])
    if start.startswith(TIFF_STARTS) and not (request.level and os.path.exists(f"{path}.ovr")):
        from unetcl.images.read_tiff import read_tiff

        return _with_sidecars(read_tiff(file, str(path), request), path, request, resources, [])
    if start.startswith(b"\x93NUMPY"):
        from unetcl.images.read_npy import read_npy

        return read_npy(file, request)
    from unetcl.images.nifti import nifti_version, read_nifti

    if zipped := start.startswith(b"\x1f\x8b"):
        start = zlib_ng.decompressobj(31).decompress(file.read(1 << 16), _START)
    if nifti_version(start):
        return read_nifti(file, start, zipped, request)
    if path.name.lower().endswith((".nii", ".nii.gz")):
        raise damaged("it has no NIfTI header")
    if find_spec("rasterio"):
        from unetcl.images.read_gdal import read_gdal

        return read_gdal(path, request, resources)
    if (
        path.suffix[1:].lower() in f"{_MAPS} {_MAYBE_MAPS}".split()
        or start.startswith(TIFF_STARTS)
        or b"<VRTDataset" in start
    ):
        raise Unreadable("is read through GDAL. " + needs_extra("That", "geo"))
    raise Unreadable(f"{UNKNOWN} {needs_extra('A map in another format', 'geo')}")


def _contents(file: BinaryIO) -> bytes:
    """Of a small file, with fewer system calls than a plain `read`."""
    if len(data := file.read(_SMALL_FILE)) < _SMALL_FILE:
        return data
    file.seek(0)
    return file.read()


def companions(path: Path | str, sidecars: bool = True) -> list[str]:
    """The other files that an image is read from: a store's chunks, a VRT's sources, and sidecars."""
    if os.path.isdir(path):
        return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    found = _sidecars(path) if sidecars else []
    if str(path).lower().endswith(".vrt"):
        from unetcl.images.read_gdal import all_sources

        found += [name for source in all_sources(str(path)) for name in (source, *_sidecars(source))]
    stem, suffix = os.path.splitext(path)
    if suffix[1:].lower() not in _WITHOUT_HEADER_FILES:  # raw maps have headers
        found += [name for name in (f"{path}.hdr", f"{stem}.hdr", f"{stem}.prj") if os.path.exists(name)]
    return found


def _sidecars(path: Path | str) -> list[str]:
    """The files beside an image from which GDAL would take its place on a map, or its no-data."""
    stem, suffix = os.path.splitext(path)
    return [
        name for end in _sidecar_ends(suffix) if os.access(name := stem + end, os.F_OK) and _matters(name)
    ]


@lru_cache(32)
def _sidecar_ends(suffix: str) -> list[str]:
    ends = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    ends += [".tab", ".rpb", "_rpc.txt"] * (suffix[1:4].lower() == "tif")
    ends = [*map(str.lower, ends), *map(str.upper, ends)]
    return [*dict.fromkeys(ends), f"{suffix}.aux.xml", f"{suffix}.msk"]


def _with_sidecars(
    raster: Raster, path: Path, request: Request, resources: ExitStack, found: list[str]
) -> Raster:
    if request.sidecars:
        found += [os.path.basename(name) for name in _sidecars(path)]
    if not found:
        return raster
    if find_spec("rasterio"):
        from unetcl.images.read_gdal import annotate

        raster = annotate(raster, path, resources)
        _note_unread(raster, path, found)
        return raster
    logging.getLogger("unetcl").warning(
        "%s has its place on a map or its no-data in %s, which the results lose. %s",
        *(path, " and ".join(found), needs_extra("Keeping that", "geo")),
    )
    return raster


def _note_unread(raster: Raster, path: Path, sidecars: list[str]) -> None:
    from unetcl.images.maps import place_of

    geotags, log = raster.metadata.geotags, logging.getLogger("unetcl")
    if not geotags and (world := [name for name in sidecars if name.lower().endswith(("w", ".wld"))]):
        log.warning("GDAL finds no six plain numbers in %s, so %s has no place on a map.", world[0], path)
    elif geotags and (system := path.with_suffix(".prj")).exists() and not place_of(geotags).crs:
        log.warning(
            "GDAL does not read %s, so the results have no coordinate system. Give the image one with "
            "gdal_translate -a_srs.",
            system,
        )


def _matters(sidecar: str) -> bool:
    """A viewer leaves an .aux.xml of mere statistics beside whatever it opens."""
    with suppress(OSError):
        if sidecar.endswith(".aux.xml"):
            return bool(
                re.search(rb"(?i)<SRS|<GeoTransform|<GCP|NoData|<Description|RPC", Path(sidecar).read_bytes())
            )
    return True
