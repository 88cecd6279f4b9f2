"""The error measure: max|found - expected| / max|expected|."""

import math
from typing import NamedTuple

import numpy as np

from unetcl.backends.engine import FLOOR
from unetcl.graph import Graph, ops
from unetcl.graph.shape import Array

KERNEL_TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3}  # one plain kernel; fp16 rounds its input and output
MASK_TOLERANCE = 1e-4  # the share of mask pixels that may change


class Difference(NamedTuple):
    error: float  # the largest difference, over the reference's peak; infinite if there is a problem
    mean: float = math.inf  # the mean difference, over the same
    position: tuple[int, ...] | None = None  # of the largest difference
    found: float = math.nan  # the values there
    expected: float = math.nan
    peak: float = 0.0
    problem: str | None = None  # why the tensors cannot agree at any tolerance

    def passes(self, tolerance: float) -> bool:
        return self.problem is None and self.error <= tolerance

    def __str__(self) -> str:
        where = (
            f" at {list(self.position)}: {self.found:.7g}, not {self.expected:.7g}" if self.position else ""
        )
        return (self.problem or f"error {self.error:.1e}") + where


def unusable(problem: str) -> Difference:
    return Difference(math.inf, problem=problem)


def peak_of(values: Array) -> float:
    return max(float(values.max()), -float(values.min()))


def measure(found: Array, expected: Array) -> Difference:
    """How far a tensor is from its reference. A NaN or an infinity in either always fails."""
    if found.shape != expected.shape:
        shapes = ("×".join(map(str, array.shape)) for array in (found, expected))
        return unusable("shape {}, expected {}".format(*shapes))
    if not found.size:
        return unusable("no values")
    with np.errstate(all="ignore"):
        gap = np.subtract(found, expected, dtype=np.result_type(found, expected, np.float32), order="C")
        np.abs(gap, out=gap)
        position = tuple(map(int, np.unravel_index(gap.argmax(), gap.shape)))  # a NaN wins
        values = float(found[position]), float(expected[position])
        if not all(map(math.isfinite, values)):
            problem = "NaN" if any(map(math.isnan, values)) else "infinity"
            return Difference(math.inf, math.inf, position, *values, problem=problem)
        peak = peak_of(expected)
        divisor = max(peak, FLOOR)
        return Difference(
            float(gap[position]) / divisor, float(gap.mean()) / divisor, position, *values, peak
        )


def logits_of(graph: Graph) -> dict[str, str]:
    """For each final sigmoid or softmax, and any layer that only passes it on: the tensor of its logits."""
    logits = {}
    for output in graph.outputs:
        chain = [graph[output]]
        while isinstance(chain[-1].op, ops.Identity):
            chain.append(graph[chain[-1].inputs[0]])
        op = chain[-1].op
        if isinstance(op, ops.Softmax) or (isinstance(op, ops.Activation) and op.kind == "sigmoid"):
            logits.update({node.name: chain[-1].inputs[0] for node in chain})
    return logits


def squashed_tolerance(tolerance: float, peak_logit: float, peak: float) -> float:
    """What a sigmoid's output may differ by, when its logits differ by the tolerance: its slope is 1/4."""
    allowed = tolerance * peak_logit / 4 / max(peak, FLOOR)
    return max(tolerance, allowed) if math.isfinite(allowed) else tolerance
