"""Finds each layer's weights in the file, as Keras would."""

import re
from collections import Counter

from unetcl.errors import ModelError
from unetcl.formats.keras.config import Layer, Network
from unetcl.formats.keras.stored import Stored, split_nested

_WEIGHTED = {
    *("Conv2D", "Conv2DTranspose", "Conv3D", "Conv3DTranspose", "DepthwiseConv2D", "SeparableConv2D"),
    *("Dense", "PReLU", "BatchNormalization", "SyncBatchNormalization"),
}


def has_weights(layer: Layer) -> bool:
    if layer.network:
        return any(map(has_weights, layer.network.walk()))
    if layer.kind in ("GroupNormalization", "InstanceNormalization", "LayerNormalization"):
        return bool(layer.config.get("scale", True) or layer.config.get("center", True))
    return layer.kind in _WEIGHTED or (layer.kind == "Normalization" and layer.config.get("mean") is None)


def match_weights(network: Network, stored: list[Stored]) -> dict[Layer, Stored]:
    if stored[0].place:
        return _by_place(network, {layer.place: layer for layer in stored}, ())
    found = _pair([layer for layer in network.layers if has_weights(layer)], stored)
    for layer in [layer for layer in found if layer.network]:
        found |= _within(layer, found.pop(layer))
    return found


def _within(model: Layer, stored: Stored) -> dict[Layer, Stored]:
    assert model.network
    layers = [layer for layer in model.network.walk() if has_weights(layer)]
    # A nested model lists its trainable weights first.
    layers.sort(key=lambda layer: not layer.config.get("trainable", True) or layer.kind == "Normalization")
    return _pair(layers, split_nested(stored))


def _pair(layers: list[Layer], stored: list[Stored]) -> dict[Layer, Stored]:
    """By name where the names agree; else by order, as for a model that was built a second time."""
    stored = [item for item in stored if item.datasets]
    names = {layer.name for layer in layers}
    by_name = {item.name if item.name in names else item.name.rpartition("/")[2]: item for item in stored}
    if by_name.keys() == names and len(names) == len(stored):
        return {layer: by_name[layer.name] for layer in layers}
    if len(layers) == len(stored):
        return dict(zip(layers, stored, strict=True))
    missing = [layer.name for layer in layers if layer.name not in by_name]
    unused = [name for name in by_name if name not in names]
    example = ""
    if missing and (len(layers) > len(stored) or not unused):
        example = f": there are none for layer {missing[0]!r}"
    elif unused:
        example = f": the architecture has no place for those of layer {unused[0]!r}"
    raise ModelError(
        f"The architecture has {len(layers)} layers with weights, but the file has weights for "
        f"{len(stored)}{example}. Use the architecture that these weights were trained with."
    )


def _by_place(
    network: Network, stored: dict[tuple[str, ...], Stored], at: tuple[str, ...]
) -> dict[Layer, Stored]:
    found: dict[Layer, Stored] = {}
    seen = Counter[str]()
    for layer in network.layers:
        if layer.kind.startswith("op:") and not layer.class_name.startswith(("TF", "Slicing", "TensorFlow")):
            continue  # Keras 3's operations are no layers, and are not counted
        name = _snake_case(layer.class_name)
        place = (*at, f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
        if layer.network:
            found |= _by_place(layer.network, stored, place)
        elif place in stored:
            found[layer] = stored.pop(place)
    if not at and (unused := [item.name for item in stored.values() if item.datasets]):
        raise ModelError(
            f"The architecture has no place for the weights of layer {unused[0]!r}. "
            "Use the architecture that these weights were trained with."
        )
    return found


def _snake_case(class_name: str) -> str:
    """As Keras does it: Conv2DTranspose is conv2d_transpose, and PReLU is p_re_lu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
