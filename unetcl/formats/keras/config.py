"""The architecture JSON of any Keras version, as one kind of network."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

_KERAS_1_CLASSES = {
    "Convolution2D": "Conv2D",
    "AtrousConvolution2D": "Conv2D",
    "Convolution3D": "Conv3D",
    "Deconvolution2D": "Conv2DTranspose",
    "SeparableConvolution2D": "SeparableConv2D",
}
_KERAS_1_KEYS = {
    "nb_filter": "filters",
    "output_dim": "units",
    "subsample": "strides",
    "atrous_rate": "dilation_rate",
    "border_mode": "padding",
    "bias": "use_bias",
    "batch_input_shape": "batch_shape",
}


class Ref(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


class Call(NamedTuple):
    """A layer's arguments: constants, Refs, and lists and dicts of them."""

    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Layer:
    name: str
    kind: str  # the class; for a function used as a layer, its name after "op:"
    config: dict[str, Any]  # with the keys of Keras 2
    calls: list[Call] = field(default_factory=list)
    network: "Network | None" = None  # of a nested model
    class_name: str = ""  # as in the file


@dataclass(eq=False)
class Network:
    layers: list[Layer]
    inputs: list[Ref]
    outputs: list[Ref]

    def walk(self) -> Iterator[Layer]:
        """Every layer, with those of nested models in their model's place."""
        for layer in self.layers:
            yield from layer.network.walk() if layer.network else [layer]


def is_network(entry: Any) -> bool:
    config = entry.get("config") if isinstance(entry, dict) else None
    if isinstance(config, dict):
        return "layers" in config and ("input_layers" in config or entry.get("class_name") == "Sequential")
    return isinstance(config, list)


def parse_network(entry: dict[str, Any]) -> Network:
    config = entry["config"]
    if isinstance(config, list):  # a Sequential before Keras 2.2.3
        config = {"layers": config}
    layers = [_layer(item, index) for index, item in enumerate(config["layers"])]
    if "input_layers" not in config:
        return _chain(layers, config.get("build_input_shape"))
    inputs, outputs = (list(refs(_decode(config[key], True))) for key in ("input_layers", "output_layers"))
    return Network(layers, inputs, outputs)


