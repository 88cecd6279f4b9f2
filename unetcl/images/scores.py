"""How well a predicted mask matches the true one, class by class."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.images.labels import MAX_CLASS, Labels
from unetcl.images.raster import times
from unetcl.images.read import Image, open_stored

log = logging.getLogger("unetcl")
_INVERTED = 0.2  # two masks that agree on a smaller share of their pixels
METRICS = ("dice", "iou", "precision", "recall")


class Counts(NamedTuple):
    """Pixels of one class."""

    true_positives: int = 0
    false_positives: int = 0
    false_negatives: int = 0

    def metrics(self) -> dict[str, float | None]:
        """None where a score would be 0/0."""
        hits, extra, missed = self
        ratios = [
            (2 * hits, 2 * hits + extra + missed),
            (hits, sum(self)),
            (hits, hits + extra),
            (hits, hits + missed),
        ]
        return {name: a / b if b else None for name, (a, b) in zip(METRICS, ratios, strict=True)}


def count_files(
    prediction: Path, truth: Path, ignore: int | None = None, binary: bool = False
) -> dict[int, Counts]:
    """Counts for each class but 0 that either mask holds.

    Pixels are left out where either file has no data, or the true value is `ignore`.
    """
    totals = np.zeros((3, MAX_CLASS + 1), np.int64)  # agreed, predicted, true
    with open_stored(prediction) as ours, open_stored(truth, like=ours) as theirs:
        _check_grids(ours, theirs)
        sides = Labels(ours, binary=binary).pieces(), Labels(theirs, ignore, binary).pieces()
        for (predicted, known), (true, labelled) in zip(*sides, strict=True):
            if limits := [scored for scored in (known, labelled) if scored is not None]:
                scored = np.logical_and.reduce(limits)
                predicted, true = predicted[scored], true[scored]
            for total, classes in zip(totals, (true[predicted == true], predicted, true), strict=True):
                found = np.bincount(classes.ravel())
                total[: len(found)] += found
    agreed, predicted, true = totals
    if (
        predicted[:2].all()
        and true[:2].all()
        and agreed.sum() < _INVERTED * true[:2].sum() * (not true[2:].any())
    ):
        log.warning(
            "%s is nearly the inverse of %s. Class 0, or black, must be the background in both.",
            truth,
            prediction,
        )
    return {
        label: Counts(
            int(agreed[label]), int(predicted[label] - agreed[label]), int(true[label] - agreed[label])
        )
        for label in np.flatnonzero(predicted + true).tolist()
        if label
    }


def _check_grids(ours: Image, theirs: Image) -> None:
    if _size(ours) != _size(theirs):
        order = " A NIfTI counts as z, y, x, and a .npy is never reordered."
        mixed = (ours.metadata.affine is None) != (theirs.metadata.affine is None)
        raise InputError(
            f"{ours.path} is {_size(ours)}, but {theirs.path} is {_size(theirs)}. They must be equal."
            + order * mixed
        )
    if not ours.metadata.same_grid(theirs.metadata):
        log.warning(
            "%s and %s have different affines, and are compared voxel by voxel as they are stored.",
            *(ours.path, theirs.path),
        )
    tags = ours.metadata.geotags, theirs.metadata.geotags
    if all(tags) and tags[0] != tags[1]:
        from unetcl.images.maps import has_gdal, place_of

        a, b = (place_of(each).transform if has_gdal() else None for each in tags)
        corners = [[0, ours.width, 0], [0, 0, ours.height], [1, 1, 1]]
        apart = np.abs(np.subtract(a[:6], b[:6]).reshape(2, 3) @ corners).max() if a and b else 0
        if apart and a and apart > 0.5 * math.hypot(a.a, a.d):
            log.warning(
                "%s and %s lie differently on the map, and are compared pixel by pixel as they are stored.",
                *(ours.path, theirs.path),
            )


def summarise(counts: list[Counts]) -> dict[str, dict[str, float | None]]:
    """One class over many images: the mean of their scores, and the scores of all their pixels together."""
    scores = [each.metrics() for each in counts]
    mean: dict[str, float | None] = {}
    for name in METRICS:
        defined = [value for score in scores if (value := score[name]) is not None]
        mean[name] = sum(defined) / len(defined) if defined else None
    return {"mean": mean, "pooled": Counts(*map(sum, zip(*counts, strict=True))).metrics()}


def _size(image: Image) -> str:
    return times((image.frames, image.height, image.width)[image.frames == 1 :])
