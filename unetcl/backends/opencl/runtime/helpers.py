"""Processes that build and try kernels at their first use, and end with it.

PoCL builds one program at a time in a process, and keeps its compiler's 90 MB. And a faulty kernel can end
the process or, on NVIDIA, spoil every context in it, which would leave no other kernels to fall back on.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from queue import LifoQueue
from typing import Any

from unetcl.backends.opencl.planning.plan import Program
from unetcl.backends.opencl.runtime.devices import list_devices
from unetcl.backends.opencl.runtime.programs import BuildError, Programs, compiling
from unetcl.backends.opencl.runtime.quirks import helper_settings
from unetcl.cores import usable_cores
from unetcl.errors import DeviceError, DeviceMemoryError, InputError, UnetclError

HELPER_BYTES = {"cpu": 200 << 20, "gpu": 500 << 20}
LONGEST_CALL = 600  # seconds, after which a helper is taken to hang
_MOST_HELPERS = 8
_CHILD = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m.serve()"
_KILLED = -9  # by the system, for want of memory


class Helpers:
    """A context within which calls run side by side. Nothing starts before the first call.

    Where no process can start, or there is no memory for one, calls run in this process instead.
    """

    def __init__(self, programs: Programs, max_memory: int | None = None) -> None:
        self.programs, self._max_memory = programs, max_memory
        self._builds: dict[Program, Future[None]] = {}
        self._processes: list[_Process] = []
        self._idle: LifoQueue[_Process] = LifoQueue()
        self._threads: ThreadPoolExecutor | None = None
        self._quiet = ExitStack()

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
        if self._processes:
            process = self._idle.get()
            try:
                with suppress(_Unavailable, DeviceMemoryError):
                    return process.call(function, args)
            finally:
                self._idle.put(process)
        return function(self.programs, *args)

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        if not self._threads:
            count, device = self._count(), self.programs.device
            self._quiet.enter_context(compiling())  # threads that did this alone would undo each other's
            self._threads = ThreadPoolExecutor(count or 1, "unetcl-helper")
            for _ in range(min(count, 1) if device.kind == "gpu" else count):
                self._processes.append(_Process(device.id, device.description))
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


class _Unavailable(Exception):
    """No helper can take the call, through no fault of the call's."""


class _Closed(Exception):
    """The caller no longer waits."""


class _Process:
    def __init__(self, *device: str) -> None:
        self._device = device
        self._child: subprocess.Popen[bytes] | None = None
        # An embedded or frozen interpreter would start its application again.
        self._usable = os.path.basename(sys.executable or "").lower().startswith("python")
        self._closed = False

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._usable and not self._child:
            self._start()
        if not (child := self._child):
            raise _Closed if self._closed else _Unavailable
        watch = threading.Timer(LONGEST_CALL, child.terminate)
        watch.start()
        try:
            answer = self._exchange((function, args))
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.stop()
            if self._closed or status == _KILLED:
                raise (_Closed if self._closed else _Unavailable) from None
            raise DeviceError(
                f"The driver crashed or hung, and its process ended with status {status}."
            ) from None
        finally:
            watch.cancel()
        if isinstance(answer, UnetclError):
            if not isinstance(answer, BuildError):  # the device may be spoilt for that process
                self.stop()
            raise answer
        return answer

    def _start(self) -> None:
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**helper_settings, **os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # or Ctrl-C would look like a crash
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same, on Windows
            )
            self._usable = self._exchange(list(map(str, sys.path)), self._device) is True and not self._closed
        except (OSError, EOFError, pickle.UnpicklingError):
            self._usable = False
        if not self._usable:
            self.stop()

    def _exchange(self, *messages: Any) -> Any:
        assert self._child and self._child.stdin and self._child.stdout
        for message in messages:
            pickle.dump(message, self._child.stdin)
        self._child.stdin.flush()
        return pickle.load(self._child.stdout)

    def stop(self) -> int | None:
        child, self._child = self._child, None
        if child:
            with suppress(OSError), child:
                child.kill()
        return child.wait() if child else None

    def close(self) -> None:
        """From any thread. A call under way then ends."""
        self._closed, self._usable = True, False
        if child := self._child:
            child.kill()


def serve() -> None:
    """A helper's side: it says that it has the device, then answers each call."""
    calls, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print too
    wanted = pickle.load(calls)
    programs = next(Programs(each) for each in list_devices() if (each.id, each.description) == wanted)
    answer: Any = programs.context is not None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        function, args = pickle.load(calls)
        try:
            answer = function(programs, *args)
        except UnetclError as error:
            answer = error
