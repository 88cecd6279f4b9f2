"""Times `model.segment` beside PyTorch at its best on an NVIDIA GPU, for each model of the zoo.

Both go from a NumPy uint8 array to a NumPy mask. PyTorch gets folded batch norms, either memory layout,
pinned copies and one CUDA graph, and in fp16 torch.compile too. Models are prepared side by side and timed
one at a time.
"""

import argparse
import copy
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from zoo import ZOO, build, export, picture

DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
RIVALS = "nhwc", "nchw", "compiled"
OTHER_FAMILY = {"fp16": "mma", "fp32": "portable"}  # what older NVIDIA cards get, and other vendors'


def folded(network, x):
    """A copy in which each batch norm that follows a convolution is merged into it."""
    network, made, pairs = copy.deepcopy(network), {}, []
    hooks = [
        module.register_forward_hook(
            lambda m, inputs, output: (
                pairs.append((made.get(id(inputs[0]), (None,))[0], m))
                if type(m) is nn.BatchNorm2d
                else made.update({id(output): (m, output)})
            )
        )
        for module in network.modules()
        if type(module) is nn.BatchNorm2d or isinstance(module, nn.Conv2d)
    ]
    network(x)
    for hook in hooks:
        hook.remove()
    merged = {norm for conv, norm in pairs if conv}
    for conv, norm in pairs:
        if conv:
            both = nn.utils.fuse_conv_bn_eval(conv, norm)
            conv.weight, conv.bias = both.weight, both.bias
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if child in merged:
                setattr(parent, name, nn.Identity())
    return network


def error(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


def decide(logits):
    return (logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)).to(torch.uint8)


def peer(network, pixels, dtype, channels_last, compiled=False):
    last = torch.channels_last if pixels.ndim == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    network = copy.deepcopy(network).to("cuda", dtype, memory_format=layout)

    def forward(x):
        return decide(network((x.movedim(-1, 1).to(dtype) / 255).contiguous(memory_format=layout)))

    forward = torch.compile(forward, dynamic=False) if compiled else forward
    host = torch.from_numpy(pixels).pin_memory()
    device = host.cuda()
    for _ in range(3):
        mask = forward(device).cpu().pin_memory()
    graph, staged, result = torch.cuda.CUDAGraph(), host.numpy(), mask.numpy()
    with torch.cuda.graph(graph):
        device.copy_(host, non_blocking=True)
        mask.copy_(forward(device), non_blocking=True)

    def segment(image, keep=(forward, network, device, mask)):
        if image.nbytes > 1 << 20:
            host.copy_(torch.from_numpy(image))  # on several threads
        else:
            np.copyto(staged, image)
        graph.replay()
        torch.cuda.synchronize()
        return result.copy()

    return segment


