"""`unetcl compare`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unetcl.cli.output import json_option, print_json, print_table, printable
from unetcl.errors import InputError

if TYPE_CHECKING:
    from unetcl.validate.compare import Check, Comparison


def _limit(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"{value} is not a finite number of zero or more.")
    return value


@click.command("compare")
@click.argument("folders", nargs=-1, metavar="[DIR | A B]", type=click.Path(path_type=Path))
@click.option(
    "--isolate",
    is_flag=True,
    help="Run each kernel again on NumPy's input, to tell a faulty kernel from accumulated rounding.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Also write one self-contained page, with feature maps and error heat maps.",
)
@click.option(
    "--tolerance",
    type=float,
    callback=_limit,
    metavar="E",
    help="The largest error that passes. Default: 1e-4 in fp32 (1e-5 for an isolated layer), 1e-2 in fp16, "
    "or there what rounding explains.",
)
@click.option(
    "--mask-tolerance",
    type=float,
    callback=_limit,
    metavar="SHARE",
    help="The share of mask pixels that may differ. Default: 1e-4.",
)
@click.option(
    "--torch/--no-torch", default=None, help="Also compare PyTorch. Default: where it is installed."
)
@click.option("-w", "--weights", metavar="MODEL", help="The last run's model, if it has moved.")
@click.option("--common", is_flag=True, help="Of two folders, compare only the layers that both have.")
@click.option(
    "--by-value", is_flag=True, help="Of two folders, pair the layers by their values instead of their names."
)
@json_option
def command(
    folders: tuple[Path, ...],
    isolate: bool,
    report: Path | None,
    tolerance: float | None,
    mask_tolerance: float | None,
    torch: bool | None,
    weights: str | None,
    common: bool,
    by_value: bool,
    as_json: bool,
) -> None:
    """Check a run, two dump folders or two outputs, and name the first layer that diverges.

    With one DIR that `infer -o` wrote, by default results: its last run's devices against NumPy, each
    other and PyTorch. With two dump folders or two .npy files: A against the reference B, with their
    channels first or last. An error is max|a - b| / max|b|. The exit status is 1 unless it passes.

    \b
    Examples:
      unetcl compare
      unetcl compare --isolate
      unetcl compare --report report.html
      unetcl compare results/image/gpu keras_layers/
      unetcl compare results/image/gpu torch_layers/ --by-value
      unetcl compare results/image_prob.npy torch_output.npy
    """
    if len(folders) > 2:
        raise click.UsageError(f"Got {len(folders)} folders. Name one that infer wrote, or two dump folders.")
    if len(folders) == 2 and (isolate or torch or weights):
        raise click.UsageError(
            "--isolate, --torch and -w run the model, so they take one folder that infer wrote."
        )
    files = any(path.is_file() or path.suffix == ".npy" for path in folders if not path.is_dir())
    if (common or by_value) and (files or len(folders) < 2):
        raise click.UsageError(f"--{'common' if common else 'by-value'} needs two dump folders.")
    if files and len(folders) < 2:
        raise click.UsageError(
            f"{folders[0]} is no folder that infer wrote. To compare an output, name a second."
        )
    options: dict[str, Any] = {"tolerance": tolerance}
    if mask_tolerance is not None:
        options["mask_tolerance"] = mask_tolerance
    if report:
        from unetcl.validate.report import Report, is_replaceable

        if not is_replaceable(report):
            raise InputError(f"{report} exists and is not a report of unetcl's. Choose another name.")
        options["observers"] = [(page := Report()).add_layer]
    if files:
        from unetcl.validate.outputs import compare_outputs

        result = compare_outputs(folders[0], folders[1], **options)
    elif len(folders) == 2:
        from unetcl.validate.folders import compare_folders

        result = compare_folders(folders[0], folders[1], common=common, by_value=by_value, **options)
    else:
        from unetcl.validate.last_run import compare_run

        results = folders[0] if folders else Path("results")
        result = compare_run(results, weights=weights, isolate=isolate, torch=torch, **options)
    if report:
        page.write(result, report)
    if as_json:
        print_json({**result.as_json(), "report": report})
    else:
        _print(result, report)
    raise SystemExit(int(not result.passed))


def _print(result: "Comparison", report: Path | None) -> None:
    click.echo(
        printable(result.title) + (", each kernel on the reference's input" if result.isolated else "")
    )
    click.echo(f"Reference: {printable(result.reference)}")
    for side in result.sides:
        if not side.tuned:
            click.echo(
                printable(f"{side.label}: {side.description}, {side.precision}, tolerance {side.tolerance:g}")
            )
        elif result.isolated:  # a fused kernel then has a tolerance of its own
            click.echo(printable(f"{side.label}: tolerance {side.tolerance:g}"))
    if result.checks:
        click.echo()
        _print_layers(result)
    if len(result.checks) > 1:
        click.echo()
        _print_summary(result)
    if result.mask_checks:
        click.echo()
        rows = [[check.side, check.against, f" {check}", _word(check.passed)] for check in result.mask_checks]
        print_table(["Mask", "Against", " Pixels", "Result"], rows)
    click.echo()
    for note in [*result.notes, *([f"Report: {report}"] if report else [])]:
        click.echo(printable(note))
    click.secho(printable(result.verdict()), fg="green" if result.passed else "red", bold=True)


def _word(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def _figure(check: "Check") -> str:
    return check.difference.problem or f"{check.difference.error:.1e}"


def _position(check: "Check") -> str:
    position = check.difference.position
    return ",".join(map(str, position)) if position and check.difference.error else "-"


def _print_layers(result: "Comparison") -> None:
    """A row a layer. Each device has four columns; tuned paths, pairs and PyTorch have one, the error."""
    devices = [side.label for side in result.sides if not side.tuned]
    detailed = [label for label in devices if label != "torch"] or devices
    headers, rows = ["Layer"], {name: [name] for name in result.shapes}
    for label, checks in result.columns.items():
        headers += [label, "mean", f"at {result.axes}", ""] if label in detailed else [label]
        by_layer = {check.layer: check for check in checks}
        for name, row in rows.items():
            if (check := by_layer.get(name)) is None:
                row.append("-")
            elif label in detailed:
                mean = "-" if check.difference.problem else f"{check.difference.mean:.1e}"
                row += [
                    _figure(check),
                    mean,
                    _position(check),
                    "rounding" if check.rounded else _word(check.passed),
                ]
            else:
                row.append(_figure(check) + ("" if check.passed else " FAIL"))
    print_table(headers, rows.values())


def _print_summary(result: "Comparison") -> None:
    rows = []
    for label, checks in result.columns.items():
        worst = max(checks, key=lambda check: (not check.passed, check.difference.error))
        failed = [check.layer for check in checks if not check.passed]
        verdict = f"FAIL from {failed[0]}" if failed else "pass"
        rows.append([label, len(checks), len(failed), _figure(worst), worst.layer, _position(worst), verdict])
    print_table(["Compared", "Tensors", "Failed", "Worst error", "In layer", "At", "Result"], rows)
