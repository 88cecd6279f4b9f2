"""Whole commands, from files to files, beside the two limits on them: the device and the codecs.

    python race_files.py MODEL IMAGE [gpu|cpu] [fp16|fp32]

IMAGE is repeated to make the inputs. The codecs' limit is what all cores need to read the inputs and to
write masks of the same content. Start-up is counted: it is the time of the same command on one small image.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import tifffile

FOLDERS = {"folder 224": (224, 20_000), "folder 1024": (1024, 3_000)}
SLIDE, TILE = 32_768, 512


def recode(job):
    source, target, mask = job
    cv2.setNumThreads(1)
    cv2.imread(source)
    cv2.imwrite(target, mask)


def recode_many(jobs):
    for job in jobs:
        recode(job)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main(weights, image, device="gpu", precision="fp16"):
    import unetcl

    work, cores = Path(tempfile.mkdtemp()), len(os.sched_getaffinity(0))
    canvas = np.tile(cv2.imread(image), (12, 8, 1))
    model = unetcl.load(weights, device=device, precision=precision)

    def infer(source):
        flags = "-w", weights, "-o", tempfile.mkdtemp(dir=work), "--device", device, "--precision", precision
        command = sys.executable, "-m", "unetcl", "infer", source, "--no-dump", "--no-overlay", *flags
        subprocess.run(list(map(str, command)), check=True, capture_output=True)

    def device_seconds(pixels, side, batch):
        block = np.stack([canvas[:side, :side]] * batch)
        return min(seconds(model.segment, block) for _ in range(5)) * pixels / block[..., 0].size

    cv2.imwrite(str(work / "one.png"), canvas[:224, :224])
    start_up, shares = min(seconds(infer, work / "one.png") for _ in range(2)), {}

    def report(name, wall, on_device, in_codecs):
        shares[name] = (start_up + max(on_device, in_codecs)) / wall
        limits = f"start-up {start_up:.1f}, device {on_device:.1f}, codecs {in_codecs:.1f}"
        print(f"{name}: {wall:.1f} s; limits: {limits}; {shares[name]:.0%} of the limit", flush=True)

    for name, (side, count) in FOLDERS.items():
        (folder := work / name).mkdir()
        (masks := work / f"{name} masks").mkdir()
        for n in range(count):
            if n < 32:
                cv2.imwrite(str(folder / f"{n}.png"), canvas[7 * n :, 11 * n :][:side, :side])
            else:
                shutil.copyfile(folder / f"{n % 32}.png", folder / f"{n}.png")
        mask = model.segment(canvas[:side, :side]) * np.uint8(255)
        jobs = [(str(folder / f"{n}.png"), str(masks / f"{n}.png"), mask) for n in range(count)]
        with multiprocessing.get_context("spawn").Pool(cores) as pool:
            pool.map(recode, jobs[: 4 * cores], 1)
            in_codecs = seconds(pool.map, recode_many, [jobs[k::cores] for k in range(cores)], 1)
        report(name, seconds(infer, folder), device_seconds(count * side**2, side, 4096 // side), in_codecs)

    slide, how = (
        work / "slide.tif",
        {"tile": (TILE, TILE), "compression": "zlib", "bigtiff": True, "maxworkers": cores},
    )
    tiles = (
        np.ascontiguousarray(canvas[n % 97 :, n % 89 :][:TILE, :TILE]) for n in range((SLIDE // TILE) ** 2)
    )
    tifffile.imwrite(slide, tiles, shape=(SLIDE, SLIDE, 3), dtype="u1", photometric="rgb", **how)
    mask = np.tile(model.segment(canvas[:2048, :2048]) * np.uint8(255), (SLIDE // 2048,) * 2)
    with tifffile.TiffFile(slide) as file:
        in_codecs = seconds(lambda: sum(1 for _ in file.pages[0].segments(maxworkers=cores)))
    in_codecs += seconds(lambda: tifffile.imwrite(work / "mask.tif", mask, **how))
    report("slide", seconds(infer, slide), device_seconds(SLIDE**2, 2048, 1), in_codecs)
    shutil.rmtree(work)
    return shares


if __name__ == "__main__":
    main(*sys.argv[1:])
