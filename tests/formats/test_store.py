import errno
import hashlib
import itertools
import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.stores import chain, contents, edit_manifest, every_op, later_ops, visible
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import InputError, ModelError
from unetcl.formats import store
from unetcl.formats.manifest import OPS
from unetcl.formats.recipe import Preprocessing
from unetcl.formats.store import read_store, write_store

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests/data/store_v1"


@pytest.fixture
def folder(tmp_path):
    write_store(chain(["a", "b"], channels=256), tmp_path / "model")
    return tmp_path / "model"


def test_a_folder_of_version_1_still_gives_pytorchs_output():
    """Never write this fixture again: it stands for the folders that users have."""
    source, reference = read_store(VERSION_1 / "model"), np.load(VERSION_1 / "reference.npz")
    *_, (_, output) = NumpyEngine(source.graph).layers(reference["input"])
    np.testing.assert_allclose(output, reference["output"], atol=1e-5)
    assert source.recipe.preprocessing == Preprocessing("zscore", "bgr", (0.5, 0.25, 0.125), (2.0,))
    assert (source.name, source.trained_size, source.notes) == ("every_op", (8, 12), ("A note.",))


def test_every_op_comes_back_as_it_was_written(tmp_path):
    sources = every_op(), later_ops()
    assert {type(node.op) for source in sources for node in source.graph} == set(OPS.values())
    for source in sources:
        write_store(source, tmp_path / source.name)
        assert contents(read_store(tmp_path / source.name)) == contents(source)


def test_files_are_plain_npy_and_strict_json(tmp_path):
    source = every_op()
    size = write_store(source, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert visible(tmp_path) == sorted([*manifest["arrays"], "manifest.json"])
    assert size == sum((tmp_path / name).stat().st_size for name in visible(tmp_path))
    for name, entry in manifest["arrays"].items():
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == entry["sha256"]
    for layer, fields in {"conv_1": "weights bias", "batchnorm_2": "gamma beta rmean rvar"}.items():
        for field in fields.split():
            stored = np.load(tmp_path / f"{layer}_{field}.npy")
            np.testing.assert_array_equal(stored, getattr(source.graph[layer].op, field), strict=True)


AWKWARD = ["../up", "/etc/x", "C:\\x", "a/b", "a_b", "A_B", "a_b-2", ".", "", "nul.0", "-rf", "é", "x" * 300]


@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=6), min_size=1, max_size=13, unique=True))
def test_any_layer_names_get_safe_and_distinct_files(tmp_path_factory, names):
    parent, source = tmp_path_factory.mktemp("names"), chain(names)
    write_store(source, parent / "model")
    files = visible(parent / "model")
    assert os.listdir(parent) == ["model"]
    assert len({name.casefold() for name in files}) == 2 * len(names) + 1
    assert all(name.isascii() and name[0].isalnum() and not name.startswith("nul.") for name in files)
    assert contents(read_store(parent / "model")) == contents(source)


def test_large_arrays_are_mapped_and_hashed_only_once(folder, monkeypatch):
    read_store(folder)
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: pytest.fail("hashed again"))
    base = read_store(folder).graph["a"].op.weights
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(getattr(base, "obj", base), mmap.mmap)


