"""A results folder: one command at a time, files that appear whole, and other people's files left alone."""

import errno
import itertools
import json
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

from unetcl.batch.record import STATE, Entry, Record, Signature
from unetcl.errors import InputError, UnetclError
from unetcl.files import TEMPORARY, write_all

log = logging.getLogger("unetcl")
RUN = "run.json"
DUMP_LIST = ".unetcl-dumps.json"  # in a dump folder: the files that unetcl wrote there
_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


class OutputError(UnetclError):
    """Nothing more can be written."""


@contextmanager
def open_results(folder: Path) -> Iterator["Results"]:
    """The folder, locked. Failures to write inside the block are put into words."""
    try:
        (folder / STATE).mkdir(parents=True, exist_ok=True)
        with (folder / STATE / "lock").open("ab") as lock:
            if _lock(lock, folder):
                for leftover in (folder / STATE).glob("*unetcl-*"):  # of a command that was killed
                    _remove(leftover)
            results = Results(folder)
            try:
                yield results
            finally:
                results.close()
    except OSError as error:
        # NumPy reports a short write without its number.
        if error.errno in _FULL or (error.errno is None and "requested and" in str(error)):
            raise OutputError(
                f"There is no room left in {folder} ({error.strerror or 'a write was cut short'}). Free some "
                "space and run the same command again: finished results are kept."
            ) from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise OutputError(
                f"Cannot write to {folder}: {error.strerror}. Choose another folder with -o."
            ) from None
        raise


def _lock(file: BinaryIO, folder: Path) -> bool:
    """Wait for the lock, which ends with its process. False where the file system has no locks."""
    for attempt in itertools.count():
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except (BlockingIOError, PermissionError):
            if not attempt:
                log.warning("Waiting for another unetcl command that writes to %s.", folder)
            time.sleep(0.2)
        except OSError:
            return False
    return True


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Results:
    """Files are written under a temporary name from `staged`, then put in place by a `publish` method."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, Record(folder)
        self._check_run_file()
        self.record.prepare()
        self._staging = folder / STATE / f"unetcl-{os.getpid()}-{os.urandom(4).hex()}"
        self._staging.mkdir()
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._subfolders = {""}  # that are known to exist
        self.closed = False

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.record.close()
        _remove(self._staging)

    @contextmanager
    def staged(self, suffix: str = "") -> Iterator[Path]:
        """A name for something that the block moves away. If the block fails, it is removed."""
        path = self._staging / f"{TEMPORARY}{next(self._numbers)}{suffix}"
        try:
            yield path
        except BaseException:
            _remove(self._staging if self.closed else path)  # a thread may outlast the command
            raise

    def is_done(self, name: str, image: Path, stamp: str, settings: str) -> bool:
        entry = self.record.latest.get(name)
        return (
            entry is not None
            and entry[1:4] == (os.path.abspath(image), stamp, settings)
            and all(signature.matches(self.folder / file) for file, signature in entry.files.items())
        )

    def check_room(self, size: int, what: str, advice: str) -> None:
        if size > (free := shutil.disk_usage(self.folder).free):
            raise OutputError(
                f"{what} need about {size / 1e6:,.0f} MB, but {self.folder} has {free / 1e6:,.0f} MB free. "
                f"Free some space, or {advice}."
            )

    def check_file(self, name: str) -> bool:
        """Refuse a name that something of the user's holds, or that cannot be used. True if ours holds it."""
        try:
            os.lstat(os.path.join(self.folder, name))
        except FileNotFoundError:
            return False
        except OSError as error:
            raise InputError(f"{self.folder / name} cannot be written: {error.strerror}.") from None
        if name not in self.record.written or not (self.folder / name).is_file():
            raise _in_the_way(self.folder / name)
        return True

    def publish(self, entry: Entry, staged: Mapping[str, Path | bytes]) -> None:
        """Record the files, by their names in the folder, and move them there. Bytes are staged here."""
        files = {
            name: self._stage(file) if isinstance(file, bytes) else (file, Signature.of(file))
            for name, file in staged.items()
        }
        with self._lock:
            if self.closed:
                raise OutputError("The command has ended.")
            for name in staged:
                if self.check_file(name):
                    self._keep_if_edited(name)
                if (subfolder := os.path.dirname(name)) not in self._subfolders:
                    (self.folder / subfolder).mkdir(parents=True, exist_ok=True)
                    self._subfolders.add(subfolder)
            self.record.add(entry._replace(files={name: file[1] for name, file in files.items()}))
            for name, (path, _) in files.items():
                os.replace(path, os.path.join(self.folder, name))

    def _stage(self, data: bytes) -> tuple[str, Signature]:
        """What is not moved away goes with the staging folder."""
        with FileIO(path := f"{self._staging}/{next(self._numbers)}", "x") as file:
            write_all(file, data)
            return path, Signature.holding(data, os.fstat(file.fileno()))

    def _keep_if_edited(self, name: str) -> None:
        path = self.folder / name
        if not path.stat().st_size:
            return
        if not any(signature.matches(path) for signature in self.record.written[name]):
            names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
            kept = path.rename(next(other for other in names if not os.path.lexists(other)))
            log.warning("%s has changed since unetcl wrote it, and is kept as %s.", path, kept.name)

    def check_dumps(self, name: str) -> None:
        path = self.folder / name
        if not os.path.lexists(path) or (path / DUMP_LIST).is_file():
            return
        if path.is_symlink() or not path.is_dir() or any(path.iterdir()):
            raise _in_the_way(path)

    def publish_dumps(self, name: str, staged: Path) -> None:
        """Replace a dump folder whole. Files that the user has put in the old one go into the new one."""
        self.check_dumps(name)
        folder = self.folder / name
        files = _files(staged)
        (staged / DUMP_LIST).write_text(json.dumps({"format_version": 1, "files": files}), encoding="ascii")
        ours = {DUMP_LIST, *files}
        with suppress(OSError, ValueError, KeyError, TypeError):
            ours.update(json.loads((folder / DUMP_LIST).read_bytes())["files"])
        for file in set(_files(folder)) - ours:
            (staged / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / file, staged / file, follow_symlinks=False)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with self.staged() as old:
            with suppress(FileNotFoundError):
                folder.rename(old)
            staged.rename(folder)
            _remove(old)

    def _check_run_file(self) -> None:
        path = self.folder / RUN
        try:
            ours = not os.path.lexists(path) or "unetcl" in json.loads(path.read_bytes())
        except ValueError:  # damaged: ours, if anything here is
            ours = bool(self.record.latest)
        except (TypeError, IsADirectoryError, FileNotFoundError):
            ours = False
        if not ours:
            raise _in_the_way(path)

    def publish_run(self, run: dict[str, Any]) -> None:
        with self.staged() as path:
            path.write_text(json.dumps(run, indent=2) + "\n", encoding="ascii")
            os.replace(path, self.folder / RUN)


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and unetcl did not write it. Move it, or choose another folder with -o."
    )
