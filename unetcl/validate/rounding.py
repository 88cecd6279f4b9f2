"""How much of an error in fp16 its rounding explains, for one model and one input.

Many trained networks magnify rounding past the tolerance, in any engine. So NumPy runs the network again with
every tensor and weight rounded to fp16, and an engine may be a few times as far off as that is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from unetcl.backends.engine import TOLERANCE
from unetcl.backends.numpy import NumpyEngine, evaluate
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.shape import Array
from unetcl.validate.measure import measure

FACTOR = 3  # an engine rounds at other places than NumPy does here, and so draws other errors
_DRAWS = 1.0, 1.37  # values times each of these round in another way, by about as much
Stored = Callable[[str], Array | None]  # the tensors that a path keeps in memory, by name


class _RoundingEngine(NumpyEngine):
    def __init__(self, graph: Graph, draw: float) -> None:
        super().__init__(graph)
        self._draw = np.float32(draw)

    def rounded(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return (values / self._draw).astype(np.float16).astype(np.float32) * self._draw

    def apply(self, node: Node, inputs: Sequence[Array]) -> Array:
        op = node.op
        if isinstance(op, ops.Conv | ops.ConvTranspose):
            op = replace(op, weights=self.rounded(op.weights))
        return self.rounded(evaluate(op, *inputs))


class Rounding:
    """Nothing is computed until an error needs explaining."""

    def __init__(self, graph: Graph, x: Array) -> None:
        self._graph, self._x, self.shapes = graph, x, graph.shapes(Shape(*x.shape))
        self._engines = [_RoundingEngine(graph, draw) for draw in _DRAWS]

    @cached_property
    def _runs(self) -> tuple[dict[str, float], list[dict[str, Array]]]:
        """Each tensor's largest error in any draw, and each draw's outputs."""
        errors: dict[str, float] = {}
        outputs: list[dict[str, Array]] = [{} for _ in self._engines]
        draws = [engine.tensors(engine.rounded(self._x)) for engine in self._engines]
        for (node, exact), *rounded in zip(NumpyEngine(self._graph).tensors(self._x), *draws, strict=True):
            errors[node.name] = _largest((value for _, value in rounded), exact)
            if node.name in self._graph.outputs:
                for kept, (_, value) in zip(outputs, rounded, strict=True):
                    kept[node.name] = value
        return errors, outputs

    @property
    def outputs(self) -> list[dict[str, Array]]:
        return self._runs[1]

    def allowed_in_network(self, name: str, stored: Stored) -> float:
        """For a tensor of a whole run. That much could hide a fault, so its own step must be right too."""
        exact, allowed = self._step(name, stored)
        found = stored(name)
        if found is not None and not measure(found, exact).passes(allowed):
            return 0.0
        return FACTOR * self._runs[0][name]

    def allowed_in_step(self, name: str, stored: Stored) -> float:
        """For a tensor that was computed from the nearest stored ones."""
        return self._step(name, stored)[1]

    def _step(self, name: str, stored: Stored) -> tuple[Array, float]:
        def computed(engine: NumpyEngine, read: Callable[[Array], Array]) -> Array:
            @cache
            def value(tensor: str) -> Array:
                node = self._graph[tensor]
                if (given := None if tensor == name else stored(tensor)) is not None:
                    return read(given)
                return engine.apply(node, [*map(value, node.inputs)]) if node.inputs else read(self._x)

            return value(name)

        exact = computed(NumpyEngine(self._graph), np.asarray)
        drawn = (computed(engine, engine.rounded) for engine in self._engines)
        return exact, max(TOLERANCE["fp16"], FACTOR * _largest(drawn, exact))


def _largest(drawn: Iterator[Array], exact: Array) -> float:
    """An overflow explains nothing."""
    differences = (measure(value, exact) for value in drawn)
    return max((difference.error for difference in differences if not difference.problem), default=0.0)
