"""Keeps each model file's extracted form in the cache, so that only the first run converts it."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from unetcl import __version__
from unetcl.errors import UnetclError
from unetcl.formats import manifest, memo
from unetcl.formats.source import Source
from unetcl.formats.store import read_store, write_store

LIMIT = 4 << 30  # bytes, past which the models used longest ago are dropped


def cached(key: Any, read: Callable[[], Source]) -> Source:
    """What `read` gives, with its fingerprint. `key` says all that it depends on, but for unetcl itself."""
    folder = memo.cache_entry("models", key, __version__, _readers())
    with suppress(OSError):
        os.utime(folder)
    with suppress(UnetclError, OSError):
        return read_store(folder)
    source = read()
    with suppress(UnetclError, OSError):
        _make_room(folder)
        try:
            write_store(source, folder)
        except UnetclError:  # too damaged to be recognised
            shutil.rmtree(folder)
            write_store(source, folder)
        return read_store(folder)
    fingerprint = manifest.fingerprint(manifest.encode(source)[0])
    return replace(source, graph=replace(source.graph, fingerprint=fingerprint))


def _readers() -> list[tuple[int, int]]:
    """The state of the readers' code, which changes within a version in a clone."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def _make_room(folder: Path) -> None:
    total = 0
    with suppress(OSError):
        for other in sorted(folder.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in other.rglob("*"))
            if total > LIMIT and other != folder:
                shutil.rmtree(other)
