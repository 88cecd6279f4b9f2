"""The two ways in which Keras lays out weights in HDF5, as one list of stored layers."""

import re
from dataclasses import dataclass, field
from typing import Any

import h5py

from unetcl.errors import ModelError
from unetcl.formats.keras.files import KerasFile, reading, strings


@dataclass
class Stored:
    """A layer's weights, not yet read."""

    name: str
    datasets: list[Any] = field(default_factory=list)
    weight_names: list[str] = field(default_factory=list)  # in the named layout
    place: tuple[str, ...] = ()  # in the numbered layout: ("functional", "conv2d_1") inside a nested model


def stored_layers(file: KerasFile) -> list[Stored]:
    with reading(file.name):
        group = file.root.get("model_weights", file.root)
        if names := _names(group, "layer_names"):
            return [_named(group, name) for name in names]
        if layers := _numbered(file.root):
            return layers
    raise ModelError(
        f"{file.name} is an HDF5 file, but holds no Keras layers. Write one with Keras's model.save()."
    )


def _names(group: Any, key: str) -> list[str]:
    """A list of names, which Keras splits into key0, key1, ... when it is long."""
    if key in group.attrs:
        return strings(group, key)
    names, part = [], 0
    while f"{key}{part}" in group.attrs:
        names += strings(group, f"{key}{part}")
        part += 1
    return names


def _named(parent: Any, name: str) -> Stored:
    """Keras 1 and 2, and Keras 3's .h5: a group for each layer, which lists its weights in order."""
    group = parent[name]
    weight_names = _names(group, "weight_names")
    return Stored(name, [group[weight] for weight in weight_names], weight_names)


def _numbered(root: h5py.Group) -> list[Stored]:
    """.keras and .weights.h5: layers/<class>_<n>/vars/<i>, named by class and order alone."""
    paths: list[str] = []
    root.visit(paths.append)
    layers = []
    for path in paths:
        *parts, last = re.split(r"[/\\]", path)  # some versions joined them with Windows's separator
        if last == "vars" and parts and len(parts) % 2 == 0 and set(parts[::2]) <= _CONTAINERS:
            group = root[path]
            datasets = [group[str(index)] for index in range(len(group))]
            layers.append(
                Stored("".join(strings(group, "name")) or parts[-1], datasets, place=tuple(parts[1::2]))
            )
    return layers


_CONTAINERS = {"layers", "_layer_checkpoint_dependencies"}


def split_nested(stored: Stored) -> list[Stored]:
    """The layers of a nested model, whose weights the named layout lists as those of one layer."""
    layers: dict[str, Stored] = {}
    for weight, dataset in zip(stored.weight_names, stored.datasets, strict=False):
        owner = weight.rpartition("/")[0] or _KERAS_1_ROLE.sub("", weight)
        layer = layers.setdefault(owner, Stored(owner))
        layer.datasets.append(dataset)
        layer.weight_names.append(weight)
    return list(layers.values())


_KERAS_1_ROLE = re.compile(r"_(W|b|gamma|beta|running_mean|running_std|alphas)(_\d+)?(:0)?$")
