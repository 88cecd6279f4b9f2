"""Compares two dump folders, from any machine or program. The second is the reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from unetcl.backends.engine import TOLERANCE
from unetcl.backends.numpy import evaluate
from unetcl.errors import InputError
from unetcl.graph import ops
from unetcl.validate.compare import Comparison, Observer, Side, Value, check_output_masks
from unetcl.validate.dumps import INDEX, Dumps, load_tensor, safe_name
from unetcl.validate.matching import partners
from unetcl.validate.measure import MASK_TOLERANCE, measure


def compare_folders(
    first: Path,
    second: Path,
    *,
    tolerance: float | None = None,
    mask_tolerance: float = MASK_TOLERANCE,
    common: bool = False,
    by_value: bool = False,
    observers: Sequence[Observer] = (),
) -> Comparison:
    """With `common`, a layer that only one folder has is left out; otherwise it fails.

    With `by_value`, names count for nothing, and each of B's layers is compared with its like in A.
    """
    a, b = _open(first), _open(second)
    if a.folder.samefile(b.folder):
        raise InputError(f"Both folders are {a.folder}, which proves nothing. Name two different folders.")
    # A plain folder knows a layer only by its file name.
    key: Callable[[str], str] = str if a.indexed and b.indexed else safe_name
    files_a, files_b = ({key(name): path for name, path in dumps.layers.items()} for dumps in (a, b))
    precision = "fp16" if "fp16" in (a.precision, b.precision) else "fp32"
    limit = TOLERANCE[precision] if tolerance is None else tolerance
    rank = (
        3 if any(np.ndim(load_tensor(next(iter(files.values())))) == 5 for files in (files_a, files_b)) else 2
    )
    notes = []
    if by_value:
        count, a = len(files_b), replace(a, tuned={}, logits={})
        files_a, files_b = _paired(a, b, rank, limit)
        notes.append(f"{len(files_b)} of B's {count} layers were compared, each with the most similar in A.")
    if not (shared := [name for name in files_b if name in files_a]):
        raise InputError(
            f"The folders have no layer in common: {a.folder} starts with {next(iter(a.layers))!r}, and "
            f"{b.folder} with {next(iter(b.layers))!r}. Name each file <layer>.npy or NNN_<layer>.npy, "
            "or match the layers with --by-value."
        )
    numbered = all(path.name.partition("_")[0].isdecimal() for path in files_b.values())
    ordered = (
        files_b | files_a if b.indexed or by_value or (numbered and not a.indexed) else files_a | files_b
    )
    shared = [name for name in ordered if name in shared]
    last_a, last_b = _layouts(a, b, rank, [(files_a[name], files_b[name]) for name in shared])

    def read(files: dict[str, Path], name: str, channels_last: bool) -> Value:
        return _as_nchw(load_tensor(files[name]), channels_last, rank) if name in files else "missing dump"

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
    result = Comparison(f"{a.folder} against {b.folder}", f"B: {_describe(b, last_b)}", sides, notes=notes)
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
    if not isinstance(image := expected(shared[0]), str) and image.ndim == rank + 2 and image.size:
        result.image = image[0]
    if shared[-1] == list(ordered)[-1]:
        check_output_masks(result, shared[-1], expected(shared[-1]), mask_tolerance)
    if precision == "fp16" and not result.passed and tolerance is None:
        result.notes.append(
            "Only `unetcl compare DIR`, with the model, can tell whether fp16's rounding explains this."
        )
    return result


def _paired(a: Dumps, b: Dumps, rank: int, tolerance: float) -> tuple[dict[str, Path], dict[str, Path]]:
    """Each folder's files, under the names of B's layers, in the layout by which most of them agree."""

    def tensors(dumps: Dumps, channels_last: bool) -> dict[str, Value]:
        return {name: _as_nchw(load_tensor(path), channels_last, rank) for name, path in dumps.layers.items()}

    ways = (partners(tensors(a, x), tensors(b, y), tolerance) for x, y in _possible_layouts(a, b))
    pairs = max(ways, key=lambda pairs: sum(map(bool, pairs.values())))
    if not any(pairs.values()):
        raise InputError(
            f"No layer of {b.folder} has the shape of one in {a.folder}. Use the same input for both."
        )
    files_a = {safe_name(name): a.layers[partner] for name, partner in pairs.items() if partner}
    return files_a, {safe_name(name): b.layers[name] for name in pairs}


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
    return f"{dumps.folder} ({dumps.device or ('channels last' if channels_last else 'channels first')})"


def _as_nchw(value: Value, channels_last: bool, rank: int) -> Value:
    """Or NCDHW. Also takes one image without its batch axis, and N×C."""
    if isinstance(value, str):
        return value
    if value.ndim == 2:
        return value.reshape(*value.shape, *(1,) * rank)
    value = value[None] if value.ndim == rank + 1 else value
    return np.moveaxis(value, -1, 1) if channels_last and value.ndim == rank + 2 else value


def _possible_layouts(a: Dumps, b: Dumps) -> list[tuple[bool, bool]]:
    first, second = ([False] if dumps.indexed else [False, True] for dumps in (a, b))
    return list(product(first, second))


def _layouts(a: Dumps, b: Dumps, rank: int, files: list[tuple[Path, Path]]) -> tuple[bool, bool]:
    """Whether each folder has its channels last: judged by shapes, then by values, then by looks."""
    loaded = ((load_tensor(first), load_tensor(second)) for first, second in files)
    arrays = [(x, y) for x, y in loaded if not isinstance(x, str) and not isinstance(y, str)]

    def misfit(layouts: tuple[bool, bool]) -> tuple[int, float, int]:
        pairs = [
            (np.asarray(_as_nchw(x, layouts[0], rank)), np.asarray(_as_nchw(y, layouts[1], rank)))
            for x, y in arrays
        ]
        equal = [(x, y) for x, y in pairs if x.shape == y.shape and x.ndim == rank + 2]
        error = measure(*equal[0]).error if equal else 0.0
        return -len(equal), error, equal[-1][1].shape[1] if equal else 0  # an output has few channels

    return min(_possible_layouts(a, b), key=misfit)


def _squashes(logits: Value, output: Value) -> bool:
    """Whether the output is the sigmoid or the softmax of the logits."""
    if isinstance(logits, str) or isinstance(output, str) or logits.ndim not in (4, 5) or not logits.size:
        return False
    rules = ops.Activation("sigmoid"), ops.Softmax()
    return any(measure(evaluate(op, logits.astype(np.float32)), output).passes(1e-2) for op in rules)
