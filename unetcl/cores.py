"""How many processor cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Those of its CPU affinity, or fewer under a container's CPU limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *(math.ceil(share) for share in _container_limits(root) if share > 0)])


def _container_limits(root: Path) -> Iterator[float]:
    """In cores: the limits of the control group and of those above it, in the layouts of both versions."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            group = Path(name.lstrip("/"))
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for folder in group, *group.parents:
                with suppress(OSError, ValueError, ZeroDivisionError):  # absent, or "max"
                    texts = [
                        (root / "sys/fs/cgroup" / controllers / folder / file).read_text() for file in files
                    ]
                    quota, period = map(int, " ".join(texts).split())
                    yield quota / period
