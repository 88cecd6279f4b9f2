"""Plans that a later process reads from the disk."""

from dataclasses import replace

import numpy as np
import pytest

from unetcl import cache
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime import buffers, stored_plans
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import Node, Window, ops
from unetcl.graph.builder import random_unet

GRAPH = replace(random_unet(32, 1), fingerprint="stored plans")


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Stands for the model's folder, and leaves the built programs where they are."""
    start = buffers.Constants.__init__
    monkeypatch.setattr(
        buffers.Constants,
        "__init__",
        lambda self, *args: start(self, *args) or setattr(self, "folder", tmp_path),
    )
    run(GRAPH)  # whose first-use check makes plans of its own
    return tmp_path


@pytest.fixture
def planned(folder, monkeypatch):
    """The pixels' shape, for each plan that is made from here on."""
    shapes, tuned = [], Planner.tuned
    monkeypatch.setattr(Planner, "tuned", lambda *args: shapes.append(args[1]) or tuned(*args))
    return shapes


def run(graph, size=(24, 32), dtype="u1", job=RunSpec((1 / 255,), (0.0,)), threads=None):  # noqa: B008
    """As a new process would."""
    pixels = np.random.default_rng(0).integers(0, 256, (1, *size, 3)).astype(dtype)
    found = OpenCLEngine(graph, select_device("cpu"), threads=threads).run(pixels, job)
    expected = NumpyEngine(graph).run(pixels, job)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return found


def test_a_second_process_plans_nothing_and_gets_the_same_bits(folder, planned):
    stored = run(GRAPH)
    assert not planned
    next(folder.glob("plan-*")).unlink()
    np.testing.assert_array_equal(run(GRAPH), stored)
    assert planned


def test_no_plan_is_taken_for_another_that_has_its_place(folder, monkeypatch):
    monkeypatch.setattr(stored_plans, "_PLACES", 1)
    before = set(folder.glob("plan-*"))

    def ending_on(op):
        return replace(GRAPH, nodes=(*GRAPH.nodes, Node("end", op, GRAPH.outputs)), outputs=("end",))

    for graph, options in [
        (GRAPH, {"size": (32, 24)}),
        (GRAPH, {"dtype": "u2"}),
        (GRAPH, {"job": RunSpec((1 / 64,), (-2.0,))}),
        (GRAPH, {"job": RunSpec((1 / 255,), (0.0,), window=Window(2, 4, 20, 30))}),
        (GRAPH, {"threads": 1}),
        (ending_on(ops.Activation("tanh")), {}),
    ]:
        run(GRAPH)
        run(graph, **options)
    assert len(set(folder.glob("plan-*")) - before) <= 1


def test_a_plan_calls_no_function_that_its_file_names(folder, planned):
    path = next(folder.glob("plan-*"))
    cache.write(path, path.read_bytes()[:32], f"cos\nmkdir\n(V{folder.as_posix()}/made\ntR.".encode())
    run(GRAPH)
    assert planned and not (folder / "made").exists()


@pytest.mark.parametrize("damaged", ["plan-*", "?" * 32], ids=["plan", "weights"])
def test_what_is_damaged_is_made_again(folder, planned, damaged):
    paths = list(folder.glob(damaged))
    for path in paths:
        path.write_bytes(path.read_bytes()[:100])
    run(GRAPH)
    assert paths and len(planned) == 1
    run(GRAPH)
    assert len(planned) == 1
