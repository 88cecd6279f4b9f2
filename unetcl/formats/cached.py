"""Keeps each model file's extracted form in the cache, so that only the first run converts it."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unetcl import cache
from unetcl.errors import UnetclError
from unetcl.formats import manifest
from unetcl.formats.source import Source
from unetcl.formats.store import read_store, write_store


def cached(key: Any, read: Callable[[], Source]) -> Source:
    """What `read` gives, with its fingerprint. `key` says all that it depends on, but for unetcl itself."""
    folder = cache.folder("models", key, cache.code_of("formats", "graph"))
    with suppress(UnetclError, OSError):
        return read_store(folder)
    source = read()
    if cache.has_room(folder):
        with suppress(UnetclError, OSError):
            try:
                write_store(source, folder)
            except UnetclError:  # too damaged to be recognised
                shutil.rmtree(folder)
                write_store(source, folder)
            return read_store(folder)
    fingerprint = manifest.fingerprint(manifest.encode(source)[0])
    return replace(source, graph=replace(source.graph, fingerprint=fingerprint))
