"""Builds programs from kernels/, once for each device, and keeps their binaries on disk."""

import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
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


class BuildError(DeviceError):
    """The driver's compiler refused a program."""

    family = "plain"  # whose launch needed it


@cache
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


@contextmanager
def compiling() -> Iterator[None]:
    """Keeps a driver's compiler from showing in the program that has loaded a model."""
    with warnings.catch_warnings(), quirks.keeping_signal_handlers():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        yield


class Programs:
    """A device's context and its built programs, shared by every engine in the process."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._context: Any = None
        self.binaries: dict[Program, bytes] = {}  # of those built for this process, which may have no cache
        self.failures: dict[Program, str] = {}  # of those that helpers could not build
        self._sources: dict[Program, tuple[str, Path]] = {}
        self._built: dict[Program, Any] = {}
        self._lock, self._building = threading.RLock(), threading.Lock()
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
        with self._building:
            if program not in self._built:
                binary = self.binary(program)
                try:
                    self._built[program] = self._built.get(program) or self._load(program, binary)
                except BuildError:  # the driver no longer takes it
                    self.keep(program, self.compile(program, self._source(program)[0]))
            return self._built[program]

    def load_stored(self, program: Program) -> None:
        """Ahead of `get`, if the cache has its binary."""
        with self._building:
            if program not in self._built and (stored := disk.read(self._source(program)[1])):
                self._built[program] = self._load(program, stored[:])

    def binary(self, program: Program) -> bytes:
        if program in self.failures:
            raise BuildError(self.failures[program])
        if program not in self.binaries:
            text, path = self._source(program)
            if stored := disk.read(path):
                return stored[:]
            self.keep(program, self.compile(program, text))
        return self.binaries[program]

    def missing(self, programs: Iterable[Program]) -> dict[Program, str]:
        """The text of those that have yet to be compiled."""
        known = self._built, self.binaries, self.failures
        sources = {each: self._source(each) for each in programs if not any(each in table for table in known)}
        return {program: text for program, (text, path) in sources.items() if not os.path.exists(path)}

    def compile(self, program: Program, text: str) -> bytes:
        with compiling():
            built = self._build(program, text)
        binary = built.get_info(cl.program_info.BINARIES)[0]
        changed = quirks.retargeted(binary)
        self._built[program] = built if changed is binary else self._load(program, changed)
        return changed

    def keep(self, program: Program, binary: bytes) -> None:
        self.binaries[program] = binary
        disk.write(self._source(program)[1], binary)

    def _source(self, program: Program) -> tuple[str, Path]:
        """The program's text, and where its binary is kept."""
        if program not in self._sources:
            text, (_, platform, hardware, _, handle) = source_text(program), self.device
            if quirks.brings_header(program.file, handle):
                text = read_kernel("cpu/builtins.cl") + text
            # Processors of one name can differ, and machines can share a cache.
            target = (handle.version, *quirks.processor_flags()) if hardware.kind == "cpu" else ()
            key = hardware.name, hardware.driver, platform, *target, disk.code_of("backends/opencl/runtime")
            self._sources[program] = text, disk.entry("programs", *key, text)
        return self._sources[program]

    def _load(self, program: Program, binary: bytes) -> Any:
        with nullcontext() if quirks.loads_quietly(self.device.handle) else compiling():
            return self._build(program, [self.device.handle], [binary])

    def _build(self, program: Program, *source: Any) -> Any:
        options = ["-cl-std=CL1.2", "-w", *quirks.build_options(program.file, self.device.handle)]
        try:
            return cl.Program(self.context, *source).build(options, cache_dir=False)
        except cl.Error as error:
            log = str(error).splitlines()
            cause = next((line for line in log if "error" in line.lower()), log[0]).strip()
            raise BuildError(f"{self.device.description} could not build {program.file}: {cause}") from error


@cache
def programs_for(device: Device) -> Programs:
    return Programs(device)
