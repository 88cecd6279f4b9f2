"""Compares tensors layer by layer, one layer in memory at a time, and finds the first that diverges."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.engine import TOLERANCE
from unetcl.graph.shape import Array
from unetcl.validate.measure import MASK_TOLERANCE, Difference, measure, peak_of, squashed_tolerance, unusable

Value = Array | str  # a tensor, or why there is none
Observer = Callable[[str, Value, Mapping[str, Value]], None]  # a layer, its reference, and each side's tensor


class Side(NamedTuple):
    """Something that is checked: a device's layer path or its tuned path."""

    label: str
    description: str
    precision: str
    tolerance: float
    get: Callable[[str], Value | None]  # asked for each layer in order; None where fusion has removed it
    tuned: bool = False
    rounding: Callable[[str], float] = lambda name: 0.0  # the error in a layer that fp16's rounding explains


class Check(NamedTuple):
    layer: str
    side: str  # a side's label, or two of them: "gpu vs cpu"
    difference: Difference
    tolerance: float
    rounded: bool = False  # past the usual tolerance, but within what fp16's rounding explains

    @property
    def passed(self) -> bool:
        return self.difference.passes(self.tolerance)


class MaskCheck(NamedTuple):
    side: str
    against: str
    pixels: int = 0
    changed: int = 0
    ties: int = 0  # of the changed pixels, those that the reference decides by less than rounding
    problem: str | None = None
    tolerance: float = MASK_TOLERANCE

    @property
    def passed(self) -> bool:
        return self.problem is None and self.changed - self.ties <= self.tolerance * self.pixels

    def __str__(self) -> str:
        if self.problem:
            return self.problem
        ties = f", {self.ties} of them ties" if self.ties else ""
        share = 1 - self.changed / self.pixels
        return f"{share:.4%} agree ({self.changed} of {self.pixels} differ{ties})"


