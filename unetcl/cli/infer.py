"""unetcl infer"""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unetcl.cli.options import (
    model_options,
    precision_option,
    preprocess_options,
    threads_option,
    window_options,
)
from unetcl.cli.output import format_bytes, json_option, print_json, printable

if TYPE_CHECKING:
    from unetcl.formats.source import ReadOptions

_MODELS = (".onnx", ".keras", ".pt", ".pth")
_MAYBE_MODELS = (".h5", ".hdf5", ".zip", ".yaml")  # GDAL reads maps from HDF5


def _bands(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int | str, ...] | None:
    if text is None:
        return None
    listed = re.split(r"[,\s]+" if re.fullmatch(r"[\d,\s]*", text) else ",", text.strip().rstrip(", "))
    if not all(band.strip() for band in listed) or re.search(r"(^|,)\s*(-\d+|\d+\.\d+)\s*(,|$)", text):
        raise click.BadParameter(f"{text!r} is not a list of band numbers or names, such as 0,1,2 or DAPI.")
    return tuple(int(band) if re.fullmatch(r"\s*\d{1,9}\s*", band) else band.strip() for band in listed)


def _memory(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    from unetcl.memory import parse_bytes

    return None if text is None else parse_bytes(text)


def _folder(ctx: click.Context, param: click.Parameter, text: str) -> Path:
    from unetcl.images.detect import is_image_name

    if not text:
        raise click.BadParameter("The name is empty. Give a folder, such as masks/ or . for this one.")
    if is_image_name(text) and not os.path.isdir(text):
        raise click.BadParameter(
            f"{text!r} is named like an image, but -o takes a folder, in which each result is named after "
            "its image. Give one such as masks/, and choose the kind of file with --format."
        )
    return Path(text)


def _check_arguments(inputs: tuple[str, ...], weights: str | None, flags: dict[str, Any]) -> None:
    """Refuses an INPUT that was meant for an option, as the others would run with the wrong settings."""
    lists = flags["channels"] or flags["heads"] or flags["devices"]
    unnamed = not (weights or os.environ.get("UNETCL_WEIGHTS"))
    for text in inputs:
        is_model = text.lower().endswith(_MODELS + _MAYBE_MODELS * unnamed) and os.path.isfile(text)
        if is_model or (unnamed and os.path.isfile(os.path.join(text, "plans.json"))):
            raise click.UsageError(f"{text} looks like a model. Give it with -w, and the images as INPUT.")
        numbers = re.fullmatch(r"[-+\d.,][-+\d.,e]*[\])]?", text)
        word = lists and inputs[1:] and re.fullmatch(r"[^./\\*?[]+", text)
        if (numbers or word) and not os.path.lexists(text):
            example = "--mean 0.485,0.456,0.406" if numbers else "--channels A,B"
            raise click.UsageError(
                f"{text!r} is no file or folder. If it belongs to an option, write {example} without "
                "spaces, or repeat --head or --device for each value."
            )


@click.command("infer")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@model_options
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False),
    callback=_folder,
    default="results",
    show_default=True,
    help="The folder for the results.",
)
@click.option("-r", "--recursive", is_flag=True, help="Take subfolders too, and mirror them in the results.")
@click.option(
    "--device",
    "devices",
    metavar="DEVICE",
    multiple=True,
    help="gpu, cpu, numpy, torch, PLATFORM:DEVICE or part of a name. Given several times, each runs one "
    "image, or they share many.  [default: CPU and GPU with dumps, else the fastest]",
)
@precision_option
@threads_option
@click.option("--dump/--no-dump", default=None, help="Write every layer's output.  [default: for one image]")
@click.option(
    "--overlay/--no-overlay", default=None, help="Draw the mask over the image.  [default: for one image]"
)
@click.option("--probabilities", is_flag=True, help="Write the model's output as <stem>_prob.npy.")
@click.option(
    "--objects", is_flag=True, help="Write each object's size, position and intensity as <stem>_objects.csv."
)
@click.option(
    "--instances", is_flag=True, help="Write that, and each object under its number as <stem>_instances.tif."
)
@click.option(
    "--polygons", is_flag=True, help="Write that, and each object's outline as <stem>_objects.geojson."
)
@click.option(
    "--split", is_flag=True, help="Part objects that touch, by a watershed on the distance transform."
)
@click.option(
    "--format",
    type=click.Choice(["png", "tif", "zarr"], case_sensitive=False),
    help="Of the mask; tif is for the probabilities too.  [default: what keeps the image's metadata]",
)
@preprocess_options
@window_options
@click.option(
    "--channels",
    metavar="I[,I...]",
    callback=_bands,
    help="The file's bands to use, by name or counted from 0.",
)
@click.option(
    "--level",
    metavar="N",
    type=click.IntRange(min=0),
    help="The level of a pyramid to segment.  [default: 0, the largest]",
)
@click.option(
    "--resize", is_flag=True, default=None, help="Scale each image to the trained size, and its mask back."
)
@click.option(
    "--head",
    "heads",
    metavar="NAME|N",
    multiple=True,
    callback=lambda ctx, param, heads: heads or None,
    help="The output to use, by name or by number from 0. Several are joined.  "
    "[default: the first of the largest]",
)
@click.option(
    "--multi-label",
    is_flag=True,
    default=None,
    help="Threshold each channel alone, and write <stem>_mask_<n> for each.",
)
@click.option(
    "--activation",
    type=click.Choice(["auto", "sigmoid", "softmax", "none"], case_sensitive=False),
    help="Applied to the output. auto gives logits a sigmoid for one channel, and a softmax for several.  "
    "[default: the model's, else auto]",
)
@click.option(
    "--threshold",
    metavar="T",
    type=float,
    help="Foreground is above this, for one or two classes or with --multi-label.  [default: 0.5]",
)
@click.option(
    "--tta/--no-tta",
    default=None,
    help="Average over flips: four runs, or eight for a volume.  "
    "[default: as an nnU-Net was trained, else off]",
)
@click.option(
    "--min-size", metavar="N", type=click.IntRange(min=0), default=0, help="Remove objects of fewer pixels."
)
@click.option(
    "--tile", metavar="N", type=click.IntRange(min=1), help="The side of a tile's output.  [default: as fits]"
)
@click.option(
    "--max-memory",
    metavar="SIZE",
    callback=_memory,
    help="The most resident memory to use, such as 4G.  [default: 70% of what is free]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Spread images and tiles over this Dask cluster.")
