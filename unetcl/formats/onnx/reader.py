"""From an ONNX file to a Source: its input, the sizes to trace it at, and its outputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from unetcl.errors import ModelError, ShapeError
from unetcl.formats.onnx.file import FLOAT_TYPES, OnnxFile, text
from unetcl.formats.onnx.sizes import LARGEST_SIZE
from unetcl.formats.onnx.trace import MAX_CHANNELS, Trace, readable
from unetcl.formats.onnx.values import Decision, Pending, Probe, Tensor, Unknown, Unsupported
from unetcl.formats.onnx.walk import Walk, standard_opset
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph import Graph, Shape, ops
from unetcl.graph.passes import drop_unused

OLDEST_OPSET = 7
LAYOUTS = {4: ("nchw", "nhwc"), 3: ("chw", "hwc"), 2: ("hw",)}
# Multiples of each power of two, for models that need them, then sizes that are odd at some or all levels.
PROBES = [
    *[(512, 768), (1024, 512), (768, 1280), (640, 896), (576, 448), (416, 736), (592, 304), (328, 600)],
    *[(572, 444), (334, 702), (511, 767), (513, 641), (341, 682), (682, 341), (435, 589), (224, 160)],
]
# For a model that runs at none of those: every remainder by 64, twice, and the usual training sizes.
MORE_PROBES = [
    *((base + rest, 1344 - base + rest) for base in (512, 768) for rest in range(64)),
    *((size, size) for size in range(32, 1025, 32)),
]


def read(path: Path) -> Source:
    file = OnnxFile(path)
    model = file.model
    if (opset := standard_opset(model.opset_import)) < OLDEST_OPSET:
        raise ModelError(
            f"{path.name} is of ONNX opset {opset}, but {OLDEST_OPSET} or newer is needed. "
            "Export it again, or convert it with onnx.version_converter."
        )
    if opset > onnx.defs.onnx_opset_version():
        raise ModelError(
            f"{path.name} is of ONNX opset {opset}, newer than the onnx package knows. "
            "Upgrade that package, or export with an older opset."
        )
    image = _image_input(file)
    failures = []
    for layout, declared in _layouts(file, image):
        try:
            with np.errstate(all="ignore"):  # the results are checked for NaN instead
                graph, size, notes = _read_as(file, image, layout, declared)
        except ModelError as error:
            failures.append(error)
            continue
        raw = image.type.tensor_type.elem_type not in FLOAT_TYPES or _rescales(graph)
        writer = f"{text(model.producer_name)} {text(model.producer_version)}".strip()[:60]
        return Source(
            path.stem,
            graph,
            f"ONNX opset {opset}" + (f", from {writer}" if writer and writer.isprintable() else ""),
            recipe=Recipe(Preprocessing("none" if raw else "unit")),
            trained_size=size,
            notes=notes,
        )
    raise failures[0]


def _image_input(file: OnnxFile) -> onnx.ValueInfoProto:
    graph = file.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    used = {name for node in graph.node for name in node.input}
    inputs = [value for value in graph.input if value.name not in weights and value.name in used]
    if len(inputs) != 1:
        names = [value.name for value in inputs[:5]]
        raise ModelError(
            f"{file.path.name} has {len(inputs)} inputs, such as {names}, but must have one, the image. "
            "Export it with its weights, and with any other input as a constant."
        )
    if inputs[0].type.tensor_type.elem_type not in FLOAT_TYPES:
        whole = {inputs[0].name}  # values that are still whole numbers, whose arithmetic wraps and rounds
        for node in graph.node:
            if whole.intersection(node.input) and node.op_type not in ("Cast", "Shape"):
                if node.op_type not in ("Gather", "Identity", "Reshape", "Slice", "Transpose", "Unsqueeze"):
                    raise ModelError(
                        f"{file.path.name} applies {node.op_type!r} to an image of whole numbers. "
                        "Export it with a float input."
                    )
                whole.update(node.output)
    return inputs[0]


def _layouts(file: OnnxFile, image: onnx.ValueInfoProto) -> list[tuple[str, dict[str, int]]]:
    """Each way to take the input's axes, the likelier first, with their lengths; 0 stands for any."""
    kind = image.type.tensor_type
    dims = [max(dim.dim_value, 0) for dim in kind.shape.dim] if kind.HasField("shape") else [0] * 4
    if len(dims) not in LAYOUTS or max(dims) > LARGEST_SIZE:
        raise ModelError(
            f"{file.path.name} takes an input of shape {[n or '?' for n in dims]}, "
            "but only 2-D models that take N×C×H×W or N×H×W×C images are supported."
        )
    choices = [(layout, {"c": 1} | dict(zip(layout, dims, strict=True))) for layout in LAYOUTS[len(dims)]]
    choices.sort(key=lambda choice: choice[1]["c"] or MAX_CHANNELS)
    if not any(node.op_type == "Conv" for node in file.model.graph.node):
        del choices[1:]  # only a convolution can prove the likelier one wrong
    return [(layout, sizes | {"c": sizes["c"] or _first_channels(file)}) for layout, sizes in choices]


