"""The engine when things go wrong, and when it is used for long or from several threads."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

from tests.backends.opencl.helpers import PIXELS, assert_agrees_with_numpy, in_child
from tests.leaks import live_objects
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime import buffers
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.errors import DeviceMemoryError, InputError, ShapeError
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph, random_unet


@pytest.fixture
def engine(device):
    return OpenCLEngine(random_unet(32, 1), select_device(device))


@pytest.mark.parametrize("gain", [1e5, -1e5])
def test_fp16_overflow_names_the_layer_even_before_a_relu(device, gain):
    net = RandomGraph(3)
    big = net.add(
        ops.Conv(np.full((3, 3, 1, 1), gain / 3, np.float32), np.zeros(3, np.float32)), net.relu(net.input)
    )
    net.relu(big)
    engine = OpenCLEngine(net.graph(), select_device(device), "fp16", families=["plain"])
    with pytest.raises(InputError, match=f"'{big}' overflowed.*use fp32"):
        engine.run(PIXELS, RunSpec(threshold=0.5))
    assert np.isfinite(engine.run(PIXELS / 100, RunSpec())).all()


def test_input_beyond_the_device_is_refused_before_anything_is_allocated(engine):
    assert engine.fits(Shape(1, 3, 64, 64)) and not engine.fits(Shape(1, 3, 100_000, 100_000))
    with pytest.raises(DeviceMemoryError, match="--tile"):
        engine.run(np.broadcast_to(np.uint8(0), (1, 100_000, 100_000, 3)), RunSpec())
    assert_agrees_with_numpy(engine)


def test_engine_goes_on_after_the_driver_runs_out_of_memory(engine, monkeypatch):
    assert_agrees_with_numpy(engine)
    with monkeypatch.context() as patch, pytest.raises(DeviceMemoryError, match="out of memory"):
        patch.setattr(buffers.Pool, "_allocate", lambda pool, size: cl.Buffer(pool.queue.context, 0, 1 << 60))
        engine.run(np.zeros((1, 300, 300, 3), np.float32), RunSpec())
    assert_agrees_with_numpy(engine)


@pytest.mark.parametrize("families", [None, ["plain"]])
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_mask_is_the_thresholded_output_in_bytes_or_in_bits(device, kind, families):
    chosen = select_device(device)
    if kind != chosen.kind:
        if not families:
            pytest.skip("tuned families belong to one kind of device")
        chosen = chosen._replace(hardware=chosen.hardware._replace(kind=kind))
    engine = OpenCLEngine(random_unet(32, 1), chosen, families=families, guarded=True)
    output = engine.run(PIXELS, RunSpec())[..., 0]
    threshold = float(np.median(output))
    np.testing.assert_array_equal(engine.run(PIXELS, RunSpec(threshold=threshold)), output > threshold)


def test_wrong_size_is_a_shape_error(engine):
    with pytest.raises(ShapeError, match="concat"):
        engine.run(PIXELS[:, :5], RunSpec())


def test_threads_get_the_bits_that_one_thread_gets(engine):
    rng = np.random.default_rng(0)
    images = [rng.standard_normal((1, 4 + 2 * (n % 5), 30 - 4 * (n % 7), 3), np.float32) for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda image: engine.run(image, RunSpec()), images))
    for image, result in zip(images, together, strict=True):
        assert engine.run(image, RunSpec()).tobytes() == result.tobytes()


def test_changing_sizes_leave_memory_flat(engine, monkeypatch):
    """A smaller input can need more scratch memory than a larger, so the first round covers every size."""
    monkeypatch.setattr(cl, "Buffer", type("Counted", (cl.Buffer,), {}))  # which the collector tracks
    sizes = range(2, 138, 4)  # more than plans are kept

    def held_after_a_round(scale):
        for size in sizes:
            engine.run(
                np.zeros((1, 2, size, 3), np.uint8), RunSpec(scale=(scale,))
            )  # a job never seen before
        return live_objects(), tracemalloc.get_traced_memory()[0], [b.size for b in engine._pool.buffers]

    pool = held_after_a_round(1.0)[2]
    tracemalloc.start()
    try:
        before, after = held_after_a_round(2.0), held_after_a_round(3.0)
    finally:
        tracemalloc.stop()
    assert after[0] < before[0] + len(sizes) / 2 and after[1] < 1.2 * before[1]
    assert after[2] == pool


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_fork_gets_an_error_instead_of_a_hang(device):
    code = f"""
        import os, signal, numpy as np
        from unetcl.backends import open_engine
        from unetcl.backends.engine import RunSpec
        from unetcl.errors import DeviceError
        from unetcl.graph.builder import RandomGraph

        graph = RandomGraph(1).graph()
        engine = open_engine(graph, {device!r})
        run = lambda: engine.run(np.ones((1, 1, 1, 1), np.uint8), RunSpec())
        run()
        if not os.fork():
            signal.alarm(60)
            for use in run, lambda: open_engine(graph):
                try:
                    use()
                except DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        print(run().item())
    """
    printed = in_child(code)
    assert printed.count("'spawn'") == 2 and printed.endswith("1.0\n")