@json_option
def command(
    inputs: tuple[str, ...],
    weights: str | None,
    read_options: "ReadOptions",
    preprocessing: dict[str, Any],
    output: Path,
    as_json: bool,
    **flags: Any,
) -> None:
    """Segment images. Each INPUT is a file, a folder or a quoted glob.

    One file runs on the CPU and the GPU, and gets a mask, an overlay and every layer's output, for
    `unetcl compare`. Several files, or a folder, run on the fastest device and get masks; the same command
    again skips those that are done.

    \b
    Examples:
      unetcl infer image.png
      unetcl infer image.png --no-dump -w model.onnx --preprocess zscore
      unetcl infer photos/ --recursive -o masks/ --overlay
      unetcl infer 'plates/*.tif' --min-size 20 --channels DAPI --split --instances
      unetcl infer scan.nii.gz --no-dump -w nnUNetTrainer__nnUNetPlans__3d_fullres
      unetcl infer slide.svs --no-dump --spacing 0.5 --polygons --max-memory 3G
      unetcl infer photos/ --scheduler tcp://head-node:8786
    """
    from unetcl.backends import building_ahead, expect_engines

    _check_arguments(inputs, weights, flags)
    if flags["scheduler"] is None:
        expect_engines(flags["devices"])  # the drivers load during the imports

    from unetcl.batch.infer import infer
    from unetcl.batch.inputs import as_cases, find_inputs
    from unetcl.batch.options import Options
    from unetcl.formats.open import find_model
    from unetcl.formats.recipe import FIELDS
    from unetcl.segment.describe import describe_scaling, describe_steps
    from unetcl.segment.network import Network

    # A flag goes to the Recipe's field of its name, and else to that of Options.
    given = {name: flags.pop(name) for name in FIELDS & flags.keys()} | preprocessing
    options = Options(**flags)
    found = find_inputs(inputs, options.recursive)
    if options.scheduler is None and options.max_memory is None:
        click.get_current_context().with_resource(building_ahead(options.devices))
    source = find_model(weights, read_options)
    network = Network.of(replace(source, recipe=source.recipe.overridden(**given)))
    found = as_cases(found, network, inputs)
    for note in filter(None, [*source.notes, network.output.notice]):
        logging.getLogger("unetcl").warning("%s", printable(note))
    if not as_json:
        _line("Model", f"{source.name} ({source.format})" + (f", from {source.path}" if source.path else ""))
        _line("Scaling", describe_scaling(network.source))
        if steps := describe_steps(network):
            _line("Recipe", steps)
        _line("Output", network.output.description.partition(" ")[2])
    try:
        run = infer(found, network, read_options, options, output, _report_failure)
    except KeyboardInterrupt:
        if not found.single:
            click.echo("\nThe finished images are kept. Run the same command to go on.", err=True, nl=False)
        raise
    if as_json:
        print_json(run)
    elif found.single:
        _print_one(run, output)
    else:
        _print_many(run, output)
    if (images := run["images"])["failed"]:
        raise SystemExit(1 if images["done"] or images["skipped"] else 2)


