"""From the files, folders and globs of a command line to images, each with a name for its results."""

import glob
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from unetcl.batch.record import STATE, Record
from unetcl.batch.results import DUMP_LIST, RUN
from unetcl.errors import InputError
from unetcl.images.read import is_image_name

log = logging.getLogger("unetcl")


class Found(NamedTuple):
    path: Path
    relative: PurePosixPath  # to the folder that was named, and so within the results


class Inputs(NamedTuple):
    images: list[Found]
    problems: dict[str, str]  # an argument or a folder, and why it gave nothing
    single: bool  # one file was named


def find_inputs(arguments: Sequence[str], recursive: bool = False) -> Inputs:
    """Hidden files and unetcl's own results are skipped, unless one is the only argument."""
    if len(arguments) == 1 and os.path.isfile(path := Path(arguments[0])):
        return Inputs([Found(path, PurePosixPath(path.name))], {}, True)
    search = _Search(recursive)
    images: dict[str, Found] = {}
    for argument in arguments:
        for image in search.find(argument):
            images.setdefault(os.path.abspath(image.path), image)
    if not images:
        raise InputError(" ".join(search.problems.values()) or "The inputs are all results of unetcl's own.")
    if search.others:
        kinds = ", ".join(sorted(search.others)[:8])
        log.warning("Files whose names are not those of images are left out: %s.", kinds)
    return Inputs(list(images.values()), search.problems, False)


class _Search:
    def __init__(self, recursive: bool) -> None:
        self.recursive = recursive
        self.problems: dict[str, str] = {}
        self.others: set[str] = set()  # suffixes
        self._results_in = cache(self._own_names)
        self._results_above = cache(self._folders_above)

    def find(self, argument: str) -> list[Found]:
        path = Path(os.path.expanduser(argument))
        if os.path.isfile(path):
            return [] if self._is_own(path) else [Found(path, PurePosixPath(path.name))]
        if argument and os.path.isdir(path):
            paths, base = list(self._walk(path, set())), path
            deeper = not (paths or self.recursive) and any(path.glob("[!.]*/"))
            problem = f"{path} holds no images." + " Add --recursive to look in its folders." * deeper
        elif glob.has_magic(argument):
            matches = sorted(glob.glob(str(path), recursive=True))
            paths = [file for match in matches for file in self._match(match)]
            base = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
            problem = f"No image matches {argument}."
        else:
            paths, base = [], path
            found = "is a pipe or a device" if argument and os.path.exists(path) else "does not exist"
            problem = f"{argument or 'An empty name'} {found}. Name an image file, a folder or a quoted glob."
        if not paths:
            self.problems.setdefault(str(path), problem)
        return [Found(file, _within(file, base)) for file in paths]

    def _match(self, match: str) -> Iterator[Path]:
        if os.path.isdir(match):
            if self.recursive:
                yield from self._walk(Path(match), set())
        elif self._wanted(Path(match)):
            yield Path(match)

    def _walk(self, folder: Path, above: set[str]) -> Iterator[Path]:
        if (real := os.path.realpath(folder)) in above:  # a link back up
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.problems[str(folder)] = f"{folder} cannot be read: {error.strerror}."
            return
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not _is(entry.is_dir):
                if self._wanted(path := folder / entry.name, _is(entry.is_file)):
                    yield path
            elif self.recursive:
                yield from self._walk(folder / entry.name, above | {real})

    def _wanted(self, path: Path, known_file: bool = False) -> bool:
        if self._is_own(path):
            return False
        if is_image_name(path) and (
            known_file or os.path.isfile(path) or not os.path.exists(path)
        ):  # no pipes
            return True
        self.others.add(f"*{path.suffix}" if path.suffix else path.name)
        return False

    def _is_own(self, path: Path) -> bool:
        folder, name = os.path.split(path)
        above = self._results_above(folder)
        return any(names is None or _unedited(prefix + name) in names for prefix, names in above)

    def _folders_above(self, folder: str) -> list[tuple[str, set[str] | None]]:
        """The results folders that hold this one: its path within each, and their `_own_names`."""
        absolute, found = Path(os.path.abspath(folder)), []
        for above in absolute, *absolute.parents:
            if (names := self._results_in(above)) != set():
                found.append(("".join(f"{part}/" for part in absolute.relative_to(above).parts), names))
        return found

    @staticmethod
    def _own_names(folder: Path) -> set[str] | None:
        """What unetcl wrote in a results folder; None for a dump folder, which is all its own."""
        if os.path.exists(folder / DUMP_LIST):
            return None
        if os.path.isdir(folder / STATE):
            with suppress(OSError, InputError):
                return {RUN, *Record(folder).written}
        return set()


def _is(test: Callable[[], bool]) -> bool:
    """An entry's kind, which the listing mostly holds already."""
    with suppress(OSError):
        return test()
    return False


def _unedited(name: str) -> str:
    return re.sub(r"\.edited-\d+(?=\.\w+$)", "", name)


def _within(path: Path, base: Path) -> PurePosixPath:
    return PurePosixPath(*(part for part in path.relative_to(base).parts if part != ".."))


def result_names(images: Sequence[Found], owners: Mapping[str, str]) -> list[str]:
    """What each image's results are called: its stem; where that clashes its whole name, and then its path.

    `owners` holds the image that each name served in earlier runs, so that a.bmp never replaces the
    results of a.png.
    """
    paths = [Path(os.path.abspath(image.path)) for image in images]
    fold = str.casefold if sys.platform in ("darwin", "win32") else str

    def taken(index: int, name: str) -> bool:
        owner = Path(owners.get(name, paths[index]))
        return owner.name != paths[index].name and os.path.exists(owner)

    names = [str(image.relative.parent / image.relative.stem) for image in images]
    counts = Counter(map(fold, names))
    for index, (name, image) in enumerate(zip(names, images, strict=True)):
        whole = str(image.relative)
        served = owners.get(whole) == str(paths[index])
        if counts[fold(name)] > 1 or taken(index, name) or served or not image.relative.stem.strip("."):
            names[index] = whole
    counts = Counter(map(fold, names))
    if clashing := [index for index, name in enumerate(names) if counts[fold(name)] > 1]:
        levels = zip(*(paths[index].parent.parts for index in clashing), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        for index in clashing:
            names[index] = "/".join(paths[index].parts[max(shared, 1) :])
    seen: Counter[str] = Counter()
    for index, name in enumerate(names):
        seen[fold(name)] += 1
        if seen[fold(name)] > 1:
            names[index] = f"{name}~{seen[fold(name)]}"
    return names
