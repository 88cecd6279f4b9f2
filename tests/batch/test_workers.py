"""Worker processes, which a job of a few images gets here."""

import sys
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest

from tests.batch import zoo
from tests.batch.commands import (
    assert_masks,
    counts,
    draw,
    draw_folder,
    infer,
    listing,
    start,
    use_model,
    wait_for,
)
from unetcl.backends.numpy import NumpyEngine
from unetcl.batch import crew, workers
from unetcl.errors import DeviceMemoryError
from unetcl.files import move_all

EIGHT_CORES = "--threads", 8  # of which a processor spares two for workers
EAGER = "from unetcl.batch import crew; crew._IMAGES_FOR_WORKERS = crew._IMAGES_A_WORKER = 2"
EAGER += "; crew._WORKERS_FOR_A_CLERK = 2"


@pytest.fixture
def started(monkeypatch):
    """The processes that were started."""
    monkeypatch.setattr(crew, "_IMAGES_FOR_WORKERS", 2)
    monkeypatch.setattr(crew, "_IMAGES_A_WORKER", 2)
    processes, begin = [], workers.Worker._start
    monkeypatch.setattr(workers.Worker, "_start", lambda self: begin(self) or processes.append(self._process))
    return processes


def test_workers_write_what_threads_write_and_pass_on_notices_and_failures(started):
    use_model(zoo.aligned_corners())
    draw_folder(9)
    draw("in/large.npy", 70, 90)
    cv2.imwrite("in/dark.png", zoo.noise(9, 9).astype(np.uint16))
    Path("in/cut.png").write_bytes(Path("in/000.png").read_bytes()[:60])
    flags = "--tile", 32, "--probabilities", "--objects", "--overlay"
    alone = infer("in", "-o", "alone", "--threads", 1, *flags, status=1)
    assert not started
    shared = infer("in", *EIGHT_CORES, *flags, status=1)
    assert len(started) == 2 and not any(process.is_alive() for process in started)
    assert sorted(shared.stderr.splitlines()) == sorted(alone.stderr.splitlines())
    assert "dark.png: The 16-bit" in shared.stderr and "cut.png" in shared.stderr
    assert listing() == listing("alone") and len(listing()) == 4 * 11 + 1
    for name in set(listing()) - {"run.json"}:
        assert Path("results", name).read_bytes() == Path("alone", name).read_bytes(), name


def test_a_small_job_and_a_tight_limit_start_no_workers(monkeypatch):
    monkeypatch.setattr(workers, "Worker", None)
    monkeypatch.setattr("unetcl.segment.budget.resident_bytes", lambda: 0)
    draw_folder(20)
    assert counts("in", *EIGHT_CORES) == (20, 0, 0)
    monkeypatch.setattr(crew, "_IMAGES_FOR_WORKERS", 2)
    monkeypatch.setattr(crew, "_IMAGES_A_WORKER", 2)
    assert counts("in", *EIGHT_CORES, "--max-memory", "500M", "-o", "tight") == (20, 0, 0)


def test_a_worker_that_dies_or_meets_a_full_device_loses_nothing(started, monkeypatch):
    run, runs = NumpyEngine.run, []

    def troubled(self, pixels, spec):
        runs.append(pixels.shape)
        if len(runs) == 6:
            for process in started:
                process.kill()
        if pixels[0].size > 3000:
            raise DeviceMemoryError("no room")
        return run(self, pixels, spec)

    monkeypatch.setattr(NumpyEngine, "run", troubled)
    expected = draw_folder(24) | {"z_mask.png": draw("in/z.png", 70, 90)}
    assert counts("in", *EIGHT_CORES) == (25, 0, 0)
    assert len(started) > 2
    assert_masks(expected)


@pytest.mark.parametrize("dies", [False, True])
def test_a_clerk_spares_the_users_files_and_its_death_loses_nothing(started, monkeypatch, dies):
    monkeypatch.setattr(crew, "_WORKERS_FOR_A_CLERK", 2)
    call, calls = workers.Clerk.call, []

    def halfway(self, function, argument, instead):
        calls.append(function)
        if dies and function is move_all:
            move_all(argument[:1])
            self.close()
            self._process.join()
        return call(self, function, argument, instead)

    monkeypatch.setattr(workers.Clerk, "call", halfway)
    expected = draw_folder(12)
    Path("results").mkdir()
    Path("results/005_mask.png").write_text("mine")
    assert "005_mask.png exists" in infer("in", *EIGHT_CORES, status=1).stderr
    assert move_all in calls and Path("results/005_mask.png").read_text() == "mine"
    Path("results/005_mask.png").unlink()
    assert counts("in", *EIGHT_CORES) == (1, 11, 0)
    assert_masks(expected)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_workers_end_with_a_command_that_is_killed():
    expected = draw_folder(12)
    stall = """
import itertools, pathlib, time
from unetcl.backends.numpy import NumpyEngine
run, runs = NumpyEngine.run, itertools.count()
NumpyEngine.run = lambda *given: run(*given) if next(runs) < 4 else time.sleep(600)
"""
    process = start("in", *EIGHT_CORES, before=EAGER + stall)
    wait_for(lambda: len(listing()) == 4)
    children = psutil.Process(process.pid).children()
    process.kill()
    assert len(children) >= 2 and process.communicate(timeout=120)[1] == ""  # the pipes close with the last
    assert counts("in") == (8, 4, 0)
    assert_masks(expected)
