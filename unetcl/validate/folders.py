"""Compares two dump folders, from any machine or program. The second is the reference."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import numpy as np

from unetcl.backends.engine import TOLERANCE
from unetcl.backends.numpy import evaluate
from unetcl.errors import InputError
from unetcl.graph import ops
from unetcl.graph.shape import Array
from unetcl.validate.compare import Comparison, Observer, Side, Value, check_mask, decide
from unetcl.validate.dumps import INDEX, Dumps, load_tensor, safe_name
from unetcl.validate.measure import MASK_TOLERANCE, measure, peak_of


def compare_folders(
    first: Path,
    second: Path,
    *,
    tolerance: float | None = None,
    mask_tolerance: float = MASK_TOLERANCE,
    common: bool = False,
    observers: Sequence[Observer] = (),
) -> Comparison:
    """With `common`, a layer that only one folder has is left out; otherwise it fails."""
    a, b = _open(first), _open(second)
    if a.folder.samefile(b.folder):
        raise InputError(f"Both folders are {a.folder}, which proves nothing. Name two different folders.")
    # A plain folder knows a layer only by its file name.
    key: Callable[[str], str] = str if a.indexed and b.indexed else safe_name
    files_a, files_b = ({key(name): path for name, path in dumps.layers.items()} for dumps in (a, b))
    if not (shared := [name for name in files_b if name in files_a]):
        raise InputError(
            f"The folders have no layer in common: {a.folder} starts with {next(iter(a.layers))!r}, and "
            f"{b.folder} with {next(iter(b.layers))!r}. Name each file <layer>.npy or NNN_<layer>.npy."
        )
    numbered = all(path.name.partition("_")[0].isdecimal() for path in files_b.values())
    ordered = files_b | files_a if b.indexed or (numbered and not a.indexed) else files_a | files_b
    shared = [name for name in ordered if name in shared]
    last_a, last_b = _layouts(a, b, [(files_a[name], files_b[name]) for name in shared])
    precision = "fp16" if "fp16" in (a.precision, b.precision) else "fp32"
    limit = TOLERANCE[precision] if tolerance is None else tolerance

    def read(files: dict[str, Path], name: str, channels_last: bool) -> Value:
        return _as_nchw(load_tensor(files[name]), channels_last) if name in files else "missing dump"

    def tuned(label: str, dumps: Dumps) -> Side:
        files = {key(name): path for name, path in dumps.tuned.items()}
        return Side(
            label,
            dumps.device,
            dumps.precision,
            limit,
            lambda name: load_tensor(files[name]) if name in files else None,
            True,
        )

    sides = [Side("A", _describe(a, last_a), a.precision, limit, lambda name: read(files_a, name, last_a))]
    sides += [tuned(label, dumps) for label, dumps in [("A tuned", a), ("B tuned", b)] if dumps.tuned]
    result = Comparison(f"{a.folder} against {b.folder}", f"B: {_describe(b, last_b)}", sides)
    result.shapes = dict.fromkeys(shared if common else ordered, ())
    if alone := [name for name in ordered if name not in shared]:
        advice = "They were left out." if common else "They count as missing; --common leaves them out."
        result.notes.append(f"{len(alone)} layers are in one folder only, the first {alone[0]!r}. {advice}")

    def expected(name: str) -> Value:
        return read(files_b, name, last_b)

    logits = {key(name): key(source) for name, source in (a.logits | b.logits).items()}
    if not logits and len(shared) > 1 and _squashes(expected(shared[-2]), expected(shared[-1])):
        logits = {shared[-1]: shared[-2]}
    result.check_layers(((name, expected(name)) for name in ordered), logits, (), observers)
    if not isinstance(image := expected(shared[0]), str) and image.ndim == 4 and image.size:
        result.image = image[0]
    if shared[-1] == list(ordered)[-1]:
        _check_masks(result, shared[-1], expected(shared[-1]), mask_tolerance)
    return result


def _open(folder: Path) -> Dumps:
    """A dump folder, or the only one under a folder that `infer` wrote."""
    inner = sorted(
        index.parent
        for pattern in ("*", "*/*")
        for index in folder.glob(f"{pattern}/{INDEX}")
        if not any(part.startswith(".") for part in index.relative_to(folder).parts)
    )
    from_infer = (folder / "run.json").exists() or (folder / "input.npy").exists()
    if inner and from_infer:
        if len(inner) > 1:
            raise InputError(f"{folder} holds several dump folders. Name one: {', '.join(map(str, inner))}.")
        folder = inner[0]
    if not (dumps := Dumps.open(folder)).layers:
        raise InputError(f"{folder} holds no .npy files. Name a dump folder, such as results/image/cpu.")
    return dumps


def _describe(dumps: Dumps, channels_last: bool) -> str:
    return f"{dumps.folder} ({dumps.device or ('NHWC' if channels_last else 'NCHW')})"


def _as_nchw(value: Value, channels_last: bool) -> Value:
    """Also takes one image without its batch axis, and N×C."""
    if isinstance(value, str):
        return value
    if value.ndim == 2:
        return value[:, :, None, None]
    value = value[None] if value.ndim == 3 else value
    return value.transpose(0, 3, 1, 2) if channels_last and value.ndim == 4 else value


def _layouts(a: Dumps, b: Dumps, files: list[tuple[Path, Path]]) -> tuple[bool, bool]:
    """Whether each folder has its channels last: judged by shapes, then by values, then by looks."""
    loaded = ((load_tensor(first), load_tensor(second)) for first, second in files)
    arrays = [(x, y) for x, y in loaded if not isinstance(x, str) and not isinstance(y, str)]

    def misfit(layouts: tuple[bool, bool]) -> tuple[int, float, int]:
        pairs = [
            (np.asarray(_as_nchw(x, layouts[0])), np.asarray(_as_nchw(y, layouts[1]))) for x, y in arrays
        ]
        equal = [(x, y) for x, y in pairs if x.shape == y.shape and x.ndim == 4]
        error = measure(*equal[0]).error if equal else 0.0
        return -len(equal), error, equal[-1][1].shape[1] if equal else 0  # an output has few channels

    choices = [[False] if dumps.indexed else [False, True] for dumps in (a, b)]
    return min(product(choices[0], choices[1]), key=misfit)


def _squashes(logits: Value, output: Value) -> bool:
    """Whether the output is the sigmoid or the softmax of the logits."""
    if isinstance(logits, str) or isinstance(output, str) or logits.ndim != 4 or not logits.size:
        return False
    rules = ops.Activation("sigmoid"), ops.Softmax()
    return any(measure(evaluate(op, logits.astype(np.float32)), output).passes(1e-2) for op in rules)


def _check_masks(result: Comparison, name: str, output: Value, tolerance: float) -> None:
    """The masks of the last layer, if it looks like an output: one channel, or probabilities."""
    if isinstance(output, str) or output.ndim != 4 or not output.size or not np.isfinite(output).all():
        return
    probabilities = output.min() >= 0 and output.max() <= 1
    if not probabilities and output.shape[1] > 1:
        return

    def mask_of(values: Array) -> tuple[Array, Array]:  # a batch's images lie one below the other
        return decide(np.concatenate(list(values), 1).astype(np.float32), 0.5 if probabilities else 0.0)

    expected, margin = mask_of(output)
    result.masks["B"], ties = expected, margin <= TOLERANCE["fp32"] * peak_of(output)
    for side in result.sides:
        if isinstance(value := side.get(name), np.ndarray) and value.shape == output.shape:
            mask = result.masks[side.label] = mask_of(value)[0]
            result.mask_checks.append(check_mask(side.label, mask, "B", expected, ties, tolerance))
