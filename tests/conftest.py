"""Fixtures that the whole suite shares."""

import os
import runpy
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache and settings. Parallel workers share one cache."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("UNETCL_CACHE_DIR", str(shared / "cache"))
        patch.delenv("UNETCL_WEIGHTS", raising=False)
        patch.setenv("UNETCL_HELPERS", "0")  # the tests keep every core busy already
        yield


@pytest.fixture(scope="session")
def test_data():
    """The folder that holds zf_unet/ and models/."""
    if not (folder := os.environ.get("UNETCL_TEST_DATA")) or not Path(folder).is_dir():
        pytest.skip("UNETCL_TEST_DATA does not name the folder with the reference models")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def stand_in(test_data, tmp_path_factory):
    """A full-size ZF_UNET_224 weights file, for which zf_unet/ has Keras's outputs."""
    path = tmp_path_factory.mktemp("stand_in") / "zf_unet_224.h5"
    runpy.run_path(str(test_data / "zf_unet" / "make_h5.py"))["write"](str(path))
    return path


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once on each usable OpenCL device, given as "PLATFORM:DEVICE"."""
    if "device" in metafunc.fixturenames:
        from unetcl.backends.opencl.runtime.devices import list_devices

        usable = [device for device in list_devices() if device.problem is None]
        metafunc.parametrize(
            "device", [device.id for device in usable], ids=[device.kind for device in usable]
        )
