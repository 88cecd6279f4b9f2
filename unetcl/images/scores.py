"""How well a predicted mask matches the true one, class by class."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl.errors import InputError
from unetcl.images.labels import MAX_CLASS, label_pieces
from unetcl.images.raster import times
from unetcl.images.read import Image, open_stored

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


def count_files(prediction: Path, truth: Path, ignore: int | None = None) -> dict[int, Counts]:
    """Counts for each class but 0 that either mask holds, leaving out pixels whose true class is `ignore`."""
    totals = np.zeros((3, MAX_CLASS + 1), np.int64)  # agreed, predicted, true
    with open_stored(prediction) as ours, open_stored(truth) as theirs:
        if _size(ours) != _size(theirs):
            raise InputError(
                f"{prediction} is {_size(ours)}, but {truth} is {_size(theirs)}. They must be equal."
            )
        for predicted, true in zip(label_pieces(ours), label_pieces(theirs, ignore), strict=True):
            if ignore is not None:
                predicted, true = predicted[true != ignore], true[true != ignore]
            for total, classes in zip(totals, (true[predicted == true], predicted, true), strict=True):
                found = np.bincount(classes.ravel())
                total[: len(found)] += found
    agreed, predicted, true = totals
    return {
        label: Counts(
            int(agreed[label]), int(predicted[label] - agreed[label]), int(true[label] - agreed[label])
        )
        for label in np.flatnonzero(predicted + true).tolist()
        if label
    }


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
