"""Keeps each model file's converted form in the cache, so that only the first run converts it.

An entry is one file, which is quicker to open than an extracted folder: the manifest on a line, then the
arrays in the manifest's order.
"""

import json
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from unetcl import cache
from unetcl.formats import manifest as manifests
from unetcl.formats.source import Source
from unetcl.graph.shape import Array

_ALIGNMENT = 64  # of the first array, in bytes


def cached(key: Any, read: Callable[[], Source]) -> Source:
    """What `read` gives, with its fingerprint. `key` says all that it depends on, but for unetcl itself."""
    path = cache.folder("models", key, cache.code_of("formats", "graph")) / "model"
    if stored := cache.read(path):
        return _mapped(stored)
    manifest, arrays = manifests.encode(read())
    text = json.dumps(manifest).encode()
    line = text + b" " * (~len(text) % _ALIGNMENT) + b"\n"
    cache.write(path, line, *(array.data for array in arrays.values()))
    if stored := cache.read(path):
        return _mapped(stored)
    return manifests.decode(json.loads(text), lambda entry: arrays[entry.file])


def _mapped(stored: mmap.mmap) -> Source:
    manifest, offset = json.loads(stored.readline()), stored.tell()
    arrays: dict[str, Array] = {}
    for file, entry in manifest["arrays"].items():
        arrays[file] = np.frombuffer(stored, "<f4", math.prod(entry["shape"]), offset).reshape(entry["shape"])
        offset += arrays[file].nbytes
    return manifests.decode(manifest, lambda entry: arrays[entry.file])
