"""How much of a device one convolution may take."""

from unetcl.backends.opencl.planning.hardware import Hardware

MOST_OPERANDS = 6  # as in operands.cl
# For each compute unit in one launch. The slowest integrated GPUs need about a quarter of a second for
# these, well inside a display watchdog's two.
_LAUNCH_PRODUCTS = 1 << 29
_SCRATCH_BYTES = 512 << 20  # also keeps the kernels' 32-bit indices into scratch in range


def launch_products(hardware: Hardware) -> int:
    return hardware.compute_units * _LAUNCH_PRODUCTS


def scratch_bytes(hardware: Hardware) -> int:
    return min(_SCRATCH_BYTES, hardware.global_bytes // 16, hardware.max_allocation)


def winograd_weight_bytes(hardware: Hardware) -> int:
    """For one layer. A U-Net's weights are about four times those of its largest layer."""
    return min(hardware.global_bytes // 12, hardware.max_allocation)
