"""The disk cache. A damaged entry counts as missing, and a cache that cannot be written is done without."""

import hashlib
import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from unetcl.files import TEMPORARY, cache_dir, replacing

VERSION = 1
WEIGHTS_LIMIT = 8 << 30  # bytes of packed weights, past which the models used longest ago are dropped


def entry(folder: str, *key: Any) -> Path:
    return cache_dir() / f"v{VERSION}" / folder / name_for(*key)


def name_for(*key: Any) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _seal(size: int) -> int:
    """The modification time that marks an entry of this size as whole. Any later write changes it."""
    return 1_000_000_000 + size % 100_000_007 * 2


def read(path: Path) -> mmap.mmap | None:
    """The entry, mapped read-only and so aligned to a page."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if int(status.st_mtime) == _seal(status.st_size):
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def write(path: Path, data: Any) -> None:
    with suppress(OSError):
        with replacing(path, path.name) as temporary:
            with temporary.open("wb") as file:
                size = file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.utime(temporary, (_seal(size), _seal(size)))
        # What a killed process left, or what another need no longer finish.
        for other in path.parent.glob(f"{TEMPORARY}{path.name}-*"):
            other.unlink(missing_ok=True)


def weights_folder(fingerprint: str) -> Path:
    """The folder for one model's packed weights. Asking for a new one makes room for it."""
    folder = entry("weights", fingerprint)
    with suppress(OSError):
        if folder.exists():
            os.utime(folder)
            return folder
        total = 0
        for other in sorted(folder.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in other.iterdir())
            if total > WEIGHTS_LIMIT:
                shutil.rmtree(other)
    return folder
