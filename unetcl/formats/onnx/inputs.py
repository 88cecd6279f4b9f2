"""A model's image inputs: what their axes hold, and the sizes at which to trace them."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx

from unetcl.errors import ModelError
from unetcl.formats.onnx.file import FLOAT_TYPES, OnnxFile, text
from unetcl.formats.onnx.sizes import LARGEST_SIZE
from unetcl.formats.onnx.trace import MAX_CHANNELS
from unetcl.formats.onnx.values import Probe
from unetcl.graph import Shape

# By the network's spatial axes, then by the input's axes.
LAYOUTS = {
    2: {4: ("nchw", "nhwc"), 3: ("chw", "hwc"), 2: ("hw",)},
    3: {5: ("ncdhw", "ndhwc"), 4: ("cdhw", "dhwc"), 3: ("dhw",)},
}
# Multiples of each power of two, for models that need them, then sizes that are odd at some or all levels.
# A 2-D model takes the last two numbers of each.
PROBES: list[Probe] = [
    *[(256, 512, 768), (768, 1024, 512), (512, 768, 1280), (384, 640, 896), (320, 576, 448)],
    *[(288, 416, 736), (272, 592, 304), (264, 328, 600), (316, 572, 444), (270, 334, 702)],
    *[(255, 511, 767), (385, 513, 641), (426, 341, 682), (213, 682, 341), (307, 435, 589), (96, 224, 160)],
]
# For a model that runs at none of those: every remainder by 64, twice, and the usual training sizes.
MORE_PROBES: list[Probe] = [
    *((base - 128 + rest, base + rest, 1344 - base + rest) for base in (512, 768) for rest in range(64)),
    *((size,) * 3 for size in range(32, 1025, 32)),
]
_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Transpose", "Unsqueeze")


class Inputs(NamedTuple):
    """One way to take the inputs' axes. A length of 0 stands for any."""

    layout: str
    channels: dict[str, int]  # of each input, by its name in the file
    batch: int
    size: tuple[int, ...]

    def shapes(self, probes: list[Probe]) -> dict[Probe, Shape]:
        """The inputs as one tensor, at each of these sizes as far as the file leaves the size free."""
        rank = len(self.size)
        sizes = [tuple(own or n for own, n in zip(self.size, p[-rank:], strict=True)) for p in probes]
        return {size: Shape(self.batch or 1, sum(self.channels.values()), *size) for size in sizes}


def image_inputs(file: OnnxFile) -> list[onnx.ValueInfoProto]:
    graph = file.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    used = {name for node in graph.node for name in node.input}
    inputs = [value for value in graph.input if value.name not in weights and value.name in used]
    if not inputs:
        raise ModelError(f"{file.path.name} has no input that its layers read, so it takes no image.")
    # Values that are still whole numbers, whose arithmetic wraps and rounds.
    whole = {value.name for value in inputs if not is_float(value)}
    for node in graph.node:
        if whole.intersection(node.input) and node.op_type not in ("Cast", "Shape"):
            if node.op_type not in _MOVES:
                raise ModelError(
                    f"{file.path.name} applies {node.op_type!r} to an input of whole numbers. "
                    "Export it with a float input."
                )
            whole.update(node.output)
    return inputs


def is_float(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in FLOAT_TYPES


def readings(file: OnnxFile, images: list[onnx.ValueInfoProto]) -> list[Inputs]:
    """Each way to take the inputs' axes, the likelier first."""
    rank, first_channels = _first_convolution(file)
    dims = {image.name: _dims(image, 2 + (rank or 2)) for image in images}
    count = len(dims[images[0].name])
    layouts = LAYOUTS.get(rank or 2 + (count == 5), {}).get(count, ())
    found = [inputs for layout in layouts for inputs in _reading(layout, dims)]
    if not found or max(max(lengths) for lengths in dims.values()) > LARGEST_SIZE:
        raise _no_images(file, dims, rank)
    found.sort(key=lambda inputs: sum(count or MAX_CHANNELS for count in inputs.channels.values()))
    if not rank:
        del found[1:]  # only a convolution can prove the likelier one wrong
    if len(images) == 1:
        return [
            inputs._replace(channels={name: n or first_channels for name, n in inputs.channels.items()})
            for inputs in found
        ]
    return found


def _dims(image: onnx.ValueInfoProto, usual: int) -> list[int]:
    kind = image.type.tensor_type
    return [max(dim.dim_value, 0) for dim in kind.shape.dim] if kind.HasField("shape") else [0] * usual


def _reading(layout: str, dims: dict[str, list[int]]) -> Iterator[Inputs]:
    """Nothing, unless all inputs fit the layout and differ only in their channels."""
    if any(len(lengths) != len(layout) for lengths in dims.values()):
        return
    named = {name: dict(zip(layout, lengths, strict=True)) for name, lengths in dims.items()}
    fixed = {axis: {lengths[axis] for lengths in named.values()} - {0} for axis in layout if axis != "c"}
    if all(len(lengths) < 2 for lengths in fixed.values()):
        shared = {axis: max(lengths, default=0) for axis, lengths in fixed.items()}
        batch = shared.pop("n", 0)
        channels = {name: lengths.get("c", 1) for name, lengths in named.items()}
        yield Inputs(layout, channels, batch, tuple(shared.values()))


def _no_images(file: OnnxFile, dims: dict[str, list[int]], rank: int) -> ModelError:
    shapes = ["×".join(str(n or "?") for n in lengths) or "one number" for lengths in dims.values()]
    if len(dims) > 1:
        listed = ", ".join(
            [f"{text(name)!r} ({shape})" for name, shape in zip(dims, shapes, strict=True)][:5]
        )
        return ModelError(
            f"{file.path.name} has {len(dims)} inputs, such as {listed}, but they must all be images of one "
            "size. Export it with its weights, and with any other input as a constant."
        )
    layers = f" and has {rank}-D convolutions" * bool(rank)
    return ModelError(
        f"{file.path.name} takes an input of shape {shapes[0]}{layers}, but unetcl runs 2-D networks on "
        "N×C×H×W or N×H×W×C, and 3-D networks on N×C×D×H×W or N×D×H×W×C."
    )


def _first_convolution(file: OnnxFile) -> tuple[int, int]:
    """Its spatial axes and the channels that it takes; 0 for what the file does not show."""
    dims = {tensor.name: tensor.dims for tensor in file.model.graph.initializer}
    for node in file.model.graph.node:
        if node.op_type == "Conv" and len(node.input) > 1:
            attributes = {entry.name: entry for entry in node.attribute}
            if tuple(weights := dims.get(node.input[1], ()))[:-1] == (1, 1):
                continue  # it may slide along the channels
            if len(weights) > 2:
                return len(weights) - 2, weights[1] * (attributes["group"].i if "group" in attributes else 1)
            for name in attributes.keys() & {"kernel_shape", "strides", "dilations"}:
                return len(attributes[name].ints), 0
    return 0, 0
