"""Opens a model in any format, and chooses one when none is named."""

import mmap
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from unetcl.errors import InputError, ModelError
from unetcl.formats import demo, memo, store
from unetcl.formats.cached import cached
from unetcl.formats.detect import SAVED_MODEL, detect, find_package
from unetcl.formats.nnunet import find_folder, read_nnunet
from unetcl.formats.pytorch import Signature, Trust, read_torchscript, untrusted
from unetcl.formats.source import ReadOptions, Source

WEIGHTS_FOLDER = Path("weights")
_NO_OPTIONS = ReadOptions()


def find_model(weights: str | os.PathLike[str] | None = None, options: ReadOptions = _NO_OPTIONS) -> Source:
    """The model named; else UNETCL_WEIGHTS; else the newest extracted under ./weights; else the demo."""
    if weights is not None:
        if weights == "":
            raise ModelError("The model's name is empty. Give a model file or an extracted folder.")
        return open_model(Path(weights), options)
    if chosen := os.environ.get("UNETCL_WEIGHTS"):
        try:
            return open_model(Path(chosen), options)
        except ModelError as error:
            raise ModelError(f"{error} (UNETCL_WEIGHTS names it.)") from None
    demos = []
    for folder, origin in _extracted():
        if origin.get("format") != demo.FORMAT:
            return open_model(folder, options)
        if origin.get("sha256") == demo.sha256():
            demos.append(folder)
    _refuse_options("the demo model", options)
    return open_model(demos[0]) if demos else demo.open_demo()


def _extracted() -> list[tuple[Path, dict[str, Any]]]:
    """The folders under ./weights, the newest first, each with what its manifest says of its source."""
    found = []
    for folder in sorted(WEIGHTS_FOLDER.glob("*/")):
        if (manifest := store.peek(folder)) is not None:
            origin = manifest.get("source")
            found.append((folder, origin if isinstance(origin, dict) else {}))
    return sorted(found, key=lambda item: -store.extracted_at(item[0]))


def open_model(
    path: Path, options: ReadOptions = _NO_OPTIONS, *, cache: bool = True, trust: Trust | None = None
) -> Source:
    """A model file, told by its content, or an extracted folder.

    With `cache` off, a file's converted form is not kept, and its graph has no fingerprint.
    """
    path = Path(os.path.expanduser(path))
    try:
        if path.name == store.MANIFEST and path.is_file():
            path = path.parent
        source = _open(path, options, cache, trust)
    except OSError as error:
        raise ModelError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from None
    return replace(source, path=path.absolute())


def _open(path: Path, options: ReadOptions, cache: bool, trust: Trust | None) -> Source:
    if folder := find_folder(path, options.folds):
        _refuse_options(str(path), replace(options, folds=()))
        key = [file.parent.name for file in folder.checkpoints]
        return _converted(path, lambda: folder.files, lambda: read_nnunet(folder), key, cache)
    if options.folds and path.exists():
        raise InputError(
            f"--folds chooses among an nnU-Net folder's checkpoints, but {path} is no such folder."
        )
    if not (path.is_dir() and store.peek(path)) and (package := find_package(path)):
        return _open_package(package, options, cache, trust)
    if trust and path.is_file() and detect(path) == "torchscript":
        return _converted(path, lambda: [path], lambda: read_torchscript(path, size=trust.size), None, False)
    return _open_folder(path, options, cache) if path.is_dir() else _open_file(path, options, cache)


def _open_package(path: Path, options: ReadOptions, cache: bool, trust: Trust | None) -> Source:
    from unetcl.formats.bioimageio import package_files, read_package

    def read_weights(file: Path, signature: Callable[[], Signature]) -> Source:
        if detect(file) != "torchscript":
            return _open_file(file, options, False)
        if not trust:
            raise untrusted(path, sized=True)
        return read_torchscript(file, signature())

    files = package_files(path)
    return _converted(
        path, lambda: files, lambda: read_package(path, read_weights), repr(options), cache and not trust
    )


