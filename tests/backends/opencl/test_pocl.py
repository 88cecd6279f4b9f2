"""The PoCL wheel's faults end the process, so each test has a process of its own."""

import pytest

from tests.backends.opencl.helpers import in_child
from unetcl.backends.opencl.runtime import pocl
from unetcl.backends.opencl.runtime.devices import list_devices

WHEELS = [d for d in list_devices() if all(part in d.handle.platform.version for part in pocl._WHEEL)]
pytestmark = pytest.mark.skipif(
    not WHEELS or bool(WHEELS[0].problem), reason="the PoCL wheel cannot run here"
)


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


def test_processor_that_the_compiler_does_not_know_is_renamed(tmp_path):
    code = f"""
        import numpy as np
        from unetcl.backends.opencl.runtime import pocl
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

        assert not pocl.rename_cpu(device.handle, "another", "generic")
        names = device.handle.version.rpartition("gnu-")[2], pocl._known_cpu()
        assert any(pocl.rename_cpu(device.handle, name, "generic") for name in names)
        try:
            relu()
        except BuildError:
            print("refused")
        assert pocl.rename_cpu(device.handle, "generic", pocl._known_cpu())
        print(relu())
    """
    printed = in_child(code, UNETCL_CACHE_DIR=str(tmp_path), POCL_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == ["refused", "[0.0, 2.0]"]


def test_first_run_does_not_keep_the_compilers_memory(tmp_path):
    code = f"""
        import re, numpy as np
        from unetcl.backends.engine import RunSpec
        from unetcl.backends.opencl.runtime.devices import select_device
        from unetcl.backends.opencl.engine import OpenCLEngine
        from unetcl.graph.builder import RandomGraph

        held = lambda: int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        engine = OpenCLEngine(RandomGraph(1).graph(), select_device({WHEELS[0].id!r}), families=[])
        before = held()
        print(int(engine.run(np.full((1, 1, 1, 1), 7, np.uint8), RunSpec()).item()), held() - before)
    """
    value, megabytes = map(
        int, in_child(code, UNETCL_CACHE_DIR=str(tmp_path), POCL_CACHE_DIR=str(tmp_path)).split()
    )
    assert value == 7 and megabytes < 40  # the compiler holds 90