def median_ms(functions, pixels):
    samples = {name: [] for name in functions}
    for _ in range(3):
        for name, function in functions.items():
            function(pixels)
            end = time.perf_counter() + 0.06
            while (start := time.perf_counter()) < end:
                function(pixels)
                samples[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


class Race:
    """One model's engines, for each precision and batch."""

    def __init__(self, name, entry, options):
        self.name, self.entry, self.options, self.heats = name, entry, options, []

    def load(self):
        import unetcl

        entry, path = self.entry, Path(tempfile.mkdtemp(), "model.onnx")
        network = build(entry)
        export(entry, network, path)
        self.network = folded(network, picture(entry)) if len(entry.size) == 2 else network
        network = copy.deepcopy(network).cuda().double()
        for precision in self.options.precision:
            how = {"device": "gpu", "precision": precision, "preprocess": "unit"}
            try:
                raw, model = unetcl.load(path, activation="none", **how), unetcl.load(path, **how)
            except unetcl.UnetclError as refusal:
                model = None
                print(f"{self.name}: {str(refusal).splitlines()[0]}", flush=True)
            others = {}
            if self.options.families:
                with mock.patch.dict(os.environ, UNETCL_FAMILIES=OTHER_FAMILY[precision]):
                    others[OTHER_FAMILY[precision]] = unetcl.load(path, **how)
            for batch in self.options.batch if len(entry.size) == 2 else [1]:
                pixels = (picture(entry, batch) * 255).to(torch.uint8).movedim(1, -1).contiguous().numpy()
                row, engines = {"model": self.name, "precision": precision, "batch": batch}, {}
                x, dtype = (
                    torch.from_numpy(pixels[-1:]).cuda().movedim(-1, 1).double() / 255,
                    DTYPES[precision],
                )
                with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                    logits = network(x)
                    theirs = error(copy.deepcopy(self.network).to("cuda", dtype)(x.to(dtype)), logits)
                # Some networks magnify rounding, in any engine.
                row["allowed"] = max(1e-2, 1.5 * theirs) if precision == "fp16" else max(1e-4, 3 * theirs)
                if model:
                    row["error"] = error(
                        torch.from_numpy(raw.predict(pixels)[-1:]).cuda().movedim(-1, 1), logits
                    )
                    model.segment(pixels)
                    engines["unetcl"] = model.segment
                for family, other in others.items():
                    other.segment(pixels)
                    engines[family] = other.segment
                self.heats.append((row, engines, pixels))

    def add_peers(self):
        for row, engines, pixels in self.heats:
            dtype = DTYPES[row["precision"]]
            torch.backends.cudnn.allow_tf32 = False
            engines["nhwc"], engines["nchw"] = (
                peer(self.network, pixels, dtype, last) for last in (True, False)
            )
            if dtype == torch.float32:
                torch.backends.cudnn.allow_tf32 = (
                    True  # PyTorch's default: shown, but less exact, so no rival
                )
                engines["tf32"] = peer(self.network, pixels, dtype, True)
        torch.cuda.empty_cache()

    def add_compiled(self):
        for row, engines, pixels in self.heats:
            if row["precision"] == "fp16" and self.options.compile:
                engines["compiled"] = peer(self.network, pixels, torch.float16, True, compiled=True)

    def time(self):
        torch.set_num_threads(8)
        for row, engines, pixels in self.heats:
            row["ms"] = times = median_ms(engines, pixels)
            best = min(ms for engine, ms in times.items() if engine in RIVALS)
            row["lead"] = best / times.get("unetcl", float("inf"))
            cells = ", ".join(f"{engine} {ms:.3f}" for engine, ms in times.items())
            title = f"{self.name:19} {row['precision']} batch {row['batch']}"
            wrong = f"error {row.get('error', np.nan):.0e} of {row['allowed']:.0e} allowed"
            print(f"{title}: lead {row['lead']:.2f}, {wrong}; ms: {cells}", flush=True)


def run(name, entry_of, options, ready, turn, rows):
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    race = Race(name, entry_of(name), options)
    # cuDNN chooses its algorithms by timing them, so that stage needs the card to itself too.
    for stage, alone in (
        (race.load, False),
        (race.add_peers, True),
        (race.add_compiled, False),
        (race.time, True),
    ):
        try:
            with turn if alone else nullcontext():
                stage()
                torch.cuda.synchronize()
        except Exception:
            traceback.print_exc()
        ready.wait()
    rows.extend([row for row, _, _ in race.heats if "lead" in row])


def zoo_entry(name):
    return ZOO[name]


def race_together(names, entry_of, options):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = options, manager.Barrier(len(names)), manager.Lock(), (rows := manager.list())
        workers = [context.Process(target=run, args=(name, entry_of, *shared)) for name in names]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return list(rows)


def main(entry_of=zoo_entry, names=tuple(ZOO)):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--precision", nargs="+", default=["fp16", "fp32"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    parser.add_argument("--families", action="store_true", help="also time the mma and portable families")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
    rows = []
    for precision, rank in itertools.product(options.precision, (2, 3)):  # together they overfill any card
        group = [name for name in options.names if len(entry_of(name).size) == rank]
        if group:
            rows += race_together(
                group, entry_of, argparse.Namespace(**vars(options) | {"precision": [precision]})
            )
    print(torch.cuda.get_device_name())
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return rows


if __name__ == "__main__":
    main()
