"""The record of a results folder: which files unetcl wrote there, from which image and with which settings.

It is JSON Lines: a header with the version, then one entry for each image, appended before the entry's
files are put in place. A line that a kill or a full disk cut short is ignored.
"""

import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from unetcl.batch.drafts import Signature
from unetcl.errors import InputError
from unetcl.files import replacing, write_all
from unetcl.images.detect import companions

FORMAT_VERSION = 1
STATE = ".unetcl"  # the hidden folder, in a results folder, that holds the record


class Entry(NamedTuple):
    name: str  # what the files' names start with
    image: str  # absolute
    stamp: str  # changes with the image
    settings: str  # changes with the model and the options
    files: dict[str, Signature]  # by path in the results folder
    basis: str = ""  # as `settings`, but for the choice of files


def stamp_of(*paths: str | Path, sidecars: bool = True) -> str:
    """Changes with an image's files, and with those that they draw on."""
    stamp = ":".join(map(_status, paths))
    if others := sorted(other for path in paths for other in companions(path, sidecars)):
        stamp += f":{zlib.crc32(' '.join(map(_status, others)).encode())}"
    return stamp


def _status(path: str | Path) -> str:
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Record:
    def __init__(self, folder: Path) -> None:
        self.path = folder / STATE / "record.jsonl"
        self.latest: dict[str, Entry] = {}  # by name
        self.written: dict[str, list[Signature]] = {}  # the last two versions of each file
        self.origins: dict[str, dict[str, Entry]] = defaultdict(dict)  # by name: what last wrote each file
        self._entries: list[Entry] = []
        self._appendable = False
        self._file: FileIO | None = None
        with suppress(FileNotFoundError, NotADirectoryError):
            self._load(self.path.read_bytes())

    def _load(self, text: bytes) -> None:
        header, *lines = text.split(b"\n")
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(header)["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self.path.parent.parent} holds results of a newer unetcl. "
                    "Upgrade unetcl, or choose another folder with -o."
                )
            self._appendable = text.endswith(b"\n")
        for line in lines:
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                fields = json.loads(line)
                files = {name: Signature(*values) for name, values in fields["files"].items()}
                name, image, stamp, settings = (str(fields[key]) for key in Entry._fields[:4])
                self._remember(Entry(name, image, stamp, settings, files, str(fields.get("basis", ""))))

    def _remember(self, entry: Entry) -> None:
        self._entries.append(entry)
        self.latest[entry.name] = entry
        for name, signature in entry.files.items():
            self.written[name] = [*self.written.get(name, [])[-1:], signature]
            self.origins[entry.name][name] = entry

    def prepare(self) -> None:
        """Start the file, mend it, or drop what no longer counts. Only while the folder is locked."""
        if self._appendable and len(self._entries) <= 4 * len(self.latest) + 100:
            return
        newer: Counter[str] = Counter()  # how many later entries hold each file
        kept = []
        for entry in reversed(self._entries):
            if any(newer[name] < 2 for name in entry.files):
                kept.append(entry)
            newer.update(entry.files.keys())
        self._entries = kept[::-1]
        lines = [{"format_version": FORMAT_VERSION}, *(entry._asdict() for entry in self._entries)]
        with replacing(self.path) as temporary:
            temporary.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="ascii")
        self._appendable = True

    def add(self, entries: Sequence[Entry]) -> None:
        """In one write."""
        lines = "".join(json.dumps(entry._asdict()) + "\n" for entry in entries)
        start, self._appendable = "" if self._appendable else "\n", False
        self._file = self._file or FileIO(self.path, "a")
        write_all(self._file, (start + lines).encode())
        self._appendable = True
        for entry in entries:
            self._remember(entry)

    def close(self) -> None:
        if self._file:
            self._file.close()
