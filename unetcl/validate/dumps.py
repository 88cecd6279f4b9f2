"""Dump folders: NNN_<layer>.npy for each layer, tuned/ for the tuned path's tensors, and index.json."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unetcl import __version__
from unetcl.backends.engine import TOLERANCE, Engine, RunSpec
from unetcl.errors import InputError
from unetcl.graph import Graph, Shape
from unetcl.graph.blocks import written
from unetcl.graph.fusion import fuse
from unetcl.graph.passes import simplify
from unetcl.graph.shape import Array
from unetcl.npy import write_npy
from unetcl.validate.measure import logits_of

FORMAT_VERSION = 1
INDEX = "index.json"
TUNED = "tuned"


def safe_name(layer: str) -> str:
    """The layer's name as part of a file name."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", layer)[:120]


def dump_bytes(graph: Graph, shape: Shape) -> int:
    """About what one device's dumps take: every layer, and the tensors that survive fusion."""
    shapes = graph.shapes(shape)
    steps = fuse(simplify(graph), shapes, [lambda block: not block.features])
    tuned = [name for step in steps for name in written(step)]
    return sum(4 * math.prod(shapes[name]) + 4096 for name in [*graph.layers, *tuned])


def tuned_tensors(engine: Engine, x: Array) -> Iterator[tuple[str, Array]]:
    """The tuned path's tensors. The output comes from `run` itself, which may merge launches."""
    for name, value in engine.tuned_tensors(x):
        if name == engine.graph.outputs[0]:
            with suppress(InputError):  # not finite, which the tensor at hand shows
                value = np.moveaxis(engine.run(np.moveaxis(x, 1, -1), RunSpec()), -1, 1)
        yield name, value


def write_dumps(engine: Engine, x: Array, folder: Path) -> int:
    """Fill an empty folder with the engine's tensors for an NC[D]HW input. Returns the bytes written."""
    layers = engine.graph.layers
    files = {name: f"{number:03d}_{safe_name(name)}.npy" for number, name in enumerate(layers)}
    written: list[Path] = []

    def write(tensors: Iterator[tuple[str, Array]], target: Path) -> list[str]:
        names = []
        for name, value in tensors:
            target.mkdir(parents=True, exist_ok=True)
            written.append(target / files[name])
            write_npy(written[-1], np.asarray(value, np.float32))
            names.append(name)
        return names

    write(engine.layers(x), folder)
    index = {
        "format_version": FORMAT_VERSION,
        "unetcl": __version__,
        "device": engine.description,
        "precision": engine.precision,
        "layers": files,
        "tuned": write(tuned_tensors(engine, x), folder / TUNED),
        "logits": logits_of(engine.graph),
    }
    (folder / INDEX).write_text(json.dumps(index, indent=1), encoding="utf-8")
    return sum(path.stat().st_size for path in [*written, folder / INDEX])


@dataclass(frozen=True)
class Dumps:
    """A dump folder, or any folder of .npy files named after their layers. Listed files may be missing."""

    folder: Path
    layers: dict[str, Path]  # in running order
    tuned: dict[str, Path] = field(default_factory=dict)
    logits: dict[str, str] = field(default_factory=dict)  # see `logits_of`
    device: str = ""
    precision: str = "fp32"
    indexed: bool = False  # written by unetcl, and so NCHW

    @classmethod
    def open(cls, folder: Path) -> "Dumps":
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Name a folder of .npy files, one for each layer.")
        path = folder / INDEX
        if not path.exists():
            return cls(folder, _listed(folder))
        try:
            index = json.loads(path.read_text(encoding="utf-8"))
            if "format_version" not in index:  # another program's file
                return cls(folder, _listed(folder))
            if index["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer unetcl. Upgrade unetcl to read it.")
            layers = {name: folder / Path(file).name for name, file in index["layers"].items()}
            tuned = {name: folder / TUNED / layers[name].name for name in index.get("tuned", ())}
            logits = {name: str(source) for name, source in index.get("logits", {}).items()}
            if (precision := index.get("precision", "fp32")) not in TOLERANCE:
                raise ValueError(precision)
            return cls(folder, layers, tuned, logits, str(index.get("device", "")), precision, True)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{path} is damaged. Run `unetcl infer` again.") from None


def _listed(folder: Path) -> dict[str, Path]:
    """Layers by file name, less any NNN_ prefix; ordered by that, else with conv_2 before conv_10."""

    def natural(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.stem)]

    paths = sorted((path for path in folder.glob("*.npy") if not path.name.startswith(".")), key=natural)
    layers: dict[str, Path] = {}
    for path in paths:
        if layers.setdefault(name := re.sub(r"^\d+_(?=.)", "", path.stem), path) != path:
            raise InputError(f"{layers[name]} and {path.name} both hold layer {name!r}. Remove one.")
    return layers


def load_tensor(path: Path) -> Array | str:
    """The file's array, mapped; or in a few words why there is none."""
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False)
    except FileNotFoundError:
        return "missing dump"
    except Exception:  # NumPy's header parser raises errors of many kinds
        return "unreadable dump"
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiub":
        return "not an array of numbers"
    return np.asarray(values)
