"""How much memory this process holds, and how much more it may take."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from unetcl.cgroups import memory_limits
from unetcl.errors import InputError

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}
_SHARE = 0.7  # of what is free, taken when no limit is given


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


def parse_bytes(size: str | int) -> int:
    """Bytes from a number, or from a size such as "4G", "1.5GB" or "800MiB". 1G is 2^30."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*([kmgt]?)(?:i?b)?\s*", str(size), re.IGNORECASE)
    count = int(float(match[1]) * 2 ** _UNITS[match[2].lower()]) if match else 0
    if count < 1 << 20:
        raise InputError(f"The memory limit is {size!r}, but must be a size such as 4G or 800M.")
    return count


def default_limit(root: Path = Path("/")) -> int:
    """The resident memory to stay within: most of what the machine and the container have left."""
    return resident_bytes() + int(_SHARE * free_bytes(root))
