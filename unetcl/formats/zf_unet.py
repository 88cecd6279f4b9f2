"""The ZF_UNET family's topology, for weights that come without an architecture.

Blocks of twice (3×3 convolution, optional batch norm, ReLU), with 2×2 max pools on the way down, and
nearest upsampling and a concatenation [upsampled, skip] on the way up; then a 1×1 convolution, an
optional batch norm and a sigmoid. Depth, widths and channel counts come from the weights.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unetcl.errors import ModelError
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.shape import Array

DEPTH = 5  # the pools of ZF_UNET_224
SIZE = (224, 224)

# Each kind of layer has a letter, so that a topology is a word.
KERAS_NAMES = {
    "I": "input",
    "C": "conv2d",
    "B": "batch_normalization",
    "A": "activation",
    "P": "max_pooling2d",
    "U": "up_sampling2d",
    "J": "concatenate",
    "D": "spatial_dropout2d",
}
_ROLES = {"C": ("kernel", "bias"), "B": ("gamma", "beta", "moving_mean", "moving_variance")}


class Layer(NamedTuple):
    name: str
    kind: str  # a key of KERAS_NAMES
    arrays: Sequence[Array] = ()  # in Keras's order; kernels are [rows][columns][in][out]


def topology(convolutions: int, batch_norms: int) -> str:
    """The kinds of the layers of the family's member with these counts, in order and without dropout."""
    depth = (convolutions - 3) // 4
    block = "CBACBA" if batch_norms > 1 else "CACA"
    head = "CBA" if batch_norms % 2 else "CA"
    return "I" + (block + "P") * depth + block + ("UJ" + block) * depth + head


def is_topology(kinds: str) -> bool:
    return "P" in kinds and kinds.replace("D", "") == topology(kinds.count("C"), kinds.count("B"))


def graph_of_layers(layers: Sequence[Layer]) -> Graph:
    """The graph of layers in running order, whose kinds satisfy `is_topology`."""
    convs = [layer for layer in layers if layer.kind == "C"]
    for layer in convs:
        _check_conv(layer, size=1 if layer is convs[-1] else 3)
    nodes = [Node(layers[0].name, ops.Input(convs[0].arrays[0].shape[2]))]
    skips: list[str] = []
    for layer in layers[1:]:
        inputs = [nodes[-1].name]
        if layer.kind == "P":
            skips.append(nodes[-1].name)
        elif layer.kind == "J":
            inputs.append(skips.pop())
        nodes.append(Node(layer.name, _op(layer, last=layer is layers[-1]), tuple(inputs)))
    graph = Graph(tuple(nodes), (nodes[-1].name,))
    stride = 2 ** sum(layer.kind == "P" for layer in layers)
    graph.shapes(Shape(1, graph.input_channels, stride, stride))
    return graph


def _misfit(layer: Layer, needed: str) -> ModelError:
    found = ", ".join("×".join(map(str, array.shape)) for array in layer.arrays) or "no weights"
    return ModelError(
        f"Layer {layer.name!r} holds {found}, but a ZF_UNET has {needed} there. "
        "If this is another network, give its architecture with --architecture model.json."
    )


def _check_conv(layer: Layer, size: int) -> None:
    shapes = [array.shape for array in layer.arrays]
    kernel = shapes[0] if shapes else ()
    if len(kernel) != 4 or kernel[:2] != (size, size) or shapes[1:] not in ([], [kernel[3:]]):
        raise _misfit(layer, f"a {size}×{size} kernel and a bias for each filter")


def _op(layer: Layer, last: bool) -> ops.Op:
    arrays = [np.asarray(array, np.float32) for array in layer.arrays]
    match layer.kind:
        case "C":
            weights = np.ascontiguousarray(arrays[0].transpose(3, 2, 0, 1))
            bias = arrays[1] if arrays[1:] else np.zeros(len(weights), np.float32)
            return ops.Conv(weights, bias, padding="same")
        case "B":
            if [array.shape for array in arrays] != [(array.size,) for array in arrays[:1]] * 4 or not arrays:
                raise _misfit(layer, "four vectors of one length")
            gamma, beta, mean, variance = arrays
            return ops.BatchNorm(gamma, beta, mean, variance)
        case "A":
            return ops.Activation("sigmoid" if last else "relu")
        case "P":
            return ops.Pool("max", (2, 2), (2, 2))
        case "U":
            return ops.Resize("nearest")
        case "J":
            return ops.Concat()
    return ops.Identity()


def zf_unet_graph(parameters: Mapping[str, Array]) -> Graph:
    """The graph for weights with Keras's names, such as "conv2d_1/kernel". Layers get Keras 2's names."""
    found: dict[str, list[Layer]] = defaultdict(list)
    for name in sorted({key.partition("/")[0] for key in parameters}, key=layer_number):
        kind = "C" if f"{name}/kernel" in parameters else "B"
        keys = [f"{name}/{role}" for role in _ROLES[kind]]
        found[kind].append(Layer(name, kind, [parameters[key] for key in keys if key in parameters]))
    convolutions, batch_norms = len(found["C"]), len(found["B"])
    kinds = topology(convolutions, batch_norms)
    if "P" not in kinds or (kinds.count("C"), kinds.count("B")) != (convolutions, batch_norms):
        raise ModelError(f"No ZF_UNET has {convolutions} convolutions and {batch_norms} batch norms.")
    layers, seen = [], Counter[str]()
    for kind in with_head_dropout(kinds):
        seen[kind] += 1
        layers.append(found[kind].pop(0) if found[kind] else Layer(f"{KERAS_NAMES[kind]}_{seen[kind]}", kind))
    return graph_of_layers(layers)


def with_head_dropout(kinds: str) -> str:
    head = kinds.rindex("C")
    return kinds[:head] + "D" + kinds[head:]


def layer_number(name: str) -> int:
    """10 for "conv2d_10", and 0 for "conv2d"."""
    match = re.search(r"_([0-9]{1,9})$", name)
    return int(match[1]) if match else 0


def is_zf_unet(graph: Graph) -> bool:
    """Whether a graph that came with its architecture is ZF_UNET_224 or one of its variants."""
    kinds = "".join(_kind(graph, node) for node in graph)
    return is_topology(kinds) and kinds.count("P") == DEPTH


def _kind(graph: Graph, node: Node) -> str:
    match node.op:
        case _ if node.part_of:
            return "?"
        case ops.Input():
            return "I"
        case ops.Conv(padding="same" | (1, 1, 1, 1) | (0, 0, 0, 0), stride=(1, 1)):
            return "C"
        case ops.BatchNorm():
            return "B"
        case ops.Activation(kind=kind) if kind == ("sigmoid" if node.name in graph.outputs else "relu"):
            return "A"
        case ops.Pool(kind="max"):
            return "P"
        case ops.Resize(mode="nearest"):
            return "U"
        case ops.Concat() if isinstance(graph[node.inputs[0]].op, ops.Resize):
            return "J"
        case ops.Identity():
            return "D"
    return "?"
