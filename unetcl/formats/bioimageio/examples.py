"""A package's test tensors, and how near an output must come to them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats.bioimageio import weights_of
from unetcl.formats.bioimageio.package import open_package
from unetcl.formats.bioimageio.tensors import Tensor, read_test, tensors, version_of
from unetcl.formats.fields import Field
from unetcl.graph.shape import Array


class Tolerance(NamedTuple):
    """A value differs if |found - expected| > absolute + relative × |expected|."""

    relative: float = 1e-3
    absolute: float = 1e-3
    per_million: float = 0  # values that may differ


class Example(NamedTuple):
    """Its arrays are N×H×W×C or N×D×H×W×C, with the spatial axes in the package's order."""

    pixels: Array  # the inputs, as consecutive channels
    outputs: dict[str, tuple[Array, Tolerance]]


def read_example(path: Path) -> Example:
    """Raises ModelError if a file is missing or unusable."""
    with open_package(path) as package:
        description, kind = package.description, weights_of(package).kind
        inputs = [read_test(package, tensor) for tensor in tensors(description, "inputs")]
        if len({array.shape[:-1] for array in inputs}) > 1:
            raise ModelError("The test inputs differ in size.")
        outputs = {
            tensor.id: (read_test(package, tensor), _tolerance(description, tensor, kind))
            for tensor in tensors(description, "outputs")
        }
    return Example(np.concatenate(inputs, -1), outputs)


def _tolerance(description: Field, tensor: Tensor, weights: str) -> Tolerance:
    if version_of(description) < 5:
        return Tolerance()
    for entry in description["config"]["bioimageio"]["reproducibility_tolerance"]:
        limits = ((entry["output_ids"], tensor.id), (entry["weights_formats"], weights))
        if all(not names.value or name in [one.text() for one in names] for names, name in limits):
            return Tolerance(
                entry["relative_tolerance"].number(1e-3),
                entry["absolute_tolerance"].number(1e-3),
                entry["mismatched_elements_per_million"].number(100),
            )
    last = [step["id"].value for step in tensor.steps if step["id"].value != "ensure_dtype"][-1:]
    discrete = "float" not in tensor.dtype or last == ["binarize"]
    return Tolerance(0, 0, 1000) if discrete else Tolerance(per_million=100)
