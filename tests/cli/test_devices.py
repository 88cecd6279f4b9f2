import json

import pytest
from click.testing import CliRunner

from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.runtime import devices
from unetcl.cli import main

GPU = devices.Device("1:0", "Acme", Hardware("gpu", "Acme 9000"), None, None)
CPU = devices.Device("0:0", "PoCL", Hardware("cpu", "Some processor"), None, None)


def listed(*args):
    result = CliRunner().invoke(main, ["devices", *args], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize(
    ("offered", "context", "chosen", "text"),
    [
        ([GPU, CPU], "", ["0:0", "1:0", "1:0"], "Acme 9000"),
        ([GPU, CPU], "pocl", ["0:0", "1:0", "0:0"], "Some processor"),
        ([CPU], "nonesuch", ["0:0", None, None], "PYOPENCL_CTX"),
        ([CPU._replace(problem="Install binutils.")], "", ["numpy", None, "numpy"], "Install binutils."),
        ([], "", ["numpy", None, "numpy"], "Install PoCL"),
    ],
)
def test_it_says_what_would_be_used_and_why_not(monkeypatch, offered, context, chosen, text):
    monkeypatch.setattr(devices, "list_devices", lambda: offered)
    monkeypatch.setenv("PYOPENCL_CTX", context)
    choices = json.loads(listed("--json"))["choices"]
    assert [choices[key]["device"] for key in ("cpu", "gpu", "default")] == chosen
    assert text in listed()


def test_a_real_device_has_the_name_that_its_driver_gives(device):
    import pyopencl as cl

    platform, index = map(int, device.split(":"))
    (row,) = (row for row in json.loads(listed("--json"))["devices"] if row["id"] == device)
    assert row["name"] == cl.get_platforms()[platform].get_devices()[index].name.strip()
