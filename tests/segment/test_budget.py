import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.batch import zoo
from tests.batch.commands import command, read, scratch, use_model  # noqa: F401
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.errors import InputError
from unetcl.graph import Shape
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.memory import default_limit, parse_bytes, resident_bytes
from unetcl.model import Model
from unetcl.segment.pool import EnginePool

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "count"), [("3G", 3 * GIB), ("1.5 gb", 1.5 * GIB), ("800MiB", 800 << 20), (GIB, GIB), (4e9, 4e9)]
)
def test_sizes_are_read_as_people_write_them(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["", "G", "-1G", "4", "4X", "nan"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError):
        parse_bytes(text)


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/jobs/mine", "jobs/memory.max"), ("5:cpu:/\n4:memory:/docker/abc", "memory/memory.limit_in_bytes")],
)
def test_the_default_limit_heeds_the_machine_and_the_container(groups, file, tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.setattr("psutil.Process.memory_info", lambda self: SimpleNamespace(rss=0))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10 * GIB))
    write("proc/self/cgroup", groups)
    write("sys/fs/cgroup/jobs/mine/memory.max", "max\n")
    assert default_limit(tmp_path) == pytest.approx(7 * GIB)
    write(f"sys/fs/cgroup/{file}", f"{2 * GIB}\n")
    assert default_limit(tmp_path) == pytest.approx(1.4 * GIB)


def budget_of(graph, spare):
    return Model(zoo.source_of(graph), device="numpy", max_memory=resident_bytes() + spare)._segmenter.budget


def test_tiles_are_the_same_for_any_large_image_and_shrink_with_the_limit():
    graph = random_unet(width=4)
    roomy, tight = budget_of(graph, 100 * GIB), budget_of(graph, GIB // 2)
    assert roomy.tiling(2240, 2240).is_whole
    assert roomy.tiling(8192, 8192).sides == roomy.tiling(100_000, 70_001).sides == (2048, 2048)
    assert tight.tiling(8192, 8192).sides == tight.tiling(8192, 8192, tile=4096).sides < (1024, 1024)


def test_a_global_model_runs_whole_whenever_that_fits():
    assert budget_of(zoo.instance_norm(), 100 * GIB).tiling(5000, 5000).is_whole
    assert budget_of(zoo.instance_norm(), GIB // 2).tiling(5000, 5000).blended


# A child's own count would start from the memory of the process that it was forked from.
PEAK = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from unetcl.cli import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_stays_within_max_memory():
    net = RandomGraph(1)
    net.conv(net.conv(net.input, 32, (1, 1)), 1, (1, 1))  # 290 MB in one tensor
    use_model(net.graph())
    np.save("a.npy", zoo.noise(1500, 1500))
    line = [sys.executable, "-c", PEAK, *command("a.npy", "--no-dump", "--max-memory", "250M")]
    assert int(subprocess.check_output(line, text=True).split()[-1]) < 250 << 10
    assert read(Path("results/a_mask.png")).shape == (1500, 1500)


@pytest.mark.parametrize(("side", "fits"), [(1024, True), (8192, False)])
def test_a_gpu_is_asked_for_a_plan_only_where_its_memory_is_in_doubt(side, fits):
    engine = NumpyEngine(zoo.passing(3))
    engine.kind, engine.fits = "gpu", lambda shape: False
    engine.device = SimpleNamespace(hardware=Hardware("gpu", global_bytes=1 << 30, max_allocation=1 << 28))
    assert EnginePool([engine]).fits(Shape(1, 1, side, side)) == fits
