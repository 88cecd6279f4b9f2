"""How much memory there is, and how much this process holds."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from unetcl.cgroups import memory_limits
from unetcl.errors import InputError

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}
_SHARE = 0.7  # of what is free, taken when no limit is given


def parse_bytes(size: str | int) -> int:
    """Bytes from a number, or from a size such as "4G", "1.5GB" or "800MiB". 1G is 2^30."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*([kmgt]?)(?:i?b)?\s*", str(size), re.IGNORECASE)
    count = int(float(match[1]) * 2 ** _UNITS[match[2].lower()]) if match else 0
    if count < 1 << 20:
        raise InputError(f"The memory limit is {size!r}, but must be a size such as 4G or 800M.")
    return count


def resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 128 << 20  # Python with NumPy and OpenCL


def default_limit(root: Path = Path("/")) -> int:
    """The resident memory to stay within: most of what the machine and the container have left."""
    resident = resident_bytes()
    free = min([_free_bytes(root), *(limit - resident for limit in memory_limits(root))])
    return resident + int(_SHARE * free)


def _free_bytes(root: Path) -> int:
    with suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_text()):
            return int(match[1]) << 10
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    return 4 << 30
