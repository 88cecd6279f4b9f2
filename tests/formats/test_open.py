import gzip
import hashlib
import io
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.stores import chain, contents, edit_manifest
from unetcl.errors import InputError, ModelError
from unetcl.formats import cached, demo
from unetcl.formats.detect import detect
from unetcl.formats.open import find_model, open_model
from unetcl.formats.source import ReadOptions, Source
from unetcl.formats.store import write_store

NARROW = Path(__file__).parents[1] / "data/zf_unet/narrow_weights.h5"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNETCL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """Makes model.h5 a file whose weights depend on its bytes and options, and lists each conversion."""
    calls = []

    def read(path, options):
        calls.append(path)
        layout = Path(options.architecture).read_bytes() if options.architecture else b""
        digest = hashlib.sha256(path.read_bytes() + layout + repr(options).encode()).digest()
        return chain(["a"], seed=list(digest))

    Path("model.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(300_000))
    monkeypatch.setattr("unetcl.formats.open._read_keras", read)
    return calls


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


REFUSED = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "git annex get": b"/annex/objects/SHA256E-s9--00.h5\n",
    "web page": b"\n\n<!DOCTYPE html><title>Not found</title>",
    "is XML": b'<?xml version="1.0"?><Error>AccessDenied</Error>',
    "could run code": pickle.dumps(Trap(), protocol=2),
    "extract-weights .* --trust-code --size": zipped("model/data.pkl", "model/constants.pkl"),
    "torch.export.load": zipped("model/archive_format", "model/data/sample_inputs/model.pt"),
    "state dict.*unetcl.from_torch": zipped("archive/data.pkl", "archive/version"),
    "truncated zip": zipped("config.json", "model.weights.h5")[:-30],
    "no .keras model": zipped("release/model.h5"),
    "arrays but no network": zipped("a.npy"),
    "Unpack it first": gzip.compress(b"model"),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3",
    "safetensors": b'\x08\x03\0\0\0\0\0\0{"weight": {}}',
    "tf2onnx.convert": b"\x08\x01\x12\x99\x01",
    "--architecture": b'{"class_name": "Model"}',
    "is an image": b"\x89PNG\r\n\x1a\n",
    "no known model format": b"404: Not Found",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_is_no_model_gets_its_own_advice(message):
    Path("model.h5").write_bytes(REFUSED[message])
    with pytest.raises(ModelError, match=message):
        open_model(Path("model.h5"))
    assert not Path("unpickled").exists()


@given(st.sampled_from(list(REFUSED.values())), st.integers(0, 200), st.binary(max_size=40))
def test_any_bytes_get_a_format_or_a_clear_error(tmp_path_factory, data, cut, junk):
    path = tmp_path_factory.getbasetemp() / "junk"
    path.write_bytes(data[:cut] + junk + data[cut + len(junk) :])
    try:
        assert detect(path) in ("keras", "onnx", "npz", "torchscript")
    except ModelError as error:
        assert str(path) in str(error)


def test_hdf5_is_found_behind_a_user_block():
    h5py.File("model", "w", userblock_size=1024).close()
    assert detect(Path("model")) == "keras"


def test_paths_that_hold_no_model_get_advice():
    write_store(chain(["a"]), Path("weights/cells"))
    Path("saved").mkdir()
    Path("saved/saved_model.pb").touch()
    hints = {"cells": "Did you mean weights.cells", "weights": "Did you mean weights.cells"}
    for name, message in {
        **hints,
        "saved": "SavedModel",
        "nothing": "does not exist",
        "": "is empty",
    }.items():
        with pytest.raises(ModelError, match=message):
            find_model(name)


def test_a_keras_file_is_read_by_content_and_the_second_run_needs_no_h5py():
    shutil.copy(NARROW, "model.onnx")
    source = open_model(Path("model.onnx"))
    assert contents(source) == contents(open_model(Path("model.onnx"), cache=False))
    assert source.sha256 == hashlib.sha256(NARROW.read_bytes()).hexdigest()
    assert source.path == Path("model.onnx").absolute()
    script = (
        "import sys; from unetcl.formats.open import find_model;"
        "print(find_model('model.onnx').graph.fingerprint, {'h5py', 'filelock'} & set(sys.modules))"
    )
    warm = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert warm.stdout == f"{source.graph.fingerprint} set()\n"


def test_a_warm_run_neither_converts_nor_hashes(reads, monkeypatch):
    first = open_model(Path("model.h5"))
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: pytest.fail("hashed again"))
    assert contents(open_model(Path("model.h5"))) == contents(first)
    assert len(reads) == 1


