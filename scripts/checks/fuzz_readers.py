"""Damages the test fixtures at random, and checks that the model readers give only clear errors.

    python scripts/checks/fuzz_readers.py --seconds 600 --keep findings/

Each case is opened, and run on NumPy if it opens, in a child process with capped memory and time. Anything
but a result or a UnetclError is a finding: its files and its cause are kept, and the exit status is 1.
A case depends only on the seed and its number. Needs Linux and the `dev` extra.
"""

import argparse
import faulthandler
import logging
import math
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import fuzz_mutations as mutations
import numpy as np
import onnx

from tests.formats import keras_fixtures, onnx_fixtures
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import UnetclError
from unetcl.formats.open import open_model
from unetcl.formats.source import ReadOptions, Source
from unetcl.formats.store import MANIFEST, write_store
from unetcl.graph.cost import flops
from unetcl.graph.geometry import Geometry
from unetcl.graph.output import with_activation
from unetcl.model import Model

READERS = ("keras", "onnx", "manifest", "checkpoint", "plans", "package")
DATA = Path(__file__).resolve().parents[2] / "tests" / "data"
LARGE = ("smp", "efficientnet", "mobilenet", "resnet")  # fixtures that would only slow the search
CPU_SECONDS, WALL_SECONDS = 20, 300
ARCHITECTURE = "architecture.json"


def write_originals(root: Path) -> dict[str, list[Path]]:
    """For each reader, folders that each hold one sound model."""

    def folder(reader: str, name: str) -> Path:
        (path := root / reader / name).mkdir(parents=True)
        return path

    for path in sorted(keras_fixtures.FOLDER.glob("*.xz")):
        if not path.stem.endswith(".json") and not any(word in path.name for word in LARGE):
            model = keras_fixtures.unpack(path.stem, folder("keras", path.stem))
            model.rename(model.with_name("model"))
            if path.with_suffix(".json.xz").exists():
                keras_fixtures.unpack(f"{path.stem}.json", model.parent).rename(model.with_name(ARCHITECTURE))
    for name in onnx_fixtures.NAMES:
        if not any(word in name for word in LARGE):
            path, apart = folder("onnx", name) / "model", "dynamo_static" in name
            onnx.save(onnx_fixtures.load(name)[0], path, save_as_external_data=apart, location="data")
            write_store(open_model(path, cache=False), folder("manifest", name) / "model")
    for path in sorted(DATA.glob("nnunet/*/model")):
        for reader in "checkpoint", "plans":
            shutil.copytree(path, folder(reader, path.parent.name) / "model")
    shutil.copytree(DATA / "nnunet/plain/model", legacy := folder("checkpoint", "legacy") / "model")
    shutil.copy(DATA / "nnunet/plain/legacy.pth", legacy / "fold_0" / "checkpoint_final.pth")
    for path in sorted(DATA.glob("bioimageio/*.zip")):
        shutil.copy(path, folder("package", path.name) / "model")
        shutil.unpack_archive(path, folder("package", path.stem) / "model")
    return {reader: sorted((root / reader).iterdir()) for reader in READERS}


def damage(case: Path, reader: str, rng: Random) -> None:
    if reader == "checkpoint":
        return mutations.mutate_checkpoint(rng.choice(sorted(case.rglob("*.pth"))), rng)
    if reader == "package":
        description = next(case.rglob("*.yaml"), None)
        mutate = mutations.mutate_yaml if description and rng.random() < 0.8 else mutations.mutate_bytes
        return mutate(description or case / "model", rng)
    if reader == "plans":
        path = rng.choice(sorted(case.glob("model/*.json")))
    elif reader == "manifest":
        path = (
            case / "model" / MANIFEST if rng.random() < 0.95 else rng.choice(sorted(case.glob("model/*.npy")))
        )
    else:
        path = rng.choice([case / "model", *sorted(case.iterdir())])
    if rng.random() < 0.3 or path.suffix == ".npy" or path.name == "data":
        mutations.mutate_bytes(path, rng)
    elif path.suffix == ".json":
        mutations.mutate_json(path, rng)
    elif reader == "onnx":
        mutations.mutate_onnx(path, rng)
    else:
        (mutations.mutate_zip if path.read_bytes()[:2] == b"PK" else mutations.mutate_hdf5)(path, rng)


