"""Runs `unetcl infer` in a scratch folder, with a model whose mask is every pixel above 127."""

import json
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from tests.batch import zoo
from unetcl.cli import main
from unetcl.formats.store import write_store


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_model(zoo.passing(3))


def use_model(graph, **fields):
    write_store(zoo.source_of(graph, **fields), Path("model"))


def command(*arguments, device="numpy"):
    return ["infer", "-w", "model", *(["--device", device] if device else []), *map(str, arguments)]


def infer(*arguments, status=0, **options):
    result = CliRunner().invoke(main, command(*arguments, **options), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, **options):
    return json.loads(infer(*arguments, "--json", **options).stdout)


def counts(*arguments, **options):
    images = report(*arguments, **options)["images"]
    return images["done"], images["skipped"], len(images["failed"])


def start(*arguments, before="", env=None, **options):
    """As a process of its own, which first runs the code `before`."""
    code = f"{before}\nfrom unetcl.cli import main\nmain()"
    line = [sys.executable, "-c", code, *command(*arguments, **options)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def draw(name, height=12, width=16, seed=0):
    """Writes an image, and returns the mask that it should get."""
    image, path = zoo.noise(height, width, seed=seed), Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, image)
    else:
        path.write_bytes(cv2.imencode(path.suffix.lower(), image)[1].tobytes())
    return (image > 127) * np.uint8(255)


def draw_folder(count, folder="in"):
    """Images of three sizes. Returns the masks that they should get, by file name."""
    return {f"{n:03d}_mask.png": draw(f"{folder}/{n:03d}.png", 12 + n % 3, seed=n) for n in range(count)}


def read(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)


def listing(folder="results"):
    """The files that a user sees."""
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not any(part[0] == "." for part in path.parts))


def assert_masks(expected, folder="results"):
    assert listing(folder) == sorted([*expected, "run.json"])
    for name, mask in expected.items():
        np.testing.assert_array_equal(read(Path(folder, name)), mask, name)
