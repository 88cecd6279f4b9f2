"""unetcl bench"""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from unetcl.cli.options import model_options, precision_option, size_for, size_option, threads_option
from unetcl.cli.output import json_option, print_json, print_table, printable
from unetcl.errors import DeviceMemoryError

if TYPE_CHECKING:
    from unetcl.backends.engine import Precision
    from unetcl.formats.source import ReadOptions

log = logging.getLogger("unetcl")
Report = dict[str, Any]


@click.command("bench")
@model_options
@click.option(
    "--device",
    "devices",
    metavar="DEVICE",
    multiple=True,
    help="gpu, cpu, numpy, torch, PLATFORM:DEVICE or part of a name. May be repeated.  "
    "[default: the CPU and any GPU]",
)
@precision_option
@threads_option
@size_option(None, "The images' size.  [default: the model's own, else 224x224 or 64x64x64]", volumes=True)
@click.option("--batch", metavar="N", type=click.IntRange(1, 65536), default=1, help="Images in each run.")
@click.option(
    "--runs",
    metavar="N",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    help="Timed runs. A slow device stops after 5 seconds, once it has made 3.",
)
@click.option(
    "--layers/--no-layers", default=True, help="Time each op and layer too, beside NumPy.  [default: on]"
)
@json_option
def command(
    weights: str | None,
    read_options: "ReadOptions",
    devices: tuple[str, ...],
    precision: "Precision",
    threads: int | None,
    size: tuple[int, ...] | None,
    batch: int,
    runs: int,
    layers: bool,
    as_json: bool,
) -> None:
    """Measure latency, throughput, and the time of each op and layer.

    Latency runs from 8-bit pixels in memory to probabilities in memory. Layers are timed on the device's
    clock. Speed-ups are over NumPy, and GFLOP/s counts the textbook operations, whatever a kernel does.

    \b
    Examples:
      unetcl bench
      unetcl bench -w model.onnx --size 512x512
      unetcl bench --device gpu --precision fp16 --batch 16 --no-layers --json
    """
    from unetcl.backends import open_engine
    from unetcl.formats.open import find_model
    from unetcl.memory import default_limit
    from unetcl.validate import bench

    source = find_model(weights, read_options)
    for note in source.notes:
        log.warning("%s", printable(note))
    work = bench.Workload.of(source, size_for(source, size), batch)
    names = dict.fromkeys([*(["numpy"] if layers else []), *(devices or _default_devices())])
    opened = (open_engine(work.graph, name, precision, threads) for name in names)
    engines = {(engine.kind, getattr(engine, "device", None)): engine for engine in opened}.values()
    shape, free = work.shapes[work.graph.input], default_limit()
    for engine in engines:
        if not engine.fits(shape) or (engine.kind != "gpu" and engine.bytes_needed(shape) > free):
            advice = ", or --no-layers to leave NumPy out" * (layers and engine.kind == "numpy")
            raise DeviceMemoryError(
                f"A run on {shape} ({shape.axes}) is too large for {engine.description}. "
                f"Use a smaller --size or --batch{advice}."
            )

    results, seen = [], Counter[str]()
    numpy: list[bench.Step] = []
    for engine in engines:
        seen[engine.kind] += 1
        label = engine.kind + (f"-{seen[engine.kind]}" if seen[engine.kind] > 1 else "")
        click.echo(f"Timing {label}...", err=True)
        result: Report = {"label": label, "description": engine.description, "precision": engine.precision}
        result["latency"] = bench.latency(work.predictor(engine), work, runs)
        if layers:
            paths = bench.profile(engine, work, runs)
            numpy = numpy or paths["plain"]  # NumPy comes first
            result |= {path: bench.tables(steps, work, numpy) for path, steps in paths.items()}
        results.append(result)

    sides = work.pixel_shape[1:-1]
    count = work.flops(work.graph.layers[1:])
    if as_json:
        facts = {"model": source.name, "size": sides, "batch": batch, "flop": count}
        print_json({**facts, "devices": results})
        return
    click.echo(
        printable(
            f"{source.name}, {'×'.join(map(str, sides))}, batch {batch}: {_number(count / 1e9)} GFLOP a run"
        )
    )
    if layers:
        for rows in "layers", "ops":
            _print_plain(results, rows)
            for result in results:
                if "tuned" in result:
                    _print_tuned(result, rows)
    _print_latency(results)


def _default_devices() -> Iterator[str]:
    from unetcl.backends.opencl.runtime.devices import NoDeviceError, select_device

    yield "cpu"
    try:
        yield select_device("gpu").id
    except NoDeviceError as reason:
        log.warning("%s", reason)


def _number(value: float | None) -> str:
    """Three figures or more, never with an exponent."""
    if not value:
        return "-"
    return f"{value:.{sum(value < limit for limit in (99.95, 9.995, 0.9995))}f}"


def _figures(row: Report | None) -> list[str]:
    return [_number(row[key] if row else None) for key in ("ms", "speedup", "gflop_per_s")]


def _print_plain(results: list[Report], rows: str) -> None:
    """All devices side by side, for they share the same layers."""
    paths = [[*result["plain"][rows], result["plain"]["total"]] for result in results]
    by_key = [{(row["name"], row["op"]): row for row in path} for path in paths]
    headers = ["Layer", "Op"] if rows == "layers" else ["Op"]
    lines = [
        [
            *[row["name"], "" if row["op"] == "total" else row["op"]][: len(headers)],
            _number(row["numpy_ms"]),
            *(cell for other in by_key[1:] for cell in _figures(other.get((row["name"], row["op"])))),
        ]
        for row in max(paths, key=len)
    ]
    columns = [name for result in results[1:] for name in (f"{result['label']} ms", "Speed-up", "GFLOP/s")]
    click.echo(f"\nPlain kernels, by {rows[:-1]}")
    print_table([*headers, "NumPy ms", *columns], lines)


def _print_tuned(result: Report, rows: str) -> None:
    """A table for each device, for each fuses the layers in its own way."""
    plain = {row["name"]: row["ms"] for row in result["plain"]["layers"] if row["layers"]}
    headers = ["Layer", "Fused ops"] if rows == "layers" else ["Fused ops"]
    lines = [
        [
            *[row["name"], "" if row["op"] == "total" else row["op"]][: len(headers)],
            row["kernels"],
            _number(row["numpy_ms"]),
            _number(sum(plain[name] for name in row["layers"])),
            *_figures(row),
        ]
        for row in [*result["tuned"][rows], result["tuned"]["total"]]
    ]
    click.echo(f"\nTuned kernels on {result['label']}, by {rows[:-1]}")
    print_table([*headers, "Kernels", "NumPy ms", "Plain ms", "Tuned ms", "Speed-up", "GFLOP/s"], lines)


def _print_latency(results: list[Report]) -> None:
    columns = {
        "first_ms": "First ms",
        "median_ms": "Median ms",
        "p95_ms": "p95 ms",
        "images_per_s": "Images/s",
        "megapixels_per_s": "Mpixel/s",
        "gflop_per_s": "GFLOP/s",
    }
    lines = [
        [
            result["label"],
            result["precision"],
            result["latency"]["runs"],
            *(_number(result["latency"][key]) for key in columns),
            result["description"],
        ]
        for result in results
    ]
    click.echo("\nWhole runs, transfers included")
    print_table(["Device", "Precision", "Runs", *columns.values(), "Name"], lines)
