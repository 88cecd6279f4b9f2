"""Faulty kernels and families, and child processes, for tests of the OpenCL runtime."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl import engine
from unetcl.backends.opencl.planning import plain
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.backends.opencl.runtime import programs
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import Node

PIXELS = np.random.default_rng(0).standard_normal((1, 6, 10, 3), np.float32)


def assert_agrees_with_numpy(engine, pixels=PIXELS):
    expected = NumpyEngine(engine.graph).run(pixels, RunSpec())
    np.testing.assert_allclose(engine.run(pixels, RunSpec()), expected, atol=1e-4 * np.abs(expected).max())


def forget_programs(monkeypatch, device, unless=lambda program: False):
    """Until the test ends, this process builds programs anew, or loads them from the disk."""
    built = programs.programs_for(select_device(device))
    for name in "_sources", "binaries", "failures":
        monkeypatch.setattr(built, name, {})
    monkeypatch.setattr(built, "_built", {key: value for key, value in built._built.items() if unless(key)})


def plant(monkeypatch, device, file, right, wrong):
    """Replace text in one file under kernels/."""
    read = programs.read_kernel
    assert right in read(file)
    monkeypatch.setattr(
        programs, "read_kernel", lambda name: read(name).replace(right, wrong) if name == file else read(name)
    )
    forget_programs(monkeypatch, device, unless=lambda program: program.file != file)


def toy_family(name, gain=1.0, unbuildable=lambda block: False):
    """A family that runs bare convolutions by the plain kernel, with their weights times `gain`."""

    class Toy(Family):
        def runs_here(self):
            return True

        def layout(self, graph):
            return Layout(8)

        def accepts(self, block):
            whole = block.sources[0].shape == block.input_shape
            return whole and len(block.nodes) == 1 and not (block.pool or block.head)

        def emit(self, block, plan):
            op = replace(block.conv, weights=block.conv.weights * np.float32(gain))
            plain.emit(Node(block.name, op, block.inputs), plan)
            args = plan.launches[-1].args  # its weights need keys of their own
            args = tuple(
                arg._replace(key=(*arg.key, name)) if isinstance(arg, Constant) else arg for arg in args
            )
            plan.launches[-1] = plan.launches[-1]._replace(args=args)
            if unbuildable(block):
                program = plan.launches[-1].program
                plan.launches[-1] = plan.launches[-1]._replace(
                    program=program.of(program.file, LANES=7, HALF=0)
                )

    Toy.name = name
    return Toy


def offer(monkeypatch, *families):
    """Make these the only tuned families."""

    def choose(hardware, precision, names=None):
        return [family(hardware, precision) for family in families if names is None or family.name in names]

    monkeypatch.setattr(engine, "choose_families", choose)


def in_child(code, **environment):
    """What the code prints, in a fresh interpreter."""
    root = Path(programs.__file__).parents[4]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(root), *sys.path]), **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
