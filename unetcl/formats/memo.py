"""Facts that take a pass over a large file, such as its hash, remembered until the file changes."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from unetcl.files import cache_dir, replacing

LARGE = 256 << 10  # bytes; a smaller file is simply read each time


def cache_entry(folder: str, *key: Any) -> Path:
    return cache_dir() / "v1" / folder / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def remembered(file: BinaryIO, compute: Callable[[BinaryIO], Any]) -> Any:
    """`compute(file)`, a JSON value, for the open file as it is now."""
    status = os.fstat(file.fileno())
    file.seek(0)
    if status.st_size < LARGE:
        return compute(file)
    identity = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    entry = cache_entry("checked", os.path.abspath(file.name), compute.__name__)
    with suppress(OSError, ValueError, TypeError):
        value, seal = json.loads(entry.read_bytes())
        if seal == _seal(identity, value):
            return value
    _outlast_tick(status)
    value = compute(file)
    with suppress(OSError), replacing(entry) as temporary:
        temporary.write_text(json.dumps([value, _seal(identity, value)]))
    return value


def _seal(identity: list[int], value: Any) -> str:
    """Ties a value to a state of the file. A damaged entry does not match either."""
    return hashlib.sha256(json.dumps([identity, value]).encode()).hexdigest()


def _outlast_tick(status: os.stat_result) -> None:
    """Wait until another write would get another time, on a file system that counts in seconds too."""
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    if 0 <= (age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)


def _sha256(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def sha256(file: BinaryIO | Path) -> str:
    if isinstance(file, Path):
        with file.open("rb") as opened:
            return remembered(opened, _sha256)
    return remembered(file, _sha256)
