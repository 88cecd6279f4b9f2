import shutil
import time

import pytest

from tests.backends.opencl.helpers import (
    PIXELS,
    assert_agrees_with_numpy,
    forget_programs,
    offer,
    toy_family,
)
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl import trust
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.families.cpu import scatter
from unetcl.backends.opencl.runtime import programs
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.files import resource
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph, random_unet


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """The families of each trial that is run, with nothing remembered at first."""
    entry, run, tried = trust._entry, trust._run, []
    monkeypatch.setattr(trust, "_entry", lambda *args: tmp_path / entry(*args).name)
    monkeypatch.setattr(trust, "_run", lambda trial: tried.append(names(trial)) or run(trial))
    return tried


def names(engine):
    return [family.name for family in engine.planner.families]


def used(device, graph=None, **options):
    engine = OpenCLEngine(graph or random_unet(4, 1), select_device(device), **options)
    assert_agrees_with_numpy(engine)
    return names(engine)


def test_sound_family_is_checked_once(device, monkeypatch, trials, caplog):
    offer(monkeypatch, toy_family("sound"))
    assert used(device) == used(device) == ["sound"]
    assert trials == [["sound"]] and not caplog.text


def test_family_that_disagrees_gives_way_and_is_remembered(device, monkeypatch, trials, caplog):
    offer(monkeypatch, toy_family("faulty", gain=1.001), toy_family("sound"))
    assert used(device) == used(device) == ["sound"]
    assert trials == [["faulty"], ["sound"]]
    assert caplog.text.count("Using the sound kernels instead of the faulty ones") == 2
    assert "off by" in caplog.text


def test_failure_is_tried_again_after_a_day(device, monkeypatch, trials):
    offer(monkeypatch, toy_family("family", gain=float("nan")))
    assert used(device) == []
    offer(monkeypatch, toy_family("family"))
    assert used(device) == []
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert used(device) == ["family"]


def test_changed_kernel_source_or_driver_is_checked_again(device, monkeypatch, trials, tmp_path):
    kernels = shutil.copytree(resource("kernels"), tmp_path / "kernels")
    monkeypatch.setattr(trust, "resource", lambda name: kernels)
    offer(monkeypatch, toy_family("sound"))
    used(device)
    (kernels / "common.cl").write_text("// changed")
    used(device)
    chosen = select_device(device)
    other = OpenCLEngine(random_unet(4, 1), chosen)
    other.device = chosen._replace(hardware=chosen.hardware._replace(driver="newer"))
    assert not trust._entry(other, "sound").exists()
    assert len(trials) == 2


def test_build_that_fails_after_the_check_gives_way(device, monkeypatch, trials, caplog):
    offer(monkeypatch, toy_family("partly", unbuildable=lambda block: block.kernel == (5, 5)))
    assert used(device) == ["partly"]
    net = RandomGraph(3)
    net.conv(net.input, 4, (5, 5))
    assert used(device, net.graph()) == []
    assert "Using the plain kernels instead of the partly ones" in caplog.text
    assert "could not build layers/conv.cl" in caplog.text


def test_named_families_are_neither_checked_nor_replaced(device, monkeypatch, trials):
    offer(monkeypatch, toy_family("broken", unbuildable=lambda block: True))
    with pytest.raises(programs.BuildError):
        used(device, families=["broken"])
    assert not trials


def test_real_families_pass_their_check(device, trials, caplog):
    assert used(device, random_unet(32, 1))
    assert trials and not caplog.text


def test_check_of_an_unusual_model_builds_no_program_of_its_own(device):
    net = RandomGraph(3)
    net.add(ops.Activation("tanh"), net.conv(net.input, 32, (5, 5), stride=(2, 2)))
    engine = OpenCLEngine(net.graph(), select_device(device))
    plan = engine.planner.tuned((1, 16, 24, 3), "uint8", RunSpec())
    family = next(launch.family for launch in plan.launches if launch.family != "plain")
    assert min(extra for extra, _ in trust._trials(engine, [family], plan)) == 0


def test_model_runs_when_no_tuned_kernel_builds(device, monkeypatch, trials, caplog):
    read = programs.read_kernel
    broken = "#error planted\n"
    monkeypatch.setattr(
        programs, "read_kernel", lambda file: broken * file.startswith(("cpu", "gpu")) + read(file)
    )
    forget_programs(monkeypatch, device, unless=lambda program: program.file.startswith("layers"))
    engine = OpenCLEngine(random_unet(4, 1), select_device(device))
    assert dict(engine.tuned_tensors(RunSpec().network_input(PIXELS)))
    assert_agrees_with_numpy(engine)
    assert "instead of the" in caplog.text and "planted" in caplog.text


def test_kernel_for_the_widest_layers_is_checked_when_a_model_first_needs_it(
    device, monkeypatch, trials, caplog
):
    if select_device(device).kind != "cpu":
        pytest.skip("only the CPU has that kernel")
    assert used(device, random_unet(32, 1)) == ["cpu"]
    pack = scatter.pack_weights
    monkeypatch.setattr(scatter, "pack_weights", lambda *args: 1.01 * pack(*args))
    assert used(device, random_unet(32, 1, bottom=512)) == []
    assert used(device, random_unet(32, 1)) == ["cpu"]
    assert len(trials) == 2 and "off by" in caplog.text
