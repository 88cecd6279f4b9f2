import threading
from pathlib import Path

import cv2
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
    report,
    use_model,
)
from unetcl.backends.numpy import NumpyEngine
from unetcl.batch import progress
from unetcl.errors import DeviceMemoryError
from unetcl.segment.threads import ordered_map


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that NumPy ran."""
    sizes, run = [], NumpyEngine.run
    monkeypatch.setattr(NumpyEngine, "run", lambda self, x, job: sizes.append(len(x)) or run(self, x, job))
    return sizes


def test_images_of_one_size_are_batched_and_each_gets_its_own_mask(batches, monkeypatch):
    monkeypatch.setattr("unetcl.segment.budget._BATCH_PIXELS", {"numpy": 1500})
    expected = draw_folder(70)
    infer("in", "--threads", 1)
    assert_masks(expected)
    assert set(batches) == {1, 4} and sum(batches) == 70


def test_a_batch_gives_each_image_what_it_gets_alone():
    use_model(zoo.attention(), method="zscore")
    draw_folder(6)
    cv2.imwrite("in/003.png", read("in/003.png").astype(np.uint16) * 3)
    flags = "--probabilities", "--overlay", "--objects", "--tta"
    infer("in", *flags)
    for name in "000", "003", "004":
        infer(f"in/{name}.png", "--no-dump", "-o", "alone", *flags)
        np.testing.assert_allclose(
            np.load(f"results/{name}_prob.npy"), np.load(f"alone/{name}_prob.npy"), atol=1e-5
        )
        for file in f"{name}_mask.png", f"{name}_overlay.png", f"{name}_objects.csv":
            assert Path("results", file).read_bytes() == Path("alone", file).read_bytes()


def test_bad_files_are_reported_and_the_rest_finish():
    expected = draw_folder(4)
    Path("in/cut.png").write_bytes(Path("in/000.png").read_bytes()[:60])
    Path("in/link.png").symlink_to("gone.png")
    Path(f"in/{'n' * 250}.png").write_bytes(Path("in/000.png").read_bytes())
    for name, value in ("fine", 1), ("huge", 3e38):  # one batch, which overflows
        np.save(f"in/{name}.npy", np.full((12, 16), value, np.float32))
    result = infer("in", "--preprocess", "none", "--mean", 0, "--std", 1, "-o", "raw", status=1)
    assert "5 segmented, 4 failed" in result.stdout
    for name in "cut.png", "link.png", "nnn", "huge.npy: Layer":
        assert name in result.stderr
    assert listing("raw") == sorted([*expected, "fine_mask.png", "run.json"])


def test_a_batch_that_the_device_has_no_room_for_runs_in_parts(monkeypatch):
    run = NumpyEngine.run

    def small(self, pixels, job):
        if len(pixels) > 2:
            raise DeviceMemoryError("no room")
        return run(self, pixels, job)

    monkeypatch.setattr(NumpyEngine, "run", small)
    expected = draw_folder(12)
    infer("in")
    assert_masks(expected)


def test_several_devices_share_the_work(device, monkeypatch):
    from unetcl.backends.opencl.engine import OpenCLEngine

    use_model(zoo.plain())
    draw_folder(6)
    infer("in", "-o", "one")
    ran, both = [], threading.Event()
    for engine in NumpyEngine, OpenCLEngine:

        def submit(self, pixels, job, submit=engine.submit):
            ran.append(self.kind)
            if len(set(ran)) == 2:
                both.set()
            assert both.wait(120)  # so the other device must be working meanwhile
            return submit(self, pixels, job)

        monkeypatch.setattr(engine, "submit", submit)
    assert len(report("in", "--device", device)["devices"]) == 2
    assert_masks({name: read(f"one/{name}") for name in listing("one") if name != "run.json"})


def test_a_folder_of_mixed_sizes_builds_a_handful_of_programs(device, monkeypatch):
    from unetcl.backends.opencl.runtime.programs import Programs

    use_model(zoo.plain())
    draw("first.png")
    infer("first.png", "--no-dump", device=device)  # a new device's kernels are checked once
    for number in range(16):
        draw(f"in/{number}.png", 9 + 7 * number, 130 - 5 * number)
    used, get = set(), Programs.get
    monkeypatch.setattr(Programs, "get", lambda self, program: used.add(program) or get(self, program))
    assert counts("in", device=device) == (16, 0, 0)
    assert 0 < len(used) <= 10


def test_dumps_for_each_image_when_asked():
    draw_folder(2)
    assert counts("in", "--dump") == (2, 0, 0)
    assert {"000/numpy/mask.png", "001/input.npy", "001_mask.png"} < set(listing())


def test_a_notice_is_not_repeated_for_every_image():
    Path("in").mkdir()
    for number in range(9):
        cv2.imwrite(f"in/{number}.png", np.full((4, 4), 100 + number, np.uint16))
    notices = infer("in").stderr
    assert notices.count("16-bit") == 5 and notices.count("9 of 9 masks are all one class") == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_the_time_left(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BAR_AFTER", -1)
    monkeypatch.setattr(progress, "_LINE_EVERY", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.Progress(4) as bar:
        bar.advance(1)
    shown = capsys.readouterr().err
    assert "1/4 images" in shown and "25%" in shown and ":" in shown


def test_threads_keep_the_order_and_run_only_so_far_ahead():
    taken = []
    results = ordered_map(lambda number: -number, (taken.append(n) or n for n in range(50)), 3)
    for number, result in enumerate(results):
        assert result == -number and len(taken) <= number + 3


def test_an_image_past_the_memory_limit_fails_alone(monkeypatch):
    monkeypatch.setattr("unetcl.segment.budget.resident_bytes", lambda: 0)
    expected = draw_folder(2)
    cv2.imwrite("in/huge.png", np.zeros((8000, 8000), np.uint8))
    assert "huge.png: tiny needs about" in infer("in", "--max-memory", "80M", status=1).stderr
    assert_masks(expected)


def test_tiles_that_are_written_on_several_threads_give_the_same_files(monkeypatch):
    monkeypatch.setattr("unetcl.batch.picture._SMALL", 0)
    draw("a.npy", 90, 110)
    flags = "a.npy", "--no-dump", "--tile", 16, "--probabilities"
    alone = report(*flags, "-o", "alone")
    monkeypatch.setattr("unetcl.batch.stages.Stages._writing_threads", lambda *_: 4)
    assert report(*flags)["image"] == alone["image"]
    for name in "a_mask.png", "a_overlay.png", "a_prob.npy":
        assert Path("results", name).read_bytes() == Path("alone", name).read_bytes()


def test_large_and_small_images_mix(monkeypatch):
    monkeypatch.setattr("unetcl.batch.picture._SMALL", 1000)
    expected = draw_folder(4) | {
        "big_mask.png": draw("in/big.npy", 70, 90),
        "c_mask.png": draw("in/c.png", 60, 60),
    }
    infer("in", "--tile", 32)
    assert_masks(expected)


def test_images_that_fill_no_batch_run_in_quarters_of_one(batches, monkeypatch):
    monkeypatch.setattr("unetcl.segment.budget._BATCH_PIXELS", {"numpy": 16 * 18 * 18})  # with their padding
    monkeypatch.setattr("unetcl.batch.dispatch._FINEST_SHARE", 0.1)
    expected = {f"{n}_mask.png": draw(f"in/{n}.png", 16, seed=n) for n in range(25)}
    infer("in", "--threads", 1)
    assert_masks(expected)
    assert sorted(batches) == [1, 4, 4, 16]
