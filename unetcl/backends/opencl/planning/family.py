"""Kernel families: the interface that tuned convolutions meet, and which of them suit a device."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from unetcl.backends.engine import Precision
from unetcl.backends.opencl.planning import settings
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.errors import InputError
from unetcl.graph import Graph
from unetcl.graph.blocks import ConvBlock, Feature, MapBlock, Scaling

# Name: (module, class, the kind of device that it is tuned for), the preferred first.
FAMILIES: dict[str, tuple[str, str, str]] = {
    "cpu": ("cpu", "CpuFamily", "cpu"),
    "wgmma_3x3": ("nvidia.only3x3.family", "WgmmaFamily", "gpu"),
    "wgmma": ("nvidia.general.family", "WgmmaFamily", "gpu"),
    "mma_3x3": ("nvidia.only3x3.family", "MmaFamily", "gpu"),
    "mma": ("nvidia.general.family", "MmaFamily", "gpu"),
    "portable": ("portable", "PortableFamily", "gpu"),
}


class Trial(NamedTuple):
    """A small network with seeded weights, which the first-use check runs on noise."""

    graph: Graph
    size: tuple[int, ...] = (1, 16, 24)  # batch, height and width


class Family(ABC):
    name: str
    ignores_windows = False  # its kernels compute whole tensors
    all_or_nothing = False  # it leaves a network to the families behind it, unless it can take every step
    features: frozenset[Feature] = frozenset()  # `accepts` is offered only blocks within these

    def __init__(self, hardware: Hardware, precision: Precision) -> None:
        self.hardware, self.precision = hardware, precision
        self._offered: WeakKeyDictionary[ConvBlock, list[settings.Setting]] = WeakKeyDictionary()

    @abstractmethod
    def runs_here(self) -> bool:
        """Whether the device can run this family at this precision, however slowly."""

    @abstractmethod
    def layout(self, graph: Graph) -> Layout:
        """The plan's layout, if this is the first family."""

    @abstractmethod
    def accepts(self, block: ConvBlock) -> bool:
        """Whether `emit` can compute all of this block. If not, smaller blocks are offered."""

    @abstractmethod
    def emit(self, block: ConvBlock, plan: Plan) -> None:
        """Add the block's launches, reading `plan.input` tensors and writing `plan.output` ones."""

    def for_graph(self, graph: Graph) -> "Family":
        """What takes and emits this graph's steps, for a family whose choices depend on more than a step."""
        return self

    def takes(self, step: ConvBlock | MapBlock | Scaling) -> bool:
        if isinstance(step, ConvBlock):
            return step.features <= self.features and self.accepts(step)
        return self.accepts_map(step)

    def accepts_map(self, step: MapBlock | Scaling) -> bool:
        """Whether `emit_map` can compute this step. What no family takes goes to the plain kernels."""
        return False

    def emit_map(self, step: MapBlock | Scaling, plan: Plan) -> None:
        raise NotImplementedError

    def finish(self, plan: Plan, stepwise: bool) -> None:  # noqa: B027
        """A last look at the whole plan. Launches may be merged, unless it is to run step by step."""

    def variants(self, block: ConvBlock) -> list[settings.Setting]:
        """The settings that can compute this block, the likeliest first. `unetcl tune` tries them."""
        return [{}]

    def trials(self, plan: Plan) -> Iterator[Trial]:
        """Networks for those of the plan's paths that no block takes alone, such as merged launches."""
        return iter(())

    @cached_property
    def tuned(self) -> dict[str, settings.Setting]:
        return settings.load(self.hardware)

    def setting(self, block: ConvBlock) -> settings.Setting:
        """The tuned setting, if there is one and it is still on offer; else the first variant."""
        if not (variants := self._offered.get(block)):
            variants = self._offered[block] = self.variants(block)
        chosen = self.tuned.get(settings.key_for(self.name, self.precision, block))
        return chosen if chosen is not None and chosen in variants else variants[0]


def _create(name: str, hardware: Hardware, precision: Precision) -> Family:
    if name not in FAMILIES:
        raise InputError(f"There is no kernel family {name!r}. There are: {', '.join([*FAMILIES, 'plain'])}.")
    module, cls, _ = FAMILIES[name]
    return getattr(importlib.import_module(f"unetcl.backends.opencl.families.{module}"), cls)(
        hardware, precision
    )


def choose_families(
    hardware: Hardware, precision: Precision, names: Sequence[str] | None = None
) -> list[Family]:
    """Of the named families, or those in UNETCL_FAMILIES, or those tuned for the device: the ones that run.

    The plain kernels always stand behind them, so "plain" alone gives an empty list.
    """
    if names is None and (chosen := os.environ.get("UNETCL_FAMILIES")):
        names = chosen.split(",")
    if names is None:
        names = [name for name, (_, _, kind) in FAMILIES.items() if kind == hardware.kind]
    families = [_create(name, hardware, precision) for name in names if name != "plain"]
    return [family for family in families if family.runs_here()]
