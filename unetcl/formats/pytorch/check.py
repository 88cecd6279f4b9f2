"""Compares a converted model with the module that it came from."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unetcl.backends.torch import TorchEngine
from unetcl.errors import ModelError
from unetcl.formats.source import Source
from unetcl.graph.shape import Array

TOLERANCE = 1e-4


def named_outputs(result: Any, name: str = "") -> dict[str, Any]:
    """The tensors in what a module returns, in the exporters' order, named by their keys or places."""
    if isinstance(result, torch.Tensor):
        return {name or "output": result}
    if isinstance(result, list | tuple):
        places = (f"output_{place}" if not name else place for place in range(len(result)))
        result = dict(zip(getattr(result, "_fields", places), result, strict=True))
    parts = result.items() if isinstance(result, Mapping) else ()
    return {
        inner: tensor
        for key, part in parts
        for inner, tensor in named_outputs(part, f"{name}.{key}" if name else str(key)).items()
    }


def check(source: Source, module: Any, inputs: tuple[Any, ...], expected: dict[str, Any]) -> None:
    """Raises unless the graph gives what the module gave for these inputs."""
    graph = source.graph
    tensors = TorchEngine(graph).tensors(torch.cat(inputs, 1).numpy())
    outputs = {node.name: values for node, values in tensors if node.name in graph.outputs}
    for node, name in zip(graph.outputs, source.output_names, strict=True):
        found = np.moveaxis(outputs[node], 1, -1)
        error = _error(found, expected[name].numpy())
        if not error <= TOLERANCE and not _is_rounding(found, module, inputs, name, expected[name].numpy()):
            raise ModelError(
                f"The converted {source.name} differs from PyTorch's by {error:.2g} of the largest value in "
                f"{name!r}. A module cannot be converted if it draws random numbers, keeps state "
                "between calls, or chooses its path by the pixels' values."
            )


def _error(found: Array, wanted: Array) -> float:
    """`found` has its channels last. The module may have moved, flattened or decided them."""
    if wanted.dtype.kind != "f":  # class numbers, of a final argmax that is left out
        if wanted.size != found[..., 0].size:
            return np.inf
        chosen = np.take_along_axis(found, wanted.reshape(*found.shape[:-1], 1).astype(np.intp), -1)
        return float((found.max(-1, keepdims=True) - chosen).max() / (np.abs(found).max() or 1))
    if wanted.size != found.size:
        return np.inf
    logarithms = torch.from_numpy(found).log_softmax(-1).numpy()
    forms = [view for form in (found, logarithms) for view in (np.moveaxis(form, -1, 1), form)]
    return float(
        min(np.abs(form.ravel() - wanted.ravel()).max() for form in forms) / (np.abs(wanted).max() or 1)
    )


def _is_rounding(found: Array, module: Any, inputs: tuple[Any, ...], name: str, wanted: Array) -> bool:
    """Some networks magnify rounding in any engine. There the bound is three times PyTorch's own error."""
    try:
        exact = named_outputs(copy.deepcopy(module).double()(*(x.double() for x in inputs)))[name].numpy()
    except RuntimeError:  # it computes in float32 only
        return False
    own = np.abs(wanted - exact).max() / (np.abs(exact).max() or 1)
    return bool(own < 100 * TOLERANCE and _error(found, exact) <= max(TOLERANCE, 3 * own))
