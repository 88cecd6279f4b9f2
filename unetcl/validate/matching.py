"""Pairs the layers of two dump folders by their values, for frameworks that name them otherwise."""

from collections.abc import Mapping

import numpy as np

from unetcl.graph.shape import Array
from unetcl.validate.compare import Value
from unetcl.validate.measure import measure

_SAMPLES = 1024  # values of a tensor by which the likeliest partner is found


def partners(found: Mapping[str, Value], expected: Mapping[str, Value], tolerance: float) -> dict[str, str]:
    """For the expected layers in order, the found layer that each should be compared with.

    An exporter merges layers, such as a convolution with its batch norm. So a layer that has no equal is left
    out if a later one has, which shows that the two runs still agreed there.
    """
    samples = {name: (x.shape, _sample(x)) for name, x in found.items() if not isinstance(x, str) and x.size}
    nearest, agreed = {}, []
    for name, x in expected.items():
        if isinstance(x, str) or not x.size:
            continue
        sample = _sample(x)
        gaps = {
            other: measure(each, sample).error for other, (shape, each) in samples.items() if shape == x.shape
        }
        if gaps:
            nearest[name] = min(gaps, key=gaps.__getitem__)
            if x.any() and measure(np.asarray(found[nearest[name]]), x).passes(tolerance):
                agreed.append(name)
    names = list(expected)
    after = names[names.index(agreed[-1]) + 1 :] if agreed else names
    return {name: nearest.get(name, "") for name in [*agreed, *after]}


def _sample(x: Array) -> Array:
    return x[np.unravel_index(np.random.default_rng(0).integers(x.size, size=_SAMPLES), x.shape)]
