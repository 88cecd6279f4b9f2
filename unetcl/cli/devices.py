"""unetcl devices"""

import importlib.util
from typing import Any

import click

from unetcl.cli.output import format_bytes, json_option, print_json, print_table, printable
from unetcl.errors import DeviceError


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """List the OpenCL devices, and which would be used.

    Give --device an ID from the table, or part of a name, to choose another.

    \b
    Examples:
      unetcl devices
      unetcl devices --json
    """
    from unetcl.backends.opencl.planning.family import choose_families
    from unetcl.backends.opencl.runtime.devices import list_devices

    devices: list[dict[str, Any]] = [
        {
            "id": device.id,
            "platform": device.platform,
            **device.hardware._asdict(),
            "kernels": [*(family.name for family in choose_families(device.hardware, "fp32")), "plain"],
            "problem": device.problem,
        }
        for device in list_devices()
    ]
    choices = {wanted or "default": _choice(wanted) for wanted in ("cpu", "gpu", None)}
    others = ["numpy", *(["torch"] if importlib.util.find_spec("torch") else [])]
    if as_json:
        print_json({"devices": devices, "choices": choices, "other_backends": others})
        return

    if devices:
        print_table(
            ["ID", "Kind", "Name", "Platform", "Driver", "Units", "Memory", "Kernels"],
            [
                [
                    *(device[key] for key in ("id", "kind", "name", "platform", "driver", "compute_units")),
                    format_bytes(device["global_bytes"]),
                    "unusable" if device["problem"] else ", ".join(device["kernels"]),
                ]
                for device in devices
            ],
        )
    else:
        click.echo("OpenCL offers no device.")
    for device in devices:
        if device["problem"]:
            click.echo(f"{device['id']} cannot be used. {device['problem']}")
    click.echo()
    for label, choice in zip(("CPU:", "GPU:", "Default:"), choices.values(), strict=True):
        click.echo(printable(f"{label:9}{choice['device'] or 'none'}: {choice['description']}"))
    click.echo(f"{'Also:':9}{', '.join(others)}")
    click.echo("\nOne image runs on the CPU and on any GPU. Several run on the default device.")


def _choice(wanted: str | None) -> dict[str, str | None]:
    """What `open_engine` would take, or why it would take no OpenCL device."""
    from unetcl.backends.opencl.runtime.devices import NoDeviceError, select_device

    try:
        device = select_device(wanted)
    except DeviceError as reason:
        stands_in = wanted != "gpu" and isinstance(reason, NoDeviceError)
        return {"device": "numpy" if stands_in else None, "description": str(reason)}
    return {"device": device.id, "description": device.description}
