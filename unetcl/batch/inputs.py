"""From the files, folders and globs of a command line to images.

Paths are strings here: for 20,000 files, pathlib would take longer than a GPU takes to segment them.
"""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from unetcl.batch.cases import case_of, renamed
from unetcl.batch.record import STATE, Record
from unetcl.batch.results import DUMP_LIST, RUN
from unetcl.errors import InputError
from unetcl.images.detect import advice_for_folder, any_sidecar, is_image_name, is_store
from unetcl.segment.network import Network

log = logging.getLogger("unetcl")


class Found(NamedTuple):
    path: str
    absolute: str
    relative: str  # to the folder that was named, and so within the results; with forward slashes
    sidecars: bool = True  # False where its folder's listing shows none


class Inputs(NamedTuple):
    images: list[Found]
    problems: dict[str, str]  # an argument or a folder, and why it gave nothing
    single: bool  # one file was named


def find_inputs(paths: Sequence[str], recursive: bool = False) -> Inputs:
    """Hidden files and unetcl's own results are skipped, unless one is the only argument."""
    search = _Search(recursive)
    paths = [
        os.path.abspath(path) if path.endswith((".", "/", os.sep)) and is_store(path) else path
        for path in paths
    ]
    if len(paths) == 1 and _is_image(paths[0]):
        return Inputs([search.found(paths[0], os.path.basename(paths[0]))], {}, True)
    images: dict[str, Found] = {}
    for path in paths:
        for image in search.find(path):
            images.setdefault(image.absolute, image)
    if not images:
        raise InputError(" ".join(search.problems.values()) or "The inputs are all results of unetcl's own.")
    if search.others:
        kinds = ", ".join(sorted(search.others)[:8])
        log.warning("Files whose names are not those of images are left out: %s.", kinds)
    return Inputs(list(images.values()), search.problems, False)


def as_cases(inputs: Inputs, network: Network, arguments: Sequence[str]) -> Inputs:
    """Each of nnU-Net's cases once, by its first file and under its own name."""
    if not network.recipe.channel_files:
        return inputs
    cases: dict[str, Found] = {}
    for image in inputs.images:
        if first := case_of(image.path, network):
            image = Found(first, renamed(image.absolute, "_0000"), renamed(image.relative, ""))
        cases.setdefault(image.absolute, image)
    named = all(os.path.isfile(os.path.expanduser(argument)) for argument in arguments)
    return Inputs(list(cases.values()), inputs.problems, inputs.single or (named and len(cases) == 1))


def check_outside_stores(folder: Path, inputs: Inputs) -> None:
    real = Path(os.path.realpath(folder))
    for store in filter(is_store, (real, *real.parents)):
        if any(Path(os.path.realpath(image.path)).is_relative_to(store) for image in inputs.images):
            raise InputError(f"{folder} is within {store}, which is never changed. Choose another with -o.")


