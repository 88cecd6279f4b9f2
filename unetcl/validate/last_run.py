"""Compares the dumps of a folder's last `infer` with NumPy, with each other and with PyTorch."""

import importlib.util
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from unetcl.backends import open_engine
from unetcl.backends.engine import TOLERANCE
from unetcl.backends.numpy import NumpyEngine, evaluate
from unetcl.errors import DeviceError, InputError
from unetcl.formats.source import Source
from unetcl.graph import Graph
from unetcl.graph.geometry import Geometry
from unetcl.graph.output import choose_output
from unetcl.graph.shape import Array, by_axis
from unetcl.validate.compare import Comparison, MaskCheck, Observer, Side, Value, check_mask, decide
from unetcl.validate.dumps import INDEX, Dumps, load_tensor
from unetcl.validate.isolate import isolated_blocks, isolated_layers
from unetcl.validate.measure import KERNEL_TOLERANCE, MASK_TOLERANCE, logits_of, peak_of
from unetcl.validate.rounding import FACTOR, Rounding
from unetcl.validate.run_file import Run, RunDevice, model_of, read_run

_NEAR = 3  # times the tolerance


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
    source = model_of(run, weights)
    graph, x = source.graph, load_tensor(run.folder / "input.npy")
    if isinstance(x, str) or x.ndim != graph.rank + 2:
        raise InputError(f"{run.folder / 'input.npy'} is missing or damaged. Run `unetcl infer` again.")
    x, oracle = np.array(x, np.float32), NumpyEngine(graph)
    result = Comparison(f"{run.image} through {source.name}", oracle.description, [], isolated=isolate)
    result.shapes = dict.fromkeys(graph.layers, ())
    result.image = (
        x[0, ::-1] if source.recipe.preprocessing.channel_order == "bgr" and x.shape[1] == 3 else x[0]
    )
    if run.window:
        spans = zip(("slices", "rows", "columns")[-graph.rank :], by_axis(tuple(run.window)), strict=False)
        result.notes.append(f"The dumps cover {', '.join(f'{axis} {a} to {b}' for axis, (a, b) in spans)}.")

    reference: Iterator[tuple[str, Array]] = ((node.name, value) for node, value in oracle.tensors(x))
    kept = dict(reference) if isolate else {}
    rounding = Rounding(graph, x) if tolerance is None else None
    sides = [
        side
        for device in run.devices
        for side in (
            _isolated(graph, device, kept, rounding)
            if isolate
            else _stored(graph, device, run.folder, rounding)
        )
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
        _check_masks(result, run, source, outputs, x.shape[2:], mask_tolerance, rounding)
        if (first := result.first_failure) and first.difference.passes(_NEAR * first.tolerance):
            result.notes.append(
                "The first error is close to the tolerance, as rounding that builds up over many layers "
                "can be. Add --isolate to tell that from a faulty kernel."
            )
    return result


def _stored(graph: Graph, device: RunDevice, folder: Path, rounding: Rounding | None) -> Iterator[Side]:
    folder /= device.label
    dumps = Dumps.open(folder) if folder.is_dir() else Dumps(folder, {})

    def layer(name: str) -> Value:
        return load_tensor(dumps.layers[name]) if name in dumps.layers else "missing dump"

    def tuned(name: str) -> Value | None:
        if not dumps.indexed:  # nothing says which tensors there should be
            return f"missing {INDEX}" if name == graph.layers[-1] else None
        return load_tensor(dumps.tuned[name]) if name in dumps.tuned else None

    def side(label: str, get: Callable[[str], Value | None]) -> Side:
        made = Side(
            label, device.description, device.precision, TOLERANCE[device.precision], get, get is tuned
        )
        if not rounding or device.precision != "fp16":
            return made

        def stored(name: str) -> Array | None:
            # The tuned path's output is that of a whole run, whose steps may not be those that were dumped.
            value = None if made.tuned and name in graph.outputs else get(name)
            return value if isinstance(value, np.ndarray) and value.shape == rounding.shapes[name] else None

        return made._replace(rounding=lambda name: rounding.allowed_in_network(name, stored))

    yield side(device.label, layer)
    if device.label not in ("numpy", "torch"):
        yield side(f"{device.label} tuned", tuned)


def _isolated(
    graph: Graph, device: RunDevice, reference: Mapping[str, Array], rounding: Rounding | None
) -> Iterator[Side]:
    engine: Any = open_engine(graph, device.selector, device.precision)
    if engine.kind == "numpy" != device.label:
        raise DeviceError(f"--isolate runs on the last run's devices, and {device.description} is not here.")

    def side(label: str, limit: float, get: Callable[[str], Value | None], stored: Collection[str]) -> Side:
        made = Side(label, engine.description, engine.precision, limit, get, label != device.label)
        if not rounding or engine.precision != "fp16":
            return made
        given = {name: reference[name] for name in stored}
        return made._replace(rounding=lambda name: rounding.allowed_in_step(name, given.get))

    # In fp16 the reference's input is rounded first, and a layer may magnify that.
    limit = KERNEL_TOLERANCE["fp32"] if engine.precision == "fp32" else TOLERANCE["fp16"]
    yield side(device.label, limit, isolated_layers(engine, reference), graph.layers)
    if engine.kind in ("cpu", "gpu"):
        yield side(f"{device.label} tuned", TOLERANCE[engine.precision], *isolated_blocks(engine, reference))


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
    source: Source,
    outputs: Mapping[str, Mapping[str, Value]],
    size: tuple[int, ...],
    tolerance: float,
    rounding: Rounding | None,
) -> None:
    """The mask that each side's outputs give, and the masks that `infer` wrote, against NumPy's."""
    graph, option = source.graph, run.options.get
    chosen = choose_output(
        graph,
        option("activation") or "auto",
        option("heads") or (),
        bool(option("multi_label")),
        source.output_names,
    )
    threshold = 0.5 if option("threshold") is None or chosen.channels > 1 else run.options["threshold"]

    def probabilities(found: Mapping[str, Value | None]) -> Array | None:
        values: dict[str, Any] = dict(found)
        if any(
            getattr(values.get(name), "shape", None) != result.shapes.get(name, ()) for name in graph.outputs
        ):
            return None
        for node in chosen.graph.nodes[len(graph.nodes) :]:
            values[node.name] = evaluate(node.op, *(values[name] for name in node.inputs))
        return values[chosen.graph.outputs[0]][0, : chosen.mask_channels]

    def of_side(label: str) -> Array | None:
        return probabilities({name: found.get(label) for name, found in outputs.items()})

    if (output := of_side("reference")) is None:
        return
    expected, margin = decide(output, threshold)

    def check(
        label: str, mask: Array, precision: str, against: str = "NumPy", wanted: Value | None = None
    ) -> None:
        """In fp16, as many more pixels may differ as its rounding explains."""
        crop = tuple(map(slice, mask.shape))  # less the padding
        ties = (margin <= TOLERANCE[precision] * peak_of(output))[crop] if wanted is None else None
        made = check_mask(label, mask, against, expected[crop] if wanted is None else wanted, ties, tolerance)
        if not (made.passed or made.problem) and precision == "fp16" and rounding:
            drawn = [each for each in map(probabilities, rounding.outputs) if each is not None]
            share = max(np.mean(decide(each, threshold)[0] != expected) for each in drawn)
            unsure = 0 if wanted is None else np.mean(margin <= TOLERANCE["fp16"] * peak_of(output))
            made = made._replace(tolerance=max(tolerance, float(FACTOR * share + unsure)))
        result.mask_checks.append(made)

    result.masks["NumPy"] = expected
    for side in result.sides:
        if (found := of_side(side.label)) is not None:
            result.masks[side.label] = decide(found, threshold)[0]
            check(side.label, result.masks[side.label], side.precision)
    file = "mask.png" if graph.rank == 2 else "mask.tif"
    written = [(d, _read_mask(run.folder / d.label / file, len(output))) for d in run.devices]
    first, first_mask = written[0]
    for device, stored in written:
        label = f"{device.label}/{file}"
        if isinstance(stored, str):
            result.mask_checks.append(MaskCheck(label, "NumPy", problem=stored))
        elif not (
            run.window or option("after") or expected.shape != size or _is_shifted(chosen.graph, stored)
        ):
            check(label, stored, device.precision)
        elif (
            device is not first
        ):  # the pixels are not those of the dumps, so only the devices can be compared
            precision = min(device.precision, first.precision)
            check(label, stored, precision, f"{first.label}/{file}", first_mask)


def _is_shifted(graph: Graph, mask: Array) -> bool:
    """Whether the mask of an image of this size starts elsewhere than the network's output does."""
    return any(Geometry.of(graph).fit(*mask.shape)[: graph.rank])


def _read_mask(path: Path, classes: int) -> Value:
    from unetcl.images.read import open_stored

    if not path.is_file():
        return "missing mask"
    try:
        with open_stored(path) as image:  # a palette's indices, not its colours
            mask = np.stack([image.read(frame)[..., 0] for frame in range(image.frames)])
    except InputError:
        return "unreadable mask"
    mask = mask if path.suffix == ".tif" else mask[0]
    return (mask > 0).astype(np.uint8) if classes == 1 else mask
