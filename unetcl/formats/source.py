"""A model as read from a file or a folder: its graph, and what is known about how to feed it."""

from dataclasses import dataclass, field
from pathlib import Path

from unetcl.formats.recipe import Recipe
from unetcl.graph import Graph


@dataclass(frozen=True)
class ReadOptions:
    """What a model file does not say about itself."""

    architecture: str | None = None  # path of a Keras JSON, for a file that holds only weights
    lambdas: dict[str, str] = field(default_factory=dict)  # layer name: "identity", "scale:1/255", ...
    flip_kernels: bool | None = None  # Theano's convolution; None detects it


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
