"""A seeded case of the self-test. op_cases.py and block_cases.py list them.

Sizes are never square, and most channel counts are no multiple of any block.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.graph import Graph, Shape
from unetcl.graph.builder import RandomGraph
from unetcl.graph.shape import Array


@dataclass(frozen=True)
class Case:
    name: str  # its first word is its group
    shape: Shape  # of the input
    build: Callable[[RandomGraph], str]  # adds the nodes, and returns the one that the case is about
    job: RunSpec = field(default_factory=RunSpec)
    dtype: Any = np.float32
    adjust: Callable[[Array], Array] | None = None  # changes the seeded N×H×W×C pixels
    overflows: bool = False  # an error that names a layer is a right answer
    fp16: bool = True  # False if rounding to fp16 alone would spoil it
    more_shapes: tuple[Shape, ...] = ()  # then run on the same engine
    # Which of a family's settings are tried: the one it chooses, one for each of its kernels, or all.
    settings: Literal["chosen", "each kernel", "all"] = "chosen"
    units: int | None = None  # plan as for a device of so few compute units, which gets the largest tiles

    @property
    def group(self) -> str:
        return self.name.split()[0]

    def graph(self) -> tuple[Graph, str]:
        """The graph, and the node that the case is about."""
        net = RandomGraph(self.shape.channels, zlib.crc32(self.name.encode()), self.shape.rank)
        subject = self.build(net)
        return net.graph(), subject

    def pixels(self, shape: Shape) -> Array:
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), *shape])
        size = shape.batch, *shape.size, shape.channels
        if self.dtype is not np.float32:
            return rng.integers(0, np.iinfo(self.dtype).max, size, self.dtype, endpoint=True)
        values = rng.standard_normal(size, np.float32)
        return self.adjust(values) if self.adjust else values
