"""What the planner knows of a device. Plain data, so that plans can be made and tested without one."""

from typing import NamedTuple


class Hardware(NamedTuple):
    kind: str  # "cpu" or "gpu"
    name: str = ""
    vendor: str = ""
    driver: str = ""
    compute_units: int = 1  # on a CPU: the threads to use
    vector_width: int = 8  # floats in a register
    max_group_size: int = 256
    local_bytes: int = 32768
    global_bytes: int = 1 << 32
    max_allocation: int = 1 << 30
    nvidia_capability: tuple[int, int] | None = None
