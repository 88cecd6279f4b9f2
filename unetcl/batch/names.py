"""What each image's results are called."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from unetcl.batch.inputs import Found
from unetcl.batch.record import Entry, stamp_of

log = logging.getLogger("unetcl")
_fold = str.casefold if sys.platform in ("darwin", "win32") else str


def result_names(images: Sequence[Found], earlier: Mapping[str, Entry]) -> list[str]:
    """An image's stem; where that clashes its whole name, and then its path.

    `earlier` holds what each name served before: another image's results are never replaced.
    """
    names = [_stem(image.relative) for image in images]
    counts = Counter(map(_fold, names))
    for index, (name, image) in enumerate(zip(names, images, strict=True)):
        served = image.relative in earlier and earlier[image.relative].image == image.absolute
        if counts[_fold(name)] > 1 or served:
            names[index] = image.relative
    counts = Counter(map(_fold, names))
    if clashing := {index: Path(images[index].absolute).parts for index in _repeated(names, counts)}:
        levels = zip(*(parts[:-1] for parts in clashing.values()), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        for index, parts in clashing.items():
            names[index] = "/".join(parts[max(shared, 1) :])
    wanted, given = set(map(_fold, names)), set[str]()
    owners = {_fold(name): entry for name, entry in earlier.items()}
    for index, (name, image) in enumerate(zip(names, images, strict=True)):
        if _fold(name) in given or _is_anothers(owners.get(_fold(name)), image):
            names[index] = next(
                other
                for other in _longer_names(image, name, owners.get(_fold(name)))
                if (key := _fold(other)) not in wanted and key not in given
                if not _is_anothers(owners.get(key), image)
            )
            if names[index] not in earlier and _fold(name) in owners:
                owner = owners[_fold(name)].image
                log.warning("%s_* are of %s, so those of %s are %s_*.", name, owner, image.path, names[index])
        given.add(_fold(names[index]))
    return names


def _stem(relative: str) -> str:
    stem = relative[: -3 if relative.lower().endswith(".nii.gz") else None].rpartition(".")[0]
    return stem if stem.rpartition("/")[2].strip(".") and "/" not in relative[len(stem) :] else relative


def _repeated(names: list[str], counts: Counter[str]) -> list[int]:
    return [index for index, name in enumerate(names) if counts[_fold(name)] > 1]


def _is_anothers(entry: Entry | None, image: Found) -> bool:
    """Not if it is this image by another path, or this image before it was moved here."""
    if entry is None or entry.image == image.absolute:
        return False
    with suppress(OSError):
        if os.path.exists(entry.image):
            return not os.path.samefile(entry.image, image.path)
        return entry.stamp.split(":")[:2] != stamp_of(image.path).split(":")[:2]
    return True


def _longer_names(image: Found, name: str, owner: Entry | None) -> Iterator[str]:
    parts = Path(image.absolute).parts[1:]
    shortest = image.relative.count("/") + 1 + bool(owner and os.path.basename(owner.image) == parts[-1])
    yield from ("/".join(parts[-length:]) for length in range(shortest, len(parts) + 1))
    yield from (f"{name}~{number}" for number in count(2))