def use(source: Source) -> None:
    """What a command does with a model that has opened."""
    graph = with_activation(source.graph)
    geometry = Geometry.of(graph, source.trained_size)
    size = (5, 9, 14)[-graph.rank :]
    pixels = (1, *size, graph.input_channels)
    shapes = graph.shapes((job := RunSpec(pads=geometry.fit(*size))).input_shape(pixels))
    if max(map(math.prod, shapes.values())) < 1e6 and sum(flops(node, shapes) for node in graph) < 1e8:
        NumpyEngine(graph).run(np.ones(pixels, np.float32), job)
        if (recipe := source.recipe).axes and math.prod(
            recipe.patch or ()
        ) < 1e4:  # a folder's or a package's
            spacing = (recipe.spacing or (1,))[-1]
            noise = np.random.default_rng(0).random(pixels)
            Model(source, device="numpy", max_memory="1G").predict(noise, spacing=spacing, tta=False)


def serve(pipe: Connection, megabytes: int, log: Path) -> None:
    """The child. For each folder that it is sent, it answers "ran", "refused" or what went wrong."""
    resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)
    faulthandler.enable(stream := log.open("w"))
    faulthandler.register(signal.SIGPROF, stream, chain=True)
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's would reach the user as a line of source code
    while case := pipe.recv():
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        options = ReadOptions(str(case / ARCHITECTURE) if (case / ARCHITECTURE).exists() else None)
        try:
            use(open_model(case / "model", options))
            pipe.send(("ran", ""))
        except UnetclError:
            pipe.send(("refused", ""))
        except Exception as error:
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "unetcl" in frame.filename
            ]
            place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "the fuzzer"
            pipe.send((f"{type(error).__name__} in {place}", traceback.format_exc()))


class Child:
    def __init__(self, megabytes: int, log: Path) -> None:
        self.megabytes, self.log = megabytes, log
        self.start()

    def start(self) -> None:
        self.pipe, other = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=serve, args=(other, self.megabytes, self.log), daemon=True)
        self.process.start()
        other.close()

    def open(self, case: Path) -> tuple[str, str]:
        self.pipe.send(case)
        try:
            if self.pipe.poll(WALL_SECONDS):
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
        self.process.kill()
        code, stack = self.process.exitcode, self.log.read_text()
        self.start()
        kind = "hang" if code in (None, -signal.SIGPROF) else f"crash ({code})"
        return (
            f"{kind} in {next((line.strip() for line in stack.splitlines() if 'unetcl' in line), '?')}",
            stack,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reader", choices=READERS, action="append", help="default: all")
    parser.add_argument("--megabytes", type=int, default=2000, help="the child's address space")
    parser.add_argument("--keep", type=Path, default=Path("findings"), help="the folder for findings")
    arguments = parser.parse_args()
    readers, outcomes = arguments.reader or READERS, Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        os.environ["UNETCL_CACHE_DIR"] = str(root / "cache")
        originals, child = write_originals(root / "originals"), Child(arguments.megabytes, root / "log")
        end = time.monotonic() + arguments.seconds
        while time.monotonic() < end:
            number = outcomes.total()
            reader, rng = readers[number % len(readers)], Random(f"{arguments.seed} {number}")
            case = shutil.copytree(
                rng.choice(originals[reader]), root / f"{reader}-{arguments.seed}-{number}"
            )
            with np.errstate(all="ignore"):
                damage(case, reader, rng)
            outcome, details = child.open(case)
            outcomes[reader, outcome] += 1
            if outcome not in ("ran", "refused") and outcomes[reader, outcome] == 1:
                kept = shutil.copytree(case, arguments.keep / case.name, dirs_exist_ok=True)
                (kept / "cause.txt").write_text(f"{outcome}\n{details}", errors="replace")
                print(f"{kept}: {outcome}", flush=True)
            for folder in case, root / "cache":
                shutil.rmtree(folder, ignore_errors=True)
        child.pipe.send(None)
        child.process.join()
    for (reader, outcome), count in sorted(outcomes.items()):
        print(f"{count:7}  {reader:9} {outcome}")
    return int(any(outcome not in ("ran", "refused") for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
