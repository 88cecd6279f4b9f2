import json

import pytest
from click.testing import CliRunner

from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning import family as families
from unetcl.backends.opencl.planning import plain, settings
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Program
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.cli import main
from unetcl.formats.source import Source
from unetcl.graph import Node, ops
from unetcl.graph.builder import RandomGraph
from unetcl.validate import tune
from unetcl.validate.bench import Workload

COSTS = {"rule": 10, "slow": 12, "wrong": 1, "unbuildable": 1, "fast": 7}
NAMES = list(COSTS)


class Toy(Family):
    """The plain convolution, in variants of known cost and quality."""

    name = "toy"

    def runs_here(self):
        return True

    def layout(self, graph):
        return Layout(8)

    def accepts(self, block):
        return len(block.nodes) == 1 and not block.head

    def variants(self, block):
        return [{"variant": number} for number in range(len(NAMES))]

    def emit(self, block, plan):
        variant = NAMES[self.setting(block)["variant"]]
        conv = ops.Conv(
            block.weights() * (1.01 if variant == "wrong" else 1), block.bias(), padding=block.pads
        )
        plan.shapes[variant] = plan.graph_shapes[variant] = block.shape
        plain.emit(Node(variant, conv, block.inputs), plan)
        plan.tensors[block.output] = plan.tensors[variant]
        if variant == "unbuildable":
            plan.launch(Program.of("common.cl", LANES=7, HALF=0), "none", 1, 1)


def chosen(engine, work):
    block, family = engine.planner.steps(work.shapes)[0]
    return NAMES[family.setting(block)["variant"]]


@pytest.fixture
def source(monkeypatch, tmp_path):
    monkeypatch.setenv("UNETCL_FAMILIES", "toy")
    monkeypatch.setattr(settings, "path_for", lambda hardware: tmp_path / f"{hardware.driver}.json")
    monkeypatch.setattr(families, "_create", lambda name, *options: Toy(*options))
    monkeypatch.setattr("unetcl.backends.opencl.engine.Trust", lambda *args: None)
    net = RandomGraph(3)
    net.conv(net.input, 1)
    return Source("toy", net.graph(), "test")


def test_the_fastest_right_setting_is_kept_for_that_driver(device, source):
    work, device = Workload.of(source, (6, 10), 1), select_device(device)
    tuner = tune.Tuner(work, device, "fp32", timer=lambda engine, work: COSTS[chosen(engine, work)])
    trials = list(tuner.search(tuner.candidates(), 600))
    assert [trial.outcome for trial in trials] == ["slower", "wrong", "failed", "faster"]

    settings.save(device.hardware, tuner.found)
    assert chosen(OpenCLEngine(work.graph, device), work) == "fast"
    assert settings.load(device.hardware._replace(driver="another")) == {}


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"format_version": 2, "settings": {"a": {}}}', '{"format_version": 1}']
)
def test_a_damaged_or_newer_file_counts_as_no_tuning(device, source, text):
    hardware = select_device(device).hardware
    settings.path_for(hardware).write_text(text)
    assert settings.load(hardware) == {}


def test_the_command_reports_each_trial(device, source, monkeypatch):
    monkeypatch.setattr("unetcl.formats.open.find_model", lambda *options: source)
    result = CliRunner().invoke(main, ["tune", "--device", device, "--size", "6x10", "--json"])
    outcomes = [trial["outcome"] for trial in json.loads(result.stdout)["trials"]]
    assert outcomes[1:3] == ["wrong", "failed"]
    assert "1 settings gave wrong results" in result.stderr
