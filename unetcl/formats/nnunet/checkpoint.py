"""What `torch.save` writes, zipped or in the format before PyTorch 1.6, read without PyTorch."""

import io
import math
import mmap
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats.nnunet.unpickle import Global, Inert, unpickle
from unetcl.graph.shape import Array

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LARGEST_PICKLE = 32 << 20  # the log of a thousand epochs with a hundred classes takes about 5 MB
_MOST_AXES = 8
_TYPES = {
    f"torch.{name}Storage": np.dtype(code)
    for name, code in {
        **{"Float": "<f4", "Double": "<f8", "Half": "<f2", "BFloat16": "<u2", "Bool": "?"},
        **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1"},
    }.items()
}
_DAMAGE = (ValueError, EOFError, RuntimeError, OverflowError, OSError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype[Any]
    count: int
    read: Callable[["_Storage"], bytes]

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class Tensor:
    """A view of a storage, which is read only if it is wanted: most of a checkpoint is not."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self) -> Array:
        """As float32."""
        storage = self.storage
        steps = [stride * storage.dtype.itemsize for stride in self.strides]
        flat = np.frombuffer(storage.read(storage), storage.dtype, storage.count)
        values = np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, steps)
        if storage.dtype == np.uint16:  # bfloat16 is the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.ascontiguousarray(values, np.float32)


def _counts(values: Any) -> bool:
    short = isinstance(values, tuple) and len(values) <= _MOST_AXES
    return short and all(type(value) is int and 0 <= value < 2**48 for value in values)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Tensor | Inert:
    if not isinstance(storage, _Storage):
        return Inert()
    if not (_counts((offset,)) and _counts(shape) and _counts(strides) and len(shape) == len(strides)):
        raise ValueError("a tensor's shape is malformed")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 in shape or math.prod(shape) > storage.count:  # empty or expanded, as no weight is
        return Inert()
    if last >= storage.count:
        raise ValueError("a tensor reaches past the end of its storage")
    return Tensor(storage, offset, shape, strides)


_CALLS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda *_: {},
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}


def _storage(saved: Any, read: Callable[[_Storage], bytes]) -> _Storage | Inert:
    match saved:
        case ("storage", Global(name), str(key), _, count, *_) if name in _TYPES and _counts((count,)):
            return _Storage(key, _TYPES[name], count, read)
    return Inert()


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Any]:
    """The saved object, as dictionaries, lists, tuples, numbers, strings, Tensors and inert stand-ins.

    Its tensors can be read until the block ends.
    """
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
        try:
            if start.startswith(b"PK"):
                with zipfile.ZipFile(file) as archive:
                    yield _zipped(archive, path.stat().st_size)
            elif start.startswith(b"\x80"):
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    yield _legacy(data)
            else:
                raise ValueError(f"it starts with {start[:16]!r}" if start else "it is empty")
        except _DAMAGE as reason:
            raise ModelError(
                f"{path} is damaged, or is no PyTorch checkpoint: {str(reason)[:200] or 'it ends early'}. "
                "Download or copy it again."
            ) from None


def _zipped(archive: zipfile.ZipFile, file_size: int) -> Any:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def member(name: str, most: int) -> bytes:
        if not (entry := entries.get(name)):
            raise ValueError(f"it has no {name}")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.file_size > most:
            raise ValueError(f"its {name} is not as torch.save writes it")
        with archive.open(entry) as file:
            return file.read(entry.file_size)

    def read(storage: _Storage) -> bytes:
        data = member(f"data/{storage.key}", 4 * file_size)
        if len(data) < storage.nbytes:
            raise ValueError(f"its storage {storage.key} is cut short")
        return data

    if "byteorder" in entries and member("byteorder", 16) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    pickled = io.BytesIO(member("data.pkl", _LARGEST_PICKLE))
    return unpickle(pickled, _CALLS, lambda saved: _storage(saved, read))


def _legacy(data: mmap.mmap) -> Any:
    """Five pickles: a magic number, a version, the system, the object and its storages' keys. Then each
    storage's count and values."""
    storages: dict[str, _Storage] = {}
    starts: dict[str, int] = {}

    def read(storage: _Storage) -> bytes:
        if storage.key not in starts:
            raise ValueError(f"it has no storage {storage.key}")
        return data[starts[storage.key] : starts[storage.key] + storage.nbytes]

    def persistent(saved: Any) -> _Storage | Inert:
        storage = _storage(saved, read)
        return storages.setdefault(storage.key, storage) if isinstance(storage, _Storage) else storage

    pickles = io.BytesIO(data[:_LARGEST_PICKLE])
    if unpickle(pickles, {}) != _LEGACY_MAGIC:
        raise ValueError("it is some other pickle")
    _, _, saved, keys = (unpickle(pickles, _CALLS, persistent) for _ in range(4))
    if not (isinstance(keys, list) and all(isinstance(key, str) and key in storages for key in keys)):
        raise ValueError("its list of storages is malformed")
    end = pickles.tell()
    for key in keys:
        count = int.from_bytes(data[end : end + 8], "little")
        starts[key], end = end + 8, end + 8 + storages[key].nbytes
        if count != storages[key].count or end > len(data):
            raise ValueError(f"its storage {key} is cut short")
    return saved
