"""Facts that take a pass over a large file, such as its hash, remembered until the file changes."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from unetcl import cache

LARGE = 256 << 10  # bytes; a smaller file is simply read each time


def remembered(file: BinaryIO, compute: Callable[[BinaryIO], Any]) -> Any:
    """`compute(file)`, a JSON value, for the open file as it is now."""
    status = os.fstat(file.fileno())
    file.seek(0)
    if status.st_size < LARGE:
        return compute(file)
    identity = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    entry = cache.entry("checked", os.path.abspath(file.name), compute.__name__, cache.code_of("formats"))
    if stored := cache.read(entry):
        known, value = json.loads(stored[:])
        if known == identity:
            return value
    _outlast_tick(status)
    value = compute(file)
    cache.write(entry, json.dumps([identity, value]).encode())
    return value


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
