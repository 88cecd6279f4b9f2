"""The host's side of staging and streaming, on a processor, with a toy kernel in the place of NVIDIA's."""

import ctypes
import gc
import mmap
import os
import platform
import sys

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning.layout import PLANAR
from unetcl.backends.opencl.planning.plan import OUTBOX, STREAM, Export, Memory, Plan, Program
from unetcl.backends.opencl.runtime import programs
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.backends.opencl.runtime.pinned import MOST_LOANS, Staging
from unetcl.backends.opencl.runtime.staging import StagedRun
from unetcl.backends.opencl.runtime.streaming import DeliveredRun, StreamedRun
from unetcl.errors import DeviceError, InputError
from unetcl.graph import Shape, Window
from unetcl.graph.builder import random_unet

PARCEL = 512
SHAPE = 2, 300, 200, 1
# The mask is half of each pixel. A pixel of 255 is not finite.
TOY = """
kernel void toy(const global uchar *pixels, ulong stream, global uchar *result, ulong outbox,
                int count, int parcel) {
    const volatile global uchar *from = stream ? (global uchar *)(stream + 4096) : pixels;
    volatile global uchar *to = outbox ? (global uchar *)(outbox + 4096) : result + 64;
    uchar receipt = 1;
    for (int i = 0; i < count; i++) {
        while (stream && *(volatile global uint *)stream <= i) {}
        to[i] = from[i] / 2;
        if (from[i] == 255) receipt = 2;
        if (outbox && ((i + 1) % parcel == 0 || i + 1 == count))
            ((volatile global uchar *)outbox)[i / parcel] = receipt;
    }
    result[0] = receipt - 1;
}
"""


@pytest.fixture(params=[StagedRun, StreamedRun, DeliveredRun], ids=lambda way: way.__name__)
def way(request):
    return request.param


@pytest.fixture
def engine(device, way, monkeypatch):
    chosen = select_device(device)
    if chosen.kind != "cpu" or sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("the toy kernel needs a processor that keeps its writes in order")
    monkeypatch.setattr(programs, "read_kernel", lambda file: TOY)

    def toy_plan(shape, dtype, job):
        count, whole = int(np.prod(shape)), Shape(shape[0], 1, *shape[1:3])
        plan = Plan(chosen.hardware, PLANAR, {"out": whole}, {})
        plan.inputs, plan.result = [Memory(count)], Memory(64 + count)
        plan.export = Export(plan.output("out"), job.window or Window.whole(whole), False, 0.5)
        plan.parcel = PARCEL * (way is DeliveredRun)
        stream = np.uint64(0) if way is StagedRun else STREAM
        plan.launch(
            Program.of("toy.cl"), "toy", 1, 1, *plan.inputs, stream, plan.result, OUTBOX, count, PARCEL
        )
        return plan

    engine = OpenCLEngine(random_unet(4, 1, 1), chosen, families=["plain"])
    engine._staging, engine.planner.tuned = Staging(engine._queue), toy_plan
    engine.tuned_tensors = lambda x: iter(())
    return engine


def images(count):
    return np.random.default_rng(0).integers(0, 255, (count, *SHAPE), np.uint8)


def assert_sound(engine):
    for pixels in images(2):
        np.testing.assert_array_equal(engine.run(pixels, RunSpec()), pixels[..., 0] // 2, strict=True)


def test_each_result_is_its_own_images_and_stays_the_callers(engine, way):
    inputs = [*images(MOST_LOANS + 2), images(1)[0, :, ::-1]]
    results = [engine.run(pixels, RunSpec()) for pixels in inputs]
    assert [type(run) for run in engine._prepared.values()] == [way]
    for pixels, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, pixels[..., 0] // 2, strict=True)


@pytest.mark.parametrize("way", [DeliveredRun])
def test_the_host_crops_a_delivered_result(engine):
    (pixels,) = images(1)
    found = engine.run(pixels, RunSpec(window=Window(3, 5, 250, 111)))
    np.testing.assert_array_equal(found, pixels[:, 3:250, 5:111, 0] // 2, strict=True)


@pytest.mark.parametrize("way", [DeliveredRun])
@pytest.mark.parametrize("held", [lambda mask: mask[1, 5:].T, memoryview, np.from_dlpack])
def test_a_results_memory_is_used_again_only_when_nothing_refers_to_it(engine, held):
    first, *others = images(4)
    result = engine.run(first, RunSpec())
    address, kept = result.ctypes.data, held(result)
    del result
    assert address not in [engine.run(pixels, RunSpec()).ctypes.data for pixels in others]
    np.testing.assert_array_equal(kept, held(first[..., 0] // 2))
    del kept
    assert engine.run(first, RunSpec()).ctypes.data == address


@pytest.mark.parametrize("way", [DeliveredRun])
def test_results_of_changing_sizes_stay_whole_whichever_are_dropped(engine):
    rng, kept = np.random.default_rng(0), []
    for _ in range(60):
        pixels = rng.integers(0, 255, (1, rng.choice([1, 30, 70, 200]), 90, 1), np.uint8)
        kept = [pair for pair in kept if rng.random() < 0.7]
        kept.append((engine.run(pixels, RunSpec()), pixels[..., 0] // 2))
        assert all(np.array_equal(*pair) for pair in kept)
        assert len(engine._staging._outboxes) <= MOST_LOANS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("way", [DeliveredRun])
def test_a_result_outlives_its_engines_memory_and_reaches_a_forked_process(engine):
    (pixels,) = images(1)
    result = engine.run(pixels, RunSpec())
    engine.replan()
    engine._staging = None
    gc.collect()
    pages = ctypes.c_void_p(result.ctypes.data), ctypes.c_size_t(result.nbytes)
    assert not ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTFORK)  # as a GPU's driver may
    child = os.fork()
    if not child:
        os._exit(not np.array_equal(result, pixels[..., 0] // 2))
    ctypes.CDLL(None).madvise(*pages, mmap.MADV_DOFORK)
    assert os.waitpid(child, 0)[1] == 0


def test_a_value_that_is_not_finite_is_reported_once(engine):
    (pixels,) = images(1)
    pixels[-1, -1, -1] = 255
    with pytest.raises(InputError, match="overflowed"):
        engine.run(pixels, RunSpec())
    assert_sound(engine)


def test_a_launch_that_fails_once_leaves_later_runs_sound(engine, way):
    assert_sound(engine)
    (run,) = engine._prepared.values()
    refusal = (lambda: -5), ()
    if way is StagedRun:
        run._calls[0] = refusal
    else:
        run._first = refusal
    with pytest.raises(DeviceError, match="error -5"):
        engine.run(images(1)[0], RunSpec())
    assert_sound(engine)


def test_an_interrupted_run_is_over_before_the_next(engine, monkeypatch):
    assert_sound(engine)
    (run,) = engine._prepared.values()
    finished, queue = [], run._executable.queue

    class Watched:
        def finish(self):
            finished.append(queue.finish())

    def interrupt(*arguments):
        raise KeyboardInterrupt

    steps = {"_finish": interrupt}
    if isinstance(run, StreamedRun):
        steps["_pieces"] = [(interrupt, slice(0), None)]
    for step, replacement in steps.items():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(run, step, replacement)
            patch.setattr(run._executable, "queue", Watched())
            engine.run(254 - images(1)[0], RunSpec())
        assert finished.pop() is None
        assert_sound(engine)
