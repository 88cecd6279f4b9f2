"""Engines that plan for a described processor, and their comparison with NumPy."""

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime.devices import list_devices

CPUS = [device for device in list_devices() if device.kind == "cpu" and device.problem is None]
needs_cpu = pytest.mark.skipif(not CPUS, reason="OpenCL offers no CPU")


def engine_for(graph, vector_width=8, threads=2, name="described"):
    """It plans for the processor described here, whichever one then runs the kernels."""
    device = CPUS[0]._replace(hardware=CPUS[0].hardware._replace(vector_width=vector_width, name=name))
    return OpenCLEngine(graph, device, threads=threads, families=["cpu"], guarded=True)


def pixels_of(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def patchy(batch, height, width, channels):
    """Flat squares, behind which a ReLU leaves whole tiles of some channels zero."""
    squares = pixels_of(batch, height // 13 + 1, width // 13 + 1, channels)
    return squares.repeat(13, 1).repeat(13, 2)[:, :height, :width]


def assert_right(engine, pixels, job=RunSpec(), tolerance=5e-5):  # noqa: B008
    whole = NumpyEngine(engine.graph).run(pixels, RunSpec())
    wanted = whole[(slice(None), *job.window.slices)] if job.window else whole
    found = engine.run(pixels, job)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(whole).max())
    return found


def kernels_of(engine, pixels):
    plan = engine.planner.tuned(pixels.shape, pixels.dtype, RunSpec(), stepwise=True)
    return [launch.kernel for launch in plan.launches]
