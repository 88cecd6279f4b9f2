"""The check at first use: what it catches, what it remembers, and that it reaches every path."""

import time
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.opencl.helpers import (
    PIXELS,
    assert_agrees_with_numpy,
    forget_programs,
    offer,
    plant,
    toy_family,
)
from unetcl import cache
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl import trust
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning.family import choose_families
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.planning.trials import choose_attempts
from unetcl.backends.opencl.runtime import programs
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph, random_unet

GPU = Hardware("gpu", compute_units=132, max_group_size=1024, local_bytes=49152, max_allocation=1 << 34)


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """The family of each check that is run, with nothing remembered at first."""
    entry, choose, tried = trust.Trust._entry, trust.choose_attempts, []
    monkeypatch.setattr(trust.Trust, "_entry", lambda *args: tmp_path / entry(*args).name)
    monkeypatch.setattr(trust, "choose_attempts", lambda *args: tried.append(args[2].name) or choose(*args))
    return tried


def used(device, graph=None, **options):
    engine = OpenCLEngine(graph or random_unet(4, 1), select_device(device), **options)
    assert_agrees_with_numpy(engine)
    return [family.name for family in engine.planner.families]


def test_sound_family_is_checked_once(device, monkeypatch, trials, caplog):
    offer(monkeypatch, toy_family("sound"))
    assert used(device) == used(device) == ["sound"]
    assert trials == ["sound"] and not caplog.text


def test_family_that_disagrees_gives_way_and_is_remembered(device, monkeypatch, trials, caplog):
    offer(monkeypatch, toy_family("faulty", gain=1.001), toy_family("sound"))
    assert used(device) == used(device) == ["sound"]
    assert trials == ["faulty", "sound"]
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


def test_changed_code_or_driver_is_checked_again(device, monkeypatch, trials):
    offer(monkeypatch, toy_family("sound"))
    used(device)
    code_of = cache.code_of
    monkeypatch.setattr(cache, "code_of", lambda *folders: code_of(*folders) + "new" * ("kernels" in folders))
    used(device)
    chosen = select_device(device)
    newer = chosen._replace(hardware=chosen.hardware._replace(driver="newer"))
    assert_agrees_with_numpy(OpenCLEngine(random_unet(4, 1), newer))
    assert len(trials) == 3


def test_a_branch_of_a_deep_layer_is_tried_when_a_model_first_takes_it(device, monkeypatch, trials, caplog):
    class Branching(toy_family("branching")):
        def emit(self, block, plan):
            if block.shape.channels == 24:
                plan.paths[self.name].add("24 channels")
                block = replace(block, conv=replace(block.conv, bias=block.conv.bias + np.float32(0.01)))
            super().emit(block, plan)

    offer(monkeypatch, Branching)
    assert used(device) == ["branching"]
    assert used(device, random_unet(4, 1, bottom=24)) == []
    assert used(device) == ["branching"]
    assert len(trials) == 2 and "off by" in caplog.text


def test_a_models_own_weights_cannot_bring_a_family_into_doubt(device, trials, caplog):
    net = RandomGraph(3)
    net.conv(net.add(ops.Activation("tanh"), net.conv(net.input, 16)), 16)
    net.nodes[1].op.weights[:] *= 1e5
    OpenCLEngine(net.graph(), select_device(device)).run(PIXELS, RunSpec())
    assert trials and not caplog.text


def test_build_that_fails_gives_way_for_the_models_that_need_it(device, monkeypatch, trials, caplog):
    offer(monkeypatch, toy_family("partly", unbuildable=lambda block: block.kernel == (5, 5)))
    net = RandomGraph(3)
    net.conv(net.input, 4, (5, 5))
    assert used(device, net.graph()) == []
    assert used(device) == ["partly"]
    assert "Using the plain kernels instead of the partly ones" in caplog.text
    assert "could not build layers/conv.cl" in caplog.text


def test_named_families_are_neither_checked_nor_replaced(device, monkeypatch, trials):
    offer(monkeypatch, toy_family("broken", unbuildable=lambda block: True))
    with pytest.raises(programs.BuildError):
        used(device, families=["broken"])
    assert not trials


def test_model_runs_when_no_tuned_kernel_builds(device, monkeypatch, trials, caplog):
    read = programs.read_kernel
    broken = "#error planted\n"
    monkeypatch.setattr(
        programs,
        "read_kernel",
        lambda file: broken * file.startswith(("cpu", "nvidia", "portable")) + read(file),
    )
    forget_programs(monkeypatch, device, unless=lambda program: program.file.startswith("layers"))
    engine = OpenCLEngine(random_unet(4, 1), select_device(device))
    assert dict(engine.tuned_tensors(RunSpec().network_input(PIXELS)))
    assert_agrees_with_numpy(engine)
    assert "instead of the" in caplog.text and "planted" in caplog.text


