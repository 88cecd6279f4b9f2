"""The manifest of an extracted model: a Source as JSON, with its arrays in files of their own.

Ops and the recipe are written and read through their dataclass fields, so a new one needs no code here.
Version 2 added volumes, `recipe` and `output_names`; without those, it is version 1.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unetcl import __version__
from unetcl.errors import ModelError
from unetcl.formats.recipe import Preprocessing, Recipe, changed_fields
from unetcl.formats.source import Source
from unetcl.formats.typed_json import get, instance, plain, plain_fields
from unetcl.graph import Graph, Node, ops
from unetcl.graph.shape import Array
from unetcl.npy import npy_header

FORMAT = "unetcl-model"
VERSION = 2
ARRAY_NAME = re.compile(r"\w[\w.-]*\.npy", re.ASCII)
OPS = {name: op for name, op in vars(ops).items() if isinstance(op, type) and is_dataclass(op)}
Manifest = dict[str, Any]


class Entry(NamedTuple):
    """One array's file."""

    file: str
    shape: tuple[int, ...]
    sha256: str


def encode(source: Source) -> tuple[Manifest, dict[str, Array]]:
    """The manifest, and the arrays by file name."""
    arrays: dict[str, Array] = {}
    taken: set[str] = set()

    def stored(node: Node, name: str, kind: Any) -> Any:
        value = getattr(node.op, name)
        if isinstance(value, np.ndarray) and kind == Array:
            file = _file_name(node.part_of or node.name, name, taken)
            arrays[file] = np.ascontiguousarray(value, "<f4")
            return file
        return plain(kind(value) if kind in (bool, int, float) else value)

    nodes = [
        {
            "name": node.name,
            "op": type(node.op).__name__,
            "inputs": list(node.inputs),
            "part_of": node.part_of,
            "fields": {name: stored(node, name, kind) for name, kind in _kinds(node.op).items()},
        }
        for node in source.graph
    ]
    recipe = changed_fields(source.recipe)
    recipe.pop("preprocessing", None)  # stands whole at the top, where users edit it
    manifest = {
        "format": FORMAT,
        "format_version": VERSION,
        "unetcl": __version__,
        "name": source.name,
        "source": {"format": source.format, "sha256": source.sha256},
        "preprocessing": plain_fields(vars(source.recipe.preprocessing)),
        "recipe": plain_fields(recipe),
        "output_names": list(source.output_names),
        "trained_size": plain(source.trained_size),
        "notes": list(source.notes),
        "graph": {"outputs": list(source.graph.outputs), "nodes": nodes},
        "arrays": {file: {"shape": list(a.shape), "sha256": _file_hash(a)} for file, a in arrays.items()},
    }
    return manifest, arrays


def _kinds(op: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(op)}


