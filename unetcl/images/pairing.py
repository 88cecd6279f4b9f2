"""Which predicted mask belongs to which true one."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from unetcl.errors import InputError
from unetcl.images.read import is_image_name

_PREDICTED = r"masks?|pred(?:ictions?|icted)?|seg(?:mentation)?"
_TRUE = r"(?:ground[_ -]?)?truth|true|gt|labels?|annotations?|manual\d?"
_MARKS = (_PREDICTED, _TRUE)


class Pairing(NamedTuple):
    pairs: list[tuple[Path, Path]]
    lone_predictions: list[Path]
    lone_truths: list[Path]


def pair_files(predictions: Path, truth: Path) -> Pairing:
    """Each argument is a file or a folder. Two files are a pair, whatever their names."""
    if not predictions.is_dir() and not truth.is_dir():
        return Pairing([(predictions, truth)], [], [])
    ours, theirs = _listing(predictions, truth), _listing(truth, predictions)
    if predictions.samefile(truth):  # a_mask.png beside a_truth.png
        theirs = [name for name in theirs if _strip(name.stem, _TRUE) != name.stem] or theirs
        ours = [name for name in ours if name not in theirs] or ours
    ours = _without_photos(ours, _MARKS)
    theirs = _without_photos(theirs, _MARKS[::-1])
    roots = [folder if folder.is_dir() else folder.parent for folder in (predictions, truth)]

    pairs = []
    # From the strictest rule to the loosest; a rule pairs only names that it leaves in no doubt.
    for with_folder in True, False:
        for level in range(4):
            groups: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
            for side, names in enumerate((ours, theirs)):
                for name in names:
                    groups[f"{name.parent if with_folder else ''}/{_key(name, level)}"][side].append(name)
            found = {a[0]: b[0] for a, b in groups.values() if len(a) == len(b) == 1}
            pairs += [(roots[0] / a, roots[1] / b) for a, b in found.items()]
            ours, theirs = sorted(set(ours) - found.keys()), sorted(set(theirs) - set(found.values()))
    return Pairing(
        sorted(pairs),
        [roots[0] / name for name in ours if truth.is_dir() or not pairs],
        [roots[1] / name for name in theirs if predictions.is_dir() or not pairs],
    )


def _key(name: Path, level: int) -> str:
    """What must be equal at each level.

    0: the name. 1: what precedes a mark, which pairs a.bmp_mask.png with a.bmp. 2: the stem without a mark.
    3: the same without case or an inner suffix.
    """
    stem = _strip(name.stem.removesuffix(".ome"), "|".join(_MARKS))
    if level < 3:
        return (name.name, name.name if stem == name.stem else stem, stem)[level]
    stem = Path(stem).stem if is_image_name(stem) else stem
    return unicodedata.normalize("NFC", stem.removesuffix(".ome")).casefold()


def _strip(stem: str, marks: str) -> str:
    shorter = re.sub(rf"(?i)[_ .-](?:{marks})$", "", stem)
    return shorter if shorter != stem else re.sub(rf"(?i)^(?:{marks})[_ -]", "", stem)


def _without_photos(names: list[Path], marks: tuple[str, ...]) -> list[Path]:
    """Where a.png lies beside a_truth.png, it is the photo. Of two kinds of mark, the first wins."""

    def rank(name: Path) -> int:
        return next((n for n, kind in enumerate(marks) if _strip(name.stem, kind) != name.stem), len(marks))

    best: dict[tuple[Path, str], int] = {}
    for name in names:
        key = name.parent, _key(name, 3)
        best[key] = min(rank(name), best.get(key, len(marks)))
    return [name for name in names if rank(name) == best[name.parent, _key(name, 3)]]


def _listing(root: Path, other: Path) -> list[Path]:
    """The masks under `root`, relative to it: not hidden files, overlays, probabilities, dumps or `other`."""
    if not root.is_dir():
        return [Path(root.name)]
    names = []
    for place, folders, files in os.walk(root):
        here = Path(place)
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and not _is_ours(here / name) and not (here / name).samefile(other)
        ]
        names += [
            (here / name).relative_to(root)
            for name in files
            if is_image_name(name)
            and not name.startswith(".")
            and not name.endswith(("_overlay.png", "_prob.npy"))
        ]
    if not names:
        raise InputError(
            f"{root} holds no masks. Give a folder of PNG, TIFF or .npy files, or one such file."
        )
    return names


def _is_ours(folder: Path) -> bool:
    """Whether the folder holds dumps or an extracted model."""
    dumps = (folder / "input.npy").is_file() and any(folder.glob("*/mask.png"))
    return dumps or ((folder / "manifest.json").is_file() and any(folder.glob("*_weights.npy")))
