"""Keeps plans on disk beside the model's packed weights. On a processor, making one takes as long as a run.

An entry is in pickle's format, but may name only the classes of plain data that make up a plan.
"""

import io
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache as memoized
from pathlib import Path
from typing import Any

import numpy as np

from unetcl import cache
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Table
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime.buffers import Constants

_PLACES = 64  # for each model, so that images of ever new sizes do not fill the disk
_DATA = Plan, Memory, Table, tuple, int, set, defaultdict, np.ndarray, np.dtype, np.generic


class StoredPlan:
    """The entry for `planner.tuned(*arguments)`."""

    def __init__(self, constants: Constants, planner: Planner, *arguments: Any) -> None:
        assert constants.folder
        self._constants, self._make = constants, memoized(lambda: planner.tuned(*arguments))
        self._name = cache.name_for(_described(planner), arguments).encode()
        self._path: Path = constants.folder / f"plan-{int(self._name, 16) % _PLACES}"
        self._found = False

    def plan(self) -> Plan:
        """The stored one, or else a new one."""
        if (stored := cache.read(self._path)) and stored.read(len(self._name)) == self._name:
            with suppress(Exception):  # which is all that pickle promises for damaged data
                plan = _Unpickler(stored, self._make).load()
                self._found = True
                return plan
        return self._make()

    def keep(self) -> None:
        """Once the plan has been bound, so that its large constants have files of their own."""
        if not self._found and cache.has_room(self._path.parent):
            _Pickler(file := io.BytesIO(), self._constants).dump(self._make().bare())
            cache.write(self._path, self._name, file.getbuffer())


def _described(planner: Planner) -> tuple[Any, ...]:
    """What a plan depends on beside the weights. A fingerprint leaves out the ops that a recipe adds."""
    nodes = [
        (
            node.name,
            node.inputs,
            type(node.op),
            [v for v in vars(node.op).values() if type(v) is not np.ndarray],
        )
        for node in planner.graph
    ]
    families = [(family.name, family.tuned) for family in planner.families]
    return nodes, planner.graph.outputs, planner.hardware, planner.layout, families


class _Pickler(pickle.Pickler):
    """A small constant becomes a part of the plan, and a large one is known by its key."""

    def __init__(self, file: io.BytesIO, constants: Constants) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._constants = constants

    def persistent_id(self, value: Any) -> Any:
        return value.key if isinstance(value, Constant) and self._constants.has_file(value) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Constant):
            return Table, (value.make(),)
        if isinstance(value, np.number | np.bool_):
            return type(value), (value.item(),)
        if isinstance(value, np.ndarray | np.generic):
            return np.ndarray, (value.shape, value.dtype, bytearray(value.tobytes()))
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, make_plan: Callable[[], Plan]) -> None:
        super().__init__(file)
        self._make_plan = make_plan

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        if not (isinstance(found, type) and issubclass(found, _DATA)):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a plan")
        return found

    def persistent_load(self, key: Any) -> Constant:
        """Only a constant whose file is gone has to be made."""
        make_plan = self._make_plan
        return Constant(key, lambda: next(each for each in make_plan().constants if each.key == key).make())