def fingerprint(manifest: Manifest) -> str:
    """A hash of the graph and every weight, however they were read."""
    text = json.dumps([manifest["graph"], manifest["arrays"]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _file_name(layer: str, field: str, taken: set[str]) -> str:
    """A name that is safe on every file system, and new even to one that ignores case."""
    stem = re.sub(r"[^\w.-]", "_", layer, flags=re.ASCII).lstrip("._-")[-100:].lstrip(".-") or "layer"
    stem = re.sub(r"^(con|prn|aux|nul|com\d|lpt\d)\.", r"\1_", stem, flags=re.IGNORECASE)
    name, count = f"{stem}_{field}.npy", 1
    while name.lower() in taken:
        count += 1
        name = f"{stem}-{count}_{field}.npy"
    taken.add(name.lower())
    return name


def _file_hash(array: Array) -> str:
    digest = hashlib.sha256(npy_header(array.shape, array.dtype))
    digest.update(array.data)
    return digest.hexdigest()


def decode(manifest: Manifest, load: Callable[[Entry], Array]) -> Source:
    """The Source that a manifest describes. Raises ValueError with the reason if it describes none."""
    if not 1 <= (version := get(manifest, "format_version", int)) <= VERSION:
        raise ValueError(f"'format_version' must be from 1 to {VERSION}")
    if version == 1:
        manifest = {"recipe": {}, "output_names": []} | manifest
    origin, layout, table = (get(manifest, key, dict) for key in ("source", "graph", "arrays"))

    def array(file: str) -> Array:
        if not ARRAY_NAME.fullmatch(file):
            raise ValueError(f"{file!r} is not the name of a .npy file in this folder")
        entry = get(table, file, dict)
        return load(Entry(file, get(entry, "shape", tuple[int, ...]), get(entry, "sha256", str)))

    nodes = tuple(_node(node, array) for node in get(layout, "nodes", tuple[dict, ...]))
    try:
        graph = Graph(nodes, get(layout, "outputs", tuple[str, ...]))
    except ModelError as error:
        raise ValueError(str(error).rstrip(".")) from None
    preprocessing = instance(Preprocessing, get(manifest, "preprocessing", dict))
    if not np.isfinite([*(preprocessing.mean or ()), *(preprocessing.std or ())]).all():
        raise ValueError("'mean' and 'std' must be finite")
    trained_size = get(manifest, "trained_size", tuple[int, ...] | None)
    if min(preprocessing.std or [1]) <= 0 or min(trained_size or [1]) <= 0:
        raise ValueError("'std' and 'trained_size' must be above zero")
    if trained_size is not None and len(trained_size) != graph.rank:
        raise ValueError(f"'trained_size' must have {graph.rank} numbers")
    output_names = get(manifest, "output_names", tuple[str, ...])
    if len(output_names) not in (0, len(graph.outputs)):
        raise ValueError("'output_names' must be empty, or name every output")
    return Source(
        name=get(manifest, "name", str),
        graph=replace(graph, fingerprint=fingerprint(manifest)),
        format=get(origin, "format", str),
        sha256=get(origin, "sha256", str),
        recipe=replace(instance(Recipe, get(manifest, "recipe", dict)), preprocessing=preprocessing),
        trained_size=trained_size,
        notes=get(manifest, "notes", tuple[str, ...]),
        output_names=output_names,
    )


def _node(table: dict[str, Any], array: Callable[[str], Array]) -> Node:
    name = get(table, "name", str)
    try:
        if (kind := get(table, "op", str)) not in OPS:
            raise ValueError(f"unetcl {__version__} has no op {kind!r}")
        op = instance(OPS[kind], get(table, "fields", dict), array)
        inputs = get(table, "inputs", tuple[str, ...])
        _check(op, len(inputs))
        return Node(name, op, inputs, get(table, "part_of", str | None))
    except ValueError as reason:
        raise ValueError(f"in layer {name!r}, {reason}") from None


def _check(op: Any, inputs: int) -> None:
    """What the shape rules and the kernels take for granted."""
    if inputs not in op.input_counts:
        raise ValueError(f"{type(op).__name__} cannot take {inputs} inputs")
    values = vars(op)
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    ranked = all(
        array.size and array.ndim in ((4, 5) if name == "weights" else (1,)) for name, array in arrays.items()
    )
    if not ranked or len({len(array) for array in arrays.values()}) > 1:
        raise ValueError(
            f"the arrays do not fit: { ({name: array.shape for name, array in arrays.items()}) }"
        )
    for name in "channels", "groups", "kernel", "stride", "dilation", "size", "scale":
        if name not in arrays and (value := values.get(name)) is not None:
            numbers = value if isinstance(value, tuple) else (value,)
            if not all(number is None or 0 < number < 2**31 for number in numbers):
                raise ValueError(f"{name!r} must be above zero and below 2³¹")
    if isinstance(padding := values.get("padding"), tuple) and min(padding) < 0:
        raise ValueError("'padding' must not be negative")
    if "weights" in arrays and len(op.weights) % op.groups:
        raise ValueError(f"{len(op.weights)} channels do not divide into {op.groups} groups")
    if not 0 <= values.get("epsilon", 0) < math.inf:
        raise ValueError("'epsilon' must be finite and not negative")
