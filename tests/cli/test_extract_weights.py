import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from unetcl.cli import main
from unetcl.formats import download
from unetcl.formats.open import find_model
from unetcl.formats.recipe import Preprocessing

NARROW = Path(__file__).parents[1] / "data/zf_unet/narrow_weights.h5"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """An empty folder and no Keras cache. The published file is on a loopback port that nobody answers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "MD5", hashlib.md5(NARROW.read_bytes()).hexdigest())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setattr(download, "URL", f"http://127.0.0.1:{silent.getsockname()[1]}/zf_unet_224.h5")
        yield


@pytest.fixture
def server(offline, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        status, body, missing, requests = 200, NARROW.read_bytes(), 0, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(self.status)
            if self.missing is not None:
                self.send_header("Content-Length", str(len(self.body) + self.missing))
            self.end_headers()
            self.wfile.write(self.body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(download, "URL", f"http://127.0.0.1:{http.server_port}/zf_unet_224.h5")
        yield Handler
        http.shutdown()


def extract(*args):
    return CliRunner().invoke(main, ["extract-weights", *map(str, args)], catch_exceptions=False)


def test_a_file_becomes_oihw_arrays_and_the_default_model():
    report = json.loads(extract(NARROW, "--json").stdout)
    assert Path(report["folder"]) == Path("weights/narrow_weights")
    assert report["sha256"] == hashlib.sha256(NARROW.read_bytes()).hexdigest()
    with h5py.File(NARROW) as file:
        kernel = file["conv2d_10/conv2d_10/kernel:0"][()]
    stored = np.load("weights/narrow_weights/conv2d_10_weights.npy")
    np.testing.assert_array_equal(stored, kernel.transpose(3, 2, 0, 1), strict=True)
    assert find_model().recipe.preprocessing == Preprocessing("zf", "bgr")


def test_the_preprocessing_is_stored_and_can_be_changed_in_place():
    assert "zscore" in extract(NARROW, "-o", "my model", "--preprocess", "zscore", "--std", "1,2,3").stdout
    assert "-w 'my model'" in extract("my model", "-o", "my model", "--channel-order", "rgb").stdout
    assert find_model("my model").recipe.preprocessing == Preprocessing("zscore", "rgb", None, (1, 2, 3))


def test_a_failed_extraction_keeps_the_earlier_model():
    extract(NARROW, "-o", "model")
    before = find_model("model").graph.fingerprint
    Path("cut.h5").write_bytes(NARROW.read_bytes()[:100_000])
    for args in ["cut.h5"], ["gone.h5"], [NARROW, "--mean", "1,2"], [NARROW, "--demo"]:
        assert extract(*args, "-o", "model").exit_code == 2
    assert find_model("model").graph.fingerprint == before


def test_the_demo_is_extracted_with_its_notice():
    assert "not the published" in extract("--demo").stderr
    assert np.load("weights/demo/conv2d_12_weights.npy", mmap_mode="r").shape == (1024, 1024, 3, 3)
    source = find_model()
    assert (source.path, "not the published" in source.notes[0]) == (Path("weights/demo").absolute(), True)


@pytest.mark.parametrize(
    "place",
    [
        "zf_unet_224.h5",
        "weights/zf_unet_224.h5",
        "keras/models/zf_unet_224_weights_tf_dim_ordering_tf_generator.h5",
    ],
)
def test_the_published_file_is_found_without_a_download(place):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(NARROW, place)
    result = extract()
    assert (result.exit_code, "md5" in result.stderr) == (0, False)
    assert find_model("weights/zf_unet_224").name == "zf_unet_224"


def test_another_file_of_the_published_name_is_used_with_a_notice(monkeypatch):
    shutil.copy(NARROW, "zf_unet_224.h5")
    monkeypatch.setattr(download, "MD5", "0" * 32)
    result = extract()
    assert (result.exit_code, "not that of the published file" in result.stderr) == (0, True)


@pytest.mark.parametrize("missing", [0, None], ids=["with length", "without length"])
def test_the_download_happens_once(server, missing):
    server.missing = missing
    assert json.loads(extract("--json").stdout)["name"] == "zf_unet_224"
    assert (extract().exit_code, server.requests) == (0, 1)
    assert Path("weights/zf_unet_224.h5").read_bytes() == NARROW.read_bytes()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"status": 404, "body": b""}, "answered 404"),
        ({"body": b"<html>Sign in</html>"}, "md5"),
        ({"missing": 1000}, "connection broke"),
    ],
)
def test_a_bad_download_leaves_no_file(server, fault, message):
    for name, value in fault.items():
        setattr(server, name, value)
    result = extract()
    assert (result.exit_code, message in result.stderr, "--demo" in result.stderr) == (2, True, True)
    assert os.listdir("weights") == []


def test_offline_it_says_how_to_get_the_file_or_do_without():
    error = extract().stderr.partition("Error:")[2]
    assert all(part in error for part in ("cannot be reached", download.URL, "--demo"))


def test_an_unusable_folder_is_refused_before_the_download(server):
    Path("thesis.tex").touch()
    assert (extract("-o", ".").exit_code, server.requests) == (2, 0)
