"""The disk cache, for whatever can be made again. An entry is a file or a folder, named by a hash of its key.

A damaged entry counts as missing, and a cache that cannot be written is done without.
"""

import hashlib
import mmap
import os
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from unetcl.files import TEMPORARY, replacing, resource

LIMIT = 8 << 30  # bytes, past which the entries used longest ago are dropped
_LEFT_FREE = 256 << 20  # bytes of the disk, for the user's results and the driver's own cache
_NEVER_DROPPED = "tuning"  # only `unetcl tune` makes these again


def root() -> Path:
    """It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("UNETCL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), "v1")
    import platformdirs

    return platformdirs.user_cache_path("unetcl", appauthor=False) / "v1"


def name_for(*key: Any) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


@cache
def code_of(*folders: str) -> str:
    """For a key: hashes of the source in these folders of the package, each of which is read once.

    It goes by content, since installing or copying a file changes its time.
    """
    if len(folders) > 1:
        return " ".join(map(code_of, folders))
    digest = hashlib.sha256()
    for parent, inner, names in os.walk(resource(*folders)):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".cl"))):
            with open(os.path.join(parent, name), "rb", buffering=0) as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest()


def entry(kind: str, *key: Any) -> Path:
    return root() / kind / name_for(*key)


def holds_any(kind: str) -> bool:
    return os.path.isdir(root() / kind)


def folder(kind: str, *key: Any) -> Path:
    """An entry of several files, which the caller makes if it is missing. A new one gets room."""
    path = entry(kind, *key)
    if os.path.isdir(path):
        with suppress(OSError):
            os.utime(path)
    else:
        _drop_oldest()
    return path


def _seal(size: int) -> int:
    """The modification time that marks a file of this size as whole. Any later write changes it."""
    return 1_000_000_000 + size % 100_000_007 * 2


def read(path: Path) -> mmap.mmap | None:
    """The file, mapped read-only and so aligned to a page."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if int(status.st_mtime) == _seal(status.st_size):
            with suppress(OSError):
                os.utime(path, (time.time(), status.st_mtime))
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def has_room(path: Path, nbytes: int = 0) -> bool:
    """Whether this folder can be made, and so many bytes written there."""
    with suppress(OSError):
        existing = next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())
        writable = existing.is_dir() and os.access(existing, os.W_OK)
        return writable and shutil.disk_usage(existing).free >= nbytes + _LEFT_FREE
    return False


def write(path: Path, *parts: Any) -> None:
    if not has_room(path.parent, sum(memoryview(part).nbytes for part in parts)):
        return
    with suppress(OSError):
        with replacing(path, path.name) as temporary:
            with temporary.open("wb") as file:
                size = sum(map(file.write, parts))
                file.flush()
                os.fsync(file.fileno())
            os.utime(temporary, (time.time(), _seal(size)))
        # What a killed process left, or what another need no longer finish.
        for other in path.parent.glob(f"{TEMPORARY}{path.name}-*"):
            other.unlink(missing_ok=True)


def _drop_oldest() -> None:
    entries = []
    with suppress(OSError):
        for path in root().glob("*/*"):
            with suppress(OSError):  # another process has dropped it
                if path.parent.name != _NEVER_DROPPED:
                    entries.append((*_last_use_and_size(path), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > LIMIT:
            with suppress(OSError):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _last_use_and_size(path: Path) -> tuple[float, int]:
    status = path.stat()
    if path.is_dir():  # listing a folder changes its access time
        return status.st_mtime, sum(file.stat().st_size for file in path.rglob("*"))
    return status.st_atime, status.st_size
