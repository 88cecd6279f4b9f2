import os

import pytest

from tests.backends.opencl.helpers import in_child
from unetcl.backends.opencl.runtime import quirks
from unetcl.backends.opencl.runtime.devices import list_devices
from unetcl.cores import usable_cores

POCL = [device for device in list_devices() if quirks.is_pocl_cpu(device.handle) and not device.problem]
needs_pocl = pytest.mark.skipif(
    not (POCL and hasattr(os, "sched_setaffinity") and usable_cores() > 1),
    reason="needs PoCL on Linux, and two cores",
)
V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 4),
        ("3:cpu,cpuacct:/docker/1f", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu,cpuacct:/", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
        ("nonsense", {}, 64),
    ],
)
def test_container_limit_caps_the_affinity(monkeypatch, tmp_path, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@needs_pocl
def test_pocl_starts_a_thread_for_each_core_of_the_affinity_and_children_are_not_bound():
    code = f"""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from unetcl.backends.opencl.runtime.devices import select_device
        print(select_device({POCL[0].id!r}).hardware.compute_units, "POCL_MAX_PTHREAD_COUNT" in os.environ)
    """
    assert in_child(code) == "1 False\n"


@needs_pocl
def test_threads_limit_the_queue_and_so_the_plain_kernels_too():
    from unetcl.backends.opencl.runtime.programs import programs_for

    assert programs_for(POCL[0]).queue(1).device.max_compute_units == 1
    assert programs_for(POCL[0]).queue().device.max_compute_units == POCL[0].hardware.compute_units
