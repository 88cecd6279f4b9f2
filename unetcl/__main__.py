"""The `unetcl` program: the command line, in a process of its own that starts and ends quickly."""

import atexit
import gc
import os
import sys
import threading

from unetcl.heap import share_one_heap

# Defaults for this process's libraries. The user's own settings win.
_SETTINGS = {
    "PYOPENCL_NO_CACHE": "1",  # unetcl keeps its own binaries, and opening pyopencl's database takes time
    "OPENBLAS_THREAD_TIMEOUT": "20",  # or NumPy's idle threads spin for 0.1 s, on cores that the kernels need
}


def run() -> None:
    status: list[int] = []
    atexit.register(_skip_teardown, status)  # the first registered is the last to run
    share_one_heap()
    _delay_collector()
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)

    from unetcl.cli import main

    try:
        main(prog_name="unetcl")
    except SystemExit as done:
        if isinstance(done.code, int):
            status.append(done.code)
        raise


# CPython keeps frames in blocks of 16 kB, and maps and unmaps one at each call that crosses a block's end.
# Importing NumPy from within a command does that 2,000 times. One large frame brings a block that holds all.
run.__code__ = run.__code__.replace(co_stacksize=1 << 15)


def _delay_collector() -> None:
    """The first second is imports, which make many objects and no garbage."""
    gc.disable()
    timer = threading.Timer(1.0, gc.enable)
    timer.daemon = True
    timer.start()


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
