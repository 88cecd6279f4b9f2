"""How much memory this process holds, and how much more it may take."""

from contextlib import suppress
from pathlib import Path

import psutil

from unetcl.cgroups import memory_limits


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def family_bytes() -> int:
    """Those of this process and all that it has started."""
    total = resident_bytes()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended
            total += child.memory_info().rss
    return total


def free_bytes(root: Path = Path("/")) -> int:
    """What the machine and the container have left."""
    resident = resident_bytes()
    return min([psutil.virtual_memory().available, *(limit - resident for limit in memory_limits(root))])
