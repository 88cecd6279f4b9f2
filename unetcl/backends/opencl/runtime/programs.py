"""Builds programs from kernels/, once for each device, and keeps their binaries on disk."""

import os
import re
import threading
import warnings
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl

from unetcl import cache as disk
from unetcl.backends.opencl.planning.plan import Program
from unetcl.backends.opencl.runtime import quirks
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.errors import DeviceError
from unetcl.files import resource
from unetcl.heap import return_free_memory


class BuildError(DeviceError):
    """The driver's compiler refused a program."""

    family = "plain"  # whose launch needed it


def read_kernel(file: str) -> str:
    return (resource("kernels") / file).read_text(encoding="utf-8")


def source_text(program: Program) -> str:
    """The program's macros and text. `#include` names a file under kernels/, and takes it in once;
    or each time, if its folder is called shaped."""
    seen: set[str] = set()

    def expand(file: str) -> str:
        if file in seen and "/shaped/" not in file:
            return ""
        seen.add(file)
        return re.sub(r'^#include "(.+)"', lambda match: expand(match[1]), read_kernel(file), flags=re.M)

    return "".join(f"#define {name} {value}\n" for name, value in program.defines) + expand(program.file)


class Programs:
    """A device's context and its built programs, shared by every engine in the process."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._context: Any = None
        self._read: dict[Program, tuple[str, Path]] = {}  # by `precompile`, for the build that follows
        self._built: dict[Program, Any] = {}
        self._lock = threading.RLock()
        self._parts: dict[int, Any] = {}

    @property
    def context(self) -> Any:
        with self._lock:
            self._context = self._context or cl.Context([self.device.handle])
            return self._context

    def queue(self, threads: int | None = None) -> Any:
        """A new queue. On PoCL it leaves all but `threads` of the driver's threads idle."""
        handle = self.device.handle
        if threads and threads < self.device.hardware.compute_units and quirks.is_pocl_cpu(handle):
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

    def precompile(self, programs: Iterable[Program]) -> None:
        """Fill the disk cache, in a context that is then released.

        PoCL's compiler holds some 90 MB while any context lives, so this helps only before the first.
        """
        with self._lock:
            if self._context or self._read or not quirks.is_pocl_cpu(self.device.handle):
                return
            self._read = {program: self._source(program) for program in dict.fromkeys(programs)}
            if missing := [program for program, (_, path) in self._read.items() if not os.path.exists(path)]:
                with suppress(BuildError):  # `get` meets the same error, and reports it
                    deque(map(Programs(self.device).get, missing), 0)
                return_free_memory()

    def _source(self, program: Program) -> tuple[str, Path]:
        """The program's text, and where its binary is kept."""
        text, hardware = source_text(program), self.device.hardware
        if quirks.brings_header(program.file, self.device.handle):
            text = read_kernel("cpu/builtins.cl") + text
        # Processors of one name can differ, and machines can share a cache.
        target = (self.device.handle.version, *quirks.processor_flags()) if hardware.kind == "cpu" else ()
        return text, disk.entry(
            "programs", hardware.name, hardware.driver, self.device.platform, text, *target
        )

    def _build(self, program: Program) -> Any:
        text, path = self._read.pop(program) if program in self._read else self._source(program)
        if stored := disk.read(path):
            try:
                return self._compile(program, [self.device.handle], [stored[:]])
            except BuildError:
                pass
        built = self._compile(program, text)
        binary = built.get_info(cl.program_info.BINARIES)[0]
        if (changed := quirks.retargeted(binary)) is not binary:
            binary = changed
            built = self._compile(program, [self.device.handle], [binary])
        disk.write(path, binary)
        return built

    def _compile(self, program: Program, *source: Any) -> Any:
        options = ["-cl-std=CL1.2", "-w", *quirks.build_options(program.file, self.device.handle)]
        try:
            with warnings.catch_warnings(), quirks.keeping_signal_handlers():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                return cl.Program(self.context, *source).build(options, cache_dir=False)
        except cl.Error as error:
            log = str(error).splitlines()
            cause = next((line for line in log if "error" in line.lower()), log[0]).strip()
            raise BuildError(f"{self.device.description} could not build {program.file}: {cause}") from error


@cache
def programs_for(device: Device) -> Programs:
    return Programs(device)