class _Search:
    def __init__(self, recursive: bool) -> None:
        self.recursive = recursive
        self.problems: dict[str, str] = {}
        self.others: set[str] = set()  # suffixes
        self._results_in = cache(self._own_names)
        self._results_above = cache(self._folders_above)
        self._absolute = cache(lambda folder: os.path.join(os.path.abspath(folder), ""))

    def found(self, path: str, relative: str) -> Found:
        folder, name = os.path.split(path)
        return Found(path, self._absolute(folder) + name, relative)

    def find(self, argument: str) -> list[Found]:
        path = Path(argument)
        if _is_image(argument):
            return [] if self._is_own(*os.path.split(argument)) else [self.found(argument, path.name)]
        if os.path.isdir(argument):
            found = list(self._images_in(argument, ""))
            deeper = not (found or self.recursive) and any(path.glob("[!.]*/"))
            problem = f"{path} holds no images." + " Add --recursive to look in its folders." * deeper
            if not found and (advice := advice_for_folder(argument)):
                problem = f"{path} {advice}"
        elif glob.has_magic(argument):
            fixed = list(takewhile(lambda part: not glob.has_magic(part), path.parts))
            matches = sorted(self._matches(str(Path(*fixed)) if fixed else "", path.parts[len(fixed) :]))
            found = [image for match in matches for image in self._matched(match, len(fixed))]
            problem = f"No image matches {argument}."
        else:
            found, what = [], "is a pipe or a device" if os.path.exists(argument) else "does not exist"
            problem = f"{argument or 'An empty name'} {what}. Name an image file, a folder or a quoted glob."
        if not found:
            self.problems.setdefault(argument, problem)
        return found

    def _matches(self, folder: str, pattern: Sequence[str]) -> Iterator[str]:
        """As `glob` finds them, but its `**` would go round a loop of links."""
        if not pattern:
            yield folder
        elif pattern[0] == "**":
            for below, _, _ in self._walk(folder, "", True, set()):
                yield from self._matches(below, pattern[1:] or ["*"])
        else:
            for name in glob.glob(pattern[0], root_dir=folder or None):
                if os.path.isdir(path := os.path.join(folder, name)) or not pattern[1:]:
                    yield from self._matches(path, pattern[1:])

    def _matched(self, match: str, fixed_parts: int) -> Iterator[Found]:
        relative = "/".join(part for part in Path(match).parts[fixed_parts:] if part != "..")
        if os.path.isdir(match) and not is_store(match):
            yield from self._images_in(match, f"{relative}/") if self.recursive else ()
        elif self._wanted(*os.path.split(match)):
            yield self.found(match, relative)

    def _images_in(self, top: str, relative: str) -> Iterator[Found]:
        for folder, within, files in self._walk(top, relative, self.recursive, set()):
            absolute, sidecars = self._absolute(folder), any_sidecar(entry.name for entry in files)
            for entry in files:
                if self._wanted(folder, entry.name, _is(entry.is_file)):
                    yield Found(entry.path, absolute + entry.name, within + entry.name, sidecars)

    def _walk(
        self, folder: str, relative: str, deep: bool, above: set[str]
    ) -> Iterator[tuple[str, str, list[os.DirEntry[str]]]]:
        """Each folder that is not hidden, its path within the results, and its files."""
        if (real := os.path.realpath(folder)) in above:  # a link back up
            return
        try:
            entries = sorted(os.scandir(folder or "."), key=lambda entry: entry.name)
        except OSError as error:
            self.problems[folder] = f"{folder} cannot be read: {error.strerror}."
            return
        entries = [entry for entry in entries if not entry.name.startswith(".")]
        below = {entry.name for entry in entries if _is(entry.is_dir) and not is_store(entry.path)}
        yield folder, relative, [entry for entry in entries if entry.name not in below]
        for name in sorted(below) if deep else ():
            yield from self._walk(os.path.join(folder, name), f"{relative}{name}/", deep, above | {real})

    def _wanted(self, folder: str, name: str, known_file: bool = False) -> bool:
        if self._is_own(folder, name):
            return False
        if is_image_name(name) and (known_file or not _is_pipe(os.path.join(folder, name))):
            return True
        if not known_file and is_store(os.path.join(folder, name)):
            return True
        self.others.add(f"*{suffix}" if (suffix := os.path.splitext(name)[1]) else name)
        return False

    def _is_own(self, folder: str, name: str) -> bool:
        for prefix, names in self._results_above(folder):
            if names is None or re.sub(r"\.(edited|outdated)-\d+(?=\.)", "", prefix + name) in names:
                return True
        return False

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


def _is_image(path: str) -> bool:
    """A file, or a Zarr folder."""
    return os.path.isfile(path) or (bool(path) and is_store(path))


def _is_pipe(path: str) -> bool:
    """Or a device. A link that leads nowhere is an image that cannot be read."""
    return os.path.exists(path) and not os.path.isfile(path)


def _is(test: Callable[[], bool]) -> bool:
    """An entry's kind, which the listing mostly holds already."""
    try:
        return test()
    except OSError:
        return False
