"""The processes that build kernels side by side."""

import os
import signal
import sys
import time

import psutil
import pytest

from tests.backends.opencl.helpers import assert_agrees_with_numpy, forget_programs
from unetcl.backends import building_ahead
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.families.cpu import usual_programs
from unetcl.backends.opencl.runtime import process, programs, quirks
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.backends.opencl.runtime.helpers import Helpers
from unetcl.errors import DeviceError, InputError
from unetcl.graph.builder import random_unet


def process_id(programs):
    return os.getpid()


def end_by(programs, number, spared):
    if os.getpid() != spared:
        os.kill(os.getpid(), number)
    return "here"


def hang(programs):
    time.sleep(100)


@pytest.fixture
def start(device, monkeypatch):
    monkeypatch.setenv("UNETCL_HELPERS", "1")
    before = psutil.Process().children()
    yield lambda limit=None: Helpers(programs.programs_for(select_device(device)), limit)
    assert psutil.Process().children() == before


def test_a_first_run_builds_in_helpers_even_with_no_cache(device, start, monkeypatch, tmp_path):
    if select_device(device).kind != "cpu":
        pytest.skip("a GPU's programs are built on threads")
    (tmp_path / "cache").touch()
    monkeypatch.setenv("UNETCL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UNETCL_HELPERS", "2")
    forget_programs(monkeypatch, device)
    build = programs.Programs._build  # which takes text, or a device and its binary
    monkeypatch.setattr(
        programs.Programs, "_build", lambda self, name, on, binary: build(self, name, on, binary)
    )
    assert_agrees_with_numpy(OpenCLEngine(random_unet(32, 1), select_device(device)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_crash_or_a_hang_is_an_error_and_a_kill_for_memory_is_not(start, monkeypatch):
    with start() as pool:
        with pytest.raises(DeviceError, match="crashed"):
            pool.call(end_by, signal.SIGABRT, os.getpid()).result()
        assert pool.call(process_id).result() != os.getpid()
        monkeypatch.setattr(process, "LONGEST_CALL", 0.1)
        with pytest.raises(DeviceError, match="hung"):
            pool.call(hang).result()
        monkeypatch.setattr(process, "LONGEST_CALL", 100)
        assert pool.call(end_by, signal.SIGKILL, os.getpid()).result() == "here"


def test_leaving_ends_the_calls_under_way(start):
    with start() as pool:
        pool.call(process_id).result()
        calls = [pool.call(hang) for _ in range(2)]
    assert all(call.cancelled() or call.exception() for call in calls)


@pytest.mark.parametrize("executable", ["", "/usr/bin/uwsgi", "/nowhere/python"])
def test_without_an_interpreter_to_start_the_work_is_done_here(start, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with start() as pool:
        assert pool.call(process_id).result() == os.getpid()


def test_no_helper_starts_that_the_memory_has_no_room_for(start, monkeypatch):
    monkeypatch.delenv("UNETCL_HELPERS")
    with start(psutil.Process().memory_info().rss + (100 << 20)) as pool:
        assert pool.call(process_id).result() == os.getpid()


def test_a_setting_that_is_no_number_is_named(start, monkeypatch):
    monkeypatch.setenv("UNETCL_HELPERS", "none")
    with start() as pool, pytest.raises(InputError, match="UNETCL_HELPERS"):
        pool.call(process_id)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_program_started_early_is_built_once_or_else_given_up(start, monkeypatch, tmp_path, wanted):
    monkeypatch.setenv("UNETCL_CACHE_DIR", str(tmp_path))
    forget_programs(monkeypatch, "cpu")
    started, build = [], Helpers._build
    monkeypatch.setattr(Helpers, "_build", lambda *args: (started.append(args[1]), build(*args)))
    usual = usual_programs(select_device("cpu").hardware).winograd
    with building_ahead(["cpu"]):
        if wanted:
            engine = OpenCLEngine(random_unet(32, 1), select_device("cpu"))
            assert_agrees_with_numpy(engine)
            assert usual in engine.planner.tuned((1, 32, 32, 3), "u1", RunSpec()).programs
    assert started.count(usual) == 1 or not wanted


def test_programs_that_were_built_before_are_loaded_ahead(monkeypatch):
    device = select_device("cpu")
    if not quirks.loads_quietly(device.handle):
        pytest.skip("its driver reports on each load")
    graph = random_unet(32, 1)
    assert_agrees_with_numpy(OpenCLEngine(graph, device))
    forget_programs(monkeypatch, "cpu")
    with building_ahead(["cpu"]):
        pass
    monkeypatch.setattr(programs.Programs, "_load", lambda *args: pytest.fail("it was not loaded"))
    assert programs.programs_for(device).get(usual_programs(device.hardware).winograd)
