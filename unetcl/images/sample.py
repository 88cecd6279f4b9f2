"""Draws images of the kind that ZF_UNET_224 and the demo model were trained on."""

import hashlib
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from unetcl.errors import InputError
from unetcl.files import replacing
from unetcl.graph.shape import Array
from unetcl.npy import npy_header

_AREA_PER_ELLIPSE = 224 * 224
_LEAST_CONTRAST = 20
_PNG_HEADER = 33  # bytes of the signature and the IHDR chunk
_LABEL = b"tEXtunetcl sample 1\0"  # a PNG chunk's type and keyword; two SHA-256 hashes in hex follow


def draw_sample(seed: int, height: int = 224, width: int = 224) -> tuple[Array, Array]:
    """A noisy BGR uint8 image of light ellipses on a dark ground, and their 0/1 mask.

    There is one ellipse for every 224×224 pixels, and at least one.
    """
    random = np.random.RandomState(seed)  # its streams are the same in every NumPy
    ground = random.randint(0, 101, 3)
    image = np.full((height, width, 3), ground, np.uint8)
    mask = np.zeros((height, width), np.uint8)
    for _ in range(max(1, height * width // _AREA_PER_ELLIPSE)):
        row, column = random.randint(height), random.randint(width)
        radii, angle = random.randint(10, 57, 2), random.uniform(0, np.pi)
        reach = int(radii.max())
        box = (
            slice(max(row - reach, 0), min(row + reach + 1, height)),
            slice(max(column - reach, 0), min(column + reach + 1, width)),
        )
        down, across = np.mgrid[box] - np.array([row, column])[:, None, None]
        along = (across * np.cos(angle) + down * np.sin(angle)) / radii[0]
        athwart = (down * np.cos(angle) - across * np.sin(angle)) / radii[1]
        inside = along**2 + athwart**2 <= 1
        image[box][inside] = random.randint(ground + _LEAST_CONTRAST, 256)
        mask[box][inside] = 1
    count = int(random.uniform(0, 0.1) * height * width)
    noisy = random.randint(height, size=count), random.randint(width, size=count)
    image[noisy] = random.randint(0, 256, (count, 3), np.uint8)
    return image, mask


def write_sample(path: Path, seed: int, height: int, width: int) -> tuple[Path, Path, Path]:
    """Write a sample as PNG and .npy, and its mask. Only earlier samples, unchanged, are replaced."""
    import cv2

    image, mask = draw_sample(seed, height, width)
    array = npy_header(image.shape, image.dtype) + image.tobytes()
    png, truth = (_labelled(cv2.imencode(".png", x)[1].tobytes(), _hash(array)) for x in (image, mask * 255))
    paths = path, path.with_suffix(".npy"), path.with_name(f"{path.stem}_truth.png")

    old = {file: file.read_bytes() for file in paths if os.path.lexists(file)}
    arrays = {_hash(array), *map(_array_of, old.values())}
    for file, data in old.items():
        if not (_array_of(data) or _hash(data) in arrays):
            raise InputError(f"{file} exists, and is no sample that unetcl drew. Choose another name.")
    for file, data in zip(paths, (png, array, truth), strict=True):  # a PNG names the array at every moment
        try:
            with replacing(file) as temporary:
                temporary.write_bytes(data)
        except OSError as error:
            raise InputError(f"{file} cannot be written: {error.strerror}. Choose another place.") from None
    return paths


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _labelled(png: bytes, array_hash: bytes) -> bytes:
    """The PNG with a text chunk that holds its own hash, and that of the .npy file, which has no room."""
    chunk = _LABEL + _hash(png) + array_hash
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:_PNG_HEADER] + framed + png[_PNG_HEADER:]


def _array_of(data: bytes) -> bytes | None:
    """The hash of the array that belongs to a labelled PNG. None for any other file, or an edited one."""
    end = _PNG_HEADER + 4 + len(_LABEL) + 128
    array_hash = data[end - 64 : end]
    return array_hash if data == _labelled(data[:_PNG_HEADER] + data[end + 4 :], array_hash) else None
