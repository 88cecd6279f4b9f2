"""The limits that Linux control groups, and so containers, put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For each controller: the files that hold its limit in version 1, and in version 2.
_FILES = {
    "cpu": (("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)),
    "memory": (("memory.limit_in_bytes",), ("memory.max",)),
}


def cpu_limits(root: Path) -> list[float]:
    """In cores."""
    return [limit[0] / limit[1] for limit in _limits("cpu", root) if len(limit) == 2 and min(limit) > 0]


def memory_limits(root: Path) -> list[int]:
    """In bytes."""
    return [limit[0] for limit in _limits("memory", root) if len(limit) == 1]


def _limits(controller: str, root: Path) -> Iterator[list[int]]:
    """The numbers in the controller's files, for the process's group and for each one above it."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            group, files = Path(name.lstrip("/")), _FILES[controller][0 if controllers else 1]
            for above in group, *group.parents:
                folder = root / "sys/fs/cgroup" / controllers / above
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield [int(word) for file in files for word in (folder / file).read_text().split()]
