"""A model made ready to give masks, and what it needs of a device."""

from dataclasses import dataclass
from typing import Protocol

from unetcl.backends.engine import Precision, RunSpec
from unetcl.formats.source import Source
from unetcl.graph import Graph, Shape
from unetcl.graph.geometry import Geometry
from unetcl.graph.output import channel_counts, with_activation
from unetcl.graph.shape import Array


@dataclass(frozen=True)
class Network:
    source: Source
    graph: Graph  # the source's, with one output and its activation
    geometry: Geometry
    classes: int  # output channels

    @classmethod
    def of(cls, source: Source, activation: str = "auto") -> "Network":
        graph = with_activation(source.graph, activation)
        geometry = Geometry.of(graph, source.trained_size)
        return cls(source, graph, geometry, channel_counts(graph)[graph.outputs[0]])


class Worker(Protocol):
    """An engine, several engines or a cluster. See `Engine` for the members."""

    kind: str
    description: str
    precision: Precision

    @property
    def ignores_windows(self) -> bool: ...

    def run(self, pixels: Array, job: RunSpec) -> Array: ...

    def bytes_needed(self, shape: Shape) -> int: ...

    def fits(self, shape: Shape) -> bool: ...
