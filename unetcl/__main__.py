"""The `unetcl` program: the command line, in a process of its own that starts and ends quickly."""

import atexit
import io
import os
import sys
from typing import Any

from unetcl.heap import share_one_heap

# Defaults for this process's libraries. The user's own settings win.
_SETTINGS = {
    "PYOPENCL_NO_CACHE": "1",  # unetcl keeps its own binaries, and opening pyopencl's database takes time
    "POCL_WORK_GROUP_SPECIALIZATION": "0",  # one build serves every launch size; PoCL 4 and later ask at each
    "OPENBLAS_THREAD_TIMEOUT": "20",  # or NumPy's idle threads spin for 0.1 s, on cores that the kernels need
}


def run() -> None:
    status: list[int] = []
    atexit.register(_skip_teardown, status)  # the first registered is the last to run
    share_one_heap()
    _steady_streams()
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)

    from unetcl.cli import main

    try:
        main(prog_name="unetcl", windows_expand_args=False)  # unetcl expands globs itself
    except SystemExit as done:
        code = done.code
        if _Stream.lost:
            print(f"Error: The report could not be printed: {_Stream.lost.strerror}.", file=sys.stderr)
            code = code or 2
        if isinstance(code, int):
            status.append(code)
        sys.exit(code)


class _Stream(io.FileIO):
    """A reader that has gone, or a log that is full, is no reason to give up the results."""

    lost: OSError | None = None  # why the output that a reader waits for is incomplete

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.fileno() == 1 and not isinstance(error, BrokenPipeError):
                _Stream.lost = error
            return len(data)


def _steady_streams() -> None:
    """Printing never fails for a character that a pipe's encoding lacks, or for a stream that is closed."""
    for number, name in (1, "stdout"), (2, "stderr"):
        if (stream := getattr(sys, name)) is None:  # a result file would take its number
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        elif stream.isatty():
            stream.reconfigure(errors="backslashreplace")
            continue
        file, encoding = io.BufferedWriter(_Stream(number, "w", closefd=False)), stream and stream.encoding
        setattr(sys, name, io.TextIOWrapper(file, encoding, "backslashreplace", line_buffering=True))


def _skip_teardown(status: list[int]) -> None:
    """Unloading NumPy and an OpenCL compiler would take as long as segmenting an image.

    By now every file is closed and every thread joined. An unusual ending is left to Python.
    """
    try:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
    except (OSError, ValueError, AttributeError):
        return
    if status:
        os._exit(status[0])


if __name__ == "__main__":
    run()
