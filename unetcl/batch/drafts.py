"""Results on their way into a results folder: written whole under a hidden name, and signed."""

import itertools
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unetcl.errors import UnetclError
from unetcl.files import TEMPORARY

_BLOCK = 1 << 20


class OutputError(UnetclError):
    """Nothing more can be written."""


class Signature(NamedTuple):
    """Of a file, or of all the files of a result that is a folder."""

    size: int
    modified: int
    checksum: int

    @classmethod
    def of(cls, path: str | Path) -> "Signature":
        checksum = 0
        for name in (files := _files(path)):
            with open(name, "rb", buffering=0) as file:
                while block := file.read(_BLOCK):
                    checksum = zlib.crc32(block, checksum)
        return cls(*_size_and_time(files), checksum)

    def matches(self, path: str | Path) -> bool:
        """Whether this is what was written, or a copy of it."""
        with suppress(OSError):
            size, modified = _size_and_time(_files(path))
            return size == self.size and (
                modified == self.modified or Signature.of(path).checksum == self.checksum
            )
        return False


def _files(path: str | Path) -> list[str | Path]:
    if not os.path.isdir(path):
        return [path]
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def _size_and_time(files: list[str | Path]) -> tuple[int, int]:
    found = [os.stat(file) for file in files]
    return sum(each.st_size for each in found), max((each.st_mtime_ns for each in found), default=0)


class Drafts:
    """One process's folder for them. Processes that share a folder would queue for its lock."""

    def __init__(self, root: str) -> None:
        self.root, self._folder = root, Path(root, os.urandom(4).hex())
        self._numbers = itertools.count()
        self._folder.mkdir()

    def path(self, name: str = "") -> Path:
        """A new name, with the suffixes of this one's last word."""
        suffix = "".join(name.rpartition("_")[2].partition(".")[1:])
        return self._folder / f"{TEMPORARY}{next(self._numbers)}{suffix}"

    def check_room(self, size: int, what: str, advice: str) -> None:
        if size > (free := shutil.disk_usage(self._folder).free):
            raise OutputError(
                f"{what} need about {size / 1e6:,.0f} MB, but the results' disk has {free / 1e6:,.0f} MB "
                f"free. Free some space, or {advice}."
            )
