"""unetcl sample"""

from pathlib import Path

import click

from unetcl.cli.options import size_option
from unetcl.cli.output import json_option, print_json, printable

_LARGEST_SIDE = 32768


@click.command("sample")
@click.argument("file", default="sample.png", type=click.Path(path_type=Path))
@click.option(
    "--seed",
    metavar="N",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    help="Each seed gives another image.  [default: 0]",
)
@size_option("224x224", "Height and width.")
@json_option
def command(file: Path, seed: int, size: tuple[int, int], as_json: bool) -> None:
    """Draw a test image like those that ZF_UNET_224 was trained on.

    Writes FILE (by default sample.png), the same pixels as a BGR array in <stem>.npy, and the true mask
    as <stem>_truth.png. Earlier samples are replaced, but no other files.

    \b
    Examples:
      unetcl sample
      unetcl sample wide.png --seed 7 --size 192x352
    """
    from unetcl.images.sample import write_sample

    if max(size) > _LARGEST_SIDE:
        raise click.BadParameter(f"A side can be at most {_LARGEST_SIDE} pixels.", param_hint="--size")
    if file.is_dir():
        file /= "sample.png"
    elif file.suffix.lower() in ("", ".npy"):
        file = file.with_suffix(".png")
    elif file.suffix.lower() != ".png":
        raise click.BadParameter(f"A sample is a PNG file, so name it {file.stem}.png.", param_hint="FILE")
    image, array, truth = write_sample(file, seed, *size)
    if as_json:
        print_json({"image": image, "array": array, "truth": truth, "seed": seed, "size": size})
    else:
        click.echo(printable(f"Wrote {image} and {array} ({size[0]}×{size[1]}), and the true mask {truth}."))
