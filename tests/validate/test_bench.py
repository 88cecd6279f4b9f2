import itertools
import json

import pytest
from click.testing import CliRunner

from unetcl.cli import main
from unetcl.formats.source import Source
from unetcl.formats.store import write_store
from unetcl.graph.builder import random_unet
from unetcl.validate import bench

SOURCE = Source("small", random_unet(width=8, depth=1), "a test")
WORK = bench.Workload.of(SOURCE, (15, 24), batch=2)  # padded to 16×24
FIRST_CONV_FLOP = 2 * (2 * 16 * 24) * (3 * 3 * 3) * 8


def timed(seconds, runs):
    """The figures for an engine whose runs take these times."""
    times = itertools.chain.from_iterable((0, duration) for duration in seconds)
    return bench.latency(lambda pixels: None, WORK, runs, clock=lambda: next(times))


def test_latency_leaves_the_first_run_out_of_the_statistics():
    result = timed([9, *(ms / 1000 for ms in range(21, 0, -1))], runs=21)
    expected = {"runs": 21, "first_ms": 9000, "median_ms": 11, "p95_ms": 20, "images_per_s": 2 / 0.011}
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["megapixels_per_s"] == pytest.approx(2 * 15 * 24 / 11_000)


def test_a_slow_engine_stops_early_but_not_before_three_runs():
    counts = [
        timed(itertools.repeat(seconds), runs)["runs"] for seconds, runs in [(1, 99), (60, 99), (60, 1)]
    ]
    assert counts == [5, 3, 1]


def test_a_fused_step_is_set_against_all_of_its_layers():
    names = "conv_1", "batchnorm_2"
    numpy = [bench.Step(name, "", (name,), "numpy", 0.003) for name in names]
    steps = [
        bench.Step("upload", "transfer", (), "transfer", 0.001),
        bench.Step("conv_1", "x", names, "f", 0.002),
    ]
    tables = bench.tables(steps, WORK, numpy)
    assert [row["speedup"] for row in (*tables["layers"], tables["total"])] == pytest.approx([None, 3, 2])
    assert tables["layers"][1]["gflop_per_s"] == pytest.approx((FIRST_CONV_FLOP + 2 * 2 * 16 * 24 * 8) / 2e6)


@pytest.fixture
def run(tmp_path):
    write_store(SOURCE, tmp_path)
    common = ["bench", "-w", str(tmp_path), "--size", "15x24", "--batch", "2", "--runs", "2"]
    return lambda *args: CliRunner().invoke(main, [*common, *args], catch_exceptions=False)


def test_every_layer_is_counted_once_on_each_path(run, device):
    report = json.loads(run("--device", device, "--device", device, "--json").stdout)
    numpy, opencl = report["devices"]
    assert numpy["plain"]["layers"][0]["flop"] == FIRST_CONV_FLOP
    for path in numpy["plain"], opencl["plain"], opencl["tuned"]:
        for rows in path["layers"], path["ops"]:
            assert sorted(name for row in rows for name in row["layers"]) == sorted(SOURCE.graph.layers[1:])
            assert sum(row["flop"] for row in rows) == report["flop"]
            assert sum(row["ms"] for row in rows) == pytest.approx(path["total"]["ms"])
    assert [opencl["tuned"]["layers"][end]["name"] for end in (0, -1)] == ["upload", "download"]
    text = run("--device", device).stdout
    assert all(part in text for part in ("Plain kernels, by op", "Tuned kernels on", "conv_1 ", "p95 ms"))


def test_without_layers_only_the_named_devices_run(run):
    (result,) = json.loads(run("--device", "numpy", "--no-layers", "--json").stdout)["devices"]
    assert (result["label"], result["latency"]["runs"], "plain" in result) == ("numpy", 2, False)
    assert "Plain kernels, by layer" in run("--device", "numpy").stdout


def test_a_size_that_cannot_fit_is_refused_before_anything_is_allocated(run):
    result = run("--device", "numpy", "--size", "99999x99999", "--batch", "9999")
    assert (result.exit_code, "smaller --size or --batch" in result.stderr) == (2, True)


def test_a_volume_is_timed_by_layer_at_a_size_of_three_sides(device, tmp_path):
    write_store(Source("deep", random_unet(4, 1, rank=3), "a test"), tmp_path / "model")
    command = ["bench", "-w", str(tmp_path / "model"), "--device", device, "--runs", "1", "--size"]
    report = json.loads(
        CliRunner().invoke(main, [*command, "4x6x8", "--json"], catch_exceptions=False).stdout
    )
    first = next(row for row in report["devices"][1]["plain"]["layers"] if row["name"] == "conv_1")
    assert (report["size"], first["op"], first["flop"]) == (
        [4, 6, 8],
        "conv_3x3x3",
        2 * (4 * 6 * 8) * (27 * 3) * 4,
    )
    assert "4×4×4" in CliRunner().invoke(main, [*command, "4"], catch_exceptions=False).stdout
    assert "takes DxHxW" in CliRunner().invoke(main, [*command, "6x8"]).stderr
