"""Choosing a device, among made-up platforms."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from unetcl.backends import open_engine
from unetcl.backends.opencl.runtime import devices, quirks
from unetcl.errors import DeviceError
from unetcl.graph.builder import RandomGraph

GRAPH = RandomGraph(1).graph()
POCL = "Portable Computing Language"


def platform(name, version, device_name, kind, units=8, unified=True, target="haswell"):
    made = SimpleNamespace(name=name, version=version, get_devices=lambda: [device])
    device = SimpleNamespace(
        platform=made, name=device_name, type=kind, vendor="", driver_version="1", extensions="",
        version=f"OpenCL 1.2 pthread-x86_64-{target}", max_compute_units=units, host_unified_memory=unified,
        native_vector_width_float=8, max_work_group_size=256, local_mem_size=1 << 15, global_mem_size=1 << 32,
        max_mem_alloc_size=1 << 30, available=True, compiler_available=True, int_ptr=id(made),
    )  # fmt: skip
    return made


CPU, GPU = cl.device_type.CPU, cl.device_type.GPU
WHEEL = platform(POCL, "OpenCL 3.0 PoCL 3.0-rc2 LLVM 14.0.6", "pthread-Xeon", CPU)
NEWER = platform(POCL, "OpenCL 3.0 PoCL 7.1 LLVM 19", "cpu-haswell-Xeon", CPU)
INTEL = platform("Intel(R) OpenCL", "OpenCL 3.0 LINUX", "Xeon", CPU)
INTEGRATED = platform("Intel(R) OpenCL Graphics", "OpenCL 3.0", "Iris", GPU, units=96)
DISCRETE = platform("AMD Accelerated Parallel Processing", "OpenCL 2.1", "gfx1100", GPU, 48, unified=False)
SOFTWARE = platform("rusticl", "OpenCL 3.0", "llvmpipe (LLVM 15)", GPU)


def fail():
    raise cl.LogicError("PLATFORM_NOT_FOUND_KHR")


@pytest.fixture
def install(monkeypatch):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(devices, "_discover", devices._discover.__wrapped__)  # past the real devices' cache
    monkeypatch.setattr(quirks.shutil, "which", lambda name: f"/bin/{name}")
    monkeypatch.setattr(quirks, "rename_cpu", lambda *args: False)
    return lambda *platforms: monkeypatch.setattr(
        cl, "get_platforms", (lambda: platforms) if platforms else fail
    )


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        (None, "gfx1100"),
        ("gpu", "gfx1100"),
        ("cpu", "cpu-haswell-Xeon"),
        ("0:0", "pthread-Xeon"),
        ("1", "Iris"),
        ("IRIS", "Iris"),
        ("amd:0", "gfx1100"),
        ("portable:pthread", "pthread-Xeon"),
    ],
)
def test_choice(install, wanted, name):
    install(WHEEL, INTEGRATED, DISCRETE, NEWER)
    assert devices.select_device(wanted).hardware.name == name


@pytest.mark.parametrize("system", [NEWER, INTEL])
def test_system_driver_is_preferred_to_the_wheel(install, system):
    install(WHEEL, system)
    assert devices.select_device("cpu").id == "1:0"


def test_pyopencl_ctx_serves_unless_a_device_is_named(install, monkeypatch):
    install(WHEEL, DISCRETE)
    monkeypatch.setenv("PYOPENCL_CTX", "portable")
    assert (devices.select_device().kind, devices.select_device("gpu").kind) == ("cpu", "gpu")


def test_driver_listed_twice_or_without_its_hardware(install):
    install(SimpleNamespace(get_devices=fail), WHEEL, WHEEL)
    assert [device.id for device in devices.list_devices()] == ["1:0"]


def test_a_cpu_is_never_called_a_gpu(install):
    install(WHEEL, SOFTWARE)
    with pytest.raises(DeviceError, match=r"no GPU.*Install"):
        open_engine(GRAPH, "gpu")


@pytest.mark.parametrize(
    "renderer", [SOFTWARE, platform("OpenCLOn12", "", "Microsoft Basic Render Driver", CPU)]
)
def test_a_software_renderer_comes_last(install, renderer):
    install(renderer, WHEEL)
    assert [device.id for device in devices.list_devices()] == ["1:0", "0:0"]


def test_unknown_name_lists_the_devices(install):
    install(WHEEL, DISCRETE)
    with pytest.raises(DeviceError, match=r"'tpu'.*1:0 gfx1100; 0:0 pthread-Xeon"):
        open_engine(GRAPH, "tpu")


@pytest.mark.parametrize("wanted", [None, "cpu"])
def test_with_no_driver_numpy_serves_and_one_is_named(install, caplog, wanted):
    install()
    assert open_engine(GRAPH, wanted).kind == "numpy"
    assert "pocl-opencl-icd" in caplog.text


def test_processor_that_pocl_does_not_know_gets_a_way_on(install, caplog):
    install(platform(POCL, "OpenCL 3.0 PoCL 3.1 LLVM 15", "pthread-Future", CPU, target="generic"))
    assert open_engine(GRAPH).kind == "numpy"
    assert "Install a newer PoCL" in caplog.text
