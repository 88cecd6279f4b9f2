"""Weights that come with no architecture: they can run if they are of the ZF_UNET family."""

import re
from collections import defaultdict

from unetcl.formats import zf_unet
from unetcl.formats.keras.files import KerasFile
from unetcl.formats.keras.stored import Stored, split_nested
from unetcl.formats.zf_unet import Layer
from unetcl.graph import Graph

# Keras's default layer names, without digits or underscores at the end, and their kinds in zf_unet.
_KINDS = {
    "input": "I",
    "inputlayer": "I",
    "conv2d": "C",
    "convolution2d": "C",
    "batchnormalization": "B",
    "activation": "A",
    "maxpooling2d": "P",
    "upsampling2d": "U",
    "concatenate": "J",
    "merge": "J",
    "dropout": "D",
    "spatialdropout2d": "D",
}


def read_bare(file: KerasFile, stored: list[Stored], flip: bool) -> Graph | None:
    """The graph, or None if these layers are not a ZF_UNET's."""
    if stored[0].place:
        stored = sorted(stored, key=lambda layer: zf_unet.layer_number(layer.place[-1]))
    weighted = [layer for layer in stored if layer.datasets]
    if len(weighted) == 1:  # the multi-GPU wrapper, whose file names only the layers that have weights
        order = _by_weights(split_nested(weighted[0]))
    elif len(weighted) == len(stored):
        order = _by_weights(stored)
    elif stored[0].place:
        order = _by_counts(stored)
    else:
        order = [(layer, _kind(layer)) for layer in stored]
    if not zf_unet.is_topology("".join(kind for _, kind in order)):
        return None
    layers = [
        Layer(layer.name, kind, [file.array(dataset, layer.name) for dataset in layer.datasets])
        for layer, kind in order
    ]
    kernels = [layer.arrays[0] for layer in layers if layer.kind == "C" and layer.arrays]
    # Keras 1's "th" order, which a kernel of 3 filters and 3 channels would not show
    filters_first = sum((k.shape[2:] == (3, 3)) - (k.shape[:2] == (3, 3)) for k in kernels) > 0
    for index, layer in enumerate(layers):
        if layer.kind == "C" and layer.arrays and layer.arrays[0].ndim == 4:
            kernel = layer.arrays[0].transpose(2, 3, 1, 0) if filters_first else layer.arrays[0]
            layers[index] = layer._replace(arrays=[kernel[::-1, ::-1] if flip else kernel, *layer.arrays[1:]])
    return zf_unet.graph_of_layers(layers)


def _kind(layer: Stored) -> str:
    name = layer.place[-1] if layer.place else layer.name
    if kind := _KINDS.get(re.sub(r"(_\d+)+$", "", name).replace("_", "")):
        return kind
    # A layer that its author named: only the weights tell what it is.
    return "?" if layer.place else {2: "C", 4: "B"}.get(len(layer.datasets), "?")


def _by_counts(stored: list[Stored]) -> list[tuple[Stored, str]]:
    """Interleave layers of which only the order within each class is known."""
    found = defaultdict(list)
    for layer in stored:
        found[_kind(layer)].append(layer)
    kinds = zf_unet.topology(len(found["C"]), len(found["B"]))
    if len(found["D"]) == 1:
        kinds = zf_unet.with_head_dropout(kinds)
    else:
        found["D"].clear()  # their places are unknown, and they do nothing
    if any(len(found[kind]) != kinds.count(kind) for kind in {*kinds, *found}):
        return []
    return [(found[kind].pop(0), kind) for kind in kinds]


def _by_weights(weighted: list[Stored]) -> list[tuple[Stored, str]]:
    """Add the layers without weights. Nothing confirms them, so only ZF_UNET_224's own counts will do."""
    found = {kind: [layer for layer in weighted if _kind(layer) == kind] for kind in "CB"}
    kinds = zf_unet.topology(len(found["C"]), len(found["B"]))
    if kinds.count("P") != zf_unet.DEPTH or not found["B"]:
        return []
    if len(weighted) != sum(map(len, found.values())) or any(len(found[k]) != kinds.count(k) for k in found):
        return []
    return [
        (found[kind].pop(0) if kind in found else Stored(f"{name}_{kinds[: index + 1].count(kind)}"), kind)
        for index, kind in enumerate(kinds)
        for name in [zf_unet.KERAS_NAMES[kind]]
    ]
