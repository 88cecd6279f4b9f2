"""What the layers of a launch have in common, and the memory in which they describe themselves."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from unetcl.backends.opencl.families.nvidia.general.build import UNIT, Build
from unetcl.backends.opencl.families.nvidia.general.packing import coefficient_units, pack_prologue
from unetcl.backends.opencl.families.nvidia.general.records import (
    ARENA,
    CARD_UNITS,
    CONSTANT,
    FROM_SCALING,
    FROM_TOTALS,
    PROLOGUE,
    TABLES,
    TICKET_WORDS,
    WEIGHTS,
    filled,
)
from unetcl.backends.opencl.planning.plan import Memory, Tensor
from unetcl.graph.blocks import Prologue, Scaling
from unetcl.graph.shape import Array, ceil_div

LARGEST_INLINE_GROUP = 8  # channels of a norm whose readers each work it out from the totals
TOTAL_WORDS = 8

# What jobs wait for: a tensor by its rows, counted through the batch; a scaling or its totals by sample.
Resource = Memory | Scaling


class Jobs(NamedTuple):
    """A layer's jobs, in bands. A band's jobs wait for the same things, and are waited for together."""

    jobs: Array  # those with a `counter` already are not waited for
    bands: Array  # of each job
    reads: Sequence[tuple[Resource, Array, Array]]  # the first and last row that each band needs
    writes: Mapping[Resource, Array]  # the first and last band that write each row
    cycles: float  # that the layer takes on the whole GPU, roughly
    job_cycles: float
    counters: Array | None = None  # of each band, where several share one


class Work(Protocol):
    """One layer of a launch."""

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        """Those that it reads, and those that it writes."""

    def describe(self, space: "Space") -> Jobs: ...


def one_band_each(bands: Array) -> Array:
    return np.stack([bands, bands])


def tensor_fields(tensor: Tensor) -> dict[str, int]:
    batch, channels, height, width = tensor.shape
    return {
        "height": height,
        "width": width,
        "pixels": batch * height * width,
        "planes": ceil_div(channels, 8),
    }


def is_inline(scaling: Scaling) -> bool:
    return bool(scaling.norm and scaling.shape.channels // scaling.norm.groups <= LARGEST_INLINE_GROUP)


class Space:
    """Hands out a launch's tables, weights, arena and state."""

    def __init__(self, build: Build, multiprocessors: int, visible: Sequence[Memory]) -> None:
        self.build, self.multiprocessors = build, multiprocessors
        self.tables: list[Array] = []
        self.constants: dict[Any, tuple[int, Callable[[], Array]]] = {}
        self.table_units = self.weight_units = self.arena_bytes = 0
        self.state_words = TICKET_WORDS
        self.totals_at: dict[Scaling, int] = {}
        self.paths: set[str] = set()
        self.pieces: dict[Resource, list[Memory]] = {}  # of each concatenation, which layers write apart
        self.addresses = {memory: number << 56 for number, memory in enumerate(visible, ARENA + 1)}

    def cycles(self, jobs: int, job_cycles: float) -> tuple[float, float]:
        """Of a layer, and of each of its jobs."""
        return job_cycles * jobs / self.multiprocessors, job_cycles

    def address(self, memory: Memory) -> int:
        """Layers of one launch overlap in time, so the tensors in its arena share no memory."""
        if memory not in self.addresses:
            self.addresses[memory] = ARENA << 56 | self.arena_bytes
            self.arena_bytes += ceil_div(memory.nbytes, 256) * 256
        return self.addresses[memory]

    def written_as(self, resource: Resource) -> list[Resource]:
        """Itself, or else the pieces of a concatenation."""
        if resource not in self.pieces:
            return [resource]
        return [inner for piece in self.pieces[resource] for inner in self.written_as(piece)]

    def table(self, *parts: Array) -> int:
        """Where they start. Each is padded to whole units."""
        start = self.table_units
        for part in parts:
            values = np.ascontiguousarray(part).view(np.uint8).ravel()
            self.tables += values, np.zeros(-len(values) % UNIT, np.uint8)
            self.table_units += ceil_div(len(values), UNIT)
        return start

    def table_address(self, values: Array) -> int:
        return TABLES << 56 | UNIT * self.table(values)

    def record(self, cards: Sequence[Array], tables: Sequence[Array] = ()) -> dict[str, int]:
        """The fields with which a job names it."""
        start, count = self.table(*cards, *tables), sum(card.nbytes for card in cards) // (UNIT * CARD_UNITS)
        return {"record": start, "record_size": self.table_units - start, "cards": count}

    def constant(self, key: Any, units: int, make: Callable[[], Array]) -> int:
        if key not in self.constants:
            self.constants[key] = self.weight_units, make
            self.weight_units += units
        return self.constants[key][0]

    def state(self, words: int) -> int:
        self.state_words += ceil_div(words, TOTAL_WORDS) * TOTAL_WORDS
        return self.state_words - ceil_div(words, TOTAL_WORDS) * TOTAL_WORDS

    def totals(self, scaling: Scaling | None) -> tuple[Any, ...]:
        """Rounding to these quanta moves a norm's variance by under a millionth of its epsilon."""
        if scaling is None:
            return 0, 0, (0, 0)
        channels = ceil_div(scaling.shape.channels, 8) * 8
        if scaling not in self.totals_at:
            self.totals_at[scaling] = self.state(scaling.samples * channels * TOTAL_WORDS)
        if not scaling.norm:
            return self.totals_at[scaling], channels, (2.0**-60, 1.0)
        power = math.floor(math.log2(max(scaling.norm.epsilon, 1e-12)))
        return self.totals_at[scaling], channels, (2.0 ** (power // 2 - 24), 2.0 ** (power - 20))

    def statistics(self, scaling: Scaling) -> dict[str, Any]:
        """The fields of a Prologue card that reads the totals."""
        shape, norm = scaling.shape, scaling.norm
        group = shape.channels // norm.groups if norm else 1
        return {
            "kind": FROM_TOTALS,
            "totals": self.totals(scaling),
            "group": group,
            "per_group": ceil_div(1 << 31, group),
            "share": 1 / (group * scaling.slices * shape.height * shape.width),
            "epsilon": norm.epsilon if norm else 0,
        }

    def prologue(
        self, prologue: Prologue, channels: int, memory: Memory | None, coefficients: int
    ) -> tuple[Array, Resource | None]:
        """Its card, and what that reads. `memory` holds its scaling; if there is none, the totals give it."""
        scaling, units = prologue.scaling, coefficient_units(channels)
        fields: dict[str, Any] = {"kind": CONSTANT}
        resource: Resource | None = None
        if scaling and (memory is None or (is_inline(scaling) and scaling in self.totals_at)):
            fields, resource = self.statistics(scaling), scaling
            self.paths.add("norm from totals" if memory else "norm in a job of its own")
        elif memory:
            fields, resource = {"kind": FROM_SCALING, "scaling": self.address(memory)}, memory
        learnt = scaling.norm if scaling and resource is scaling else None
        key = "prologue", prologue.key, units, bool(learnt)
        constants = self.constant(key, units, lambda: pack_prologue(prologue, learnt, channels))
        fields |= {"constants": WEIGHTS << 56 | UNIT * constants, "stop": ceil_div(channels, 8)}
        return filled(PROLOGUE, channels=channels, coefficients=coefficients, **fields), resource
