"""The `unetcl` program: the command line, in a process of its own that starts and ends quickly."""

import atexit
import os
import sys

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
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)

    from unetcl.cli import main

    try:
        main(prog_name="unetcl")
    except SystemExit as done:
        if isinstance(done.code, int):
            status.append(done.code)
        raise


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
