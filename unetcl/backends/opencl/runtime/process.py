"""A process of its own for one device, which answers calls. A driver's crash there is only an error here."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from unetcl.backends.opencl.runtime.devices import Device, list_devices
from unetcl.backends.opencl.runtime.programs import BuildError, programs_for
from unetcl.backends.opencl.runtime.quirks import helper_settings
from unetcl.errors import DeviceError, UnetclError

LONGEST_CALL = 600  # seconds, after which the process is taken to hang
_CHILD = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m.serve()"
_KILLED = -9  # by the system, for want of memory
_LOST = OSError, EOFError, pickle.UnpicklingError


class Crashed(DeviceError):
    """The process ended during a call."""


class Unavailable(Crashed):
    """The process could not start or was killed, through no fault of the call's."""


class DeviceProcess:
    """It starts at the first call, and again after a crash. One thread calls at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device.id, device.description
        self._child: subprocess.Popen[bytes] | None = None
        self._last_words = ""
        self.closed = False

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(programs, *args)`, with that process's Programs for the device."""
        call = pickle.dumps((function, args))
        child, unsent = (self._child, call) if self._child else (self._start(call), b"")
        watch = threading.Timer(LONGEST_CALL, child.terminate)
        watch.start()
        try:
            answer = _exchange(child, unsent)
        except _LOST:
            raise self._lost(Crashed) from None
        finally:
            watch.cancel()
        if isinstance(answer, UnetclError):
            if not isinstance(answer, BuildError):  # the device may be spoilt for that process
                self.stop()
            raise answer
        return answer

    def _start(self, call: bytes) -> subprocess.Popen[bytes]:
        """The first call goes along with the greeting: another thread may hold the interpreter for long."""
        # An embedded or frozen interpreter would start its application again.
        if self.closed or not os.path.basename(sys.executable or "").lower().startswith("python"):
            raise Unavailable("No process could be started.")
        pipes: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                **pipes,
                env={**helper_settings, **os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # or Ctrl-C would look like a crash
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same, on Windows
            )
        except OSError as error:
            raise Unavailable(f"No process could be started: {error}.") from None
        self._listener = threading.Thread(target=self._listen, args=(child.stderr,), daemon=True)
        self._listener.start()
        greeting = pickle.dumps(list(map(str, sys.path))) + pickle.dumps(self._device)
        with suppress(*_LOST):
            if _exchange(child, greeting + call) and not self.closed:
                return child
        raise self._lost(Unavailable)

    def _listen(self, output: IO[bytes]) -> None:
        self._last_words = ""
        with output:
            for line in output:
                self._last_words = line.decode(errors="replace").strip() or self._last_words

    def _lost(self, kind: type[Crashed]) -> Crashed:
        assert self._child
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        status = self.stop()
        message = f"The process crashed or hung, and ended with status {status}. {self._last_words}"
        return (Unavailable if status == _KILLED else kind)(message.strip())

    def stop(self) -> int | None:
        """End the process, and return its status."""
        child, self._child = self._child, None
        if not child:
            return None
        assert child.stdin and child.stdout
        child.kill()
        with suppress(OSError), child.stdout, child.stdin:
            self._listener.join(1)
        return child.wait()

    def close(self) -> None:
        """From any thread: fail a call under way, and all later ones."""
        self.closed = True
        if child := self._child:
            child.kill()


def _exchange(child: subprocess.Popen[bytes], message: bytes) -> Any:
    assert child.stdin and child.stdout
    child.stdin.write(message)
    child.stdin.flush()
    return pickle.load(child.stdout)


def serve() -> None:
    """The process's side: it says that it has the device, then answers each call."""
    calls, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print too
    wanted = pickle.load(calls)
    programs = next(programs_for(each) for each in list_devices() if (each.id, each.description) == wanted)
    answer: Any = programs.context is not None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        function, args = pickle.load(calls)
        try:
            answer = function(programs, *args)
        except UnetclError as error:
            answer = error
