"""Writes .npy files through Python's own files, which raise on any failed write.

`numpy.save` and `tofile` raise nothing if the disk fills within a file's last few kilobytes.
"""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from unetcl.graph.shape import Array


def npy_header(shape: Sequence[int], dtype: DTypeLike) -> bytes:
    """What comes before the values, which follow in C order."""
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


def write_npy(path: Path, values: Array) -> None:
    with path.open("wb") as file:
        file.write(npy_header(values.shape, values.dtype))
        file.write(np.ascontiguousarray(values).data)
