"""A bioimage.io package, formats 0.3 to 0.5: its weights as a Graph, and its description as a Recipe."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from unetcl.errors import ModelError
from unetcl.formats.bioimageio.package import Package, is_zip, open_package
from unetcl.formats.bioimageio.processing import Processing
from unetcl.formats.bioimageio.tensors import Tensor, read_test, tensors
from unetcl.formats.pytorch import Signature
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.formats.steps import Span

_READ = ("onnx", "keras_hdf5", "keras_v3", "torchscript")  # in the order of choice
_PER_IMAGE = "The package scales by the statistics of a whole data set. unetcl takes those of each image."


class Weights(NamedTuple):
    kind: str
    files: list[Path]  # the model, and any data beside it


def weights_of(package: Package) -> Weights:
    """The first in a format that unetcl reads that the package holds, once its checksum is seen to match."""
    listed = package.description["weights"]
    entries = {
        kind.replace("pytorch_script", "torchscript"): entry for kind, entry in listed.items() if entry
    }
    for kind in filter(entries.__contains__, _READ):
        if file := package.checked(entries[kind]):
            data = entries[kind]["external_data"]
            beside = package.checked(data) if data else None
            return Weights(kind, [file, beside] if beside else [file])
    if missing := [entries[kind]["source"].text() for kind in _READ if kind in entries]:
        raise ModelError(
            f"{package.origin} lacks its weights, and unetcl fetches nothing. Put {missing[0][:300]} "
            "beside the description, or download the whole package."
        )
    raise ModelError(
        f"{package.origin} has weights only as {', '.join(entries)[:200] or 'nothing'}, but unetcl reads "
        "ONNX, Keras and TorchScript. Build a state dict's network in PyTorch for unetcl.from_torch, or "
        "convert a SavedModel with tf2onnx."
    )


def package_files(path: Path) -> list[Path]:
    """All that the model depends on."""
    if is_zip(path):
        return [path]
    with open_package(path) as package:
        return [*weights_of(package).files, path]


def read_package(path: Path, read_weights: Callable[[Path, Callable[[], Signature]], Source]) -> Source:
    """`read_weights` takes a file, and can ask how its network is called."""
    with open_package(path) as package:
        description = package.description
        inputs, outputs = tensors(description, "inputs"), tensors(description, "outputs")
        spans = _spans(inputs, [tensor.channels or 1 for tensor in inputs])
        before = [Processing(tensor, spans[tensor.id], spans) for tensor in inputs]
        steps_before = tuple(step for processing in before for step in processing.steps(False))
        source = read_weights(weights_of(package).files[0], lambda: _signature(package, inputs))
    _check(source, inputs, outputs, package.origin)
    graph = source.graph
    output_spans = _spans(outputs, [graph.channels[name] for name in graph.outputs])
    after = []
    for tensor, node in zip(outputs, graph.outputs, strict=True):
        if node not in source.cut_short:
            after.append(Processing(tensor, output_spans[tensor.id], spans))
        elif any(step["id"].value != "ensure_dtype" for step in tensor.steps):  # a cast would spoil scores
            tensor.steps.refuse("empty, since unetcl gives the scores before the final ArgMax or LogSoftmax")
    order = "".join(axis.letter for axis in inputs[0].spatial)
    recipe = Recipe(
        Preprocessing("none"),
        layout=inputs[0].layout,
        axes=order if graph.rank == 3 else f"z{order}",
        before=steps_before,
        halo=tuple(axis.halo for axis in outputs[0].spatial),
        activation="none",
        after=tuple(step for processing in after for step in processing.steps(True)),
    )
    size = tuple(axis.size or 1 for axis in inputs[0].spatial)
    fixed = all(axis.fixed and axis.size for axis in inputs[0].spatial)
    frozen = any(node.op.own_size(len(node.inputs)) for node in graph)  # as the weights were exported
    name = re.sub(r"\W+", "_", description["name"].text("")).strip("_")[:80]
    return replace(
        source,
        name=name or path.stem,
        format=f"bioimage.io {description['format_version'].value} package, {source.format}",
        recipe=recipe,
        trained_size=source.trained_size if frozen else size if fixed else None,
        output_names=tuple(tensor.id for tensor in outputs),
        notes=(*source.notes, *[_PER_IMAGE] * any(one.per_dataset for one in before + after)),
    )


def _signature(package: Package, inputs: list[Tensor]) -> Signature:
    """At the test's size, which is known to run. The least size may leave a layer one pixel, or none."""
    try:
        size = read_test(package, inputs[0]).shape[1:-1]
    except ModelError:
        size = tuple(axis.size or 1 for axis in inputs[0].spatial)
    return Signature([(one.channels or 1, *size) for one in inputs], [one.layout for one in inputs])


def _spans(described: list[Tensor], counts: list[int]) -> dict[str, Span]:
    spans = dict(zip((tensor.id for tensor in described), pairwise([0, *accumulate(counts)]), strict=True))
    return (
        spans
        if len(spans) == len(described)
        else described[-1].field.refuse("a tensor with a name of its own")
    )


def _check(source: Source, inputs: list[Tensor], outputs: list[Tensor], origin: str) -> None:
    graph, channels = source.graph, sum(tensor.channels or 1 for tensor in inputs)
    orders = {"".join(axis.letter for axis in tensor.spatial) for tensor in inputs + outputs}
    if len(orders) > 1:
        raise ModelError(
            f"The tensors of {origin} have the axes {' and '.join(sorted(orders))}, but must agree."
        )
    for what, said, found in (
        ("spatial axes", len(inputs[0].spatial), graph.rank),
        ("input channels", channels, graph.input_channels),
        ("outputs", len(outputs), len(graph.outputs)),
    ):
        if said != found:
            raise ModelError(f"{origin} describes {said} {what}, but its weights have {found}.")
