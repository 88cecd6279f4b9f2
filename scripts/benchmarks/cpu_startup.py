"""The whole-command rows of cpu.py: time from process start to exit, and peak resident memory."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cpu_peers as peers
import cv2
import numpy as np

import unetcl
from unetcl.formats.source import Source
from unetcl.graph import Shape
from unetcl.graph.output import with_activation
from unetcl.images.sample import draw_sample

MINIMAL_SCRIPT = """
import sys
import cv2, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
options.intra_op_num_threads = int(sys.argv[1])
session = ort.InferenceSession("optimised.onnx", options, providers=["CPUExecutionProvider"])
x = (cv2.imread("image.png").astype(np.float32) / 256 - 0.5).transpose(2, 0, 1)[None]
output = session.run(None, {session.get_inputs()[0].name: x})[0]
cv2.imwrite("peer_mask.png", (output[0, 0] > 0.5).astype(np.uint8) * 255)
"""
# A child's peak memory starts from its parent's, so a small process stands between.
_TIMER = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(status, time.perf_counter() - start, usage.ru_maxrss * 1024)
"""
_UNETCL = [sys.executable, "-m", "unetcl"]
_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from unetcl.cli import main; main()"


def _run(command: list[str], folder: Path, cache: str = "warm") -> tuple[float, float]:
    """Seconds and megabytes. `cache` names the folder that holds all caches, PoCL's too."""
    caches = {
        name: str(folder / cache / name) for name in ("UNETCL_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME")
    }
    timer = [sys.executable, "-S", "-c", _TIMER, *command]
    done = subprocess.run(
        timer, cwd=folder, env=os.environ | caches, capture_output=True, text=True, check=True
    )
    status, seconds, peak = done.stdout.split()
    if int(status):
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return float(seconds), int(peak) / 1e6


def measure(source: Source, folder: Path, threads: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Each command's median seconds and megabytes. They take turns, and the first round is not counted."""
    compileall.compile_dir(Path(unetcl.__file__).parent, quiet=1)  # as installing does, and did for the peer
    cv2.imwrite(str(folder / "image.png"), draw_sample(0, 224, 224)[0])
    model = peers.write_onnx(with_activation(source.graph), Shape(1, 3, 224, 224), folder / "model.onnx")
    peers.onnx_runtime(model, threads, save_as=folder / "optimised.onnx")
    _run([*_UNETCL, "extract-weights", str(source.path or "--demo")], folder)
    infer = [*_UNETCL, "infer", "image.png", "--device", "cpu"]

    samples: dict[str, list[tuple[float, float]]] = {"peer": [], "warm": [], "cold": [], "checked": []}
    for number in range(rounds + 1):
        samples["peer"].append(_run([sys.executable, "-c", MINIMAL_SCRIPT, str(threads)], folder))
        samples["warm"].append(_run([*infer, "--no-dump"], folder))
        masks = [cv2.imread(str(folder / name)) for name in ("peer_mask.png", "results/image_mask.png")]
        if np.mean(masks[0] != masks[1]) > 1e-4:
            raise SystemExit("The two commands wrote different masks.")
        if number <= 3:  # these are slow
            samples["cold"].append(_run([*infer, "--no-dump"], folder, "cold"))
            shutil.rmtree(folder / "cold")
            both = _run(infer, folder), _run([sys.executable, "-c", _WITHOUT_TORCH, "compare"], folder)
            samples["checked"].append((both[0][0] + both[1][0], max(both[0][1], both[1][1])))
            shutil.rmtree(folder / "results")
            os.sync()  # or writing the dumps would slow the next command
    return {name: tuple(np.median(values[1:], axis=0)) for name, values in samples.items()}
