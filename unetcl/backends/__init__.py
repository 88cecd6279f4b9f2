"""Backends run a graph: NumPy is the oracle, PyTorch a second opinion, OpenCL the product."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from unetcl.errors import DeviceError, InputError

if TYPE_CHECKING:
    from unetcl.backends.engine import Engine, Precision
    from unetcl.graph import Graph

log = logging.getLogger("unetcl")


def _need_opencl(devices: Sequence[str]) -> bool:
    return not devices or bool({device.lower() for device in devices} - {"numpy", "torch"})


def expect_engines(devices: Sequence[str]) -> None:
    """Let OpenCL's drivers load meanwhile, if these devices, or the fastest, are going to need them."""
    if _need_opencl(devices):
        from unetcl.backends.opencl.runtime.devices import start_drivers

        start_drivers()


def building_ahead(devices: Sequence[str]) -> AbstractContextManager[object]:
    """Has a processor's usual programs loaded, or at the very first run built, while the caller goes on."""
    if not _need_opencl(devices[:1]):
        return nullcontext()
    from unetcl.backends.opencl.ahead import preparing

    return preparing(next(iter(devices), None))


def open_engine(
    graph: "Graph",
    device: str | None = None,
    precision: "Precision" = "fp32",
    threads: int | None = None,
    max_memory: int | None = None,
) -> "Engine":
    """The graph on a device: "gpu", "cpu", "numpy", "torch", "PLATFORM:DEVICE" or part of a name.

    None picks the fastest. NumPy stands in, with a notice, for a CPU that OpenCL cannot use.
    """
    if precision not in ("fp32", "fp16"):
        raise InputError(f"The precision is {precision!r}, but must be 'fp32' or 'fp16'.")
    if device == "torch":
        try:
            from unetcl.backends.torch import TorchEngine
        except ImportError as error:
            raise DeviceError(f"PyTorch cannot be imported ({error}). Install the 'torch' extra.") from None
        return TorchEngine(graph)
    if device != "numpy":
        from unetcl.backends.opencl.runtime.devices import NoDeviceError, select_device

        try:
            chosen = select_device(device)
        except NoDeviceError as reason:
            if device not in (None, "cpu"):
                raise
            log.warning("Running on NumPy, which is slower. %s", reason)
        else:
            from unetcl.backends.opencl.engine import OpenCLEngine

            return OpenCLEngine(graph, chosen, precision, threads=threads, max_memory=max_memory)
    from unetcl.backends.numpy import NumpyEngine

    return NumpyEngine(graph)
