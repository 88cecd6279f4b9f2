"""unetcl tune"""

import logging
from collections import Counter
from typing import TYPE_CHECKING

import click

from unetcl.cli.options import model_options, precision_option, size_for, size_option
from unetcl.cli.output import json_option, print_json, print_table, printable

if TYPE_CHECKING:
    from unetcl.backends.engine import Precision
    from unetcl.formats.source import ReadOptions

log = logging.getLogger("unetcl")


@click.command("tune")
@model_options
@click.option("--device", default="gpu", show_default=True, help="gpu, PLATFORM:DEVICE or part of a name.")
@precision_option
@size_option(None, "The images' size.  [default: the model's own, else 224x224 or 64x64x64]", volumes=True)
@click.option("--batch", metavar="N", type=click.IntRange(1, 65536), default=1, help="Images in each run.")
@click.option(
    "--seconds",
    metavar="S",
    type=click.FloatRange(min=0),
    default=60,
    show_default=True,
    help="How long to search.",
)
@json_option
def command(
    weights: str | None,
    read_options: "ReadOptions",
    device: str,
    precision: "Precision",
    size: tuple[int, ...] | None,
    batch: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Search for faster kernel settings on a GPU, for one model, size and batch.

    Tuning is optional. Each candidate is checked against the plain kernels before it is timed. What is found
    is kept for this device and driver, and used from then on for layers of the same sizes.

    \b
    Examples:
      unetcl tune
      unetcl tune -w model.onnx --size 512x512 --batch 8 --precision fp16
    """
    from rich.console import Console
    from rich.progress import track

    from unetcl.backends.opencl.planning import settings
    from unetcl.backends.opencl.runtime.devices import select_device
    from unetcl.formats.open import find_model
    from unetcl.validate.bench import Workload
    from unetcl.validate.tune import Tuner

    chosen, source = select_device(device), find_model(weights, read_options)
    for note in source.notes:
        log.warning("%s", printable(note))
    tuner = Tuner(Workload.of(source, size_for(source, size), batch), chosen, precision)
    before, candidates, console = tuner.seconds(), tuner.candidates(), Console(stderr=True)
    search = tuner.search(candidates, seconds)
    trials = list(
        track(
            search,
            "Tuning",
            len(candidates),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
    )
    outcomes, after = Counter(trial.outcome for trial in trials), tuner.seconds()
    path = settings.save(chosen.hardware, tuner.found) if tuner.found else None
    if outcomes["wrong"]:
        log.warning(
            "%d settings gave wrong results and were dropped. Run `unetcl selftest`.", outcomes["wrong"]
        )
    if as_json:
        report = {"model": source.name, "device": chosen.description, "precision": tuner.engine.precision}
        times = {"before_ms": 1e3 * before, "after_ms": 1e3 * after}
        print_json({**report, **times, "trials": [trial._asdict() for trial in trials], "file": path})
        return
    click.echo(f"Model:  {printable(source.name)}\nDevice: {chosen.description}, {tuner.engine.precision}")
    faster = {trial.layer: trial for trial in trials if trial.outcome == "faster"}
    if faster:
        rows = [
            (t.layer, t.family, " ".join(f"{k}={v}" for k, v in t.setting.items())) for t in faster.values()
        ]
        print_table(["Layer", "Kernels", "Setting"], rows)
    click.echo(
        f"Tried {len(trials)} of {len(candidates)} settings. "
        f"Device time: {1e3 * before:.3f} ms before, {1e3 * after:.3f} ms after."
    )
    click.echo(f"Saved to {path}" if path else "Nothing faster was found, so nothing was saved.")
