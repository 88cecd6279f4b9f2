"""A model as read from a file or a folder: its graph, and what is known about how to feed it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unetcl.errors import InputError
from unetcl.formats.recipe import Recipe
from unetcl.graph import Graph


@dataclass(frozen=True)
class ReadOptions:
    """What a model file does not say about itself."""

    architecture: str | None = None  # path of a Keras JSON, for a file that holds only weights
    lambdas: dict[str, str] = field(default_factory=dict)  # layer name: "identity", "scale:1/255", ...
    flip_kernels: bool | None = None  # Theano's convolution; None detects it
    folds: tuple[str, ...] = ()  # of an nnU-Net folder, such as "0" or "all"; none is every numbered one

    def __post_init__(self) -> None:
        object.__setattr__(self, "folds", tuple(self.folds))  # run.json gives a list


def fold_names(folds: Any) -> tuple[str, ...]:
    """From a fold, several, or several in a string with commas."""
    if folds is None:
        return ()
    several = (
        folds.split(",") if isinstance(folds, str) else folds if isinstance(folds, Iterable) else [folds]
    )
    names = tuple(dict.fromkeys(str(fold).strip() for fold in several))
    if not names or not all(re.fullmatch(r"all|\d+", name) for name in names):
        raise InputError(f"The folds are {folds!r}, but must be numbers such as 0,1, or 'all' for fold_all.")
    return names


@dataclass(frozen=True)
class Source:
    name: str
    graph: Graph
    format: str  # in words, such as "Keras 2.1.3 weights"
    sha256: str = ""  # of the original model file
    recipe: Recipe = field(default_factory=Recipe)
    trained_size: tuple[int, ...] | None = None  # on each spatial axis, where the file fixes it
    notes: tuple[str, ...] = ()  # told to the user whenever the model is used
    path: Path | None = None  # absolute, of the file or folder that was opened; None for the shipped demo
    output_names: tuple[str, ...] = ()  # one for each of the graph's outputs, if they are not their layers'
    cut_short: tuple[str, ...] = ()  # outputs whose final ArgMax or LogSoftmax is left out; not stored
