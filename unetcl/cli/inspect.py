"""unetcl inspect"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from unetcl.cli.options import file_options, size_for, size_option
from unetcl.cli.output import json_option, print_json, print_table, printable

if TYPE_CHECKING:
    from unetcl.formats.source import ReadOptions, Source
    from unetcl.graph import Graph, Shape, ops

DEFAULT_SIZES = {2: (256, 256), 3: (96, 96, 96)}
KINDS = ("cpu", "gpu")


@click.command()
@click.argument("model", required=False)
@size_option(
    None, "The image size to count for.  [default: the model's own, else 256x256 or 96x96x96]", volumes=True
)
@file_options
@json_option
def command(
    model: str | None, size: tuple[int, ...] | None, read_options: "ReadOptions", as_json: bool
) -> None:
    """Show a model's layers, sizes and cost. It needs no OpenCL.

    MODEL is anything that infer's -w takes; without it, the one that infer would use. The last two
    columns say how a layer runs on a typical CPU and GPU in fp32: by a tuned kernel, fused into another
    layer's tuned kernel, by its plain kernel, or not at all (-).

    A bioimage.io package's test tensors are run too, and the exit status is 1 if they do not match.

    \b
    Examples:
      unetcl inspect model.onnx
      unetcl inspect weights/zf_unet_224 --size 512x768
      unetcl inspect weights.h5 --architecture model.json --json
    """
    from unetcl.formats.open import find_model

    source = find_model(model, read_options)
    report = _report(source, size_for(source, size) or DEFAULT_SIZES[source.graph.rank])
    if source.recipe.layout:
        from unetcl.validate.package_test import check_package

        report["test"] = check_package(source)
    if as_json:
        print_json(report)
    else:
        _print(source, report)
    if (report.get("test") or {}).get("match") is False:
        raise SystemExit(1)


def _report(source: "Source", size: tuple[int, ...]) -> dict[str, Any]:
    from unetcl.backends.engine import RunSpec
    from unetcl.formats.recipe import changed_fields
    from unetcl.formats.typed_json import plain_fields
    from unetcl.graph import Shape
    from unetcl.graph.cost import flops, parameters
    from unetcl.graph.geometry import Geometry

    graph = source.graph
    geometry = Geometry.of(graph, source.trained_size)
    pads = RunSpec() if size == source.trained_size else RunSpec(pads=geometry.fit(*size))
    padded = pads.input_shape((1, *size, graph.input_channels))
    shapes = graph.shapes(Shape(*padded[:2], *(geometry.fixed_size or padded.size)))
    kernels = {kind: _kernels(graph, shapes, kind) for kind in KINDS}
    parts: dict[str, list[Any]] = {}
    for node in graph:
        parts.setdefault(node.part_of or node.name, []).append(node)
    layers = [
        {
            "name": name,
            "op": " + ".join(dict.fromkeys(_describe(node.op) for node in parts[name])),
            "shape": shapes[name],
            "parameters": sum(map(parameters, parts[name])),
            "flops": sum(flops(node, shapes) for node in parts[name]),
            "kernels": {kind: _summary({kernels[kind].get(n.name) for n in parts[name]}) for kind in KINDS},
        }
        for name in graph.layers
    ]
    return {
        "name": source.name,
        "format": source.format,
        "sha256": source.sha256,
        "preprocessing": asdict(source.recipe.preprocessing),
        "recipe": plain_fields(changed_fields(source.recipe)),
        "trained_size": source.trained_size,
        "size": size,
        "input": shapes[graph.input],
        "outputs": {name: shapes[name] for name in graph.outputs},
        "parameters": sum(map(parameters, graph)),
        "flops": sum(flops(node, shapes) for node in graph),
        "stride": geometry.stride,
        "receptive_field": geometry.receptive_field,
        "global_layer": geometry.global_layer,
        "notes": source.notes,
        "layers": layers,
    }


def _kernels(graph: "Graph", shapes: "dict[str, Shape]", kind: str) -> dict[str, str]:
    """How each node runs on a typical device of this kind. One that needs no work is absent."""
    from unetcl.backends.opencl.planning.family import choose_families
    from unetcl.backends.opencl.planning.hardware import Hardware
    from unetcl.backends.opencl.planning.planner import Planner

    hardware = Hardware(kind)
    planner = Planner(graph, hardware, "fp32", choose_families(hardware, "fp32"))
    kernels = {node.name: "fused" for node in planner.simplified.nodes[1:]}
    for step, family in planner.steps(shapes):
        kernels[step.name] = "tuned" if family else "plain"
    return kernels


def _summary(kernels: set[str | None]) -> str | None:
    return next((word for word in ("plain", "tuned", "fused") if word in kernels), None)


def _describe(op: "ops.Op") -> str:
    from unetcl.graph import ops

    words = [type(op).__name__]
    if isinstance(op, ops.Activation | ops.Binary):
        return op.kind
    if isinstance(op, ops.Pool | ops.GlobalPool):
        words.append(op.kind)
    if isinstance(op, ops.Resize):
        words.append(op.mode)
    if isinstance(op, ops.Conv | ops.ConvTranspose | ops.Pool):
        words.append(_times(op.kernel if isinstance(op, ops.Pool) else op.weights.shape[2:]))
    for setting in "stride", "dilation":
        if (steps := getattr(op, setting, None)) and set(steps) != {1}:
            words.append(f"{setting} {steps[0] if len(set(steps)) == 1 else _times(steps)}")
    if (groups := getattr(op, "groups", 1)) > 1:
        words.append(f"in {groups} groups")
    return " ".join(words)


def _times(numbers: Any) -> str:
    return "×".join(map(str, numbers))


def _print(source: "Source", report: dict[str, Any]) -> None:
    from unetcl.segment.describe import describe_scaling, describe_steps
    from unetcl.segment.network import Network
    from unetcl.validate.package_test import verdict

    print_table(
        [
            "Layer",
            "Op",
            "C×D×H×W" if source.graph.rank == 3 else "C×H×W",
            "Parameters",
            "MFLOPs",
            "CPU",
            "GPU",
        ],
        (
            [
                layer["name"],
                layer["op"],
                _times(layer["shape"][1:]),
                f"{layer['parameters']:,}" if layer["parameters"] else "",
                f"{layer['flops'] / 1e6:,.2f}" if layer["flops"] else "",
                *(layer["kernels"][kind] or "-" for kind in KINDS),
            ]
            for layer in report["layers"]
        ),
    )
    padded = "" if report["input"][2:] == report["size"] else f", for an image of {_times(report['size'])}"
    field = report["receptive_field"]
    lines = [
        ("Model", f"{source.name} ({source.format})"),
        ("Input", _times(report["input"][1:]) + padded),
        *(("Output", f"{_times(shape[1:])} from {name}") for name, shape in report["outputs"].items()),
        ("Preprocessing", describe_scaling(source)),
        *(("Recipe", steps) for steps in [describe_steps(Network.of(source))] if steps),
        ("Parameters", f"{report['parameters']:,}"),
        ("GFLOPs", f"{report['flops'] / 1e9:,.3f}, with a multiply-add as two"),
        ("Stride", _times(report["stride"])),
        (
            "Receptive field",
            _times(field) if field else f"depends on the whole image, from {report['global_layer']} on",
        ),
        *(("Note", note) for note in source.notes),
        *(("Test tensors", line) for line in (verdict(report["test"]) if report.get("test") else ())),
    ]
    click.echo()
    for title, text in lines:
        click.echo(f"{title:<17}{printable(text)}")
