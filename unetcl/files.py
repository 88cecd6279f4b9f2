"""Where unetcl's own files live, and how any file is written whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import IO, Any

TEMPORARY = ".unetcl-"  # how the name of an unfinished file starts
_LONGEST_READ = 1 << 30  # that every system does in one call


@cache
def resource(name: str) -> Path:
    """A shipped file or folder, such as "kernels": inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parent
    return package / name if (package / name).exists() else package.parent / name


def write_all(file: FileIO, data: bytes) -> None:
    """To an unbuffered file, which needs fewer system calls. A disk that fills takes a part, then raises."""
    while data:
        data = data[file.write(data) :]


def read_at(file: IO[bytes], offset: int, size: int, lock: AbstractContextManager[Any]) -> bytes:
    """From any thread. `lock` guards the file's position, but threads that queue for it slow to a crawl."""
    if hasattr(os, "pread") and size <= _LONGEST_READ:
        return os.pread(file.fileno(), size, offset)
    with lock:
        file.seek(offset)
        return file.read(size)


@contextmanager
def replacing(path: Path, label: str = "") -> Iterator[Path]:
    """Yield a hidden temporary name, with the same suffix, that becomes `path` if the block succeeds.

    A path that has such a name already is yielded as it is: whoever chose it moves or removes the file.
    The name starts with TEMPORARY and the label, or else the process's id.
    """
    if path.name.startswith(TEMPORARY):
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{TEMPORARY}{label or os.getpid()}-{os.urandom(4).hex()}{path.suffix}")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        remove(temporary)


def maybe_taken(paths: Sequence[str]) -> list[str]:
    """All but those that are surely free."""
    found = []
    for path in paths:
        try:
            os.lstat(path)
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                continue
        found.append(path)
    return found


def move_all(moves: Sequence[tuple[str, str]]) -> None:
    for source, target in moves:
        os.replace(source, target)


def remove(path: str | Path) -> None:
    """A file, or a result that is a folder."""
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)
