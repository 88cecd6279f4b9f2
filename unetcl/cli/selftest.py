"""`unetcl selftest`"""

import platform
import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

import click

from unetcl import __version__
from unetcl.cli.output import json_option, print_json, print_table
from unetcl.errors import InputError

if TYPE_CHECKING:
    from unetcl.backends.opencl.runtime.devices import Device
    from unetcl.validate.selftest import Suite

_FAILURES_SHOWN = 12  # for each family


@click.command("selftest")
@click.option(
    "--device",
    "wanted",
    multiple=True,
    metavar="D",
    help="gpu, cpu, PLATFORM:DEVICE or part of a name. Default: every usable OpenCL device.",
)
@click.option(
    "--family",
    "families",
    multiple=True,
    metavar="NAME",
    help="Only this kernel family, such as plain. Default: all that the device can run.",
)
@click.option("--precision", type=click.Choice(["fp32", "fp16"]), help="Only this precision.")
@click.option("--match", default="", metavar="TEXT", help="Only the cases whose name holds this text.")
@click.option(
    "--full",
    is_flag=True,
    help="More sizes, every layout and setting, and random blocks. Takes some minutes.",
)
@click.option("-v", "--verbose", is_flag=True, help="Print each case as it ends.")
@json_option
def command(
    wanted: tuple[str, ...],
    families: tuple[str, ...],
    precision: Any,
    match: str,
    full: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Check every kernel on a device against NumPy. Paste the output into a bug report.

    A family takes the cases that it has a kernel for, and leaves the others to the next family.
    The exit status is 1 if any case fails.

    \b
    Examples:
      unetcl selftest
      unetcl selftest --device gpu --full
      unetcl selftest --family plain --match "pool max"
    """
    import numpy as np
    import pyopencl as cl

    from unetcl.backends.opencl.runtime.devices import list_devices, select_device
    from unetcl.validate.selftest import suites

    usable = [device for device in list_devices() if device.problem is None]
    devices = [select_device(name) for name in wanted] or usable or [select_device()]
    versions = (
        f"unetcl {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"pyopencl {cl.VERSION_TEXT}, {platform.platform()}"
    )
    started, reports = time.monotonic(), []
    if not as_json:
        click.echo(versions)
    for device in dict.fromkeys(devices):
        report: dict[str, Any] = {"id": device.id, "kind": device.kind, "description": device.description}
        report |= {"platform": device.handle.platform.version.strip(), "hardware": device.hardware._asdict()}
        chosen = suites(device, families, precision, full)
        if not as_json:
            _print_device(device)
        report["families"] = _run(device, chosen, full, match, verbose)
        reports.append(report)
        if not as_json:
            _print_results(report["families"])
    results = [result for report in reports for result in report["families"]]
    taken, failed = sum(r["taken"] for r in results), sum(len(r["failures"]) for r in results)
    if not taken:
        raise InputError(
            "No case was run: no family here takes any that match. Leave out --match or --family."
        )
    if as_json:
        print_json({"passed": not failed, "versions": versions, "devices": reports})
    else:
        verdict = f"FAIL: {failed} of {taken} cases" if failed else f"PASS: all {taken} cases"
        click.secho(f"\n{verdict}, in {time.monotonic() - started:.0f} s.", fg="red" if failed else "green")
    raise SystemExit(int(failed > 0))


def _run(
    device: "Device", suites: list["Suite"], full: bool, match: str, verbose: bool
) -> list[dict[str, Any]]:
    from unetcl.validate.processes import run_suites

    total = sum(match in case.name for suite in suites for case in suite.cases(full))
    hidden, lock = verbose or not sys.stderr.isatty(), threading.Lock()
    with click.progressbar(
        length=total, file=sys.stderr, hidden=hidden, show_eta=False, show_pos=True
    ) as bar:

        def on_case(suite: "Suite", name: str) -> None:
            with lock:
                bar.update(1)
                if verbose:
                    click.echo(f"{suite.name} {suite.precision}: {name}", err=True)

        return run_suites(device, suites, full, match, on_case)


def _print_device(device: "Device") -> None:
    hardware = device.hardware
    click.echo(f"\n{device.kind.upper()} {device.id}: {device.description}")
    click.echo(device.handle.platform.version.strip())
    click.echo(
        f"{hardware.compute_units} compute units, vector width {hardware.vector_width}, "
        f"groups of {hardware.max_group_size}, {hardware.local_bytes // 1024} KiB local memory\n"
    )


def _print_results(results: list[dict[str, Any]]) -> None:
    rows = [
        [
            *(r[key] for key in ("family", "precision", "cases", "taken")),
            len(r["failures"]),
            f"{r['largest_error']:.1e}",
            r["seconds"],
        ]
        for r in results
    ]
    print_table(["Family", "Precision", "Cases", "Taken", "Failed", "Largest error", "Seconds"], rows)
    for result in results:
        # One program that does not build fails many cases, in words that differ only in their numbers.
        alike: dict[str, list[dict[str, str]]] = {}
        for failure in result["failures"]:
            alike.setdefault(re.sub(r"\d+", "", failure["failure"]), []).append(failure)
        for first, *others in list(alike.values())[:_FAILURES_SHOWN]:
            like = f" (and {len(others)} like it)" if others else ""
            click.echo(f"FAIL {result['family']} {result['precision']}: {first['case']}{like}")
            click.echo(f"     {first['failure']}")
        if len(alike) > _FAILURES_SHOWN:
            click.echo("... and more; --json lists them all.")
