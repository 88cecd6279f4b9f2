"""Which predicted mask belongs to which true one."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from unetcl.errors import InputError
from unetcl.images.detect import is_image_name, is_store, stem_of

_PREDICTED = r"masks?|pred(?:ictions?|icted)?|seg(?:mentation)?"
_TRUE = r"(?:ground[_ -]?)?truth|true|gt|labels?|annotations?|manual\d?"
_MARKS = (_PREDICTED, _TRUE)
# What data sets add to a case's name, for its image or for its labels.
_ROLES = (
    rf"{_PREDICTED}|{_TRUE}|im(?:g|age|aging)?s?|volume|sat|raw|test|train(?:ing)?|leftimg8bit|gtfine|labelids|"
    r"labeltrainids|1stho|anno|man|lbl|map|target|instances?|flair|ah|l$"
)
_ROLE = re.compile(rf"(?<![^\W_])(?:{_ROLES})(?![^\W\d_])|_0000$")
_IMAGE_OR_LABELS = rf"{_PREDICTED}|{_TRUE}|im(?:g|age|aging)s?|volume|sat|raw|flair"
_OWN_ROLE = re.compile(rf"(?<![^\W_])(?:{_IMAGE_OR_LABELS})(?![^\W_])|_0000$")
_ROLE_FOLDER = re.compile(rf"(?i)(?:{_IMAGE_OR_LABELS})(?:t[rs])?")


class Pairing(NamedTuple):
    pairs: list[tuple[Path, Path]]
    lone_predictions: list[Path]
    lone_truths: list[Path]


def pair_files(predictions: Path, truth: Path) -> Pairing:
    """Each argument is a file or a folder. Two files are a pair, whatever their names."""
    if not _is_folder(predictions) and not _is_folder(truth):
        return Pairing([(predictions, truth)], [], [])
    ours, theirs = _listing(predictions, truth), _listing(truth, predictions)
    if predictions.samefile(truth):  # a_mask.png beside a_truth.png
        theirs = [name for name in theirs if _strip(stem_of(name), _TRUE) != stem_of(name)] or theirs
        ours = [name for name in ours if name not in theirs] or ours
    ours = _without_photos(ours, _MARKS)
    theirs = _without_photos(theirs, _MARKS[::-1], by_folder=True)
    mirrored = {name.parent for name in ours} & {name.parent for name in theirs} - {Path()}
    roots = [folder if _is_folder(folder) else folder.parent for folder in (predictions, truth)]

    pairs: list[tuple[Path, Path]] = []

    def pair(our_keys: list[Any], their_keys: list[Any]) -> None:
        """A rule pairs only names that it leaves in no doubt."""
        nonlocal ours, theirs
        groups: dict[Any, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for side, (names, keys) in enumerate([(ours, our_keys), (theirs, their_keys)]):
            for name, key in zip(names, keys, strict=True):
                groups[key][side].append(name)
        found = {a[0]: b[0] for key, (a, b) in groups.items() if key and len(a) == len(b) == 1}
        found = {a: b for a, b in found.items() if not _are_apart(a, b, mirrored)}
        pairs.extend((roots[0] / a, roots[1] / b) for a, b in found.items())
        ours, theirs = sorted(set(ours) - found.keys()), sorted(set(theirs) - set(found.values()))

    # From the strictest rule to the loosest.
    for with_folder, levels in (True, range(4)), (False, range(4)), (True, [4]), (False, [4]):
        for level in levels:
            pair(*([_key(name, level, with_folder) for name in names] for names in (ours, theirs)))
    if not pairs and len(ours) > 1 < len(theirs):
        pair(_varying(ours), _varying(theirs))
        if pairs:
            logging.getLogger("unetcl").warning(
                "The names are paired by the part that varies, as %s with %s.",
                *(each.name for each in pairs[0]),
            )
    return Pairing(
        sorted(pairs),
        [roots[0] / name for name in ours if _is_folder(truth) or not pairs],
        [roots[1] / name for name in theirs if _is_folder(predictions) or not pairs],
    )


def _are_apart(ours: Path, theirs: Path, mirrored: set[Path]) -> bool:
    """Of two cases: test_1 and train_1, or day1/a and day2/a if both sides have one of those folders."""
    if Path() != ours.parent != theirs.parent != Path() and mirrored & {ours.parent, theirs.parent}:
        return True
    splits = [{"test", "train"}.intersection(_words(_key(name, 3)[0])) for name in (ours, theirs)]
    return all(splits) and splits[0] != splits[1]


def _key(name: Path, level: int, with_folder: bool = False) -> tuple[str, ...]:
    """What must be equal at each level.

    0: the name. 1: what precedes a mark, which pairs a.bmp_mask.png with a.bmp. 2: the stem without a mark.
    3: the same without case or an inner suffix. 4: its words and numbers, but for those that name a role.
    """
    folder, whole = name.parent.parts * with_folder, stem_of(name)
    stem = _strip(whole.removesuffix(".ome"), "|".join(_MARKS))
    if level < 3:
        return *folder, (name.name, name.name if stem == whole else stem, stem)[level]
    stem = stem_of(stem) if is_image_name(stem) else stem
    stem = unicodedata.normalize("NFC", stem.removesuffix(".ome")).casefold()
    return (*folder, stem) if level == 3 else (*folder, *_words(_ROLE.sub(" ", stem)))


def _words(stem: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", stem)


def _varying(names: list[Path]) -> list[tuple[str, ...]]:
    """The words of each name, without those that all start or end with. One must be a number."""
    rows = [[word.lstrip("0") or "0" for word in _words(_key(name, 3)[0])] for name in names]
    start, end = (
        len(list(takewhile(lambda words: len(set(words)) == 1, zip(*each, strict=False))))
        for each in (rows, map(reversed, rows))
    )
    parts = [tuple(row[start : len(row) - end]) for row in rows]
    return [part if any(map(str.isdigit, part)) else () for part in parts]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not is_store(path)


def _strip(stem: str, marks: str) -> str:
    shorter = re.sub(rf"(?i)[_ .-](?:{marks})$", "", stem)
    return shorter if shorter != stem else re.sub(rf"(?i)^(?:{marks})[_ -]", "", stem)


def _without_photos(names: list[Path], marks: tuple[str, ...], by_folder: bool = False) -> list[Path]:
    """Where a.png lies beside a_truth.png, it is the photo. Of two kinds of mark, the first wins.

    So it is with imaging.nii beside segmentation.nii, and `by_folder` with images/a.png beside masks/a.png.
    """

    def rank(name: Path) -> tuple[int, ...]:
        places = [stem_of(name), *name.parent.parts * by_folder], [stem_of(name)]
        return tuple(next((n for n, mark in enumerate(marks) if _has(mark, at)), len(marks)) for at in places)

    def case(name: Path) -> tuple[str, ...]:
        folders = [part for part in name.parent.parts if not (by_folder and _ROLE_FOLDER.fullmatch(part))]
        return *folders, "/", *_words(_OWN_ROLE.sub(" ", _key(name, 3)[0]))

    best: dict[tuple[str, ...], tuple[int, ...]] = {}
    for name in names:
        best[case(name)] = min(rank(name), best.get(case(name), rank(name)))
    return [name for name in names if rank(name) == best[case(name)]]


def _has(mark: str, parts: Sequence[str]) -> bool:
    """As a word at either end of one of them, or before the Decathlon's Tr or Ts."""
    return any(re.search(rf"(?i)^(?:{mark})(?:t[rs]$|$|[_ -])|[_ .-](?:{mark})$", part) for part in parts)


