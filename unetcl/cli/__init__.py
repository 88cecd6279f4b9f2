"""The command line. Each command is a module that defines `command`, imported only when it is needed."""

import importlib
import logging
import os
import re
from typing import Any

import click

from unetcl import __version__
from unetcl.errors import UnetclError

COMMANDS = {
    "extract-weights": "Convert a model file to .npy files and a manifest.",
    "sample": "Draw a test image and its true mask.",
    "infer": "Segment images.",
    "compare": "Check a run, two dump folders or two outputs.",
    "devices": "List the OpenCL devices, and which would be used.",
    "inspect": "Show a model's layers, sizes and cost.",
    "selftest": "Check every kernel on a device against NumPy.",
    "bench": "Measure latency, throughput and each layer's time.",
    "tune": "Search for the fastest kernel settings on a GPU.",
    "evaluate": "Score masks against the truth.",
}


class Failure(click.ClickException):
    """A wrong call, or an unusable input, model or device."""

    exit_code = 2


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"Note: {record.getMessage()}", err=True)


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            for meant in get_close_matches(args[0], COMMANDS, 1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A shell leaves ~ alone in quotes and after --option=, and Windows's shells do everywhere."""
        home = re.compile(r"^(--[\w-]+=|-\w|)(~.*)")
        expanded = [home.sub(lambda found: found[1] + os.path.expanduser(found[2]), text) for text in args]
        return super().parse_args(ctx, expanded)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"unetcl.cli.{cmd_name.replace('-', '_')}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("unetcl"), _Notices()
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except UnetclError as error:
            raise Failure(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise Failure(f"{place}{error.strerror or error}.") from None
        except MemoryError:
            raise Failure("Out of memory. Set --max-memory to what this machine has free.") from None
        finally:
            log.removeHandler(handler)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="unetcl")
def main() -> None:
    """U-Net segmentation on any CPU or GPU through OpenCL, checked layer by layer.

    \b
    Examples:
      unetcl extract-weights --demo
      unetcl sample image.png
      unetcl infer image.png
      unetcl compare
      unetcl infer photos/ -w model.onnx -o masks/
    """
