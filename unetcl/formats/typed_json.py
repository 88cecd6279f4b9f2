"""Dataclasses to strict JSON and back, checked against their annotations."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from unetcl.formats.recipe import changed_fields
from unetcl.graph.shape import Array

Table = dict[str, Any]
_CLASS = "class"  # names a dataclass within another, where the annotation may allow several


def plain(value: Any) -> Any:
    """For JSON. It has no infinity, so that becomes a string."""
    if is_dataclass(value):
        return {_CLASS: type(value).__name__} | plain_fields(changed_fields(value))
    if isinstance(value, tuple | list | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def plain_fields(values: Table) -> Table:
    return {name: plain(value) for name, value in values.items()}


def parse(text: bytes) -> Any:
    """JSON in any Unicode encoding. Raises ValueError."""

    def unique(pairs: list[tuple[str, Any]]) -> Table:
        if len(table := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
        return table

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def instance(cls: Any, table: Table, array: Callable[[str], Array] | None = None) -> Any:
    """A dataclass from its fields; those with a default may be absent. `array` loads one by its name."""
    if unknown := sorted(table.keys() - {field.name for field in fields(cls)}):
        raise ValueError(f"{cls.__name__} has no field {unknown[0]!r}")
    return cls(
        **{
            field.name: array(get(table, field.name, str))
            if array and field.type == Array
            else get(table, field.name, field.type)
            for field in fields(cls)
            if field.name in table or field.default is field.default_factory is MISSING
        }
    )


def get(table: Table, key: str, kind: Any) -> Any:
    """An entry as the annotated type. Raises ValueError with the reason."""
    if key not in table:
        raise ValueError(f"{key!r} is missing")
    try:
        return _typed(table[key], kind)
    except TypeError:
        choices = f" (it is one of {', '.join(map(str, get_args(kind)))})" * (get_origin(kind) is Literal)
        raise ValueError(f"{key!r} cannot be {json.dumps(table[key])[:60]}{choices}") from None


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _typed(value: Any, kind: Any) -> Any:
    """Raises TypeError."""
    if type(value) is kind and (kind in (str, bool, dict, NoneType) or (kind is int and abs(value) < 2**31)):
        return value
    origin, parts = _parts(kind)
    if origin in (Union, UnionType):
        if value is None and NoneType in parts:
            return None
        for part in parts:
            with suppress(TypeError):
                return _typed(value, part)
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
    elif (
        isinstance(value, dict) and is_dataclass(kind) and value.get(_CLASS) == getattr(kind, "__name__", "")
    ):
        return instance(kind, {name: item for name, item in value.items() if name != _CLASS})
    raise TypeError
