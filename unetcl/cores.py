"""How many processor cores this process may keep busy."""

import math
import os
from pathlib import Path

from unetcl.cgroups import cpu_limits


def usable_cores(root: Path = Path("/")) -> int:
    """Those of its CPU affinity, or fewer under a container's CPU limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cpu_limits(root))])
