"""A Keras network's inputs, as the graph's one."""

from dataclasses import replace

from unetcl.errors import ModelError
from unetcl.formats.keras.config import Layer, Network, refs
from unetcl.formats.keras.site import Draft, Tensor, whole
from unetcl.formats.notices import inputs_notes
from unetcl.graph import Node, ops


def add_inputs(draft: Draft, network: Network) -> list[Tensor | None]:
    """A tensor for each input, or None for one that no layer reads, such as a weight map for the loss."""
    images = [_image(layer, network) for layer in _input_layers(network)]
    sizes = {image.size for image in images} - {None}
    if len(sizes) > 1 or len({image.rank for image in images}) != 1:
        listed = ", ".join(repr(image.name) for image in images)
        raise ModelError(
            f"The model has {len(images)} inputs ({listed}), but they must all be images of one size. "
            "Save a model that takes only those."
        )
    size, channels = next(iter(sizes), None), {image.name: image.channels for image in images}
    name = draft.new_name("inputs") if images[1:] else images[0].name
    joined = draft.tensors[name] = replace(images[0], name=name, channels=sum(channels.values()), size=size)
    draft.nodes.append(Node(name, ops.Input.of(joined.channels, joined.rank)))
    draft.notes += inputs_notes(channels)
    tensors, start = {name: joined}, 0
    for image in images if images[1:] else ():
        part = replace(image, name=draft.new_name(image.name), size=size)
        draft.nodes.append(Node(part.name, ops.Channels(tuple(range(start, start + part.channels))), (name,)))
        tensors[image.name] = draft.tensors[part.name] = part
        start += part.channels
    return [tensors.get(ref.layer) for ref in network.inputs]


def takes_whole_numbers(network: Network) -> bool:
    return any("int" in str(layer.config.get("dtype")) for layer in _input_layers(network))


def _input_layers(network: Network) -> list[Layer]:
    layers = {layer.name: layer for layer in network.layers}
    read = {ref.layer for ref in refs([network.outputs, *(layer.calls for layer in network.layers)])}
    return [layers[ref.layer] for ref in network.inputs if ref.layer in read]


def _image(layer: Layer, network: Network) -> Tensor:
    shape = layer.config.get("batch_shape")
    volume = len(shape or ()) == 5 or any("3D" in other.kind for other in network.walk())
    spatial = ("d", "h", "w")[not volume :]
    if shape is None or len(shape) - len(spatial) not in (1, 2):
        raise ModelError(
            f"The model's input {layer.name!r} has shape {shape}, but unetcl feeds only images: batch, "
            "depth (for a 3-D network), height, width and channels."
        )
    axes = ("c", *spatial) if _starts_channels_first(network) else (*spatial, "c")
    axes = axes if len(shape) > len(axes) else spatial
    lengths = dict(zip(axes, shape[1:], strict=True))
    size = tuple(whole(lengths[axis], 1) for axis in spatial) if all(map(lengths.get, spatial)) else None
    return Tensor(layer.name, whole(lengths.get("c", 1), 1), axes, size, len(spatial))


def _starts_channels_first(network: Network) -> bool:
    """What the first layer that says so expects, unless the axes are swapped before it."""
    swapped = False
    for layer in network.walk():
        if layer.kind in ("Permute", "op:transpose"):
            swapped = not swapped
        elif data_format := layer.config.get("data_format"):
            return (data_format == "channels_first") != swapped
    return False
