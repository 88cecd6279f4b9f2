"""Reads the model files of Keras 1, 2 and 3 with h5py alone. No code that a file holds is ever run."""

from pathlib import Path

from unetcl.errors import ModelError
from unetcl.formats import zf_unet
from unetcl.formats.keras.bare import read_bare
from unetcl.formats.keras.files import open_keras
from unetcl.formats.keras.stored import stored_layers
from unetcl.formats.source import Preprocessing, ReadOptions, Source


def read_keras(path: Path, options: ReadOptions) -> Source:
    with open_keras(path) as file:
        graph = read_bare(file, stored_layers(file), bool(options.flip_kernels))
    if graph is None:
        raise ModelError(f"{path.name} is not of the ZF_UNET family.")
    kind = f"Keras {file.version} weights"
    return Source(path.stem, graph, kind, preprocessing=Preprocessing("zf", "bgr"), trained_size=zf_unet.SIZE)