def flip_a_bit(path):
    """In place, keeping the size and the modification time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["b_weights.npy", "b_bias.npy"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing.*extract-weights"),
        (flip_a_bit, "is damaged.*extract-weights"),
        (lambda path: os.truncate(path, path.stat().st_size - 4), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: np.save(path, np.array([{}])), "is damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), ".*git lfs pull"),
    ],
)
def test_damage_after_a_good_run_is_named_and_extracting_again_mends_it(folder, name, damage, message):
    good = contents(read_store(folder))
    damage(folder / name)
    with pytest.raises(ModelError, match=f"{name} {message}"):
        read_store(folder)
    write_store(chain(["a", "b"], channels=256), folder)
    assert contents(read_store(folder)) == good


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: os.truncate(path, 100),
        lambda path: path.write_bytes(b"\xff" * 9),
        lambda path: edit_manifest(path.parent, lambda manifest: manifest.pop("format")),
    ],
)
def test_extracting_again_mends_a_damaged_manifest(folder, damage):
    damage(folder / "manifest.json")
    with pytest.raises(ModelError, match=r"manifest\.json is (damaged|missing)"):
        read_store(folder)
    write_store(chain(["a"]), folder)
    assert contents(read_store(folder)) == contents(chain(["a"]))


def test_a_newer_version_is_neither_read_nor_replaced(folder):
    edit_manifest(folder, lambda manifest: manifest.update(format_version=3, graph=None))
    for action in read_store, lambda folder: write_store(chain(["c"]), folder):
        with pytest.raises(ModelError, match=r"version 3.*Upgrade"):
            action(folder)
    assert "b_bias.npy" in visible(folder)


def test_extracting_again_drops_the_old_arrays_and_keeps_other_files(folder):
    (folder / "notes").mkdir()
    for name in "notes/a.txt", "mine.npy":
        (folder / name).write_text("mine")
    mapped = read_store(folder)
    write_store(chain(["b", "c"], seed=1), folder)
    arrays = ["b_bias.npy", "b_weights.npy", "c_bias.npy", "c_weights.npy"]
    assert visible(folder) == [*arrays, "manifest.json", "mine.npy", "notes"]
    assert (folder / "notes/a.txt").read_text() == (folder / "mine.npy").read_text() == "mine"
    assert contents(mapped) == contents(chain(["a", "b"], channels=256))  # a run under way is undisturbed


def test_a_users_file_with_an_arrays_name_stops_the_extraction(folder):
    (folder / "c_bias.npy").write_text("mine")
    with pytest.raises(InputError, match=r"c_bias\.npy is in the way"):
        write_store(chain(["c"]), folder)
    assert (folder / "c_bias.npy").read_text() == "mine"
    assert read_store(folder).graph.outputs == ("b",)


def test_a_manifest_cannot_have_files_elsewhere_deleted(folder):
    (folder.parent / "mine.npy").write_text("mine")
    edit_manifest(folder, lambda manifest: manifest["arrays"].update({"../mine.npy": {}}))
    write_store(chain(["c"]), folder)
    assert (folder.parent / "mine.npy").exists()


@pytest.mark.parametrize("name", ["manifest.json", "a_weights.npy", "thesis.tex"])
def test_a_folder_that_unetcl_did_not_write_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"name": "mine"}')
    for place in tmp_path, tmp_path / name:
        with pytest.raises(InputError, match="-o"):
            write_store(chain(["a"]), place)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, '{"name": "mine"}')]


def test_a_full_disk_leaves_the_earlier_model(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(read_store(folder))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model"):
        write_store(chain(["c"], channels=256), folder)
    assert contents(read_store(folder)) == before
    assert not list(folder.glob(".*/*/*.npy"))


# Forks a writer for each count, which kills itself just before its count-th operation on a file.
KILLED_WRITERS = """
import itertools, os, shutil, signal, sys
from pathlib import Path
import filelock
from tests.formats.stores import chain
from unetcl.formats.store import write_store
from unetcl.graph import ops

old, steps = Path(sys.argv[1]), itertools.count()
for count in itertools.count():
    folder = shutil.copytree(old, old.with_name(f"killed-{count}"))
    if not os.fork():
        def die(event, args):
            if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(steps) == count:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        write_store(chain(["b", "c"], seed=1), folder)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize("first", [False, True], ids=["again", "first"])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tmp_path, first):
    (tmp_path / "old").mkdir()
    if not first:
        write_store(chain(["a", "b"]), tmp_path / "old")
    subprocess.run([sys.executable, "-c", KILLED_WRITERS, tmp_path / "old"], cwd=ROOT, check=True)
    old, new = None if first else contents(chain(["a", "b"])), contents(chain(["b", "c"], seed=1))
    found = []
    for count in range(len(list(tmp_path.glob("killed-*")))):
        folder = tmp_path / f"killed-{count}"
        found.append(None if store.peek(folder) is None else contents(read_store(folder)))
        write_store(chain(["d"]), folder)
        assert visible(folder) == ["d_bias.npy", "d_weights.npy", "manifest.json"]
        assert not list(folder.glob(".*/*/"))
    assert len(found) > 15
    assert [state for state, _ in itertools.groupby(found)] == [old, new]


def test_writers_and_readers_at_once_only_see_whole_models(tmp_path):
    models = [chain(["a", "b", f"c{seed}"], seed=seed) for seed in range(3)]
    whole = [contents(model) for model in models]

    def work(model):
        for _ in range(8):
            write_store(model, tmp_path)
            assert all(contents(read_store(tmp_path)) in whole for _ in range(4))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, models))
    assert len(visible(tmp_path)) == 7


def test_a_copy_without_hidden_files_is_still_ours(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert read_store(copy).graph.fingerprint == read_store(folder).graph.fingerprint
    write_store(chain(["c"]), copy)
    assert visible(copy) == ["c_bias.npy", "c_weights.npy", "manifest.json"]
