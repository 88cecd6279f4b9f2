"""Gets a processor's usual programs ready on another core, while a command opens its model and its image."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from unetcl import cache
from unetcl.backends.opencl.runtime import quirks
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.errors import DeviceError


def preparing(wanted: str | None) -> AbstractContextManager[object]:
    """For the device that `select_device` will give. `open_engine` reports whatever fails here."""
    return _loading(wanted) if cache.holds_any("programs") else _building(wanted)


def _building(wanted: str | None) -> AbstractContextManager[object]:
    """The largest program, and a small one that has a second helper load its compiler.

    A narrow model needs other ones, and has to wait for these all the same.
    """
    from unetcl.backends.opencl.families.cpu import usual_programs
    from unetcl.backends.opencl.runtime.helpers import started_early

    with suppress(DeviceError):
        if (device := select_device(wanted)).kind == "cpu":
            usual = usual_programs(device.hardware)
            return started_early(device, [usual.winograd, usual.pixels])
    return nullcontext()


@contextmanager
def _loading(wanted: str | None) -> Iterator[None]:
    thread = threading.Thread(target=_load, args=(wanted,), name="unetcl-programs")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _load(wanted: str | None) -> None:
    with suppress(Exception):
        if quirks.loads_quietly((device := select_device(wanted)).handle):
            from unetcl.backends.opencl.families.cpu import usual_programs
            from unetcl.backends.opencl.runtime.programs import programs_for

            for program in usual_programs(device.hardware):
                programs_for(device).load_stored(program)
