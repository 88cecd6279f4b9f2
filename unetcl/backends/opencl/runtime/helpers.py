"""Processes that build and try kernels at their first use, and end with it.

PoCL builds one program at a time in a process, and keeps its compiler's 90 MB. And a faulty kernel can end
the process or, on NVIDIA, spoil every context in it, which would leave no other kernels to fall back on.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from queue import LifoQueue
from typing import Any

from unetcl.backends.opencl.planning.plan import Program
from unetcl.backends.opencl.runtime.devices import Device
from unetcl.backends.opencl.runtime.process import DeviceProcess, Unavailable
from unetcl.backends.opencl.runtime.programs import BuildError, Programs, compiling, programs_for
from unetcl.cores import usable_cores
from unetcl.errors import DeviceError, DeviceMemoryError, InputError

HELPER_BYTES = {"cpu": 200 << 20, "gpu": 500 << 20}
_MOST_HELPERS = 8
_early: dict[Programs, "Helpers"] = {}


class Helpers:
    """A context within which calls run side by side. Nothing starts before the first call.

    Where no process can start, or there is no memory for one, calls run in this process instead.
    """

    def __init__(self, programs: Programs, max_memory: int | None = None) -> None:
        self.programs, self._max_memory = programs, max_memory
        self._builds: dict[Program, Future[None]] = {}
        self._processes: list[DeviceProcess] = []
        self._idle: LifoQueue[DeviceProcess] = LifoQueue()
        self._threads: ThreadPoolExecutor | None = None
        self._available, self._quiet = True, ExitStack()

    def __enter__(self) -> "Helpers":
        return self

    def __exit__(self, *error: object) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.close()
            with self._quiet:
                self._threads.shutdown()
            for process in self._processes:
                process.stop()

    def build(self, programs: Iterable[Program]) -> None:
        """Start on those that have no binary yet. `Programs.get` raises the error of one that fails."""
        missing = self.programs.missing(program for program in programs if program not in self._builds)
        for program, text in sorted(missing.items(), key=lambda item: -len(item[1])):
            self._builds[program] = self._submit(self._build, program, text)

    def expect_calls(self) -> None:
        """Have a helper open the device meanwhile, which takes a GPU's driver a second or more."""
        self.call(bool)

    def finish_builds(self) -> None:
        for build in wait(self._builds.values()).done:
            build.result()

    def call(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """`function(programs, *args)` with a helper's own Programs. A crash becomes a DeviceError."""
        return self._submit(self._call, function, *args)

    def _build(self, program: Program, text: str) -> None:
        programs = self.programs
        try:
            if programs.device.kind == "gpu":  # threads serve, where each process would take a context
                programs.keep(program, programs.compile(program, text))
            else:
                programs.keep(program, self._call(Programs.compile, program, text))
        except BuildError as error:
            programs.failures[program] = str(error)
        except DeviceError as crash:
            programs.failures[program] = (
                f"{programs.device.description} could not build {program.file}. {crash}"
            )

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._processes and self._available:
            process = self._idle.get()
            try:
                return process.call(function, *args)
            except DeviceError as error:
                if process.closed:
                    raise CancelledError from None
                if not isinstance(error, Unavailable | DeviceMemoryError):
                    raise
                self._available = False
            finally:
                self._idle.put(process)
        return function(self.programs, *args)

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        if not self._threads:
            count, device = self._count(), self.programs.device
            self._quiet.enter_context(compiling())  # threads that did this alone would undo each other's
            self._threads = ThreadPoolExecutor(count or 1, "unetcl-helper")
            for _ in range(min(count, 1) if device.kind == "gpu" else count):
                self._processes.append(DeviceProcess(device))
                self._idle.put(self._processes[-1])
        return self._threads.submit(function, *args)

    def _count(self) -> int:
        from unetcl.memory import family_bytes, free_bytes

        if chosen := os.environ.get("UNETCL_HELPERS"):
            if not chosen.isdecimal():
                raise InputError(f"UNETCL_HELPERS is {chosen!r}, but must be a number of processes, or 0.")
            return int(chosen)
        spare = free_bytes() // 2 if self._max_memory is None else self._max_memory - family_bytes()
        return max(0, min(usable_cores(), _MOST_HELPERS, spare // HELPER_BYTES[self.programs.device.kind]))


@contextmanager
def started_early(device: Device, wanted: Iterable[Program]) -> Iterator[None]:
    """Build programs before any plan asks for them. The first that does takes these helpers over."""
    programs = programs_for(device)
    helpers = _early[programs] = Helpers(programs)
    try:
        helpers.build(wanted)
        yield
    finally:
        if _early.pop(programs, None):
            helpers.__exit__()


def helpers_for(programs: Programs, max_memory: int | None) -> Helpers:
    return _early.pop(programs, None) or Helpers(programs, max_memory)
