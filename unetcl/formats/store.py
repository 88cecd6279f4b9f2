"""An extracted model: a folder with manifest.json and one .npy file for each array.

A model is replaced in place, so that the folder and any other files in it are never moved:

1. Under a lock, the new files are written to .unetcl-model/writing/.
2. That is renamed to .unetcl-model/new/. From this moment readers see the new model, for they look
   there first.
3. The old files are deleted and the new ones moved up, the manifest last. If this is cut short, the
   next writer completes it.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from unetcl import __version__
from unetcl.errors import InputError, ModelError
from unetcl.formats import manifest as manifests
from unetcl.formats import memo, typed_json
from unetcl.formats.source import Source
from unetcl.graph.shape import Array
from unetcl.npy import npy_header

MANIFEST = "manifest.json"
_WORK = ".unetcl-model"
_REMEDY = "Run `unetcl extract-weights` on the model file again."


def _open(folder: Path, name: str) -> BinaryIO:
    try:
        return open(os.path.join(folder, _WORK, "new", name), "rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError):
        return open(os.path.join(folder, name), "rb", buffering=0)


def _manifest_bytes(folder: Path) -> bytes:
    try:
        with _open(folder, MANIFEST) as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _table(text: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(table := typed_json.parse(text), dict):
            return table
    return {}


def peek(folder: Path) -> dict[str, Any] | None:
    """The unchecked manifest: empty if it is damaged or lost, None if unetcl wrote no model here."""
    text = _manifest_bytes(folder)
    if table := _table(text):
        ours = table.get("format") == manifests.FORMAT or table.keys() >= {"unetcl", "graph", "arrays"}
        return table if ours else None
    marked = (folder / _WORK).is_dir() and any(folder.glob("*.npy"))
    return {} if marked or f'"{manifests.FORMAT}"'.encode() in text else None


def extracted_at(folder: Path) -> float:
    with suppress(OSError), _open(folder, MANIFEST) as file:
        return os.fstat(file.fileno()).st_mtime
    return folder.stat().st_mtime


def _refuse_newer(folder: Path, manifest: dict[str, Any]) -> None:
    version = manifest.get("format_version")
    if isinstance(version, int | float) and version > manifests.VERSION:
        raise ModelError(
            f"{folder} has format version {version}, but unetcl {__version__} knows only up to version "
            f"{manifests.VERSION}. Upgrade unetcl, or extract the model file to another folder."
        )


def read_store(folder: Path) -> Source:
    """The model, checked against its hashes. Large arrays are mapped, and hashed only once."""
    while True:
        text, written = _manifest_bytes(folder), extracted_at(folder)
        try:
            return _read(folder, text)
        except ModelError:
            if extracted_at(folder) == written and _manifest_bytes(folder) == text:
                raise  # otherwise it was replaced meanwhile


def _read(folder: Path, text: bytes) -> Source:
    if not text:
        raise ModelError(f"{folder / MANIFEST} is missing or empty. {_REMEDY}")
    try:
        manifest = typed_json.parse(text)
        if not isinstance(manifest, dict) or manifest.get("format") != manifests.FORMAT:
            raise ValueError(f"'format' must be {manifests.FORMAT!r}")
        _refuse_newer(folder, manifest)
        source = manifests.decode(manifest, lambda entry: _load(folder, entry))
    except ValueError as reason:
        advice = f"{_REMEDY} Or, if you edited it, correct that."
        raise ModelError(f"{folder / MANIFEST} is damaged: {reason}. {advice}") from None
    return replace(source, path=folder.absolute())


def _load(folder: Path, entry: manifests.Entry) -> Array:
    size = 4 * math.prod(entry.shape)
    try:
        with _open(folder, entry.file) as file:
            data: Any
            if os.fstat(file.fileno()).st_size < memo.LARGE:  # each mapping holds a file descriptor
                digest = hashlib.sha256(data := file.read()).hexdigest()
            else:
                digest, data = memo.sha256(file), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise ModelError(f"{folder / entry.file} is missing. {_REMEDY}") from None
    except OSError as error:
        raise ModelError(f"{folder / entry.file} cannot be read: {error.strerror}.") from None
    if digest != entry.sha256:
        if data[:23] == b"version https://git-lfs":
            raise ModelError(
                f"{folder / entry.file} is a Git LFS pointer, not the array. Run `git lfs pull`."
            )
        raise ModelError(f"{folder / entry.file} is damaged: its hash is not the manifest's. {_REMEDY}")
    # The header is matched as text, because NumPy's parser would take a third of a warm start's reading.
    start = 10 + int.from_bytes(data[8:10], "little")
    header = f"'descr': '<f4', 'fortran_order': False, 'shape': {entry.shape}".encode()
    if header not in data[:start] or len(data) != start + size:
        raise ValueError(f"{entry.file} does not hold float32 values of the shape {entry.shape}")
    return np.frombuffer(data, "<f4", offset=start).reshape(entry.shape)


def check_destination(folder: Path) -> None:
    """Refuse a place that holds something other than a model of ours."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for the model.")
    # Listed first, so that a model which arrives meanwhile is recognised.
    others = [name for name in os.listdir(folder) if not name.startswith(".")] if folder.exists() else []
    if (manifest := peek(folder)) is not None:
        _refuse_newer(folder, manifest)
    elif others:
        raise InputError(
            f"{folder} holds {min(others)!r}, and is no model that unetcl extracted, so it is left alone. "
            f"Give the model a folder of its own, such as {folder / 'model'}."
        )


