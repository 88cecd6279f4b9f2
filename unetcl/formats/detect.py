"""Tells a model file's format by its content, and says what to do with a file that is no usable model."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal

from unetcl.errors import ModelError

Kind = Literal["keras", "onnx", "npz", "torchscript"]

_DESCRIPTIONS = ("bioimageio.yaml", "rdf.yaml", "model.yaml")  # and any name that ends as one of these
_WANTED = (
    "unetcl reads Keras (.h5, .keras) and ONNX files, nnU-Net's folders, bioimage.io packages, and the "
    "folders that extract-weights writes."
)
_FROM_TORCH = (
    "Build the network in PyTorch and load this into it. Then convert it, for an input that it takes: "
    "unetcl.from_torch(module, shape=(3, 512, 512)).save('model')"
)
PYTORCH = (
    "is a PyTorch state dict, which holds weights but no network, or another pickle, which could run code. "
    f"{_FROM_TORCH}"
)
_EXPORTED = (
    "is a program saved by torch.export, which can run code. If you trust it, convert it in Python: "
    "unetcl.from_torch(torch.export.load(FILE).module(), shape=(3, 512, 512)).save('model')"
)
SAVED_MODEL = (
    "is a TensorFlow SavedModel. Save the model from Keras as .keras or .h5, or convert it: "
    "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
)
# The start of a file, and what to say of it.
_REFUSED = {
    rb"version https://(git-lfs|hawser)": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    rb"/annex/objects/": "is a git-annex pointer, not the model. Run `git annex get`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype\s+html|html|head|body|!--|script|meta)": (
        "is a web page, not a model: the download failed, or saved the page about the file. "
        "Download it again from its raw link."
    ),
    rb"(\xef\xbb\xbf)?\s*<\?xml": f"is XML: a server's error message, or an OpenVINO model. {_WANTED}",
    rb"....TFL3": "is a TensorFlow Lite model. Use its Keras original, or convert it with tf2onnx.",
    rb"....ORTM": "is in ONNX Runtime's own format. Use the .onnx file that it came from.",
    rb'....\x00{4}\{\s*"': f"is a safetensors file, which holds weights but no network. {_FROM_TORCH}",
    rb"\x80[\x02-\x05]|c(collections|torch|copy_reg)[\w.]*\n": PYTORCH,
    rb"\x08\x01\x12": SAVED_MODEL,
    rb"(\xef\xbb\xbf)?\s*\{": (
        "is JSON, which holds no weights. If it is a Keras architecture, give the weights file as the "
        "model, and this file with --architecture."
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": "is an archive. Unpack it first.",
    rb"\x89PNG|\xff\xd8\xff|II[*+]\x00|MM\x00[*+]|GIF8": f"is an image, not a model. {_WANTED}",
    rb"\x93NUMPY": "is a single array. If it belongs to an extracted model, give that model's folder.",
    rb"\x0a.{1,4}\x0a.*Placeholder": "is a frozen TensorFlow graph. Convert it with tf2onnx's --graphdef.",
}


def detect(path: Path) -> Kind:
    with path.open("rb") as file:
        start = file.read(512)
        if not start:
            raise ModelError(f"{path} is empty. Download or copy it again.")
        if start.startswith(b"PK"):
            return _detect_zip(path)
        if start.startswith(b"\x89HDF"):
            return "keras"
        if re.match(rb"\x08[\x02-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]", start):  # IR version, then a field
            return "onnx" if start[4:9] != b"\0\0\0\0{" else _refuse(path, start)
        return "keras" if _has_user_block(file) and start[257:262] != b"ustar" else _refuse(path, start)


def _refuse(path: Path, start: bytes) -> Kind:
    for pattern, reason in _REFUSED.items():
        if re.match(pattern, start, re.DOTALL):
            raise ModelError(f"{path} {reason}")
    raise ModelError(f"{path} is in no known model format: it starts with {start[:24]!r}. {_WANTED}")


def _has_user_block(file: BinaryIO) -> bool:
    """HDF5's signature may also stand at 512 bytes, 1024, 2048 and so on."""
    for power in range(9, 24):
        file.seek(1 << power)
        if file.read(8) == b"\x89HDF\r\n\x1a\n":
            return True
    return False


def _detect_zip(path: Path) -> Kind:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise ModelError(f"{path} is a damaged or truncated zip file. Download or copy it again.") from None
    if "config.json" in names or "model.weights.h5" in names:
        return "keras"
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        raise ModelError(f"{path} {_EXPORTED}")
    if any(name.endswith("/constants.pkl") for name in names):
        return "torchscript"
    if any(name.endswith("data.pkl") for name in names):
        raise ModelError(f"{path} {PYTORCH}")
    if names and all(name.endswith(".npy") for name in names):
        return "npz"
    raise ModelError(f"{path} is a zip archive, but no .keras model. Unpack it, and give the model inside.")


def description_among(names: Iterable[str]) -> str | None:
    """The least deep, and of those the one with the format's own name."""
    ranked = [
        (name.count("/"), base != own, rank, name)
        for name in names
        for rank, own in enumerate(_DESCRIPTIONS)
        if not (base := name.rpartition("/")[2]).startswith(".") and f".{base}".endswith(f".{own}")
    ]
    return min(ranked)[-1] if ranked else None


def find_package(path: Path) -> Path | None:
    """The description or the zip of the bioimage.io package that a path means."""
    if path.is_dir():
        name = description_among(file.name for file in path.glob("*.yaml"))
        return path / name if name else None
    if not path.is_file():
        return None
    if path.suffix.lower() in (".yaml", ".yml"):
        return path
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return None
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return path if description_among(archive.namelist()) else None
    except (zipfile.BadZipFile, ValueError, NotImplementedError):  # `detect` says so
        return None
