"""`unetcl infer` beside a whole ONNX Runtime script: time from start to exit, and peak resident memory."""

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
from unetcl.graph.shape import Array

MINIMAL_SCRIPT = """
import sys
import cv2, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
options.intra_op_num_threads = int(sys.argv[1])
session = ort.InferenceSession("optimised.onnx", options, providers=["CPUExecutionProvider"])
image = np.atleast_3d(cv2.imread("image.png", cv2.IMREAD_UNCHANGED))[..., ::-1]
x = (image / np.float32(255)).transpose(2, 0, 1)[None]
output = session.run(None, {session.get_inputs()[0].name: x})[0][0]
cv2.imwrite("peer_mask.png", (output.argmax(0) if len(output) > 1 else output[0] > 0).astype(np.uint8))
"""
# A child's peak memory starts from its parent's, so a small process stands between.
_TIMER = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(status, time.perf_counter() - start, usage.ru_maxrss * 1024)
"""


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


def print_commands(model: Path, pixels: Array, folder: Path, threads: int, rounds: int) -> None:
    """The model must end on logits. The commands take turns, after a round that is not counted."""
    compileall.compile_dir(Path(unetcl.__file__).parent, quiet=1)  # as installing does, and did for the peer
    cv2.imwrite(str(folder / "image.png"), pixels[..., ::-1])
    peers.onnx_runtime(model, threads, save_as=folder / "optimised.onnx")
    script = [sys.executable, "-c", MINIMAL_SCRIPT, str(threads)]
    infer = [sys.executable, "-m", "unetcl", "infer", "image.png", "-w", str(model), "--device", "cpu"]
    infer += "--threads", str(threads), "--preprocess", "unit", "--no-dump", "--no-overlay"

    samples: dict[str, list[tuple[float, float]]] = {"script": [], "warm": [], "empty caches": []}
    for _ in range(rounds + 1):
        samples["script"].append(_run(script, folder))
        samples["warm"].append(_run(infer, folder))
        masks = [cv2.imread(str(folder / name)) > 0 for name in ("peer_mask.png", "results/image_mask.png")]
        if np.mean(masks[0] != masks[1]) > 1e-4:
            raise SystemExit("The two commands wrote different masks.")
        shutil.rmtree(folder / "results")
        samples["empty caches"].append(_run(infer, folder, "cold"))
        shutil.rmtree(folder / "results")
        shutil.rmtree(folder / "cold")
    medians = {name: np.median(values[1:], axis=0) for name, values in samples.items()}
    for name, (seconds, megabytes) in medians.items():
        ratio = seconds / medians["script"][0]
        print(f"  {name:13} {seconds:5.2f} s, {ratio:5.2f}× the script's, {megabytes:.0f} MB")