def _first_channels(file: OnnxFile) -> int:
    """For an input whose channels are not declared: what the first convolution takes."""
    dims = {tensor.name: tensor.dims for tensor in file.model.graph.initializer}
    for node in file.model.graph.node:
        if (
            node.op_type == "Conv"
            and len(node.input) > 1
            and len(weights := dims.get(node.input[1], ())) == 4
        ):
            return weights[1] * next((entry.i for entry in node.attribute if entry.name == "group"), 1)
    return 0


def _read_as(
    file: OnnxFile, image: onnx.ValueInfoProto, layout: str, declared: dict[str, int]
) -> tuple[Graph, ops.Pair | None, tuple[str, ...]]:
    """The graph, the size that the file fixes, and notes for the user."""
    if not 0 < declared["c"] <= MAX_CHANNELS:
        raise ModelError(
            f"{file.path.name} does not say how many channels it takes. Export it with that fixed."
        )

    def attempt(sizes: list[Probe]) -> tuple[Trace, Graph, tuple[str, ...]]:
        probes = [(declared["h"] or height, declared["w"] or width) for height, width in sizes]
        shapes = {probe: Shape(declared.get("n") or 1, declared["c"], *probe) for probe in probes}
        trace = Trace(readable(text(image.name)) or "input", shapes)
        walk = Walk(file, trace)
        outputs = walk.graph(file.model.graph, {image.name: trace.view(next(iter(trace.nodes)), layout)})
        return trace, *_finish(walk, outputs)

    try:
        trace, graph, notes = attempt(PROBES)
        enough = trace.fixed or len(trace.probes) > 2
    except ShapeError:
        enough = False
    if not enough:
        trace, graph, notes = attempt(PROBES + MORE_PROBES)
    if len(trace.probes) == 1 and not trace.fixed:  # declared as free, but with its size frozen inside
        trace, graph, notes = attempt(trace.probes)
    return graph, trace.probes[0] if trace.fixed else None, notes


def _finish(walk: Walk, values: list[Any]) -> tuple[Graph, tuple[str, ...]]:
    trace, outputs, notes = walk.trace, [], []
    for declared, value in zip(walk.file.model.graph.output, values, strict=True):
        try:
            if isinstance(value, Decision):
                notes.append(
                    f"The final {value.problem.label} is left out: the output is the scores before it."
                )
                value = value.source
            if isinstance(value, Pending):
                raise value.problem
            if isinstance(value, Tensor) and (
                set(trace.long_axes(value.node)) & set("hw") or len(values) == 1
            ):
                if "wh" in "".join(trace.axes(value)).replace("c", "").replace("n", ""):
                    raise Unsupported("its rows and columns are swapped")
                outputs.append(value.node)
            elif not isinstance(value, Unknown):
                notes.append(f"Output {declared.name!r} is no image, and is left out.")
        except Unsupported as problem:
            walk.problems.setdefault(problem.label or f"output {declared.name!r}", problem.reason)
    if walk.problems:
        lines = "".join(f"\n  {label}: {reason}" for label, reason in walk.problems.items())
        count = len(walk.problems)
        raise ModelError(
            f"{walk.file.path.name} has {count} node{'s' * (count > 1)} that unetcl cannot run:{lines}\n"
            "Export the model without them; docs/onnx.md lists what is supported."
        )
    if not outputs:
        raise ModelError(
            f"{walk.file.path.name} has no output that is an image, so it is no segmentation model."
        )
    graph = drop_unused(Graph(tuple(trace.nodes.values()), tuple(dict.fromkeys(outputs))))
    # A step whose layer was merged into another, or needed no node of its own, is a layer itself.
    layers = set(graph.layers)
    nodes = [node if node.part_of in layers else replace(node, part_of=None) for node in graph]
    return replace(graph, nodes=tuple(nodes)), tuple(notes)


def _rescales(graph: Graph) -> bool:
    """Whether the model starts with a scaling that makes sense only for pixels from 0 to 255."""
    name, low, high = graph.input, 0.0, 1.0  # what becomes of pixels of 0 and 1
    while len(readers := [node for node in graph.readers[name] if node.inputs[0] == name]) == 1:
        name, op = readers[0].name, readers[0].op
        if isinstance(op, ops.BatchNorm):  # its statistics are those of the training images
            return bool(op.rvar.mean() > 100 * (high - low) ** 2)
        if isinstance(op, ops.Affine):
            low, high = (float(np.mean(x * op.scale.astype(np.float64) + op.shift)) for x in (low, high))
            if abs(high - low) < 1 / 30 or abs(low) > 30 * abs(high - low):
                return True
        elif not isinstance(op, ops.Channels | ops.Resize | ops.Pad):
            break
    return False
