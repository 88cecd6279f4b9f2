import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.batch import zoo
from tests.batch.commands import assert_masks, draw, infer, listing, read, use_model, wait_for

distributed = pytest.importorskip("distributed")

# A worker that notes each time it opens the model. The doomed one stops inside its second run.
WORKER = """
import asyncio, itertools, pathlib, sys, time
import distributed
from unetcl.backends.numpy import NumpyEngine
address, name, notes = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
create, run, runs = NumpyEngine.__init__, NumpyEngine.run, itertools.count()
def opened(self, graph):
    with (notes / name).open("a") as file:
        file.write("opened\\n")
    create(self, graph)
def ran(self, pixels, job):
    if name == "doomed" and next(runs):
        (notes / "stuck").touch()
        time.sleep(600)
    while name != "doomed" and not (notes / "stuck").exists():
        time.sleep(0.01)
    return run(self, pixels, job)
NumpyEngine.__init__, NumpyEngine.run = opened, ran
async def serve():
    options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", nthreads=1, death_timeout=120)
    async with distributed.Worker(address, **options) as worker:
        await worker.finished()
asyncio.run(serve())
"""


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler, and two worker processes that run in another folder than the model and the images."""
    notes = tmp_path_factory.mktemp("workers")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=0, **options) as local:
        line = [sys.executable, "-c", WORKER, local.scheduler_address]
        workers = [subprocess.Popen([*line, name, notes], cwd=notes) for name in ("doomed", "lasting")]
        try:
            wait_for(lambda: len(local.scheduler.workers) == 2)
            yield local, workers[0], notes
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_cluster_that_loses_a_worker_gives_the_masks_of_one_machine(cluster):
    local, doomed, notes = cluster
    use_model(zoo.aligned_corners())  # whose tiles must be told their place
    for number in range(12):
        draw(f"in/{number}.png", 20 + number, 24, seed=number)
    draw("in/huge.npy", 100, 130)
    infer("in", "-o", "one")

    killer = threading.Thread(target=lambda: (wait_for((notes / "stuck").exists), doomed.kill()), daemon=True)
    killer.start()
    flags = "--scheduler", local.scheduler_address, "--tile", 40
    assert "2 workers" in infer("in", *flags).stdout
    assert doomed.wait() != 0
    assert_masks({name: read(f"one/{name}") for name in listing("one") if name != "run.json"})
    assert [(notes / name).read_text() for name in ("doomed", "lasting")] == ["opened\n"] * 2

    assert "12 tiles" in infer("in/huge.npy", *flags, "-o", "tiles").stdout
    np.testing.assert_array_equal(read("tiles/huge_mask.png"), read("one/huge_mask.png"))
    assert not [name for name in local.scheduler.worker_plugins if name.startswith("unetcl")]

    failure = infer("in", *flags, "-o", "none", device="no such device", status=2).stderr
    assert "no such device" in failure and listing("none") == []


def test_an_address_without_a_scheduler_is_explained():
    draw("a.png")
    assert "dask scheduler" in infer("a.png", "--scheduler", "nonsense://127.0.0.1:1", status=2).stderr
    assert not Path("results").exists()