def refs(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from refs(item)


def call_numbers(network: Network) -> dict[tuple[str, int], int]:
    """Each referenced call's place in its layer's list.

    Some versions count a nested model's own construction as its call 0, and some do so only in places.
    """
    used = defaultdict(set)
    for ref in refs([network.outputs, *(layer.calls for layer in network.layers)]):
        used[ref.layer].add(ref.call)
    numbers = {}
    for layer in network.layers:
        skipped = int(max(used[layer.name], default=0) == len(layer.calls))
        numbers.update({(layer.name, call): max(call - skipped, 0) for call in used[layer.name]})
    return numbers


def _chain(layers: list[Layer], input_shape: Any) -> Network:
    if layers[0].kind != "InputLayer":
        first = next(layers[0].network.walk()) if layers[0].network else layers[0]
        shape = first.config.get("batch_shape", input_shape)
        layers.insert(0, Layer(f"{layers[0].name}_input", "InputLayer", {"batch_shape": shape}))
    for before, layer in pairwise(layers):
        layer.calls = [Call([Ref(before.name, 0, 0)], {})]
    return Network(layers, [Ref(layers[0].name, 0, 0)], [Ref(layers[-1].name, 0, 0)])


def _layer(entry: dict[str, Any], index: int) -> Layer:
    class_name = entry["class_name"].rpartition(">")[2]  # "Addons>GroupNormalization"
    network = parse_network(entry) if is_network(entry) else None
    config = {} if isinstance(entry["config"], list) else _modern_keys(entry["config"])
    kind = _KERAS_1_CLASSES.get(class_name, class_name)
    calls = [_call(node, kind) for node in entry.get("inbound_nodes", [])]
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        kind, calls = _op(config["function"]), [Call(call.args[:1], call.kwargs) for call in calls]
    elif kind == "TensorFlowOpLayer":
        kind, calls = _op(config["node_def"]["op"]), [_with_constants(call, config) for call in calls]
    elif _is_operation(entry):
        settings = {key: value for key, value in _decode(config).items() if key not in ("name", "dtype")}
        settings |= {"dtype": config.get("dtype")} if kind in ("Cast", "ConvertToTensor") else {}
        kind, calls = _op(kind), [Call(call.args, settings | call.kwargs) for call in calls]
    name = entry.get("name") or config.get("name") or f"{class_name.lower()}_{index}"
    return Layer(str(name), kind, config, calls, network, class_name)


def _is_operation(entry: dict[str, Any]) -> bool:
    """Keras 3's operations share class names with layers, and an .h5 does not name their module."""
    if "module" in entry:
        return ".ops." in str(entry["module"]) or ".activations.activations" in str(entry["module"])
    is_keras_3 = any(isinstance(node, dict) and "args" in node for node in entry.get("inbound_nodes", []))
    only_layers_have = {"trainable", "layers"} | ({"dtype"} if entry["class_name"] != "Cast" else set())
    return is_keras_3 and not only_layers_have & entry["config"].keys()


def _op(function: str) -> str:
    """ "math.reduce_mean" and "ReduceMean" both become "op:reducemean"."""
    return "op:" + function.rpartition(".")[2].replace("_", "").lower()


def _modern_keys(old: dict[str, Any]) -> dict[str, Any]:
    config = {_KERAS_1_KEYS.get(key, key): value for key, value in old.items()}
    if sides := [
        key for key in ("kernel_dim1", "kernel_dim2", "kernel_dim3", "nb_row", "nb_col") if key in config
    ]:
        config["kernel_size"] = list(map(config.pop, sides))
    if "dim_ordering" in config:
        config["data_format"] = "channels_first" if config["dim_ordering"] == "th" else "channels_last"
    return config


def _call(node: Any, kind: str) -> Call:
    if isinstance(node, dict) and "args" in node:  # Keras 3
        return Call(_decode(node["args"]), _decode(node.get("kwargs", {})))
    if _is_reference(node):  # an op, which lists its first argument bare
        return Call([_decode(node, True)], _keywords(node))
    inputs = _decode(node, True)
    if kind.endswith("OpLambda") and isinstance(node, list) and len(inputs) == 1:
        inputs = inputs[0]
    return Call([inputs], _keywords(node))


def _keywords(node: Any) -> dict[str, Any]:
    """Keras 2 repeats a call's keyword arguments with each of its inputs."""
    if _is_reference(node):
        return _decode(node[3], True) if node[3:] else {}
    items = list(node.values()) if isinstance(node, dict) else node
    return _keywords(items[0]) if isinstance(items, list) and items else {}


def _is_reference(value: Any) -> bool:
    """[layer, call, output, keyword arguments], or ["_CONSTANT_VALUE", -1, value, ...]."""
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and isinstance(value[1], int)
    )


def _decode(value: Any, bare_references: bool = False) -> Any:
    """JSON's stand-ins for tensors, tuples, slices and arrays, as Refs, lists, slices and lists."""
    if bare_references and _is_reference(value):
        return value[2] if value[0] == "_CONSTANT_VALUE" else Ref(value[0], value[1], int(value[2]))
    if isinstance(value, list):
        return [_decode(item, bare_references) for item in value]
    if not isinstance(value, dict):
        return value
    inner = value.get("config", {})
    match value.get("class_name"):
        case "__keras_tensor__":
            return _decode(inner["keras_history"], True)
        case "__tuple__":
            return _decode(value["items"] if "items" in value else inner["value"], bare_references)
        case "__numpy__" | "__tensor__":
            return inner["value"]
        case "__ellipsis__":
            return ...
        case "__slice__":
            value = inner
    if value.keys() == {"start", "stop", "step"}:
        return slice(value["start"], value["stop"], value["step"])
    return {key: _decode(item, bare_references) for key, item in value.items()}


def _with_constants(call: Call, config: dict[str, Any]) -> Call:
    """TensorFlow 2.0 to 2.3 kept an op's constant arguments and its attributes in the layer."""
    args: list[Any] = list(refs(call.args))
    for position, constant in sorted((int(key), value) for key, value in config["constants"].items()):
        args.insert(position, constant)
    attributes = config["node_def"].get("attr", {})
    kwargs = {
        key: decode(value[field])
        for key, value in attributes.items()
        for field, decode in _ATTRIBUTE_TYPES.items()
        if field in value
        and key != "N"
        and not key.startswith("_")  # the count of inputs, and TensorFlow's own marks
    }
    if "DstT" in attributes:
        kwargs["dtype"] = attributes["DstT"]["type"]
    return Call([args[:-1], args[-1]] if config["node_def"]["op"] == "ConcatV2" else args, kwargs)


_ATTRIBUTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "b": bool,
    "f": float,
    "i": int,
    "s": lambda value: base64.b64decode(value).decode(),
}