def test_the_fingerprint_changes_with_the_file_and_each_option(reads):
    def opened(**options):
        return open_model(Path("model.h5"), ReadOptions(**options)).graph.fingerprint

    prints = [
        opened(),
        opened(flip_kernels=True),
        opened(flip_kernels=False),
        opened(lambdas={"a": "identity"}),
    ]
    for text in "12":
        Path("model.json").write_text(text)
        prints.append(opened(architecture="model.json"))
    status = os.stat("model.h5")
    Path("model.h5").write_bytes(Path("model.h5").read_bytes()[:-1] + b"\1")
    os.utime("model.h5", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len({"", *prints, opened()}) == 8


def test_new_external_data_beside_the_same_onnx_file_is_noticed():
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    x, y = (helper.make_tensor_value_info(name, 1, [1, 2, 8, 8]) for name in "xy")
    weights = onnx.numpy_helper.from_array(np.ones((2, 2, 1, 1), np.float32), "w")
    graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "g", [x], [y], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w" * 130, size_threshold=0)
    for value in 1, 5:
        np.full(4, value, np.float32).tofile("w" * 130)
        (conv,) = (node.op for node in open_model(Path("model.onnx")).graph if hasattr(node.op, "weights"))
        assert (conv.weights == value).all()


@pytest.mark.parametrize("pattern", ["models/*/model", "checked/*"])
@pytest.mark.parametrize("junk", [b"", b'{"a": 1, "b": 2}', b'["0", "0"]'])
def test_a_damaged_cache_is_rebuilt(reads, cache, pattern, junk):
    first = contents(open_model(Path("model.h5")))
    next(cache.glob(f"v1/{pattern}")).write_bytes(junk)
    assert contents(open_model(Path("model.h5"))) == contents(open_model(Path("model.h5"))) == first
    assert len(reads) == (1 if pattern == "checked/*" else 2)


def test_a_cache_that_cannot_be_written_is_done_without(reads, cache):
    first = open_model(Path("model.h5"))
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    second = open_model(Path("model.h5"))
    assert (contents(second), second.graph.fingerprint) == (contents(first), first.graph.fingerprint)


def test_the_cache_drops_the_model_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr("unetcl.cache.LIMIT", 400_000)
    built = []
    for name in "abacab":
        cached.cached(name, lambda name=name: built.append(name) or chain([name], channels=256))
    assert built == list("abcb")


def test_read_options_are_refused_for_an_extracted_folder():
    write_store(chain(["a"]), Path("model"))
    assert open_model(Path("model/manifest.json")).graph.outputs == ("a",)
    with pytest.raises(InputError, match="converted already"):
        open_model(Path("model"), ReadOptions(flip_kernels=True))


def test_the_default_model_follows_the_documented_order(monkeypatch):
    def extract(name, time, **fields):
        write_store(Source(name, chain(["a"]).graph, **{"format": "a test", **fields}), Path("weights", name))
        os.utime(f"weights/{name}/manifest.json", (time, time))

    monkeypatch.setattr(demo, "build_demo", lambda: chain(["shipped"]))
    Path("weights/other").mkdir(parents=True)
    Path("weights/other/manifest.json").write_text('{"name": "a web app"}')
    extract("outdated_demo", 500, format=demo.FORMAT, sha256="0")
    assert (find_model().graph.outputs, find_model().path) == (("shipped",), None)
    extract("the_demo", 400, format=demo.FORMAT, sha256=demo.sha256())
    assert find_model().name == "the_demo"
    for name, time in ("a", 100), ("b", 300), ("c", 200):
        extract(name, time)
    assert find_model().name == "b"
    monkeypatch.setenv("UNETCL_WEIGHTS", "weights/c")
    assert (find_model().name, find_model("weights/a").name) == ("c", "a")
    monkeypatch.setenv("UNETCL_WEIGHTS", "gone")
    with pytest.raises(ModelError, match="UNETCL_WEIGHTS"):
        find_model()


def test_a_damaged_default_model_is_an_error_rather_than_the_demo():
    write_store(chain(["a"]), Path("weights/cells"))
    edit_manifest(Path("weights/cells"), lambda manifest: manifest.update(source=3))
    with pytest.raises(ModelError, match="damaged"):
        find_model()
