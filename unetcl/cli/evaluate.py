"""unetcl evaluate"""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from unetcl.cli.output import json_option, print_json, print_table, printable
from unetcl.errors import InputError


@click.command("evaluate")
@click.argument("predictions", type=click.Path(exists=True, path_type=Path))
@click.argument("truth", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--ignore",
    type=click.IntRange(-(2**31), 2**32),
    metavar="N",
    help="Leave out pixels whose true value is N.",
)
@click.option("--binary", is_flag=True, help="Take all but the background for one class, on both sides.")
@json_option
def command(predictions: Path, truth: Path, ignore: int | None, binary: bool, as_json: bool) -> None:
    """Score masks against the truth: Dice, IoU, precision and recall, by image and class.

    PREDICTIONS and TRUTH are files or folders. a_mask.png is matched with a.png, a_truth.png, a_gt.tif and
    the like, and files with no partner are listed. Masks may hold 0/1, 0/255, class numbers or a palette.
    Class 0 is the background and is not scored. The exit status is 1 if some pair could not be scored.

    \b
    Examples:
      unetcl evaluate results/image_mask.png image_truth.png
      unetcl evaluate results/ labels/
      unetcl evaluate results/ labels/ --ignore 255 --json
      unetcl evaluate results/scan_mask.nii.gz organs.nii.gz --binary
    """
    report = _evaluate(predictions, truth, ignore, binary)
    if as_json:
        print_json(report)
    else:
        _print_report(report, predictions, truth)
    if report["failed"]:
        raise SystemExit(1 if report["images"] else 2)


def _evaluate(predictions: Path, truth: Path, ignore: int | None, binary: bool) -> dict[str, Any]:
    from unetcl.images.pairing import pair_files
    from unetcl.images.scores import Counts, count_files, summarise

    pairing = pair_files(predictions, truth)
    if not pairing.pairs:
        raise InputError(
            f"No prediction has a partner: {predictions} has {_some(pairing.lone_predictions)}, and {truth} "
            f"has {_some(pairing.lone_truths)}. The truth for a_mask.png is one file named like a.png or "
            "a_truth.png."
        )
    images, failed, by_class = [], [], defaultdict(list)
    for ours, theirs in pairing.pairs:
        try:
            counts = count_files(ours, theirs, ignore, binary)
        except InputError as error:
            if len(pairing.pairs) == 1:
                raise
            failed.append({"prediction": ours, "truth": theirs, "error": str(error)})
            continue
        classes = []
        for label, each in (counts or {1: Counts()}).items():
            by_class[label].append(each)
            classes.append({"class": label, **each.metrics(), **each._asdict()})
        images.append({"prediction": ours, "truth": theirs, "classes": classes})
    _note_unknown_classes(by_class)
    return {
        "images": images,
        "classes": [
            {"class": label, "images": sum(map(any, each)), **summarise(each)}
            for label, each in sorted(by_class.items())
        ],
        "unmatched_predictions": pairing.lone_predictions,
        "unmatched_truth": pairing.lone_truths,
        "failed": failed,
    }


def _note_unknown_classes(by_class: dict[int, list[Any]]) -> None:
    predicted = {n for n, each in by_class.items() if any(c.true_positives + c.false_positives for c in each)}
    true = {n for n, each in by_class.items() if any(c.true_positives + c.false_negatives for c in each)}
    for words, lone in (
        ("The truth has classes that no prediction has", true - predicted),
        ("The predictions have classes that no truth has", predicted - true),
    ):
        if lone - {1}:
            logging.getLogger("unetcl").warning(
                "%s: %s. Both sides must number classes alike. If those are instance numbers or shades of "
                "one class, add --binary; --ignore N leaves out a true value that means unlabelled.",
                *(words, _some(sorted(lone))),
            )
            return


def _some(items: list[Any]) -> str:
    names = [printable(item.name) if isinstance(item, Path) else str(item) for item in items[:3]]
    return ", ".join(names) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _print_report(report: dict[str, Any], predictions: Path, truth: Path) -> None:
    from unetcl.images.scores import METRICS

    def cells(scores: dict[str, Any]) -> list[str]:
        return ["-" if scores[name] is None else f"{scores[name]:.4f}" for name in METRICS]

    rows = []
    for image in report["images"]:
        names = [
            path.relative_to(root.parent if path == root else root)
            for path, root in ((image["prediction"], predictions), (image["truth"], truth))
        ]
        rows += [[*names, each["class"], *cells(each)] for each in image["classes"]]
    if len(report["images"]) > 1:
        for kind, title in ("mean", "Mean of images"), ("pooled", "All pixels"):
            rows += [[title, "", each["class"], *cells(each[kind])] for each in report["classes"]]
    print_table(["Prediction", "Truth", "Class", "Dice", "IoU", "Precision", "Recall"], rows)
    for key, title in ("unmatched_predictions", "No truth for"), ("unmatched_truth", "No prediction for"):
        for path in report[key]:
            click.echo(f"{title}: {printable(str(path))}")
    for failure in report["failed"]:
        click.echo(f"Not scored: {printable(failure['error'])}", err=True)