def _report_failure(problem: str) -> None:
    click.echo(f"Error: {printable(problem)}", err=True)


def _line(label: str, text: str) -> None:
    click.echo(f"{label:<10}{printable(text)}")


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 100 else 0}f} s"


def _place(window: list[int]) -> str:
    rank = len(window) // 2
    axes = zip(("slices", "rows", "columns")[-rank:], window[:rank], window[rank:], strict=True)
    return ", ".join(f"{axis} {start} to {stop}" for axis, start, stop in axes)


def _print_devices(run: dict[str, Any]) -> None:
    for device in run["devices"]:
        _line("Device", f"{device['label']}: {device['description']}, {device['precision']}")


def _print_one(run: dict[str, Any], folder: Path) -> None:
    image, timings = run["image"], run["timings"]
    facts = ["{}×{}".format(*image["size"])]
    facts += [f"{image['frames']} frames"] * (image["frames"] > 1)
    facts += ["run at " + "×".join(map(str, image["resized_to"]))] if image["resized_to"] else []
    facts += [f"{image['tiles']} {'blended ' * image['blended']}tiles"] * (image["tiles"] > 1)
    _line("Image", f"{image['path']}, {', '.join(facts)}; {image['foreground']:.1%} foreground")
    _print_devices(run)
    part = f" on {_place(run['compared_window'])}" if run.get("compared_window") else ""
    for label, times in timings.get("devices", {}).items():
        first = f"{_time(times['first_s'])} the first time, which includes building or loading kernels"
        first = first if label.startswith(("cpu", "gpu")) else f"{_time(times['first_s'])} the first time"
        again = f"{_time(times['again_s'])}; " if "again_s" in times else ""
        _line("Time", f"{label}{part}: {again}{first}")
    if "segment_s" in timings:
        builds = "devices" not in timings and not run["devices"][0]["label"].startswith(("numpy", "torch"))
        included = "building or loading kernels, and " * builds + "writing the files"
        _line("Time", f"{_time(timings['segment_s'])} for the results, including {included}")
    for pair in run.get("agreement", ()):
        same = f"{pair['different']:,} of {pair['pixels']:,} mask pixels differ"
        _line("Agreement", f"{' and '.join(pair['devices'])}{part}: {same}")
    for file in run["files"]:
        _line("Wrote", f"{file['path']} ({format_bytes(file['bytes'])})")
    _print_dumps(run, folder)


def _print_dumps(run: dict[str, Any], folder: Path) -> None:
    if dumps := run["dumps"]:
        what = f"{dumps['layers']} layers from {' and '.join(dumps['devices'])}"
        what += f", for {_place(dumps['window'])}" if dumps["window"] else ""
        _line("Wrote", f"{folder / dumps['folder']}/ ({format_bytes(dumps['bytes'])}): {what}")
        _line("Next", "unetcl compare" + ("" if folder == Path("results") else f" {folder}"))


def _print_many(run: dict[str, Any], folder: Path) -> None:
    images, seconds = run["images"], run["timings"]["segment_s"]
    _print_devices(run)
    counts = [f"{images['done']:,} segmented"]
    counts += [f"{images['skipped']:,} skipped as done before"] * bool(images["skipped"])
    counts += [f"{len(images['failed']):,} failed"] * bool(images["failed"])
    _line("Images", ", ".join(counts))
    if images["done"]:
        rate = f"{images['done'] / seconds:,.1f} images a second"
        _line("Time", f"{_time(seconds)}, {rate}, including building kernels, reading and writing")
    _line("Results", f"{folder}/")
    _print_dumps(run, folder)
