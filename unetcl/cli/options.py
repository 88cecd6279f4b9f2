"""Options that several commands share."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from unetcl.formats.source import Source

Command = Callable[..., Any]
METHODS = ("zf", "unit", "none", "zscore", "minmax", "percentile", "imagenet")


def parse_size(text: str, volumes: bool = False) -> tuple[int, ...]:
    """From "HxW", or one number for a square. With `volumes` also "DxHxW", and one number stays one."""
    sides = re.split(r"\s*[xX×]\s*", text.strip())
    if len(sides) > 2 + volumes or not all(re.fullmatch(r"\d{1,9}", side) and int(side) for side in sides):
        example = "192x352, or 64x96x96 for a volume" if volumes else "192x352"
        raise click.BadParameter(
            f"{text!r} is not a size. Give height and width in pixels, such as {example}."
        )
    return tuple(map(int, sides * (2 if len(sides) == 1 and not volumes else 1)))


def size_option(default: str | None, description: str, volumes: bool = False) -> Callable[[Command], Command]:
    """--size, passed as `size`, or None. With `volumes`, `size_for` completes it once the model is known."""
    return click.option(
        "--size",
        metavar="HxW|DxHxW" if volumes else "HxW",
        default=default,
        show_default=True,
        callback=lambda ctx, param, text: None if text is None else parse_size(text, volumes),
        help=description,
    )


def size_for(source: "Source", given: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """A side for each of the model's axes: from --size, or else the model's own, if it has any."""
    rank = source.graph.rank
    if given and len(given) not in (1, rank):
        raise click.UsageError(
            f"--size has {len(given)} numbers, but {source.name} takes {'DxHxW' if rank == 3 else 'HxW'}."
        )
    return given * (rank // len(given)) if given else source.recipe.patch or source.trained_size


def _lambdas(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    lambdas: dict[str, str] = {}
    for text in texts:
        name, _, meaning = (part.strip() for part in text.rpartition("="))
        if not (name and meaning):
            raise click.BadParameter(f"{text!r} is not NAME=MEANING, such as lambda_1=scale:1/255.")
        if lambdas.setdefault(name, meaning) != meaning:
            raise click.BadParameter(f"Layer {name!r} is given two meanings. Keep one.")
    return lambdas


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(float(part) for part in text.strip(" []()").replace(",", " ").split())
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise click.BadParameter(
            f"{text!r} is not one number, or one for each channel, such as 0.485,0.456,0.406."
        )
    if param.name == "std" and min(numbers) <= 0:
        raise click.BadParameter(f"Pixels are divided by it, so it must be above zero, not {text!r}.")
    return numbers


def file_options(command: Command) -> Command:
    """What a model file does not say about itself, passed as `read_options`."""

    @click.option(
        "--architecture",
        metavar="JSON",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The Keras architecture, for a file that holds only weights.",
    )
    @click.option(
        "--lambda",
        "lambdas",
        metavar="NAME=MEANING",
        multiple=True,
        callback=_lambdas,
        help="What a Keras Lambda layer does, such as NAME=scale:1/255 or NAME=identity.",
    )
    @click.option(
        "--flip-kernels/--no-flip-kernels",
        default=None,
        help="Whether the kernels are Theano's, which are flipped.  [default: detected]",
    )
    @click.option(
        "--folds", metavar="N[,N...]", help="The folds of an nnU-Net folder.  [default: every numbered one]"
    )
    @functools.wraps(command)
    def wrapper(*args: Any, architecture: Path | None, folds: str | None, **rest: Any) -> Any:
        from unetcl.formats.source import ReadOptions, fold_names

        path = str(architecture.absolute()) if architecture else None
        options = ReadOptions(path, rest.pop("lambdas"), rest.pop("flip_kernels"), fold_names(folds))
        return command(*args, read_options=options, **rest)

    return wrapper


def model_options(command: Command) -> Command:
    """Which model to use and how to read it, passed as `weights` and `read_options`."""
    return click.option(
        "-w",
        "--weights",
        metavar="MODEL",
        help="A model file, an nnU-Net folder, a bioimage.io package or an extracted folder.  [default: "
        "$UNETCL_WEIGHTS, else the newest model extracted under ./weights, else the demo model]",
    )(file_options(command))


def preprocess_options(command: Command) -> Command:
    """How pixels are scaled, passed as `preprocessing`: those fields of Preprocessing that were given."""

    @click.option(
        "--preprocess",
        "method",
        type=click.Choice(METHODS, case_sensitive=False),
        help="How pixels are scaled: zf is x/256 - 0.5, unit is 0 to 1.  [default: the model's]",
    )
    @click.option(
        "--channel-order",
        type=click.Choice(["rgb", "bgr"], case_sensitive=False),
        help="The order of colours that the model takes.  [default: the model's]",
    )
    @click.option(
        "--mean", metavar="M[,M...]", callback=_numbers, help="Subtracted from each channel after scaling."
    )
    @click.option("--std", metavar="S[,S...]", callback=_numbers, help="Divides each channel after --mean.")
    @functools.wraps(command)
    def wrapper(*args: Any, **options: Any) -> Any:
        values = {name: options.pop(name) for name in ("method", "channel_order", "mean", "std")}
        given = {name: value for name, value in values.items() if value is not None}
        return command(*args, preprocessing=given, **options)

    return wrapper


def _listed(example: str, number: type = float) -> Callable[..., tuple[Any, ...] | None]:
    def parse(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[Any, ...] | None:
        try:
            return (
                None if text is None else tuple(map(number, re.split(r"\s*[,x×X\s]\s*", text.strip(" []()"))))
            )
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a list of numbers such as {example}.") from None

    return parse


def window_options(command: Command) -> Command:
    """The steps of a MONAI pipeline, each passed under the name of the Recipe's field."""
    options = (
        click.option(
            "--orient", metavar="RAS", type=str.upper, help="Turn a NIfTI so that x, y and z point this way."
        ),
        click.option(
            "--axes",
            type=click.Choice(["xyz", "zyx"], case_sensitive=False),
            help="The order in which the network takes a volume's axes.  [default: the model's, else xyz for "
            "NIfTI and zyx for stacks]",
        ),
        click.option(
            "--clip", metavar="LO,HI", callback=_listed("-57,164"), help="Limit the values before scaling."
        ),
        click.option(
            "--statistics",
            type=click.Choice(["frame", "stack"], case_sensitive=False),
            help="What a scaling such as zscore is measured on.  [default: stack if 3-D, else frame]",
        ),
        click.option(
            "--spacing",
            metavar="S[,S,S]",
            callback=_listed("1.5,1.5,2"),
            help="Run the network at this size of pixel, in the file's own unit.",
        ),
        click.option(
            "--patch",
            metavar="HxW|DxHxW",
            callback=_listed("96x96x96", int),
            help="Run on overlapping windows of this size, as MONAI's Gaussian sliding window does.",
        ),
        click.option(
            "--overlap", metavar="SHARE", type=float, help="Of one patch with the next.  [default: 0.5]"
        ),
    )
    return functools.reduce(lambda decorated, option: option(decorated), reversed(options), command)


precision_option = click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16"], case_sensitive=False),
    default="fp32",
    show_default=True,
    help="The number type on a GPU.",
)
threads_option = click.option(
    "--threads", metavar="N", type=click.IntRange(min=1), help="CPU threads.  [default: all that are allowed]"
)
