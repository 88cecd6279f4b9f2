"""A driver's faults can end the process, so most of these tests have a process of their own."""

import sys

import pytest

from tests.backends.opencl.helpers import in_child
from unetcl.backends.opencl.runtime import quirks
from unetcl.backends.opencl.runtime.devices import list_devices

WHEELS = [device for device in list_devices() if quirks.is_wheel(device.handle) and not device.problem]
needs_wheel = pytest.mark.skipif(not WHEELS, reason="the PoCL wheel cannot run here")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
RUN = """
        import numpy as np
        from unetcl.backends import open_engine
        from unetcl.backends.engine import RunSpec
        from unetcl.graph.builder import RandomGraph

        engine = open_engine(RandomGraph(1).graph(), {!r})
        print(engine.kind, engine.run(np.full((1, 1, 1, 1), 7, np.uint8), RunSpec()).item())
"""


@needs_wheel
def test_without_a_linker_numpy_serves_instead_of_an_abort(tmp_path):
    code = """
        import logging, sys
        from unetcl.backends import open_engine
        from unetcl.graph.builder import random_unet
        logging.basicConfig(stream=sys.stdout)
        print(open_engine(random_unet(2, 1)).kind)
    """
    printed = in_child(code, PATH=str(tmp_path), PYOPENCL_CTX=WHEELS[0].id)
    assert "Install binutils" in printed and printed.endswith("numpy\n")


@needs_wheel
def test_processor_that_the_compiler_does_not_know_is_renamed(tmp_path):
    code = f"""
        import numpy as np
        from unetcl.backends.opencl.runtime import quirks
        from unetcl.backends.opencl.runtime.devices import select_device
        from unetcl.backends.opencl.engine import OpenCLEngine
        from unetcl.backends.opencl.runtime.programs import BuildError
        from unetcl.graph import Node, ops
        from unetcl.graph.builder import RandomGraph

        device = select_device({WHEELS[0].id!r})
        def relu():
            engine = OpenCLEngine(RandomGraph(1).graph(), device, families=[])
            x = np.array([[[[-1, 2]]]], np.float32)
            node = Node("relu", ops.Activation("relu"), ("input",))
            return engine.apply(node, [x]).ravel().clip(0).tolist()

        assert not quirks.rename_cpu(device.handle, "another", "generic")
        names = device.handle.version.rpartition("gnu-")[2], quirks._known_cpu()
        assert any(quirks.rename_cpu(device.handle, name, "generic") for name in names)
        try:
            relu()
        except BuildError:
            print("refused")
        assert quirks.rename_cpu(device.handle, "generic", quirks._known_cpu())
        print(relu())
    """
    printed = in_child(code, UNETCL_CACHE_DIR=str(tmp_path), POCL_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == ["refused", "[0.0, 2.0]"]


@needs_wheel
def test_first_run_does_not_keep_the_compilers_memory(tmp_path):
    code = f"""
        import re, numpy as np
        from unetcl.backends.engine import RunSpec
        from unetcl.backends.opencl.runtime.devices import select_device
        from unetcl.backends.opencl.engine import OpenCLEngine
        from unetcl.graph.builder import RandomGraph

        held = lambda: int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        engine = OpenCLEngine(RandomGraph(1).graph(), select_device({WHEELS[0].id!r}))
        before = held()
        print(int(engine.run(np.full((1, 1, 1, 1), 7, np.uint8), RunSpec()).item()), held() - before)
    """
    caches = dict.fromkeys(["UNETCL_CACHE_DIR", "POCL_CACHE_DIR"], str(tmp_path))
    value, megabytes = map(int, in_child(code, **caches, UNETCL_HELPERS="1").split())
    assert value == 7 and megabytes < 40  # the compiler holds 90


@needs_linux
def test_a_program_keeps_its_environment_and_its_signal_handlers(device, tmp_path):
    """The kernels are built in its own process here, which is the harder case."""
    code = f"""
        import os, signal, subprocess
        os.environ.pop("PYOPENCL_HOME", None)
        environment = lambda: (dict(os.environ), sorted(subprocess.check_output(["env", "-0"]).split(b"\\0")))
        before, caught = environment(), []
        numbers = signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGFPE
        for number in numbers:
            signal.signal(number, lambda number, frame: caught.append(number))
        {RUN.format(device)}
        for number in numbers:
            signal.raise_signal(number)
        print(environment() == before, caught == list(numbers))
    """
    caches = dict.fromkeys(["UNETCL_CACHE_DIR", "POCL_CACHE_DIR"], str(tmp_path))
    assert in_child(code, **caches, UNETCL_HELPERS="0").split()[1:] == ["7.0", "True", "True"]


@needs_wheel
def test_the_wheel_builds_nothing_more_at_a_kernels_first_launch(tmp_path):
    in_child(RUN.format(WHEELS[0].id), POCL_CACHE_DIR=str(tmp_path))
    assert {library.parent.name for library in tmp_path.rglob("*.so")} == {"0-0-0"}  # for any group size


@needs_linux
@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_home_that_takes_no_files_is_done_without(device, tmp_path, monkeypatch, fault):
    for name in "XDG_CACHE_HOME", "POCL_CACHE_DIR", "UNETCL_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    scratch.mkdir()
    home.mkdir() if fault == "full" else home.touch()  # permissions would not stop root
    code = f"""
        import shutil, types
        shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)
        {RUN.format(device)}
    """
    kind, value = in_child(
        code, HOME=str(home), TMPDIR=str(scratch), UNETCL_HELPERS=str(int(fault == "unwritable"))
    ).split()
    assert kind != "numpy" and value == "7.0"
    assert not [*scratch.iterdir(), *home.glob(".cache/p*"), *home.glob(".cache/unetcl")]


def test_retargeting_uncovers_the_hopper_instructions():
    before = (
        b".target sm_90, texmode_independent\n.reqntid 512, 1, 1\nexit; //sm_90 only\n//sm_90a wgmma.fence;"
    )
    after = b".target sm_90a, texmode_independent\n.reqntid 512, 1, 1\n.minnctapersm 1\n\nwgmma.fence;"
    assert quirks.retargeted(before) == after


@pytest.mark.parametrize("mark", [b"", b"//no more unrolling"])
def test_a_kernel_can_forbid_the_assembler_to_unroll(mark):
    ptx = quirks.retargeted(b".target sm_90\n.address_size 64\n.entry k() {\n//sm_90a wgmma.fence;\n" + mark)
    assert (b'.address_size 64\n.pragma "nounroll";\n.entry' in ptx) == bool(mark)
