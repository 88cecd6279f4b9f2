"""Measures large jobs: memory and time in tiles, memory against image size, and a Dask client's load.

    python scripts/benchmarks/large.py                                  # every part, at full size
    python scripts/benchmarks/large.py cluster --count 500
    python scripts/benchmarks/large.py tiles --side 4096 --max-memory 1500M

Each figure comes from `unetcl infer` as a process of its own, with warm caches. Needs Linux, for the peak
resident memory.
"""

import json
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
import psutil
import tifffile

import unetcl
from unetcl.images.sample import draw_sample

NARROW = Path(__file__).resolve().parents[2] / "tests" / "data" / "zf_unet" / "narrow_weights.h5"
PARTS = "tiles", "growth", "cluster"
# The kernel's own count for a child starts from its parent's memory, so the child reports its peak.
COMMAND = """
import atexit, re, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1], file=sys.stderr))
from unetcl.cli import main
main()
"""


def run(*arguments: object) -> dict[str, Any]:
    """A command's JSON report, with its peak memory in MiB, its wall time and its processor time."""
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [sys.executable, "-c", COMMAND, *map(str, arguments), "--json"]
    process = subprocess.run(line, capture_output=True, text=True)
    if process.returncode:
        raise click.ClickException(process.stderr)
    measured = {"peak": int(process.stderr.split()[-1]) / 1024, "wall": time.perf_counter() - start}
    measured["cpu"] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return json.loads(process.stdout) | measured


def mosaic(side: int) -> np.ndarray:
    """A BGR image of sample pictures."""
    block = np.concatenate([draw_sample(seed, 256, 256)[0] for seed in range(4)])
    return np.tile(block, (math.ceil(side / 1024), math.ceil(side / 256), 1))[:side, :side]


def write_tiled_tiff(path: Path, side: int) -> None:
    pictures = [draw_sample(seed, 256, 256)[0][..., ::-1] for seed in range(7)]
    tiles = (pictures[index % 7] for index in range(math.ceil(side / 256) ** 2))
    options = {"tile": (256, 256), "photometric": "rgb", "compression": "zstd", "bigtiff": True}
    tifffile.imwrite(path, tiles, shape=(side, side, 3), dtype=np.uint8, **options)


def tiles(folder: Path, chosen: dict[str, Any], side: int, whole: int, max_memory: str) -> None:
    model, image = unetcl.load(**chosen), mosaic(whole)

    def whole_times() -> list[float]:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            model.segment(image)
            times.append(time.perf_counter() - start)
        return times[1:]

    command = "infer", *flags(chosen), "--no-dump", "--no-overlay", "-o", folder / "tiles"
    for name, size in ("small", whole), ("large", side):
        cv2.imwrite(str(folder / f"{name}.png"), mosaic(size))
    run(*command, folder / "small.png", "--tile", whole // 2)  # builds the kernels
    before = whole_times()
    report = run(*command, folder / "large.png", "--max-memory", max_memory)
    reference = statistics.median(before + whole_times()) / whole**2
    seconds = report["timings"]["segment_s"]
    print(f"{side}×{side} PNG, {report['model']['name']}, {model.device}, --max-memory {max_memory}")
    print(f"  peak resident memory: {report['peak']:,.0f} MiB, in {report['image']['tiles']} tiles")
    print(f"  {seconds:.2f} s from the decoded image to the written mask; {report['wall']:.2f} s in all")
    print(f"  per pixel: {seconds / side**2 * 1e9:.1f} ns, against {reference * 1e9:.1f} ns", end=" ")
    print(f"for model.segment at {whole}×{whole}: {seconds / side**2 / reference:.2f}×")


def growth(folder: Path, chosen: dict[str, Any], side: int) -> None:
    command = "infer", *flags(chosen | {"weights": NARROW}), "--no-dump", "-o", folder / "growth"
    path, peaks = folder / "slide.tif", []
    write_tiled_tiff(path, 512)
    run(*command, path, "--tile", 256)  # builds the kernels
    print("Tiled TIFF, narrow ZF_UNET, default options")
    for size in side, round(side * 10**0.5):
        write_tiled_tiff(path, size)
        report = run(*command, path)
        peaks.append(report["peak"])
        print(f"  {size}×{size}: {report['peak']:,.0f} MiB, {report['wall']:.1f} s")
    print(f"  ten times the pixels take {peaks[1] / peaks[0]:.2f}× the memory")


def cluster(folder: Path, chosen: dict[str, Any], count: int) -> None:
    import distributed

    (images := folder / "images").mkdir()
    pictures = [cv2.imencode(".png", draw_sample(seed, 224, 224)[0])[1].tobytes() for seed in range(64)]
    for index in range(count):
        (images / f"{index:06d}.png").write_bytes(pictures[index % 64])

    def processor_time() -> float:
        """Of the scheduler, which runs in this process, and of the workers."""
        ours = psutil.Process()
        return sum(sum(process.cpu_times()[:2]) for process in (ours, *ours.children(recursive=True)))

    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **where) as local:
        command = "infer", *flags(chosen), "--scheduler", local.scheduler_address
        run(*command, images / "0000[0-3]?.png", "-o", folder / "warm")  # builds the kernels
        before = processor_time()
        report = run(*command, images, "-o", folder / "masks")
        others = processor_time() - before
    print(f"{count:,} PNG files of 224×224, {report['model']['name']}, two Dask workers on loopback")
    print(f"  processor time: the command {report['cpu']:.2f} s, the cluster {others:.1f} s", end="; ")
    print(f"the command's share is {report['cpu'] / (report['cpu'] + others):.1%}")


def flags(chosen: dict[str, Any]) -> list[str]:
    return [part for name, value in chosen.items() if value for part in (f"--{name}", str(value))]


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("-w", "--weights", help="The model for tiles and cluster.  [default: as for unetcl infer]")
@click.option("--device", help="[default: the fastest]")
@click.option("--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", show_default=True)
@click.option("--threads", type=int, help="[default: all that are allowed]")
@click.option("--side", default=8192, show_default=True, help="tiles: the large image's side.")
@click.option("--whole", default=1024, show_default=True, help="tiles: the side of the whole-image run.")
@click.option("--max-memory", default="3G", show_default=True, help="tiles: the memory limit.")
@click.option("--tiff-side", default=8192, show_default=True, help="growth: the smaller TIFF's side.")
@click.option("--count", default=2000, show_default=True, help="cluster: the number of images.")
def main(
    parts: tuple[str, ...], side: int, whole: int, max_memory: str, tiff_side: int, count: int, **chosen: Any
) -> None:
    with tempfile.TemporaryDirectory() as name:
        for part in dict.fromkeys(parts or PARTS):
            if part == "tiles":
                tiles(Path(name), chosen, side, whole, max_memory)
            elif part == "growth":
                growth(Path(name), chosen, tiff_side)
            else:
                cluster(Path(name), chosen, count)


if __name__ == "__main__":
    main()