def _refuse_options(model: str, options: ReadOptions) -> None:
    if options != _NO_OPTIONS:
        raise InputError(
            f"--architecture, --lambda and --flip-kernels say how to read a model file, but {model} is "
            "converted already. Leave them out, or give the original file."
        )


def _open_folder(folder: Path, options: ReadOptions, cache: bool) -> Source:
    if store.peek(folder) is not None:
        _refuse_options(str(folder), options)
        return store.read_store(folder)
    if (weights := folder / "model.weights.h5").is_file() and (folder / "config.json").is_file():
        # An unpacked .keras file.
        options = replace(options, architecture=options.architecture or str(folder / "config.json"))
        return replace(_open_file(weights, options, cache), name=folder.resolve().name)
    if any(folder.glob("saved_model.pb*")):
        raise ModelError(f"{folder} {SAVED_MODEL}")
    if (folder / store.MANIFEST).exists():
        return store.read_store(folder)  # says what is wrong with it
    inside = [path.parent for path in folder.glob(f"*/{store.MANIFEST}")]
    inside += [path for path in folder.iterdir() if path.suffix in (".h5", ".hdf5", ".keras", ".onnx")]
    advice = (
        f"Did you mean {min(inside)}?" if inside else "Give a model file, or run `unetcl extract-weights`."
    )
    raise ModelError(f"{folder} has no {store.MANIFEST}, so it is no extracted model. {advice}")


def _open_file(path: Path, options: ReadOptions, cache: bool) -> Source:
    if not path.is_file():
        if path.exists():
            raise ModelError(f"{path} is a pipe or a device. Save the model to a file first.")
        near = WEIGHTS_FOLDER / path.name
        advice = f"Did you mean {near}?" if path.name and near.exists() else "Check the path."
        raise ModelError(f"The model {path} does not exist. {advice}")
    kind = detect(path)
    if kind == "torchscript":
        raise untrusted(path)
    if kind == "npz":
        if memo.sha256(path) != demo.sha256():
            raise ModelError(f"{path} holds arrays but no network. Give a Keras or an ONNX file.")
        _refuse_options("the demo model", options)
        return demo.open_demo() if cache else demo.build_demo()

    def files() -> list[Path]:
        others = _external_data(path) if kind == "onnx" else []
        return [path, *others, *[Path(options.architecture or "")] * bool(options.architecture)]

    read = _read_onnx if kind == "onnx" else _read_keras
    key = path.name, sorted(options.lambdas.items()), options.flip_kernels
    return _converted(path, files, lambda: read(path, options), key, cache)


def _converted(
    path: Path, files: Callable[[], list[Path]], read: Callable[[], Source], key: Any, cache: bool
) -> Source:
    """What `read` makes of some files, the first being the model's own. `key` is all else that counts."""

    def checked() -> Source:
        source = read()
        if list(map(memo.sha256, files())) != before:
            raise ModelError(f"{path} changed while it was being read. Try again once it is written.")
        return replace(source, sha256=before[0])

    before = list(map(memo.sha256, files()))
    return cached((key, before), checked) if cache else checked()


def _read_keras(path: Path, options: ReadOptions) -> Source:
    from unetcl.formats.keras import read_keras

    return read_keras(path, options)


def _read_onnx(path: Path, options: ReadOptions) -> Source:
    from unetcl.formats.onnx import read_onnx

    return read_onnx(path, options)


def _external_data(path: Path) -> list[Path]:
    """The files in its own folder in which an ONNX model keeps weights."""
    with path.open("rb") as file:
        names = memo.remembered(file, _locations)
    folder = os.path.abspath(path.parent)
    files = [path.parent / name for name in names if "\0" not in name]
    return [
        file for file in files if os.path.isfile(file) and Path(os.path.abspath(file)).is_relative_to(folder)
    ]


def _locations(file: BinaryIO) -> list[str]:
    """Finds the protobuf entries {key: "location", value: ...} without importing onnx, which is slow."""
    names = set()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for match in re.finditer(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])", data):
            length = sum((byte & 127) << 7 * place for place, byte in enumerate(match[1]))
            names.add(data[match.end() : match.end() + length].decode(errors="replace"))
    return sorted(names)
