"""Several runs under way. A processor is given a GPU's way of copying, so that these run everywhere."""

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime import staging
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.backends.opencl.runtime.pinned import Staging
from unetcl.errors import InputError
from unetcl.graph.builder import random_unet

SCALED = RunSpec((1 / 64,), (-2,))


@pytest.fixture
def engine(device):
    engine = OpenCLEngine(random_unet(32, 1), select_device(device))
    engine._staging = Staging(engine._queue)
    return engine


def images(*sizes, dtype=np.uint8):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*size, 3)).astype(dtype) for size in sizes]


def assert_right(engine, pixels, found):
    expected = NumpyEngine(engine.graph).run(pixels, SCALED)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_results_are_their_own_whatever_happens_between(engine, dtype):
    """The sizes grow, so buffers are replaced under runs that use them."""
    inputs = images((1, 6, 10), (1, 6, 10), (2, 20, 14), (1, 6, 10), (3, 40, 36), dtype=dtype)
    pending = []
    for pixels in inputs:
        lent = pixels[:, ::-1].copy()[:, ::-1]
        pending.append(engine.submit(lent, SCALED))
        lent[:] = 0
        engine.submit(lent, SCALED)  # never asked for
        assert_right(engine, lent, engine.run(lent, SCALED))
    for index in 3, 0, 4, 2, 1:
        assert_right(engine, inputs[index], pending[index].result())


def test_a_steady_stream_gives_the_bits_of_run_and_needs_a_slot_for_each_run_under_way(engine):
    inputs = images(*[(2, 16, 24)] * 12)
    for job in SCALED, SCALED._replace(threshold=float(np.median(engine.run(inputs[0], SCALED)))):
        pending, results = [], []
        for pixels in inputs:
            pending.append(engine.submit(pixels, job))
            if len(pending) == 3:
                results.append(pending.pop(0).result())
        results += [run.result() for run in pending]
        for pixels, result in zip(inputs, results, strict=True):
            np.testing.assert_array_equal(result, engine.run(pixels, job), strict=True)
    assert len(engine._idle_slots) == 3


def test_a_nan_fails_its_own_run_alone(engine):
    before, spoilt, after = images(*[(1, 6, 10)] * 3, dtype=np.float32)
    spoilt[0, 2, 3] = np.nan
    first, second, third = (engine.submit(pixels, SCALED) for pixels in (before, spoilt, after))
    with pytest.raises(InputError, match="NaN"):
        second.result()
    assert_right(engine, before, first.result())
    assert_right(engine, after, third.result())


def test_a_transfer_too_large_to_pin_runs_at_once(engine, monkeypatch):
    monkeypatch.setattr(staging, "MOST_PINNED", 100)
    (pixels,) = images((1, 6, 10))
    assert_right(engine, pixels, engine.submit(pixels, SCALED).result())
    assert not engine._idle_slots