def test_a_kernel_that_crashes_takes_only_a_helper_with_it(device, monkeypatch, trials, caplog):
    class Crashing(toy_family("crashing")):
        def emit(self, block, plan):
            super().emit(block, plan)
            program = plan.launches[-1].program
            marked = program.of(program.file, **dict(program.defines), CRASH=1)
            plan.launches[-1] = plan.launches[-1]._replace(program=marked)

    monkeypatch.setenv("UNETCL_HELPERS", "1")
    start = "Shape strips = to;"
    stray = "\n#ifdef CRASH\n((volatile global int *)out)[(size_t)1 << 55] = 1;\n#endif\n"
    plant(monkeypatch, device, "layers/conv.cl", start, start + stray)
    offer(monkeypatch, Crashing)
    assert used(device) == []
    assert "instead of the crashing ones" in caplog.text


def assorted(rank):
    """A strided stem, a norm, a depthwise layer with a gate, a residual, and a head of three classes."""
    net, ones, point = RandomGraph(3, rank=rank), np.ones(32, np.float32), (1,) * rank
    skip = net.relu(net.conv(net.input, 32, (5,) * rank, stride=(2,) * rank))
    x = net.add(ops.GroupNorm(ones, ones, 32), net.conv(skip, 32, stride=(2,) * rank))
    x = net.conv(net.add(ops.Activation("leaky_relu", 0.1), x), 32)
    x = net.add(ops.Activation("swish"), net.conv(x, 32, groups=32))
    gate = net.add(ops.Activation("sigmoid"), net.conv(net.add(ops.GlobalPool("average"), x), 32, point))
    x = net.conv_transpose(net.conv(net.add(ops.Binary("multiply"), x, gate), 256, point), 32)
    x = net.add(ops.Resize("linear", (2,) * rank), net.add(ops.Binary("add"), x, skip))
    net.add(ops.Softmax(), net.conv(net.relu(net.conv(x, 16)), 3, point))
    return net.graph()


@pytest.mark.parametrize(
    "graph", [random_unet(32, 1, bottom=512), assorted(2), assorted(3)], ids=["plain", "assorted", "volume"]
)
def test_real_families_pass_their_check(device, graph, trials, caplog):
    engine = OpenCLEngine(graph, select_device(device))
    engine.run(np.zeros((1, *(8, 16, 32)[-graph.rank :], 3), np.uint8), RunSpec(threshold=0.5))
    assert (trials or graph.rank == 3) and not caplog.text


@pytest.mark.parametrize(
    ("hardware", "precision"),
    [
        (Hardware("cpu", compute_units=16, vector_width=16), "fp32"),
        (GPU, "fp32"),
        (GPU._replace(nvidia_capability=(9, 0)), "fp16"),
        (GPU._replace(nvidia_capability=(9, 0)), "fp32"),
        (GPU._replace(nvidia_capability=(8, 6)), "fp16"),
    ],
    ids=["cpu", "portable", "Hopper fp16", "Hopper fp32", "Ampere"],
)
@pytest.mark.parametrize(
    ("graph", "pixels"),
    [
        (random_unet(32, 3), (1, 224, 224)),
        (random_unet(32, 3), (8, 512, 512)),
        (assorted(2), (8, 512, 512)),
        (assorted(3), (1, 128, 128, 128)),
    ],
    ids=["one small image", "a batch", "assorted", "a volume"],
)
def test_small_trials_reach_every_path_of_a_full_size_run(hardware, precision, graph, pixels):
    planner = Planner(graph, hardware, precision, choose_families(hardware, precision))
    plan = planner.tuned((*pixels, 3), np.uint8, RunSpec(threshold=0.5))
    for family in planner.families:
        paths = plan.paths_of(family.name)
        assert not paths.difference(*(each.paths for each in choose_attempts(planner, plan, family, paths)))


def test_a_step_may_take_only_its_size_from_a_tensor_that_its_trial_lacks(device, trials):
    net = RandomGraph(3)
    skip = net.conv(net.input, 16)
    low = net.conv(net.add(ops.Pool("max", (2, 2), (2, 2)), skip), 16)
    net.conv(net.conv(net.conv(net.add(ops.Resize("nearest"), low, skip), 16), 16, (1, 1)), 2, (1, 1))
    assert set(used(device, net.graph())) >= set(trials) != set()