def write_store(source: Source, folder: Path) -> int:
    """Make the folder hold this model in place of any other. Returns the bytes written."""
    from filelock import FileLock

    check_destination(folder)
    manifest, arrays = manifests.encode(source)
    work = folder / _WORK
    work.mkdir(parents=True, exist_ok=True)
    with FileLock(work / "lock"):
        _move_into_place(folder)
        ours = _array_names(folder)
        if ours and (clash := [name for name in arrays if _is_foreign(folder / name, ours)]):
            raise InputError(f"{folder / clash[0]} is in the way, and unetcl did not write it. Move it away.")
        staging = work / "writing"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            size = sum(
                _write(staging / name, npy_header(a.shape, a.dtype), a.data) for name, a in arrays.items()
            )
            size += _write(staging / MANIFEST, json.dumps(manifest, indent=2).encode(), b"\n")
            staging.rename(work / "new")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_into_place(folder)
    return size


def _write(path: Path, *parts: Any) -> int:
    with path.open("wb") as file:
        size = sum(file.write(part) for part in parts)
        if size >= memo.LARGE:  # its hash will be remembered, so it must outlast a power cut
            file.flush()
            os.fsync(file.fileno())
    return size


def _array_names(folder: Path) -> list[str]:
    """The files that the manifest in the folder itself claims."""
    with suppress(FileNotFoundError):
        if isinstance(table := _table((folder / MANIFEST).read_bytes()).get("arrays"), dict):
            return list(filter(manifests.ARRAY_NAME.fullmatch, table))
    return []


def _is_foreign(path: Path, ours: list[str]) -> bool:
    if path.name in ours or not os.path.lexists(path):
        return False
    # Where case is ignored, the name may be one of ours in other letters.
    return path.name in os.listdir(path.parent) or path.name.lower() not in map(str.lower, ours)


def _move_into_place(folder: Path) -> None:
    new = folder / _WORK / "new"
    if (new / MANIFEST).exists():
        for name in *_array_names(folder), MANIFEST:
            (folder / name).unlink(missing_ok=True)
        for path in sorted(new.iterdir(), key=lambda path: path.name == MANIFEST):
            os.replace(path, folder / path.name)
    shutil.rmtree(new, ignore_errors=True)
