"""NIfTI-1 and NIfTI-2, plain or gzipped. nibabel reads and writes the header.

The voxels are stored with x fastest, so as a C array they are z, y, x: the transpose of nibabel's.
"""

import io
import math
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from zlib_ng import gzip_ng, gzip_ng_threaded

from unetcl.cores import usable_cores
from unetcl.graph.shape import Array
from unetcl.images.raster import (
    MAX_DECODED_PIXELS,
    Box,
    Decoded,
    Metadata,
    Raster,
    Request,
    StoredArray,
    Unreadable,
    damaged,
    times,
    unread,
)
from unetcl.images.units import MICROMETRES

_PART = 1 << 20  # bytes that are unpacked at once, since each passes through a copy
_PACKERS = 8  # threads
_UNITS = {1: "m", 3: "µm"}  # by the header's code. Any other is taken for mm, as every reader does
_SECONDS = {8: 1.0, 16: 1e-3, 24: 1e-6}
_GEOMETRY = (
    "pixdim xyzt_units dim_info toffset qform_code sform_code quatern_b quatern_c quatern_d "
    "qoffset_x qoffset_y qoffset_z srow_x srow_y srow_z"
)
_BEST_DEFLATE = 1032  # no data packs tighter


def nifti_version(start: bytes) -> int | None:
    return 1 if start[344:348] == b"n+1\0" else 2 if start[4:8] == b"n+2\0" else None


def read_nifti(file: BinaryIO, start: bytes, zipped: bool, request: Request) -> Raster:
    """`start` is how the file begins, once unzipped."""
    header = _header(start)
    sizes = header.get_data_shape()
    if len(sizes) < 2 or math.prod(sizes[5:]) > 1:
        raise Unreadable(f"has the shape {times(sizes)}, but an image or a volume is needed.")
    shape = (*sizes, 1, 1, 1)[:5][::-1]
    # The standard keeps the fourth axis for time, but data sets put an MR's sequences there too.
    as_bands = shape[0] == 1 and not request.labels and request.channels in (None, shape[1])
    dtype = header.get_data_dtype()
    raster = Raster(
        (*shape, len(dtype) or 1),
        "CCZYXC" if as_bands else "CFZYXC",
        dtype[0] if dtype.names else dtype,
        unread,
    )
    raster.check()
    if dtype.names:
        raster.colour, raster.alpha = "rgb", "straight" if len(dtype) == 4 else None
    offset, size = header.get_data_offset(), math.prod(raster.shape) * raster.dtype.itemsize
    if offset < header.sizeof_hdr:
        raise damaged("its voxels would start within its header")
    if zipped:
        if math.prod(shape) > MAX_DECODED_PIXELS:
            raise Unreadable(
                f"is too large: a gzipped volume is unpacked at once, and the limit for that is "
                f"{MAX_DECODED_PIXELS:,} voxels. Unpack it to .nii first."
            )
        if offset + size > os.fstat(file.fileno()).st_size * _BEST_DEFLATE:
            raise damaged(f"it is too small for {times(sizes)} voxels")
        raster.read = Decoded(partial(_unzipped, file, offset, raster.shape, raster.dtype)).read
        raster.held = size
    else:
        raster.read = StoredArray(file, offset, raster.shape, raster.dtype).read
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and not dtype.names:
        raster = _rescaled(raster, slope, intercept)
    raster.metadata = _metadata(header, raster)
    return raster


def _header(start: bytes) -> Any:
    import nibabel

    kind = nibabel.Nifti1Header if nifti_version(start) == 1 else nibabel.Nifti2Header
    header = kind(start[: kind.sizeof_hdr], check=False)
    header.check_fix(logger=_Unheard())
    return header


class _Unheard:
    """Takes nibabel's remarks on the small faults that it mends. It raises on the others."""

    def log(self, *_: object) -> None: ...


def _rescaled(raster: Raster, slope: float, intercept: float) -> Raster:
    def read(box: Box) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # what float32 cannot hold counts as missing
            values = np.multiply(raster.read(box), np.float32(slope), dtype=np.float32)
            values += np.float32(intercept)
        return values

    return replace(raster, dtype=np.dtype(np.float32), read=read)


def _metadata(header: Any, raster: Raster) -> Metadata:
    affine, zooms = header.get_best_affine(), (*map(float, header.get_zooms()), 1.0, 0.0)
    if not np.isfinite(affine).all() or not all(0 < zoom < math.inf for zoom in zooms[:3]):
        raise damaged("its voxel size or affine is not a number")
    codes = int(header["xyzt_units"])
    unit = _UNITS.get(codes & 7, "mm")
    x, y, z = (zoom * MICROMETRES[unit] for zoom in zooms[:3])
    stack = tuple(axis for axis in (("T", raster.size("F")), ("Z", raster.size("Z"))) if axis[1] > 1)
    interval = zooms[3] * _SECONDS.get(codes & 56, 0) if raster.size("F") > 1 else None
    return Metadata((), (x, y), True, stack, z, "nifti", unit, interval or None, affine=affine, header=header)


def _unzipped(file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    voxels = np.empty(shape, dtype)
    target = voxels.reshape(-1).view(np.uint8)
    file.seek(0)
    with gzip_ng.open(file) as stream:
        stream.seek(offset)
        found = sum(stream.readinto(target[at : at + _PART]) for at in range(0, target.size, _PART))
        if found < target.size:
            raise damaged(f"{found:,} bytes of voxels, of {target.size:,}")
        stream.seek(0, io.SEEK_END)  # where the checksum is
    return voxels


def write_nifti(
    path: Path, slices: Iterable[Array], shape: tuple[int, ...], dtype: np.dtype, metadata: Metadata
) -> None:
    """Labels of frames×H×W, with the geometry of the NIfTI that `metadata` is from."""
    source = metadata.header
    header, sizes = type(source)(), source.get_data_shape()[:3]
    count = math.prod(shape) // math.prod(sizes)
    header.set_data_shape(sizes if count == 1 else (*sizes, count))
    header.set_data_dtype(dtype)
    for field in _GEOMETRY.split():
        header[field] = source[field]
    header.set_data_offset(header.single_vox_offset)
    try:
        with gzip_ng_threaded.open(path, "wb", 2, threads=min(usable_cores(), _PACKERS)) as stream:
            stream.write(header.binaryblock + bytes(4))
            for values in slices:
                stream.write(values.tobytes())
    except OSError as error:
        # The stream raises one error again and again, which ends up as its own context.
        # An ExitStack would follow that chain for ever.
        error.__context__ = None
        raise