def _listing(root: Path, other: Path) -> list[Path]:
    """The masks under `root`, relative to it: not hidden files, overlays, probabilities, dumps or `other`."""
    if not _is_folder(root):
        return [Path(root.name)]
    names = []
    for place, folders, files in os.walk(root):
        here = Path(place)
        stores = [name for name in folders if is_store(here / name)]
        beside = {
            f"{stem_of(name).removesuffix('_mask')}_instances.tif"
            for name in files + stores
            if "_mask" in name
        }
        folders[:] = [
            name
            for name in set(folders) - set(stores)
            if not name.startswith(".") and not _is_ours(here / name) and not (here / name).samefile(other)
        ]
        names += [
            (here / name).relative_to(root)
            for name in set(files + stores) - beside
            if is_image_name(name)
            and not name.startswith(".")
            and not name.endswith(("_overlay.png", "_prob.npy", "_prob.tif"))
        ]
    if not names:
        raise InputError(
            f"{root} holds no masks. Give a folder of PNG, TIFF, NIfTI or .npy files, or one such file."
        )
    return sorted(names)


def _is_ours(folder: Path) -> bool:
    """Whether the folder holds dumps or an extracted model."""
    dumps = (folder / "input.npy").is_file() and any(folder.glob("*/mask.png"))
    return dumps or ((folder / "manifest.json").is_file() and any(folder.glob("*_weights.npy")))
