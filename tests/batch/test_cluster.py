import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.batch import zoo
from tests.batch.commands import (
    assert_masks,
    counts,
    draw,
    draw_folder,
    infer,
    listing,
    read,
    use_model,
    wait_for,
)

distributed = pytest.importorskip("distributed")

# A worker that notes each time it opens the model or an image. Its name says what is odd about it.
WORKER = """
import asyncio, itertools, pathlib, sys, time
import distributed
address, name, notes = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
def note(text):
    with (notes / name).open("a") as file:
        file.write(text + "\\n")
if name == "bare":
    sys.modules["unetcl"] = None
else:
    from unetcl.backends.numpy import NumpyEngine
    from unetcl.batch import station, stages
    create, run, runs, picture = NumpyEngine.__init__, NumpyEngine.run, itertools.count(), stages.Picture
    def ran(self, pixels, spec):
        if name == "doomed" and next(runs):
            (notes / "stuck").touch()
            time.sleep(600)
        while name == "lasting" and not (notes / "stuck").exists():
            time.sleep(0.01)
        return run(self, pixels, spec)
    NumpyEngine.__init__, NumpyEngine.run = lambda *given: note("model") or create(*given), ran
    stages.Picture = lambda *given: note("image") or picture(*given)
    if name == "elsewhere":  # where other files have the images' names
        station.stamp_of = lambda path: "1:2:3"
async def serve():
    options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", nthreads=1, death_timeout=120)
    async with distributed.Worker(address, **options) as worker:
        await worker.finished()
asyncio.run(serve())
"""


@pytest.fixture
def cluster(tmp_path_factory):
    """Starts a scheduler, and worker processes that run in another folder than the model and the images."""
    notes, workers = tmp_path_factory.mktemp("workers"), {}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=0, **options) as local:

        def start(*names):
            for name in names:
                line = [sys.executable, "-c", WORKER, local.scheduler_address, name, notes]
                workers[name] = subprocess.Popen(line, cwd=notes)
            wait_for(lambda: len(local.scheduler.workers) == len(names))
            return local, workers, notes

        try:
            yield start
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


@pytest.fixture
def expected():
    """The masks that one machine gives."""
    use_model(zoo.aligned_corners())  # whose tiles must be told their place
    for number in range(12):
        draw(f"in/{number}.png", 20 + number, 24, seed=number)
    draw("in/huge.npy", 100, 130)
    infer("in", "-o", "one")
    return {name: read(f"one/{name}") for name in listing("one") if name != "run.json"}


def test_workers_read_and_write_the_files_and_one_that_dies_loses_nothing(cluster, expected, monkeypatch):
    local, workers, notes = cluster("doomed", "lasting")
    doomed = workers["doomed"]
    threading.Thread(target=lambda: (wait_for((notes / "stuck").exists), doomed.kill()), daemon=True).start()
    flags = "--scheduler", local.scheduler_address, "--tile", 40
    with monkeypatch.context() as patch:
        patch.setattr("unetcl.batch.stages.Picture", None)  # the command opens no image
        assert "2 workers" in infer("in", *flags).stdout
    assert doomed.wait() != 0
    assert_masks(expected)
    assert [(notes / name).read_text().count("model") for name in workers] == [1, 1]
    assert counts("in", *flags) == (0, 13, 0)

    assert "12 tiles" in infer("in/huge.npy", *flags, "-o", "tiles").stdout
    np.testing.assert_array_equal(read("tiles/huge_mask.png"), expected["huge_mask.png"])
    assert not [name for name in local.scheduler.worker_plugins if name.startswith("unetcl")]

    failure = infer("in", *flags, "-o", "none", device="no such device", status=2).stderr
    assert "no such device" in failure and listing("none") == []


def test_a_worker_that_does_not_see_the_files_gets_pixels(cluster, expected):
    local, _, notes = cluster("elsewhere")
    Path("in/cut.png").write_bytes(Path("in/0.png").read_bytes()[:60])
    notices = infer("in", "--scheduler", local.scheduler_address, "--tile", 40, status=1).stderr
    assert notices.count("they are sent pixels") == 1 and "cut.png" in notices
    assert (notes / "elsewhere").read_text() == "model\n"
    assert_masks(expected)


def test_a_worker_without_unetcl_is_named(cluster):
    local, _, _ = cluster("bare")
    draw("a.png")
    failure = infer("a.png", "--scheduler", local.scheduler_address, status=2).stderr
    assert "tcp://127.0.0.1" in failure and "cannot load unetcl" in failure


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_scheduler_that_stops_answering_ends_the_command(monkeypatch):
    code = """
import asyncio, distributed
async def serve():
    async with distributed.Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0") as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(serve())
"""
    from unetcl.batch.cluster import Cluster

    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as scheduler:

        def freeze(*given, give=Cluster.give):
            give(*given)
            scheduler.send_signal(signal.SIGSTOP)
            monkeypatch.setattr("unetcl.batch.cluster._LOOK_EVERY", 0.1)
            monkeypatch.setattr("unetcl.batch.cluster._SILENCE", 0.5)

        monkeypatch.setattr(Cluster, "give", freeze)
        draw_folder(3)
        try:
            failure = infer("in", "--scheduler", scheduler.stdout.readline().strip(), status=2).stderr
        finally:
            scheduler.kill()
    assert "has not answered" in failure and "goes on where this one stopped" in failure


def test_an_address_without_a_scheduler_is_explained():
    draw("a.png")
    assert "dask scheduler" in infer("a.png", "--scheduler", "nonsense://127.0.0.1:1", status=2).stderr
    assert not Path("results").exists()


def test_the_missing_extra_is_named(monkeypatch):
    draw_folder(2)
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "unetcl.batch.cluster", raising=False)
    assert 'pip install "unetcl[cluster]"' in infer("in", "--scheduler", "unused", status=2).stderr
