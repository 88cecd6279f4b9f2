"""A model made ready to give masks, and what it needs of a device."""

from dataclasses import dataclass
from typing import Protocol

from unetcl.backends.engine import Precision, RunSpec
from unetcl.formats.recipe import Recipe
from unetcl.formats.source import Source
from unetcl.graph import Graph, Shape
from unetcl.graph.geometry import Geometry
from unetcl.graph.ops import Pair
from unetcl.graph.output import channel_counts, with_activation
from unetcl.graph.shape import Array


@dataclass(frozen=True)
class Network:
    source: Source
    graph: Graph  # the source's, with one output and its activation
    geometry: Geometry
    classes: int  # output channels
    mask_channels: int  # how many of them, from the first, decide the mask

    @classmethod
    def of(cls, source: Source) -> "Network":
        graph = with_activation(source.graph, source.recipe.activation)
        classes = channel_counts(graph)[graph.outputs[0]]
        return cls(source, graph, Geometry.of(graph, source.trained_size), classes, classes)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def recipe(self) -> Recipe:
        return self.source.recipe

    @property
    def trained_size(self) -> Pair | None:
        return self.source.trained_size or self.geometry.fixed_size


class Runner(Protocol):
    """An engine, a pool of them, or a link to one in another process. See `Engine` for the members."""

    kind: str
    description: str
    precision: Precision

    @property
    def ignores_windows(self) -> bool: ...

    def run(self, pixels: Array, spec: RunSpec, /) -> Array: ...

    def bytes_needed(self, shape: Shape) -> int: ...

    def fits(self, shape: Shape) -> bool: ...
