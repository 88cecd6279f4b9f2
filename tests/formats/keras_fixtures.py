"""The files in tests/data/keras: real Keras files, stored compressed with blank weights.

`unpack` fills in seeded weights. scripts/fixtures/make_keras_fixtures.py had Keras load the same and run
them.
"""

import io
import lzma
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np

FOLDER = Path(__file__).parents[1] / "data" / "keras"


def seeded_image(shape):
    """One image of this shape, in the model's own layout, with values from 0 to 1."""
    return np.random.RandomState(0).uniform(0, 1, (1, *shape)).astype(np.float32)


def _fill(file):
    def fill(path, item):
        if not isinstance(item, h5py.Dataset) or item.dtype.kind != "f" or not item.shape:
            return
        noise = np.random.RandomState(zlib.crc32(path.encode())).uniform(-1, 1, item.shape)
        if item.ndim in (2, 4, 5):  # a kernel: keep the signal's strength
            fan_in = item.size / (item.shape[-2] if item.shape[-1] == 1 else item.shape[-1])
            item[...] = noise * np.sqrt(4 / max(fan_in, 4))
        else:  # round its initial value, so that a variance stays positive
            item[...] = item[...] + 0.2 * noise

    with h5py.File(file, "r+") as root:
        root.visititems(fill)


def unpack(name, folder):
    """Write the fixture into the folder, and return its path."""
    path = Path(folder) / name
    content = io.BytesIO(lzma.decompress((FOLDER / (name + ".xz")).read_bytes()))
    if name.endswith(".keras"):
        with zipfile.ZipFile(content) as blank, zipfile.ZipFile(str(path), "w") as filled:
            for member in blank.namelist():
                data = io.BytesIO(blank.read(member))
                if member.endswith(".h5"):
                    _fill(data)
                filled.writestr(member, data.getvalue())
        return path
    if name.endswith(".h5"):
        _fill(content)
    path.write_bytes(content.getvalue())
    return path
