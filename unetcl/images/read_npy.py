"""NumPy's .npy files, whose axes are told from their shape."""

from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from unetcl.images.raster import Raster, StoredArray, Unreadable, times


def read_npy(file: BinaryIO, channels: int | None) -> Raster:
    """`channels` is the number of bands to look for, where that is known."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    # Checked first, so that a hopeless header is refused for what it says and not for the file's length.
    raster = Raster(shape, _axes(shape, channels), dtype, np.empty(0).__getitem__, "array")
    raster.check()
    stored = StoredArray(file, file.tell(), shape[::-1] if fortran_order else shape, dtype)
    raster.read = (lambda box: stored.read(box[::-1]).T) if fortran_order else stored.read
    return raster


def _axes(shape: tuple[int, ...], channels: int | None) -> str:
    if len(shape) == 2:
        return "YX"
    if len(shape) not in (3, 4):
        raise Unreadable(f"holds an array of shape {times(shape)}, but H×W, H×W×C or N×C×H×W is needed.")
    first, last = shape[-3], shape[-1]
    if len(shape) == 4:
        return "FCYX" if first == channels or (last != channels and first <= last) else "FYXC"
    if (first == channels) != (last == channels):
        return "CYX" if first == channels else "YXC"
    # Nothing fits the model, or both ends do. A few values at one end only are surely the bands.
    few = 4 if channels == 1 else 32
    if max(shape) == 1 or last <= few < first or last < first <= few:
        return "YXC"
    if first < last and channels != 1:
        return "CYX"
    raise Unreadable(
        f"has the shape {times(shape)}, which is ambiguous: it could be H×W×C, C×H×W or N×H×W"
        + (f", and the model takes {channels}" if channels else "")
        + ". Save it with four axes, as N×C×H×W."
    )
