"""Times `model.predict` in fp32 beside ONNX Runtime, OpenVINO and ncnn, on all cores, in turns.

    python race_cpu.py MODEL.onnx...      # as zoo.py writes them

Needs onnxruntime, openvino, ncnn and pnnx (`pip install --no-deps pnnx`: only its converter is used).
The peers get their input ready-made. One that cannot run a model, or disagrees, is left out and named.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))


def openvino_peer(path, x):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": CORES}
    model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda: model(x)[0]


def ncnn_peer(path, x):
    import ncnn

    converter = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.onnx").symlink_to(path)
        subprocess.run([converter, "m.onnx", "fp16=0"], cwd=folder, capture_output=True, check=True)
        net = ncnn.Net()
        net.opt.num_threads, net.opt.use_vulkan_compute, net.opt.use_bf16_storage = CORES, False, False
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        if net.load_param(f"{folder}/m.ncnn.param") or net.load_model(f"{folder}/m.ncnn.bin"):
            raise ValueError("it cannot load the model")

    def run():
        extractor = net.create_extractor()
        extractor.input("in0", ncnn.Mat(x[0]).clone())
        return np.array(extractor.extract("out0")[1])[None]

    return run


def error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def race(path):
    """The lead over the fastest peer (0 if the model is refused), and whether the result is right."""
    import cv2
    import onnxruntime

    import unetcl

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(path, options)
    (given,) = session.get_inputs()
    channels, *size = given.shape[1:]
    noise = np.random.default_rng(0).random((int(np.prod(size[:-1])), size[-1], channels), "f4")
    smooth = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 8), None, 0, 230, cv2.NORM_MINMAX).reshape(
        noise.shape
    )
    pixels = (smooth + 25 * noise).astype("u1").reshape(1, *size, channels)
    x = np.ascontiguousarray(np.moveaxis(pixels, -1, 1) / np.float32(255))
    engines = {"onnxruntime": lambda: session.run(None, {given.name: x})[0]}
    expected, wrong, allowed = engines["onnxruntime"](), float("inf"), 1e-4
    for name, make in {"openvino": openvino_peer, "ncnn": ncnn_peer}.items():
        if name == "ncnn" and len(size) == 3:
            continue  # not tried on volumes
        try:
            if not (theirs := error((run := make(path, x))(), expected)) < 1e-2:
                raise ValueError("it disagrees")
            if name == "openvino":
                allowed = max(allowed, 3 * theirs)  # some networks magnify rounding, in any engine
            engines[name] = run
        except Exception as reason:
            print(f"{path.stem}: {name} is left out: {reason}")
    try:
        model = unetcl.load(path, device="cpu", preprocess="unit", activation="none")
        wrong = error(np.moveaxis(model.predict(pixels), -1, 1), expected)
        engines["unetcl"] = lambda: model.predict(pixels)
    except unetcl.UnetclError as refusal:
        print(str(refusal).splitlines()[0])
    samples = {name: [] for name in engines}
    for _ in range(3):
        for name, run in engines.items():
            time.sleep(0.3)  # lets the last engine's threads stop spinning
            end = time.perf_counter() + 0.4
            while (start := time.perf_counter()) < end:
                run()
                samples[name].append(time.perf_counter() - start)
    times = {name: 1e3 * statistics.median(values) for name, values in samples.items()}
    lead = min(ms for name, ms in times.items() if name != "unetcl") / times.get("unetcl", float("inf"))
    cells = ", ".join(f"{name} {ms:.0f}" for name, ms in times.items())
    print(
        f"{path.stem:19} lead {lead:.2f}, error {wrong:.0e} of {allowed:.0e} allowed; ms: {cells}", flush=True
    )
    return lead, wrong <= allowed


if __name__ == "__main__":
    os.environ["CI"] = "true"  # turns off OpenVINO's telemetry
    for argument in sys.argv[1:]:
        race(Path(argument).resolve())
