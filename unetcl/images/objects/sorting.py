"""Rows that arrive tile by tile and are wanted object by object, with a file in between."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unetcl.files import TEMPORARY
from unetcl.graph.shape import Array
from unetcl.images.objects.parts import changes


class ByObject:
    """Takes structured arrays with the field "number". Each batch has all rows of up to `batch` objects."""

    def __init__(self, folder: Path, batch: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20, dir=str(folder), prefix=TEMPORARY)  # noqa: SIM115
        self._batch = batch
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def add(self, rows: Array) -> None:
        self._dtype = rows.dtype
        rows = rows[np.argsort(rows["number"] // self._batch, kind="stable")]
        batches = rows["number"] // self._batch
        starts = changes(batches)
        for batch, part in zip(batches[starts].tolist(), np.split(rows, starts[1:]), strict=False):
            self._spans[batch].append((self._file.tell(), self._file.write(part.tobytes())))

    def batches(self) -> Iterator[Array]:
        for _, spans in sorted(self._spans.items()):
            data = bytearray()
            for offset, length in spans:
                self._file.seek(offset)
                data += self._file.read(length)
            yield np.frombuffer(data, self._dtype)

    def close(self) -> None:
        self._file.close()
