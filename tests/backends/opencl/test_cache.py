import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.backends.opencl.helpers import PIXELS, assert_agrees_with_numpy, forget_programs
from unetcl import cache
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.formats.source import Source
from unetcl.formats.store import read_store, write_store
from unetcl.graph.builder import RandomGraph

DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: b"\xff" * len(data),
}


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("UNETCL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(monkeypatch, device, seed=0):
    """As a new process would."""
    forget_programs(monkeypatch, device)
    net = RandomGraph(3, seed)
    net.conv(net.conv(net.input, 48), 48)
    graph = replace(net.graph(), fingerprint=f"seed {seed}")
    assert_agrees_with_numpy(OpenCLEngine(graph, select_device(device), families=["plain"]))


def entries(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_entry_comes_back_as_written(folder):
    path = cache.entry("things", "key", 1)
    assert cache.read(path) is None
    cache.write(path, b"value")
    assert cache.read(path)[:] == b"value"
    assert cache.read(cache.entry("things", "key", 2)) is None


def test_writing_an_entry_removes_what_a_killed_writer_left_of_it(folder, monkeypatch):
    path = cache.entry("things", "key")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: None)
        for owner in os, Path:
            patch.setattr(owner, "unlink", lambda *args, **options: None)
        cache.write(path, b"cut short")
    assert list(entries(folder).values()) == [b"cut short"] and cache.read(path) is None
    cache.write(path, b"value")
    assert entries(folder) == {path: b"value"}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_programs_and_weights_are_rebuilt(device, monkeypatch, folder, damage):
    run(monkeypatch, device)
    whole = entries(folder)
    assert any("weights" in path.parts for path in whole)
    for path, data in whole.items():
        path.write_bytes(DAMAGE[damage](data))
    run(monkeypatch, device)
    assert all(cache.read(path) for path in whole)


def test_two_models_with_the_same_layer_names_keep_their_own_weights(device, monkeypatch, folder):
    for seed in 0, 1, 0:
        run(monkeypatch, device, seed)
    assert len({path.parent for path in entries(folder) if "weights" in path.parts}) == 2


def test_cache_that_cannot_be_written_is_done_without(device, monkeypatch, folder):
    folder.write_text("a file in the way")
    run(monkeypatch, device)
    assert folder.read_text() == "a file in the way"


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux")
def test_mapped_weights_do_not_stay_resident_once_packed(device, folder, tmp_path):
    net = RandomGraph(3)
    net.conv(net.conv(net.input, 128), 128)
    write_store(Source("wide", net.graph(), ""), tmp_path / "model")
    engine = OpenCLEngine(read_store(tmp_path / "model").graph, select_device(device), families=["plain"])

    def resident():
        maps = Path("/proc/self/smaps").read_text()
        (size,) = re.findall(rf"{re.escape(str(tmp_path))}/model/.*?\nRss: *(\d+)", maps, re.DOTALL)
        return int(size)

    engine.run(PIXELS, RunSpec())
    assert resident() == 0
    assert_agrees_with_numpy(engine)
    assert resident() >= 128 * 128 * 9 * 4 // 1024


def test_one_limit_drops_the_entries_used_longest_ago_whatever_their_kind(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 250)
    paths = [cache.entry("programs", 1), cache.folder("weights", 2) / "a", cache.entry("trust", 3)]
    for age, path in enumerate([cache.entry("tuning", 0), *paths]):
        cache.write(path, bytes(100))
        os.utime(path.parent, (age, age))
        os.utime(path, (age, path.stat().st_mtime))
    cache.read(paths[0])
    cache.folder("models", "new")
    assert set(entries(folder)) == {cache.entry("tuning", 0), paths[0], paths[2]}


def test_a_key_follows_the_content_of_the_code_and_not_its_time(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "resource", lambda name: tmp_path / name)
    (source := tmp_path / "backends/cpu/tile.py").parent.mkdir(parents=True)
    keys = []
    for time, text in enumerate(["ROWS = 6", "ROWS = 6", "ROWS = 8"]):
        source.write_text(text)
        os.utime(source, (time % 2, time % 2))
        keys.append(cache.code_of.__wrapped__("backends"))
    assert keys[0] == keys[1] != keys[2]