@dataclass
class Comparison:
    title: str
    reference: str  # in words
    sides: Sequence[Side]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # every layer, in order
    checks: list[Check] = field(default_factory=list)
    mask_checks: list[MaskCheck] = field(default_factory=list)
    masks: dict[str, Array] = field(default_factory=dict)  # H×W or D×H×W, the reference's first
    image: Array | None = None  # the input, C×H×W or C×D×H×W, in RGB order if it has three channels
    notes: list[str] = field(default_factory=list)
    unproven: str | None = None  # why agreement would show nothing
    isolated: bool = False

    @property
    def columns(self) -> dict[str, list[Check]]:
        columns: dict[str, list[Check]] = {side.label: [] for side in self.sides}
        for check in self.checks:
            columns.setdefault(check.side, []).append(check)
        return {label: checks for label, checks in columns.items() if checks}

    @property
    def axes(self) -> str:
        """Of a position."""
        return "n,c,z,y,x" if any(len(shape) == 5 for shape in self.shapes.values()) else "n,c,y,x"

    @property
    def first_failure(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    @property
    def passed(self) -> bool:
        agreed = not self.first_failure and all(check.passed for check in self.mask_checks)
        return agreed and bool(self.checks or self.mask_checks) and not self.unproven

    def verdict(self) -> str:
        if first := self.first_failure:
            limit = "" if first.difference.problem else f" (tolerance {first.tolerance:.1e})"
            return f"FAIL: {first.side}: {first.difference}{limit}. First diverging layer: {first.layer}"
        if wrong := next((check for check in self.mask_checks if not check.passed), None):
            return f"FAIL: no layer diverges, but the mask of {wrong.side} does: {wrong}."
        if not self.passed:
            return f"NOT CHECKED: {self.unproven or 'there was nothing to compare.'}"
        if not self.checks:
            return "PASS: the masks agree."
        rounded = sum(check.rounded for check in self.checks)
        note = f" In {rounded} the error is past the usual tolerance, but fp16's rounding explains it."
        counts = f"{len(self.shapes)} layer{'s' * (len(self.shapes) > 1)}, {len(self.checks)} comparison"
        return f"PASS: no layer diverges ({counts}{'s' * (len(self.checks) > 1)}).{note * bool(rounded)}"

    def check_layers(
        self,
        reference: Iterable[tuple[str, Value]],
        logits: Mapping[str, str],
        pairs: Sequence[tuple[Side, Side]] = (),
        observers: Sequence[Observer] = (),
    ) -> None:
        """Each side against the reference, and the first of each pair against the second.

        The reference may also yield logits that are no layer; `shapes` names the layers beforehand.
        """
        peaks: dict[str, float] = {}
        for name, expected in reference:
            if name in logits.values() and not isinstance(expected, str) and expected.size:
                peaks[name] = peak_of(expected)
            if name not in self.shapes:
                continue
            found = {side.label: value for side in self.sides if (value := side.get(name)) is not None}
            trials = [(s.label, found[s.label], expected, [s]) for s in self.sides if s.label in found]
            trials += [(f"{a.label} vs {b.label}", found[a.label], found[b.label], [a, b]) for a, b in pairs]
            for label, value, wanted, sides in trials:
                difference, tolerance = _measure(value, wanted), max(side.tolerance for side in sides)
                if name in logits and logits[name] in peaks:
                    tolerance = squashed_tolerance(tolerance, peaks[logits[name]], difference.peak)
                check = Check(name, label, difference, tolerance)
                if not (check.passed or difference.problem):
                    explained = sum(side.rounding(name) for side in sides)
                    check = Check(
                        name, label, difference, max(tolerance, explained), difference.passes(explained)
                    )
                self.checks.append(check)
            self.shapes[name] = () if isinstance(expected, str) else expected.shape
            for observer in observers:
                observer(name, expected, found)

    def as_json(self) -> dict[str, Any]:
        layers: dict[str, Any] = {
            name: {"name": name, "shape": shape, "checks": {}} for name, shape in self.shapes.items()
        }
        for check in self.checks:
            entry = {"passed": check.passed, "tolerance": check.tolerance, "rounded": check.rounded}
            layers[check.layer]["checks"][check.side] = entry | check.difference._asdict()
        first = self.first_failure
        return {
            "passed": self.passed,
            "verdict": self.verdict(),
            "first_diverging_layer": first.layer if first else None,
            "title": self.title,
            "reference": self.reference,
            "isolated": self.isolated,
            "sides": [
                {
                    key: getattr(side, key)
                    for key in ("label", "description", "precision", "tolerance", "tuned")
                }
                for side in self.sides
            ],
            "layers": list(layers.values()),
            "masks": [{"passed": check.passed, **check._asdict()} for check in self.mask_checks],
            "notes": self.notes,
        }


def _measure(found: Value, expected: Value) -> Difference:
    if isinstance(found, str):
        return unusable(found)
    return unusable(f"reference: {expected}") if isinstance(expected, str) else measure(found, expected)


def decide(output: Array, threshold: float) -> tuple[Array, Array]:
    """The mask of an output with its channels first, and by how much each pixel's class wins."""
    if len(output) == 1:
        return (output[0] > np.float32(threshold)).astype(np.uint8), np.abs(output[0] - np.float32(threshold))
    second, best = np.sort(output, 0)[-2:]
    return output.argmax(0).astype(np.uint8), (best - second) / 2


def check_mask(
    side: str, mask: Value, against: str, expected: Value, ties: Array | None, tolerance: float
) -> MaskCheck:
    if isinstance(mask, str) or isinstance(expected, str):
        return MaskCheck(side, against, problem=mask if isinstance(mask, str) else f"{against}: {expected}")
    if mask.shape != expected.shape:
        return MaskCheck(side, against, problem=f"shape {mask.shape}, expected {expected.shape}")
    changed = mask != expected
    tied = 0 if ties is None else int((changed & ties).sum())
    return MaskCheck(side, against, mask.size, int(changed.sum()), tied, None, tolerance)


def check_output_masks(result: Comparison, name: str, output: Value, tolerance: float) -> None:
    """The masks of the last layer, if it looks like an output: one channel, or probabilities."""
    if (
        isinstance(output, str)
        or output.ndim not in (4, 5)
        or not output.size
        or not np.isfinite(output).all()
    ):
        return
    probabilities = output.min() >= 0 and output.max() <= 1
    if not probabilities and output.shape[1] > 1:
        return

    def mask_of(values: Array) -> tuple[Array, Array]:  # a batch's images lie one below the other
        return decide(np.concatenate(list(values), 1).astype(np.float32), 0.5 if probabilities else 0.0)

    expected, margin = mask_of(output)
    result.masks["B"] = expected
    for side in result.sides:
        if isinstance(value := side.get(name), np.ndarray) and value.shape == output.shape:
            mask = result.masks[side.label] = mask_of(value)[0]
            ties = margin <= TOLERANCE[side.precision] * peak_of(output)
            result.mask_checks.append(check_mask(side.label, mask, "B", expected, ties, tolerance))
