"""Compares the dumps of a folder's last `infer` with NumPy, with each other and with PyTorch."""

import importlib.util
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends import open_engine
from unetcl.backends.engine import TOLERANCE
from unetcl.backends.numpy import NumpyEngine, evaluate
from unetcl.errors import DeviceError, InputError, ModelError
from unetcl.formats.source import ReadOptions, Source
from unetcl.graph import Graph
from unetcl.graph.geometry import Geometry
from unetcl.graph.output import with_activation
from unetcl.graph.shape import Array
from unetcl.validate.compare import Comparison, MaskCheck, Observer, Side, Value, check_mask, decide
from unetcl.validate.dumps import INDEX, Dumps, load_tensor
from unetcl.validate.isolate import isolated_blocks, isolated_layers
from unetcl.validate.measure import KERNEL_TOLERANCE, MASK_TOLERANCE, logits_of, peak_of

RUN_VERSION = 1


class RunDevice(NamedTuple):
    label: str
    selector: str
    description: str
    precision: Any


class Run(NamedTuple):
    """What run.json says."""

    folder: Path  # holds input.npy, and a dump folder for each device
    image: str
    window: list[int] | None
    devices: list[RunDevice]
    model: str | None  # None for the demo
    sha256: str
    read_options: ReadOptions
    options: dict[str, Any]


