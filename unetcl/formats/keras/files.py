"""Opens HDF5 files and .keras archives without trusting them."""

import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from unetcl.errors import ModelError
from unetcl.graph.shape import Array

# Trained weights hardly compress, so what a file declares beyond this is not there.
_FREE_BYTES, _MAX_COMPRESSION = 64 << 20, 20
_BFLOAT16 = np.dtype("V2")  # HDF5 has no such type, so Keras stores two opaque bytes
# What h5py, zipfile and json raise on damaged bytes.
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, EOFError, MemoryError)


@dataclass
class KerasFile:
    name: str
    root: h5py.Group
    bytes_left: int  # that its arrays may still take
    config: Any = None  # the architecture, as parsed JSON
    version: str = ""
    backend: str = ""
    is_archive: bool = False

    def array(self, dataset: Any, layer: str) -> Array:
        """One of a layer's weights, as finite float32."""
        with reading(self.name):
            if (
                not isinstance(dataset, h5py.Dataset)
                or dataset.shape is None
                or (dataset.dtype.kind not in "fiu" and dataset.dtype != _BFLOAT16)
            ):
                raise ModelError(
                    f"Layer {layer!r} of {self.name} holds something other than numbers. {_AGAIN}"
                )
            if dataset.is_virtual or dataset.external:
                raise _reads_other_files(self.name, f"keeps the weights of layer {layer!r} in another file")
            self.bytes_left -= max(dataset.size, math.prod(dataset.chunks or ())) * dataset.dtype.itemsize
            if self.bytes_left < 0 or not dataset.id.get_storage_size():
                raise ModelError(
                    f"Layer {layer!r} of {self.name} declares weights of shape "
                    f"{'×'.join(map(str, dataset.shape))}, which the file does not hold. {_AGAIN}"
                )
            with np.errstate(all="ignore"):
                array = np.asarray(dataset[()])
                if dataset.dtype == _BFLOAT16 or (
                    array.itemsize == 2 and strings(dataset, "dtype") == ["bfloat16"]
                ):
                    array = (array.view("<u2").astype("<u4") << 16).view("<f4")  # the upper half of a float32
                array = np.asarray(array, np.float32)
        if not np.isfinite(array).all():
            raise ModelError(
                f"Layer {layer!r} of {self.name} has NaN or infinite weights: its training diverged, or the "
                "file is damaged. Use an earlier checkpoint."
            )
        return array


_AGAIN = "Download or save it again."


def _reads_other_files(name: str, how: str) -> ModelError:
    return ModelError(f"{name} {how}, and unetcl reads no other files. Save the model whole from Keras.")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what damaged bytes raise into one clear error."""
    try:
        yield
    except (*_DAMAGE, struct.error, zipfile.BadZipFile, zlib.error) as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ModelError(f"{name} is truncated or damaged ({cause}). {_AGAIN}") from None


def strings(holder: Any, key: str) -> list[str]:
    """An attribute's strings; none if it is missing."""
    if key not in holder.attrs or (attribute := holder.attrs.get_id(key)).shape in (None, (0,)):
        return []
    if not isinstance(attribute.get_type(), h5py.h5t.TypeStringID):  # HDF5 crashes on some damaged types
        raise ValueError(f"its attribute {key} is not text")
    # They are bytes or str, by the version of h5py that wrote them.
    values = holder.attrs[key]
    values = values.ravel() if isinstance(values, np.ndarray) else [values]
    return [value.decode() if isinstance(value, bytes) else value for value in values]


class _HeapChecker:
    """A stream that checks each heap of strings as HDF5 fetches it: on a damaged one HDF5 loops for ever."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.read, self.seek, self.tell = stream.read, stream.seek, stream.tell

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count: int = self.stream.readinto(buffer)  # type: ignore[attr-defined]
        if memoryview(buffer)[:5] == b"GCOL\x01":
            at, end = start + 16, start + self._entry(start)[1]
            while at + 16 <= end:
                number, size = self._entry(at)
                step = 16 + -(-size // 8) * 8 if number else size  # entry 0 is the free space
                if not 0 < step <= end - at:
                    raise ValueError("a heap of strings is broken")
                at += step
            self.seek(start + count)
        return count

    def _entry(self, position: int) -> tuple[int, int]:
        self.seek(position)
        return struct.unpack("<H6xQ", self.read(16))


@contextmanager
def open_keras(path: Path) -> Iterator[KerasFile]:
    try:
        stream: BinaryIO = path.open("rb")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    with stream:
        budget = _FREE_BYTES + _MAX_COMPRESSION * path.stat().st_size
        is_archive = stream.read(2) == b"PK"
        with reading(path.name):
            if is_archive:
                config, metadata, stream = _unpack(path.name, stream, budget)
            root = h5py.File(_HeapChecker(stream), "r")
        with root:
            with reading(path.name):
                _refuse_external_links(path.name, root)
                if not is_archive:
                    config, metadata = _header(root)
                version, backend = (str(metadata.get(key, "")) for key in ("keras_version", "backend"))
            yield KerasFile(path.name, root, budget, config, version, backend, is_archive)


def _header(root: h5py.File) -> tuple[Any, dict[str, Any]]:
    config = json.loads("".join(strings(root, "model_config")) or "null")
    return config, {key: "".join(strings(root, key)) for key in ("keras_version", "backend")}


def _refuse_external_links(name: str, root: h5py.File) -> None:
    def external(link: bytes, info: Any) -> bytes | None:
        return None if info.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else link

    if link := root.id.links.visit(external, info=True):
        raise _reads_other_files(name, f"links to another file at {link.decode(errors='replace')!r}")


def _unpack(name: str, stream: BinaryIO, budget: int) -> tuple[Any, dict[str, Any], BinaryIO]:
    with zipfile.ZipFile(stream) as archive:

        def member(wanted: str) -> bytes:
            if wanted not in archive.namelist():
                raise ModelError(
                    f"{name} is a zip archive without {wanted}, so it is no .keras model. "
                    "If it holds a model file, unzip it first."
                )
            info = archive.getinfo(wanted)
            if info.file_size > budget or info.compress_type not in (
                zipfile.ZIP_STORED,
                zipfile.ZIP_DEFLATED,
            ):
                raise ModelError(
                    f"{wanted} in {name} would unpack to {info.file_size:,} bytes from "
                    f"{info.compress_size:,}, which is not how Keras packs a model. {_AGAIN}"
                )
            with archive.open(info) as file:
                return file.read(info.file_size)  # the limit holds even where the declared size is a lie

        config = json.loads(member("config.json"))
        metadata = json.loads(member("metadata.json")) if "metadata.json" in archive.namelist() else {}
        return config, dict(metadata), io.BytesIO(member("model.weights.h5"))


def read_architecture(path: str) -> Any:
    """The JSON that `model.to_json()` wrote, however an editor or a shell has encoded it since."""
    try:
        config = json.loads(Path(path).read_bytes())
        return json.loads(config) if isinstance(config, str) else config  # json.dump(model.to_json(), file)
    except OSError as error:
        raise ModelError(f"Cannot read the architecture {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON ({error}). Write it with Keras's model.to_json().") from None
