"""The cases of `unetcl selftest`, on every device, and the faults that they must catch."""

import json
from itertools import product

import pytest
from click.testing import CliRunner

from tests.backends.opencl.helpers import offer, plant, toy_family
from unetcl.backends.opencl.runtime import process
from unetcl.backends.opencl.runtime.devices import list_devices, select_device
from unetcl.cli import main
from unetcl.graph import ops
from unetcl.validate.block_cases import block_cases
from unetcl.validate.op_cases import op_cases
from unetcl.validate.selftest import Suite, run_case, suites

PLAIN = Suite((), "fp32")
GROUPS = [
    pytest.param(device, suite, group, id=f"{device.kind}-{suite.name}-{suite.precision}-{group}")
    for device in list_devices()
    if device.problem is None
    for suite in suites(device)
    for group in dict.fromkeys(case.group for case in suite.cases())
]


def failures(device, suite, group):
    outcomes = {case.name: run_case(case, device, suite) for case in suite.cases() if case.group == group}
    if not any(outcome.taken for outcome in outcomes.values()):
        pytest.skip(f"{suite.name} leaves these to other families")
    return {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}


@pytest.mark.parametrize(("chosen", "suite", "group"), GROUPS)
def test_cases_pass(chosen, suite, group):
    assert failures(chosen, suite, group) == {}


def test_every_op_has_a_case():
    tested = {type(node.op) for case in op_cases() for node in case.graph()[0]}
    assert tested == {op for op in vars(ops).values() if hasattr(op, "__dataclass_fields__")}


def test_ggmls_128_pooling_cases_are_there():
    names = {case.name for case in op_cases()}
    for kind, *sizes in product(["max", "average"], *[(1, 3)] * 2, *[(1, 2)] * 2, *[(0, 1)] * 2):
        assert "pool {} kernel=({},{}) stride=({},{}) padding=({},{})".format(kind, *sizes) in names


@pytest.mark.parametrize("cases", [op_cases, block_cases])
def test_names_are_unique_and_full_includes_the_default(cases):
    names = [case.name for case in cases(full=True)]
    assert len(set(names)) == len(names) and set(names) > {case.name for case in cases()}


@pytest.mark.parametrize(
    ("file", "right", "wrong", "group", "words"),
    [
        pytest.param(
            "pool",
            "across = columns[p.x]",
            "across = columns[p.x / 2]",
            "pool",
            "pool_",
            id="wrong stride",
        ),
        pytest.param(
            "conv",
            "y >= from.height",
            "y >= from.height - 1",
            "conv",
            "layer conv_1: error",
            id="dropped edge row",
        ),
        pytest.param(
            "batch_norm", "+ epsilon", "+ 1e-5f", "batch_norm", "layer batchnorm_1: error", id="wrong epsilon"
        ),
        pytest.param(
            "sigmoid",
            "to.channels",
            "1000",
            "activation",
            "'activation_1' left a padding lane",
            id="unzeroed lane",
        ),
        pytest.param(
            "affine",
            "id >= vectors_of(to)",
            "id + 1 >= vectors_of(to)",
            "affine",
            "affine_1: NaN",
            id="unwritten",
        ),
        pytest.param(
            "affine", "store(out, id,", "store(out, id + 1,", "affine", "wrote past its buffer", id="overrun"
        ),
    ],
)
def test_planted_fault_is_caught_and_named(device, monkeypatch, file, right, wrong, group, words):
    plant(monkeypatch, device, f"layers/{file}.cl", right, wrong)
    found = failures(select_device(device), PLAIN, group)
    assert found and all(words in failure for failure in found.values()), found


def test_hidden_overflow_is_caught(device, monkeypatch):
    plant(monkeypatch, device, "layers/map.cl", "leaky(x, slope)", "fmax(x, 0.0f)")
    assert "did not reach the output" in str(failures(select_device(device), PLAIN, "overflow"))


def test_faulty_family_is_caught_and_cases_that_it_leaves_are_not_counted(device, monkeypatch):
    family = toy_family("faulty", gain=1.001)
    bare = family.accepts
    family.accepts = lambda self, block: bare(self, block) and block.kernel == (1, 1)
    offer(monkeypatch, family)
    outcomes = {
        group: run_case(
            next(case for case in block_cases() if case.group == group),
            select_device(device),
            Suite(("faulty",), "fp32"),
        )
        for group in ("1x1", "3x3")
    }
    assert outcomes["1x1"].failure.startswith("layer conv_") and not outcomes["3x3"].taken


def selftest(device, *args):
    return CliRunner().invoke(main, ["selftest", "--device", device, "--precision", "fp32", *args])


def test_command_reports_the_device_and_the_cases_taken(device):
    result = selftest(device, "--family", "plain", "--match", "batch_norm")
    assert result.exit_code == 0 and select_device(device).description in result.stdout
    assert "PASS: all 3 cases" in result.stdout.splitlines()[-1]


def test_crash_is_a_failure_of_its_case(device, monkeypatch):
    monkeypatch.setattr(process, "_CHILD", "import os; os.write(2, b'last words'); os._exit(139)")
    result = selftest(device, "--family", "plain", "--match", "prelu", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and not report["passed"]
    failure = report["devices"][0]["families"][0]["failures"][0]
    assert failure == {
        "case": "prelu",
        "failure": "The process crashed or hung, and ended with status 139. last words",
    }


@pytest.mark.parametrize(
    ("args", "words"),
    [(["--match", "no such case"], "No case was run"), (["--family", "fast"], "no kernel family 'fast'")],
)
def test_running_nothing_is_an_error(device, args, words):
    result = selftest(device, *args)
    assert result.exit_code == 2 and words in result.stderr


def test_failures_of_one_kind_are_printed_once(device, monkeypatch):
    monkeypatch.setattr(process, "_CHILD", "raise SystemExit(3)")
    result = selftest(device, "--family", "plain", "--match", "batch_norm")
    assert result.stdout.count("crashed") == 1 and "(and 2 like it)" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("FAIL: 3 of 3 cases")
