"""Finds the OpenCL devices and chooses among them."""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.runtime import quirks
from unetcl.errors import DeviceError

_DRIVERS = {
    "gpu": "Install the GPU's OpenCL driver: NVIDIA's, AMD's ROCm, Mesa's rusticl or intel-opencl-icd.",
    "cpu": "Install PoCL (pocl-opencl-icd, or pocl from conda-forge) or Intel's intel-opencl-rt.",
}
_owner: int | None = None  # the process that started OpenCL
_discovering = threading.Lock()


class NoDeviceError(DeviceError):
    """No usable device matches."""


class Device(NamedTuple):
    id: str  # "PLATFORM:DEVICE"
    platform: str
    hardware: Hardware
    problem: str | None  # why it cannot be used
    handle: Any

    @property
    def kind(self) -> str:
        return self.hardware.kind

    @property
    def description(self) -> str:
        return f"{self.hardware.name} ({self.platform} {self.hardware.driver})"


def check_not_forked() -> None:
    if _owner not in (None, os.getpid()):
        raise DeviceError(
            "This process was forked after OpenCL had started, and its driver would hang. "
            "Use threads, or multiprocessing's 'spawn' start method."
        )


def list_devices() -> list[Device]:
    """Every device once, the preferred first: GPUs by size, then CPUs, a system driver before the wheel."""
    check_not_forked()
    with _discovering:
        return list(_discover())


def start_drivers() -> None:
    """List the devices on another thread, for a caller that has other things to do first."""

    def discover() -> None:
        with suppress(Exception):  # the caller's own listing meets the same error
            list_devices()

    import numpy  # noqa: F401  # two threads that import it at once can each get half of it

    threading.Thread(target=discover, name="unetcl-drivers").start()


@cache
def opencl_library() -> Any:
    """The OpenCL library that pyopencl is linked to, or None. Windows finds no symbol through a module."""
    import pyopencl

    try:
        library = ctypes.CDLL(pyopencl._cl.__file__)
        return library if library.clGetPlatformIDs else None
    except (OSError, AttributeError):
        return None


@cache
@quirks.starting()
def _discover() -> list[Device]:
    import pyopencl as cl

    global _owner
    _owner = os.getpid()
    if library := opencl_library():  # this loads the drivers, which pyopencl would do holding the interpreter
        library.clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # no driver at all
        return []
    devices: dict[int, Device] = {}
    for number, platform in enumerate(platforms):
        try:
            handles = platform.get_devices()
        except cl.Error:  # a driver without its hardware
            continue
        for index, handle in enumerate(handles):
            if handle.int_ptr not in devices:  # one driver can be listed twice
                devices[handle.int_ptr] = _describe(f"{number}:{index}", handle)
    return sorted(devices.values(), key=_preference)


def _describe(identity: str, handle: Any) -> Device:
    problem: str | None = "Its driver reports it as unavailable, or has no compiler."
    if handle.available and handle.compiler_available:
        problem = quirks.prepare(handle)
    nvidia = "cl_nv_device_attribute_query" in handle.extensions
    hardware = Hardware(
        kind="cpu" if quirks.is_cpu(handle) else "gpu",
        name=handle.name.strip(),
        vendor=handle.vendor.strip(),
        driver=handle.driver_version.strip(),
        compute_units=handle.max_compute_units,
        vector_width=quirks.vector_width(handle),
        max_group_size=quirks.largest_group(handle),
        local_bytes=handle.local_mem_size,
        global_bytes=handle.global_mem_size,
        max_allocation=handle.max_mem_alloc_size,
        nvidia_capability=(handle.compute_capability_major_nv, handle.compute_capability_minor_nv)
        if nvidia
        else None,
    )
    return Device(identity, handle.platform.name.strip(), hardware, problem, handle)


def _preference(device: Device) -> tuple[Any, ...]:
    if device.kind == "gpu":  # an integrated GPU shares the host's memory, and yields to a discrete one
        return 0, bool(device.handle.host_unified_memory), -device.hardware.compute_units
    return 1, *quirks.cpu_preference(device.handle)


def _matches(device: Device, wanted: str) -> bool:
    if wanted in ("cpu", "gpu"):
        return device.kind == wanted
    names = device.platform.lower(), device.hardware.name.lower()
    if wanted.isdigit():
        return device.id.startswith(f"{wanted}:")
    if any(wanted in name for name in names):
        return True
    parts = wanted.split(":")
    return len(parts) == 2 and all(
        part == number if part.isdigit() else part in name
        for part, number, name in zip(parts, device.id.split(":"), names, strict=True)
    )


def select_device(wanted: str | None = None) -> Device:
    """The best usable device for "gpu", "cpu", "PLATFORM:DEVICE" or part of a name.

    None takes what PYOPENCL_CTX names, or else the best of all.
    """
    devices = list_devices()
    choice = (wanted or os.environ.get("PYOPENCL_CTX", "")).lower()
    found = [device for device in devices if _matches(device, choice)]
    if usable := [device for device in found if device.problem is None]:
        return usable[0]
    if found:
        raise NoDeviceError(f"{found[0].hardware.name} cannot be used. {found[0].problem}")
    if choice in _DRIVERS:
        raise NoDeviceError(f"OpenCL offers no {choice.upper()} here. {_DRIVERS[choice]}")
    if not devices:
        raise NoDeviceError(f"No OpenCL driver was found. {_DRIVERS['gpu']} For the CPU: {_DRIVERS['cpu']}")
    offered = "; ".join(f"{device.id} {device.hardware.name}" for device in devices)
    raise DeviceError(
        f"No OpenCL device matches {choice!r}{'' if wanted else ' (PYOPENCL_CTX)'}. There are: {offered}. "
        "Give an index, part of a name, gpu or cpu."
    )
