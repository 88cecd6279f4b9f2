"""Builds programs from kernels/, once for each device, and keeps their binaries on disk."""

import re
import threading
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import pyopencl as cl

from unetcl.backends.opencl import cache as disk
from unetcl.backends.opencl import pocl
from unetcl.backends.opencl.devices import Device
from unetcl.backends.opencl.plan import Program
from unetcl.backends.opencl.tensor import ptx
from unetcl.errors import DeviceError
from unetcl.files import resource


class BuildError(DeviceError):
    """The driver's compiler refused a program."""

    family = "plain"  # whose launch needed it


def read_kernel(file: str) -> str:
    return (resource("kernels") / file).read_text(encoding="utf-8")


def source_text(program: Program) -> str:
    """The program's macros and text. `#include` names a file under kernels/, and takes it in once."""
    seen: set[str] = set()

    def expand(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        return re.sub(r'^#include "(.+)"', lambda match: expand(match[1]), read_kernel(file), flags=re.M)

    return "".join(f"#define {name} {value}\n" for name, value in program.defines) + expand(program.file)


class Programs:
    """A device's context and its built programs, shared by every engine in the process."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.context = cl.Context([device.handle])
        self._built: dict[Program, Any] = {}
        self._lock = threading.Lock()
        self._parts: dict[int, Any] = {}

    def queue(self, threads: int | None = None) -> Any:
        """A new queue. On PoCL it leaves all but `threads` of the driver's threads idle."""
        handle = self.device.handle
        if threads and threads < self.device.hardware.compute_units and pocl.is_cpu(handle):
            with self._lock:
                if threads not in self._parts:
                    split = cl.device_partition_property
                    self._parts[threads] = handle.create_sub_devices([split.EQUALLY, threads])
                handle = self._parts[threads][0]
        return cl.CommandQueue(self.context, handle)

    def get(self, program: Program) -> Any:
        with self._lock:
            if program not in self._built:
                self._built[program] = self._build(program)
            return self._built[program]

    def _build(self, program: Program) -> Any:
        text, hardware = source_text(program), self.device.hardware
        # Processors of one name can differ, and machines can share a cache.
        target = (self.device.handle.version, *pocl.processor_flags()) if hardware.kind == "cpu" else ()
        path = disk.entry("programs", hardware.name, hardware.driver, self.device.platform, text, *target)
        if stored := disk.read(path):
            try:
                return self._compile(program, [self.device.handle], [stored[:]])
            except BuildError:
                pass
        built = self._compile(program, text)
        binary = built.get_info(cl.program_info.BINARIES)[0]
        if ptx.MARK in binary:
            binary = ptx.retarget(binary)
            built = self._compile(program, [self.device.handle], [binary])
        disk.write(path, binary)
        return built

    def _compile(self, program: Program, *source: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                return cl.Program(self.context, *source).build("-cl-std=CL1.2 -w", cache_dir=False)
        except cl.Error as error:
            log = str(error).splitlines()
            cause = next((line for line in log if "error" in line.lower()), log[0]).strip()
            raise BuildError(f"{self.device.description} could not build {program.file}: {cause}") from error


@cache
def _share_invokers() -> None:
    """pyopencl compiles Python for every kernel object, though the launches of a kernel need the same."""
    with suppress(ImportError, AttributeError):  # only time is lost if a release does it otherwise
        from pyopencl import invoker

        invoker._generate_enqueue_and_set_args_module = cache(invoker._generate_enqueue_and_set_args_module)


@cache
def programs_for(device: Device) -> Programs:
    _share_invokers()
    return Programs(device)
