"""unetcl extract-weights"""

import logging
import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unetcl.cli.options import file_options, preprocess_options, size_option
from unetcl.cli.output import format_bytes, json_option, print_json, printable
from unetcl.errors import InputError

if TYPE_CHECKING:
    from unetcl.formats.source import ReadOptions, Source


@click.command("extract-weights")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The model's own folder.  [default: weights/<the file's stem>]",
)
@click.option("--demo", is_flag=True, help="Extract the demo model, which needs no download.")
@click.option(
    "--trust-code", is_flag=True, help="Convert TorchScript too, which runs its code. Needs PyTorch."
)
@size_option(
    None, "With --trust-code: a size that the TorchScript takes, best that of its training.", volumes=True
)
@file_options
@preprocess_options
@json_option
def command(
    file: Path | None,
    output: Path | None,
    demo: bool,
    trust_code: bool,
    size: tuple[int, ...] | None,
    read_options: "ReadOptions",
    preprocessing: dict[str, Any],
    as_json: bool,
) -> None:
    """Convert a model in any format to .npy files and a manifest.

    With no FILE, looks for the published zf_unet_224.h5 in the current folder, weights/ and Keras's
    cache, and else downloads it. The preprocessing is stored with the model. Extracting again replaces
    the model whole.

    \b
    Examples:
      unetcl extract-weights
      unetcl extract-weights --demo
      unetcl extract-weights nuclei.onnx --preprocess zscore
      unetcl extract-weights best.h5 --architecture model.json -o weights/retina
      unetcl extract-weights traced.pt --trust-code --size 256x256
    """
    from unetcl.formats import download, store
    from unetcl.formats.demo import TRAINED
    from unetcl.formats.open import WEIGHTS_FOLDER, open_model
    from unetcl.formats.pytorch import Trust
    from unetcl.graph.cost import parameters
    from unetcl.segment.describe import describe_scaling

    if demo and file:
        raise click.UsageError("Give either FILE or --demo, not both.")
    if size and not trust_code:
        raise click.UsageError("--size is for TorchScript, which is converted only with --trust-code.")
    file = TRAINED if demo else file
    if file is None:
        store.check_destination(output := output or WEIGHTS_FOLDER / download.NAME)  # before the download
        source = replace(open_model(download.published_file(), read_options, cache=False), name=download.NAME)
    else:
        source = open_model(file, read_options, cache=False, trust=Trust(size or ()) if trust_code else None)
    source = _with_preprocessing(source, preprocessing)
    folder = output or WEIGHTS_FOLDER / _folder_name(source)
    written = store.write_store(source, folder)
    source = store.read_store(folder)  # checks what was written, and spares the first run the hashing

    for note in source.notes:
        logging.getLogger("unetcl").warning("%s", printable(note))
    layers, count = len(source.graph.layers), sum(map(parameters, source.graph))
    if as_json:
        facts = {"name": source.name, "format": source.format, "sha256": source.sha256}
        sizes = {"layers": layers, "parameters": count, "bytes": written}
        print_json({**facts, "folder": folder, **sizes, "preprocessing": asdict(source.recipe.preprocessing)})
        return
    click.echo(
        printable(f"Model:         {source.name} ({source.format}), {layers} layers, {count:,} parameters")
    )
    click.echo(f"Preprocessing: {describe_scaling(source)}")
    click.echo(printable(f"Extracted to:  {folder} ({format_bytes(written)})"))
    click.echo(printable(f"Next:          unetcl infer IMAGE -w {shlex.quote(str(folder))}"))


def _with_preprocessing(source: "Source", given: dict[str, Any]) -> "Source":
    channels = source.graph.input_channels
    for name in "mean", "std":
        if name in given and len(given[name]) not in (1, channels):
            raise InputError(
                f"--{name} has {len(given[name])} values, but {source.name} takes {channels} channels. "
                "Give one value, or one for each channel."
            )
    return replace(source, recipe=source.recipe.overridden(**given))


def _folder_name(source: "Source") -> str:
    """From the path, for a name in a manifest could lead anywhere."""
    assert source.path
    if source.recipe.channel_files:  # every data set's training has a folder of the same name
        return re.sub(r"\W", "_", source.name)[:100] or "model"
    path = source.path.parent if source.path.suffix in (".yaml", ".yml") else source.path
    name = path.resolve().name if path.is_dir() else path.stem
    return name.lstrip(".") or "model"
