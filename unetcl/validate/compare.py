"""Compares tensors layer by layer, one layer in memory at a time, and finds the first that diverges."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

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


class Check(NamedTuple):
    layer: str
    side: str  # a side's label, or two of them: "gpu vs cpu"
    difference: Difference
    tolerance: float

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
    masks: dict[str, Array] = field(default_factory=dict)  # H×W, the reference's first
    image: Array | None = None  # the input, C×H×W, in RGB order if it has three channels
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
    def first_failure(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    @property
    def passed(self) -> bool:
        agreed = not self.first_failure and all(check.passed for check in self.mask_checks)
        return agreed and bool(self.checks) and not self.unproven

    def verdict(self) -> str:
        if first := self.first_failure:
            limit = "" if first.difference.problem else f" (tolerance {first.tolerance:.1e})"
            return f"FAIL: {first.side}: {first.difference}{limit}. First diverging layer: {first.layer}"
        if wrong := next((check for check in self.mask_checks if not check.passed), None):
            return f"FAIL: no layer diverges, but the mask of {wrong.side} does: {wrong}."
        if not self.passed:
            return f"NOT CHECKED: {self.unproven or 'there was nothing to compare.'}"
        return f"PASS: no layer diverges ({len(self.shapes)} layers, {len(self.checks)} comparisons)."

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
            trials = [
                (s.label, found[s.label], expected, s.tolerance) for s in self.sides if s.label in found
            ]
            trials += [
                (f"{a.label} vs {b.label}", found[a.label], found[b.label], max(a.tolerance, b.tolerance))
                for a, b in pairs
            ]
            for label, value, wanted, tolerance in trials:
                difference = _measure(value, wanted)
                if name in logits and logits[name] in peaks:
                    tolerance = squashed_tolerance(tolerance, peaks[logits[name]], difference.peak)
                self.checks.append(Check(name, label, difference, tolerance))
            self.shapes[name] = () if isinstance(expected, str) else expected.shape
            for observer in observers:
                observer(name, expected, found)

    def as_json(self) -> dict[str, Any]:
        layers: dict[str, Any] = {
            name: {"name": name, "shape": shape, "checks": {}} for name, shape in self.shapes.items()
        }
        for check in self.checks:
            entry = {"passed": check.passed, "tolerance": check.tolerance, **check.difference._asdict()}
            layers[check.layer]["checks"][check.side] = entry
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
    """The mask of a C×H×W output, and by how much each pixel's class wins."""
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
