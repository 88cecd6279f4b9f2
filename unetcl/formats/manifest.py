"""The manifest of an extracted model: a Source as JSON, with its arrays in files of their own.

Ops are written and read through their dataclass fields, so a new op needs no code here.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import MISSING, asdict, fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np

from unetcl import __version__
from unetcl.errors import ModelError
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph import Graph, Node, ops
from unetcl.graph.shape import Array
from unetcl.npy import npy_header

FORMAT = "unetcl-model"
VERSION = 1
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
        return _plain(kind(value) if kind in (bool, int, float) else value)

    nodes = [
        {
            "name": node.name,
            "op": type(node.op).__name__,
            "inputs": list(node.inputs),
            "part_of": node.part_of,
            "fields": {name: stored(node, name, kind) for name, kind in _kinds(type(node.op)).items()},
        }
        for node in source.graph
    ]
    manifest = {
        "format": FORMAT,
        "format_version": VERSION,
        "unetcl": __version__,
        "name": source.name,
        "source": {"format": source.format, "sha256": source.sha256},
        "preprocessing": {name: _plain(value) for name, value in asdict(source.recipe.preprocessing).items()},
        "trained_size": _plain(source.trained_size),
        "notes": list(source.notes),
        "graph": {"outputs": list(source.graph.outputs), "nodes": nodes},
        "arrays": {file: {"shape": list(a.shape), "sha256": _file_hash(a)} for file, a in arrays.items()},
    }
    return manifest, arrays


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


def _plain(value: Any) -> Any:
    """For strict JSON, which has no infinity."""
    if isinstance(value, tuple | list | np.ndarray):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _kinds(cls: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(cls)}


def parse(text: bytes) -> Any:
    """JSON in any Unicode encoding. Raises ValueError."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
        return table

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def decode(manifest: Manifest, load: Callable[[Entry], Array]) -> Source:
    """The Source that a manifest describes. Raises ValueError with the reason if it describes none."""
    if _get(manifest, "format_version", int) != VERSION:
        raise ValueError(f"'format_version' must be {VERSION}")
    origin, layout, table = (_get(manifest, key, dict) for key in ("source", "graph", "arrays"))

    def array(file: str) -> Array:
        if not ARRAY_NAME.fullmatch(file):
            raise ValueError(f"{file!r} is not the name of a .npy file in this folder")
        entry = _get(table, file, dict)
        return load(Entry(file, _get(entry, "shape", tuple[int, ...]), _get(entry, "sha256", str)))

    nodes = tuple(_node(node, array) for node in _get(layout, "nodes", tuple[dict, ...]))
    try:
        graph = Graph(nodes, _get(layout, "outputs", tuple[str, ...]))
    except ModelError as error:
        raise ValueError(str(error).rstrip(".")) from None
    preprocessing = _instance(Preprocessing, _get(manifest, "preprocessing", dict), array)
    if not np.isfinite([*(preprocessing.mean or ()), *(preprocessing.std or ())]).all():
        raise ValueError("'mean' and 'std' must be finite")
    trained_size = _get(manifest, "trained_size", ops.Pair | None)
    if min(preprocessing.std or [1]) <= 0 or min(trained_size or [1]) <= 0:
        raise ValueError("'std' and 'trained_size' must be above zero")
    return Source(
        name=_get(manifest, "name", str),
        graph=replace(graph, fingerprint=fingerprint(manifest)),
        format=_get(origin, "format", str),
        sha256=_get(origin, "sha256", str),
        recipe=Recipe(preprocessing),
        trained_size=trained_size,
        notes=_get(manifest, "notes", tuple[str, ...]),
    )


def _node(table: dict[str, Any], array: Callable[[str], Array]) -> Node:
    name = _get(table, "name", str)
    try:
        if (kind := _get(table, "op", str)) not in OPS:
            raise ValueError(f"unetcl {__version__} has no op {kind!r}")
        op = _instance(OPS[kind], _get(table, "fields", dict), array)
        inputs = _get(table, "inputs", tuple[str, ...])
        _check(op, len(inputs))
        return Node(name, op, inputs, _get(table, "part_of", str | None))
    except ValueError as reason:
        raise ValueError(f"in layer {name!r}, {reason}") from None


def _instance(cls: Any, table: dict[str, Any], array: Callable[[str], Array]) -> Any:
    """A dataclass from its fields. One that a later release adds has a default, so it may be absent."""
    if unknown := sorted(table.keys() - _kinds(cls).keys()):
        raise ValueError(f"{cls.__name__} has no field {unknown[0]!r}")
    return cls(
        **{
            field.name: array(_get(table, field.name, str))
            if field.type == Array
            else _get(table, field.name, field.type)
            for field in fields(cls)
            if field.name in table or field.default is MISSING
        }
    )


def _get(table: dict[str, Any], key: str, kind: Any) -> Any:
    if key not in table:
        raise ValueError(f"{key!r} is missing")
    try:
        return _typed(table[key], kind)
    except TypeError:
        choices = f" (it is one of {', '.join(get_args(kind))})" if get_origin(kind) is Literal else ""
        raise ValueError(f"{key!r} cannot be {json.dumps(table[key])[:60]}{choices}") from None


def _typed(value: Any, kind: Any) -> Any:
    """A JSON value as the annotated type. Raises TypeError."""
    if type(value) is kind and (kind in (str, bool, dict, NoneType) or (kind is int and abs(value) < 2**31)):
        return value
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for part in parts:
            try:
                return _typed(value, part)
            except TypeError:
                continue
    elif origin is tuple and isinstance(value, list):
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        if len(parts) == len(value):
            return tuple(map(_typed, value, parts))
    elif kind is int and type(value) in (int, float) and abs(value) < 2**31 and value == int(value):
        return int(value)
    elif kind is float and (value in ("inf", "-inf") or (type(value) in (int, float) and abs(value) < 1e308)):
        return float(value)
    elif origin is Literal and value in parts:
        return value
    raise TypeError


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
            if not all(0 < number < 2**31 for number in numbers):
                raise ValueError(f"{name!r} must be above zero and below 2³¹")
    if isinstance(padding := values.get("padding"), tuple) and min(padding) < 0:
        raise ValueError("'padding' must not be negative")
    if "weights" in arrays and len(op.weights) % op.groups:
        raise ValueError(f"{len(op.weights)} channels do not divide into {op.groups} groups")
    if not 0 <= values.get("epsilon", 0) < math.inf:
        raise ValueError("'epsilon' must be finite and not negative")
