import gc
import weakref


def live_objects():
    """How many objects the collector tracks. Dead weak references are left out: pyopencl's cache is an
    SQLite connection, which keeps one for each cursor and sweeps them only at every 200th."""
    for _ in range(3):  # each pass stops tracking one more level of nested tuples
        gc.collect()
    return sum(type(item) is not weakref.ref or item() is not None for item in gc.get_objects())