def read_run(results: Path) -> Run:
    path = results / "run.json"
    if not path.is_file():
        if (results / INDEX).exists() or any(results.glob("[0-9]*.npy")):
            raise InputError(
                f"{results} is one dump folder. Name a second, or the folder that holds run.json."
            )
        raise InputError(f"There is no {path}. Run `unetcl infer IMAGE` first, or name the folder it wrote.")
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format_version"] > RUN_VERSION:
            raise InputError(f"{path} was written by a newer unetcl. Upgrade unetcl to read it.")
        if not (dumps := record["dumps"]):
            raise InputError(f"The last run in {results} wrote no dumps. Run `unetcl infer IMAGE --dump`.")
        entries, model = {entry["label"]: entry for entry in record["devices"]}, record["model"]
        devices = [
            RunDevice(*(str(entries[label][key]) for key in RunDevice._fields)) for label in dumps["devices"]
        ]
        if not devices or any(device.precision not in TOLERANCE for device in devices):
            raise ValueError
        return Run(
            results / dumps["folder"],
            Path(dumps["image"]).name,
            dumps["window"] and [int(edge) for edge in dumps["window"]],
            devices,
            model["path"] and str(model["path"]),
            model["sha256"],
            ReadOptions(**model["read_options"]),
            dict(record["options"]),
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not unetcl's. Run `unetcl infer IMAGE` again.") from None


def _open_model(run: Run, weights: str | None) -> Source:
    from unetcl.formats import demo
    from unetcl.formats.open import open_model

    path = weights or run.model
    try:
        source = (
            open_model(Path(path), ReadOptions() if Path(path).is_dir() and weights else run.read_options)
            if path
            else demo.open_demo()
        )
    except ModelError as error:
        if weights:
            raise
        raise ModelError(
            f"The last run's model is needed. {error} If it has moved, name it with -w."
        ) from None
    if source.sha256 != run.sha256:
        raise ModelError(
            f"{path or 'The demo model'} is not the model that the last run used: its hash differs. "
            "Run `unetcl infer` again, or name that model with -w."
        )
    return source


def compare_run(
    results: Path,
    *,
    weights: str | None = None,
    isolate: bool = False,
    torch: bool | None = None,
    tolerance: float | None = None,
    mask_tolerance: float = MASK_TOLERANCE,
    observers: Sequence[Observer] = (),
) -> Comparison:
    """`torch` of None uses PyTorch where it is installed."""
    run = read_run(results)
    source = _open_model(run, weights)
    graph, x = source.graph, load_tensor(run.folder / "input.npy")
    if isinstance(x, str) or x.ndim != 4:
        raise InputError(f"{run.folder / 'input.npy'} is missing or damaged. Run `unetcl infer` again.")
    x, oracle = np.array(x, np.float32), NumpyEngine(graph)
    result = Comparison(f"{run.image} through {source.name}", oracle.description, [], isolated=isolate)
    result.shapes = dict.fromkeys(graph.layers, ())
    result.image = (
        x[0, ::-1] if source.recipe.preprocessing.channel_order == "bgr" and x.shape[1] == 3 else x[0]
    )
    if run.window:
        result.notes.append("The dumps cover rows {0} to {2} and columns {1} to {3}.".format(*run.window))

    reference: Iterator[tuple[str, Array]] = ((node.name, value) for node, value in oracle.tensors(x))
    kept = dict(reference) if isolate else {}
    sides = [
        side
        for device in run.devices
        for side in (_isolated(graph, device, kept) if isolate else _stored(graph, device, run.folder))
    ]
    pairs = [
        (b, a)
        for a, b in combinations([s for s in sides if not s.tuned], 2)
        if "numpy" not in (a.label, b.label)
    ]
    if all(side.label != "torch" for side in sides):
        sides += _torch(graph, x, kept, torch, result.notes)
    if tolerance is not None:
        sides = [side._replace(tolerance=tolerance) for side in sides]
        pairs = [(a._replace(tolerance=tolerance), b._replace(tolerance=tolerance)) for a, b in pairs]
    result.sides = sides
    _note_what_is_unchecked(result, run)

    outputs: dict[str, dict[str, Value]] = {}

    def keep_outputs(name: str, expected: Value, found: Mapping[str, Value]) -> None:
        if name in graph.outputs:
            outputs[name] = {"reference": expected, **found}

    result.check_layers(kept.items() or reference, logits_of(graph), pairs, [keep_outputs, *observers])
    if not isolate:
        _check_masks(result, run, graph, outputs, x.shape[2:], mask_tolerance)
    return result


def _stored(graph: Graph, device: RunDevice, folder: Path) -> Iterator[Side]:
    folder /= device.label
    dumps = Dumps.open(folder) if folder.is_dir() else Dumps(folder, {})

    def layer(name: str) -> Value:
        return load_tensor(dumps.layers[name]) if name in dumps.layers else "missing dump"

    def tuned(name: str) -> Value | None:
        if not dumps.indexed:  # nothing says which tensors there should be
            return f"missing {INDEX}" if name == graph.layers[-1] else None
        return load_tensor(dumps.tuned[name]) if name in dumps.tuned else None

    side = Side(device.label, device.description, device.precision, TOLERANCE[device.precision], layer)
    yield side
    if device.label not in ("numpy", "torch"):
        yield side._replace(label=f"{device.label} tuned", get=tuned, tuned=True)


def _isolated(graph: Graph, device: RunDevice, reference: Mapping[str, Array]) -> Iterator[Side]:
    engine: Any = open_engine(graph, device.selector, device.precision)
    if engine.kind == "numpy" != device.label:
        raise DeviceError(f"--isolate runs on the last run's devices, and {device.description} is not here.")
    # In fp16 the reference's input is rounded first, and a layer may magnify that.
    limit = KERNEL_TOLERANCE["fp32"] if engine.precision == "fp32" else TOLERANCE["fp16"]
    side = Side(device.label, engine.description, engine.precision, limit, isolated_layers(engine, reference))
    yield side
    if engine.kind in ("cpu", "gpu"):
        get = isolated_blocks(engine, reference)
        yield Side(
            f"{device.label} tuned",
            engine.description,
            engine.precision,
            TOLERANCE[engine.precision],
            get,
            True,
        )


def _torch(
    graph: Graph, x: Array, reference: Mapping[str, Array], wanted: bool | None, notes: list[str]
) -> Iterator[Side]:
    if wanted is False or not (wanted or _has_torch()):
        return
    try:
        engine = open_engine(graph, "torch")
    except (DeviceError, OSError) as error:
        if wanted:
            raise
        notes.append(f"PyTorch was left out. {error}")
        return
    layers = engine.layers(x)
    get: Callable[[str], Value | None] = (
        isolated_layers(engine, reference) if reference else lambda name: next(layers)[1]
    )
    yield Side(
        "torch", engine.description, "fp32", (KERNEL_TOLERANCE if reference else TOLERANCE)["fp32"], get
    )


def _has_torch() -> bool:
    try:
        return importlib.util.find_spec("torch") is not None
    except (ImportError, ValueError):
        return False


def _note_what_is_unchecked(result: Comparison, run: Run) -> None:
    if all(side.label == "numpy" for side in result.sides):
        result.unproven = (
            "the last run used NumPy alone, and NumPy against itself shows nothing. "
            "Run it on an OpenCL device (see `unetcl devices`), or install PyTorch."
        )
    elif all(device.label in ("numpy", "torch") for device in run.devices):
        result.notes.append("The last run used no OpenCL device, so no kernel was checked.")


def _check_masks(
    result: Comparison,
    run: Run,
    graph: Graph,
    outputs: Mapping[str, Mapping[str, Value]],
    size: tuple[int, ...],
    tolerance: float,
) -> None:
    """The mask that each side's outputs give, and the masks that `infer` wrote, against NumPy's."""
    threshold = run.options.get("threshold")
    threshold = 0.5 if threshold is None else threshold
    whole = with_activation(graph, run.options.get("activation") or "auto")

    def probabilities(label: str) -> Array | None:
        values: dict[str, Any] = {name: found.get(label) for name, found in outputs.items()}
        shapes = [getattr(value, "shape", None) for value in values.values()]
        if len(values) < len(set(graph.outputs)) or shapes != [result.shapes[name] for name in values]:
            return None
        for node in whole.nodes[len(graph.nodes) :]:
            values[node.name] = evaluate(node.op, *(values[name] for name in node.inputs))
        return values[whole.outputs[0]][0]

    if (output := probabilities("reference")) is None:
        return
    expected, margin = decide(output, threshold)
    ties = margin <= TOLERANCE["fp32"] * peak_of(output)
    result.masks["NumPy"] = expected
    for side in result.sides:
        if (found := probabilities(side.label)) is not None:
            mask = result.masks[side.label] = decide(found, threshold)[0]
            result.mask_checks.append(check_mask(side.label, mask, "NumPy", expected, ties, tolerance))
    written = {
        f"{d.label}/mask.png": _read_mask(run.folder / d.label / "mask.png", len(output)) for d in run.devices
    }
    first, first_mask = next(iter(written.items()))
    for label, stored in written.items():
        if isinstance(stored, str):
            result.mask_checks.append(MaskCheck(label, "NumPy", problem=stored))
        elif run.window or expected.shape != size or any(Geometry.of(whole).fit(*stored.shape[:2])[:2]):
            if label != first:  # the pixels are not those of the dumps, so only the devices can be compared
                result.mask_checks.append(check_mask(label, stored, first, first_mask, None, tolerance))
        else:
            crop = np.s_[: stored.shape[0], : stored.shape[1]]  # less the padding
            result.mask_checks.append(
                check_mask(label, stored, "NumPy", expected[crop], ties[crop], tolerance)
            )


def _read_mask(path: Path, classes: int) -> Value:
    from unetcl.images.read import open_stored

    if not path.is_file():
        return "missing mask"
    try:
        with open_stored(path) as image:  # a palette's indices, not its colours
            mask = image.read()[..., 0]
    except InputError:
        return "unreadable mask"
    return (mask > 0).astype(np.uint8) if classes == 1 else mask
