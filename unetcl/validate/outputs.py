"""Compares two outputs, each in a .npy file, whose axes may lie differently. The second is the reference."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unetcl.backends.engine import TOLERANCE
from unetcl.backends.numpy import evaluate
from unetcl.errors import InputError
from unetcl.graph import ops
from unetcl.graph.shape import Array
from unetcl.validate.compare import Comparison, Observer, Side, check_mask, check_output_masks
from unetcl.validate.dumps import load_tensor
from unetcl.validate.measure import MASK_TOLERANCE, measure

_MOVES = (0, 0), (-1, 0), (0, -1), (-1, 1), (1, -1)  # of A's channels to where B has them; 1 is after a batch


def compare_outputs(
    first: Path,
    second: Path,
    *,
    tolerance: float | None = None,
    mask_tolerance: float = MASK_TOLERANCE,
    observers: Sequence[Observer] = (),
) -> Comparison:
    a, b = _load(first), _load(second)
    if first.samefile(second):
        raise InputError(f"Both files are {first}, which proves nothing. Name two different files.")
    precision = "fp16" if np.float16 in (a.dtype, b.dtype) else "fp32"
    described = [f"{path} ({'×'.join(map(str, x.shape))})" for path, x in ((first, a), (second, b))]
    result = Comparison(f"{first} against {second}", f"B: {described[1]}", [])
    if not (pairs := list(_aligned(a, b))):
        raise InputError(
            f"{' and '.join(described)} differ in shape, wherever their channels lie. Compare a mask with a "
            "mask and an output with an output, of the same size and with the spatial axes in one order."
        )
    if a.dtype.kind != "f" and b.dtype.kind != "f":
        a, b = min(pairs, key=lambda pair: np.count_nonzero(pair[0] != pair[1]))
        if {*np.unique(a), *np.unique(b)} <= {0, 1, 255} and not any(1 in x and 255 in x for x in (a, b)):
            a, b = a > 0, b > 0  # a foreground is stored as 1 or as 255
        result.masks = {"B": b[0].reshape(-1, *b.shape[-2:]), "A": a[0].reshape(-1, *a.shape[-2:])}
        result.mask_checks.append(check_mask("A", a, "B", b, None, mask_tolerance))
        return result

    readings = [reading for pair in pairs for reading in _activated(*pair)]
    a, b, logits, note = min(readings, key=lambda reading: measure(*reading[:2]).error)
    limit = TOLERANCE[precision] if tolerance is None else tolerance
    result.sides, result.shapes = [Side("A", described[0], precision, limit, lambda name: a)], {"output": ()}
    result.check_layers([("logits", logits), ("output", b)], {"output": "logits"}, (), observers)
    check_output_masks(result, "output", b, mask_tolerance)
    result.notes += [note] * bool(note)
    return result


def _load(path: Path) -> Array:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name two .npy files, or two dump folders.")
    if isinstance(values := load_tensor(path), str) or not values.size:
        raise InputError(f"{path} holds no array of numbers. Save one with numpy.save.")
    return values


def _aligned(a: Array, b: Array) -> Iterator[tuple[Array, Array]]:
    """Each way in which the shapes agree, with both arrays as 1×C×H×W or 1×C×D×H×W."""
    a, b = np.atleast_2d(a.squeeze(), b.squeeze())
    for source, target in _MOVES if a.ndim == b.ndim else ():
        if (moved := np.moveaxis(a, source, target)).shape == b.shape:
            axis = target if source != target and b.ndim > 2 else _class_axis(moved, b)
            pair = [x[None] if axis is None else np.moveaxis(x, axis, 0) for x in (moved, b)]
            # A batch lies in the depth.
            shape = pair[1].shape if pair[1].ndim <= 4 else (len(pair[1]), -1, *pair[1].shape[-2:])
            yield pair[0].reshape(shape)[None], pair[1].reshape(shape)[None]


def _class_axis(*arrays: Array) -> int | None:
    """The axis along which either array holds a softmax."""
    for x in (x for x in arrays if x.ndim > 2 and x.dtype.kind == "f"):
        for axis in -1, 0, 1:
            if x.min() >= 0 and np.allclose(x.sum(axis, np.float32), 1, atol=1e-2):
                return axis
    return None


def _activated(a: Array, b: Array) -> Iterator[tuple[Array, Array, Array | str, str]]:
    """A, B, their logits and a note: as they are, and with an activation if only one holds probabilities."""
    inside = [bool(x.min() >= 0 and x.max() <= 1) for x in (a, b)]
    yield a, b, _logits_behind(b) if all(inside) else "unknown", ""
    if inside[0] != inside[1]:
        logits = (b if inside[0] else a).astype(np.float32)
        for name, op in ("sigmoid", ops.Activation("sigmoid")), ("softmax", ops.Softmax()):
            pair = (a, evaluate(op, logits)) if inside[0] else (evaluate(op, logits), b)
            note = f"{'B' if inside[0] else 'A'} is taken to hold logits, and was given a {name}."
            yield *pair, logits, note


def _logits_behind(probabilities: Array) -> Array:
    """The least that the logits' peak can have been, as far as float32 shows it."""
    least = max(float(probabilities.min()), 1e-30)
    return np.array([np.log(least) / (1 if probabilities.shape[1] == 1 else 2)])
