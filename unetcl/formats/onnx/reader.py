"""From an ONNX file to a Source: its input, the sizes to trace it at, and its outputs."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from unetcl.errors import ModelError, ShapeError
from unetcl.formats.notices import inputs_notes
from unetcl.formats.onnx import sampled
from unetcl.formats.onnx.file import OnnxFile, text
from unetcl.formats.onnx.inputs import MORE_PROBES, PROBES, Inputs, image_inputs, is_float, readings
from unetcl.formats.onnx.spelled import fold_norms
from unetcl.formats.onnx.trace import MAX_CHANNELS, Trace, readable
from unetcl.formats.onnx.values import Call, Decision, Pending, Probe, Tensor, Unknown, Unread, Unsupported
from unetcl.formats.onnx.walk import Walk, standard_opset
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph import Graph, ops
from unetcl.graph.passes import drop_unused

OLDEST_OPSET = 7


def read(path: Path) -> Source:
    file = OnnxFile(path)
    opset = _opset(file)
    images = image_inputs(file)
    failures = []
    for inputs in readings(file, images):
        try:
            with np.errstate(all="ignore"):  # the results are checked for NaN instead
                source = _read_as(file, inputs)
        except ModelError as error:
            failures.append(error)
            continue
        raw = not all(map(is_float, images)) or _rescales(source.graph)
        writer = f"{text(file.model.producer_name)} {text(file.model.producer_version)}".strip()[:60]
        return replace(
            source,
            format=f"ONNX opset {opset}" + (f", from {writer}" if writer and writer.isprintable() else ""),
            recipe=Recipe(Preprocessing("none" if raw else "unit")),
            notes=(*inputs_notes({text(name): n for name, n in inputs.channels.items()}), *source.notes),
        )
    raise failures[0]


def _opset(file: OnnxFile) -> int:
    if (opset := standard_opset(file.model.opset_import)) < OLDEST_OPSET:
        raise ModelError(
            f"{file.path.name} is of ONNX opset {opset}, but {OLDEST_OPSET} or newer is needed. "
            "Export it again, or convert it with onnx.version_converter."
        )
    if opset > onnx.defs.onnx_opset_version():
        raise ModelError(
            f"{file.path.name} is of ONNX opset {opset}, newer than the onnx package knows. "
            "Upgrade that package, or export with an older opset."
        )
    return opset


def _read_as(file: OnnxFile, inputs: Inputs) -> Source:
    if min(inputs.channels.values()) < 1 or sum(inputs.channels.values()) > MAX_CHANNELS:
        raise ModelError(
            f"{file.path.name} does not say how many channels it takes. Export it with that fixed."
        )

    traces: list[Trace] = []

    def attempt(probes: list[Probe]) -> Source:
        first, *others = inputs.channels
        traces.append(Trace("inputs" if others else readable(text(first)) or "input", inputs.shapes(probes)))
        walk = Walk(file, traces[-1])
        return _finish(walk, walk.graph(file.model.graph, _split_input(walk.trace, inputs)))

    with suppress(ShapeError):
        source = attempt(PROBES)
        if traces[0].fixed or len(traces[0].probes) > 2:
            return source
    # It runs at few sizes. It may be declared free with one frozen inside, as in a pooling over a whole map.
    frozen = [traces[0].frozen_size] if traces[0].frozen_size else []
    source = attempt([*frozen, *PROBES, *MORE_PROBES])
    running = traces[-1].probes
    if running[:1] == frozen and np.less(running, np.multiply(frozen, 2)).all():
        running = frozen
    return attempt(running) if len(running) == 1 and not traces[-1].fixed else source


def _split_input(trace: Trace, inputs: Inputs) -> dict[str, Tensor]:
    """Several inputs are consecutive channels of the graph's one."""
    (whole,), start, views = trace.nodes, 0, {}
    for name, count in inputs.channels.items():
        node = whole
        if len(inputs.channels) > 1:
            call = Call("Input", repr(name), readable(text(name)) or "input", 0, {}, [], 1)
            node = trace.add(call, ops.Channels(tuple(range(start, start := start + count))), whole)
        views[name] = trace.view(node, inputs.layout)
    return views


def _finish(walk: Walk, values: list[Any]) -> Source:
    trace, notes = walk.trace, walk.trace.notes
    outputs: dict[str, str] = {}  # the file's name for each node
    cut_short = []
    for declared, value in zip(walk.file.model.graph.output, values, strict=True):
        try:
            value = sampled.resolve(trace, value)
            if isinstance(value, Decision):
                notes.append(
                    f"The final {value.problem.label} is left out: the output is the scores before it."
                )
                value = value.source
                cut_short.append(value.node)
            if isinstance(value, Pending | Unread):
                raise value.problem
            if isinstance(value, Tensor) and (trace.extent(value.node) or len(values) == 1):
                order = [letter for letter in "".join(trace.axes(value)) if letter in trace.spatial]
                if order != sorted(order):
                    raise Unsupported(f"its {'slices, ' * (trace.rank == 3)}rows and columns are swapped")
                outputs.setdefault(value.node, text(declared.name))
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
    graph = fold_norms(drop_unused(Graph(tuple(trace.nodes.values()), tuple(outputs))))
    # A step whose layer was merged into another, or needed no node of its own, is a layer itself.
    layers = set(graph.layers)
    nodes = [node if node.part_of in layers else replace(node, part_of=None) for node in graph]
    return Source(
        walk.file.path.stem,
        replace(graph, nodes=tuple(nodes)),
        "ONNX",
        trained_size=trace.probes[0] if trace.fixed else None,
        notes=tuple(dict.fromkeys(notes)),
        output_names=tuple(outputs.values()),
        cut_short=tuple(cut_short),
    )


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
