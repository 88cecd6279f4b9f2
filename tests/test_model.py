import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

import unetcl
from tests.batch import zoo
from tests.leaks import live_objects
from unetcl.errors import DeviceMemoryError
from unetcl.graph.builder import RandomGraph

DATA = Path(__file__).parent / "data" / "zf_unet"


def new_model(graph, device="numpy", method="unit", trained_size=None, **options):
    return unetcl.Model(zoo.source_of(graph, method, trained_size=trained_size), device=device, **options)


def watch(model, monkeypatch, most_pixels=np.inf):
    """The pixels and job of each engine run. The device has no room for more than `most_pixels`."""
    runs, run = [], model._engine.run

    def watched(pixels, job):
        if pixels[..., 0].size > most_pixels:
            raise DeviceMemoryError("no room")
        runs.append((pixels, job))
        return run(pixels, job)

    monkeypatch.setattr(model._engine, "run", watched)
    return runs


def test_a_loaded_model_gives_kerass_numbers():
    model = unetcl.load(DATA / "narrow_weights.h5", device="numpy")
    image, logits = cv2.imread(str(DATA / "ellipse.png")), np.load(DATA / "narrow_ellipse_logits.npy")
    assert (model.channels, model.channel_order, model.classes) == (3, "bgr", 1)
    output, mask = model.predict(image), model.segment(image)
    assert (output.dtype, mask.dtype) == (np.float32, np.uint8)
    np.testing.assert_allclose(output, 1 / (1 + np.exp(-logits)), atol=1e-4)
    np.testing.assert_array_equal(mask, logits[..., 0] > 0)


def test_load_passes_on_the_scaling():
    path, image = DATA / "narrow_weights.h5", zoo.noise(32, 32, 3)
    by_hand = unetcl.load(path, device="numpy", preprocess="none", mean=128, std=[256, 256, 256])
    np.testing.assert_allclose(by_hand.predict(image), unetcl.load(path, device="numpy").predict(image))


@pytest.mark.parametrize(
    "option",
    [{"preprocess": "auto"}, {"std": 0}, {"mean": "grey"}, {"max_memory": "lots"}, {"threads": 0}],
)
def test_load_refuses_a_wrong_option(option):
    with pytest.raises(unetcl.InputError, match="must be"):
        unetcl.load(DATA / "narrow_weights.h5", device="numpy", **option)


def test_importing_unetcl_loads_nothing_heavy():
    code = "import sys, unetcl; assert 'load' in dir(unetcl); print({'numpy', 'pyopencl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_shape_seen_before_costs_one_engine_run_on_the_callers_own_pixels(monkeypatch):
    model, image = new_model(zoo.plain()), zoo.noise(2, 13, 16, 1)
    first = model.segment(image)
    runs = watch(model, monkeypatch)
    monkeypatch.setattr("unetcl.segment.segmenter.Route", None)
    np.testing.assert_array_equal(model.segment(image), first)
    ((pixels, job),) = runs
    assert np.shares_memory(pixels, image)
    assert (job.pads, job.window, job.threshold) == ((0, 0, 3, 0), (0, 0, 13, 16), 0.5)


def test_a_job_has_no_window_unless_it_crops(monkeypatch):
    runs = watch(model := new_model(zoo.plain()), monkeypatch)
    model.segment(zoo.noise(8, 12))
    assert runs[0][1].window is None


@pytest.mark.parametrize("method", ["unit", "zscore"])
def test_each_image_of_a_batch_gets_the_result_that_it_gets_alone(method):
    model, images = new_model(zoo.attention(), method=method), zoo.noise(3, 9, 14, 1)
    images[1] //= 4
    for call in model.predict, model.segment, model.segment:
        np.testing.assert_allclose(call(images), [call(image) for image in images], atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        lambda x: x / 255,
        lambda x: x.astype(np.int64),
        lambda x: x.tolist(),
        np.asfortranarray,
    ],
)
def test_any_kind_of_array_gives_the_same_result_each_time(convert):
    model, image = zoo.model_of(zoo.plain), zoo.noise(9, 14)
    for _ in range(2):
        np.testing.assert_allclose(model.predict(convert(image)), model.predict(image), atol=1e-5)


def test_statistics_come_from_the_whole_image_and_leave_out_nan(caplog):
    image = np.arange(1200, dtype=np.float32).reshape(30, 40)
    image[3, 4] = np.nan
    output = new_model(zoo.passing(), method="zscore", activation="none").predict(image, tile=8)
    expected = np.nan_to_num((image - np.nanmean(image)) / np.nanstd(image)) * 10 - 5
    np.testing.assert_allclose(output[..., 0], expected, atol=1e-4)
    assert "NaN or infinity in 1 of its pixels" in caplog.text


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3)), "8×8×3, but tiny takes H×W, H×W×1 or N×H×W×1"),
        (np.zeros((2, 1, 8, 8)), "channels last"),
        (np.zeros(8), "but tiny takes"),
        (np.zeros((0, 8)), "no pixels"),
        (np.zeros((8, 8), complex), "real numbers"),
        (np.full((8, 8), np.nan), "no finite pixel"),
        ([[1, 2], [3]], "one array"),
        ("image.png", "Read the file first"),
    ],
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises(unetcl.InputError, match=message):
        zoo.model_of(zoo.plain).segment(image)


@pytest.mark.parametrize("option", [{"threshold": np.nan}, {"threshold": [1]}, {"tile": 0}, {"resize": True}])
def test_a_wrong_option_is_refused(option):
    with pytest.raises(unetcl.InputError):
        zoo.model_of(zoo.plain).segment(zoo.noise(8, 8), **option)


def test_a_threshold_serves_one_class_or_two():
    image = zoo.noise(12, 16)
    for model in zoo.model_of(zoo.half_size), zoo.model_of(zoo.residual):
        foreground = model.predict(image)[..., -1]
        step, threshold = 12 // len(foreground), float(np.median(foreground))
        mask = model.segment(image, threshold=threshold)
        np.testing.assert_array_equal(mask[::step, ::step], foreground > np.float32(threshold))
    with pytest.raises(unetcl.InputError, match="3 classes"):
        zoo.model_of(zoo.attention).segment(image, threshold=0.5)


def test_more_classes_than_a_mask_holds_are_refused():
    net = RandomGraph(1)
    net.conv(net.input, 257)
    assert new_model(net.graph()).predict(zoo.noise(2, 3)).shape == (2, 3, 257)
    with pytest.raises(unetcl.InputError, match="257 classes"):
        new_model(net.graph()).segment(zoo.noise(2, 3))


def test_tta_is_the_mean_over_four_flips():
    model, image = zoo.model_of(zoo.plain), zoo.noise(13, 18)
    flips = [np.flip(model.predict(np.flip(image, axes)), axes) for axes in [(), (0,), (1,), (0, 1)]]
    np.testing.assert_allclose(model.predict(image, tta=True), np.mean(flips, 0), atol=1e-6)


def test_resize_runs_at_the_trained_size_and_scales_the_mask_back(monkeypatch):
    model = new_model(zoo.passing(), trained_size=(8, 12))
    runs = watch(model, monkeypatch)
    image = np.zeros((32, 36), np.uint8)
    image[:, 12:] = 255
    np.testing.assert_array_equal(model.segment(image, resize=True), image > 0)
    assert runs[0][0].shape == (1, 8, 12, 1)
    assert model.predict(image, resize=True).shape == (8, 12, 1)


@pytest.mark.parametrize("shape", [(1, 150, 130, 1), (9, 40, 40, 1)])
def test_a_device_that_runs_out_of_memory_gets_smaller_tiles_or_batches(shape, monkeypatch, caplog):
    model, images = new_model(zoo.plain()), zoo.noise(*shape)
    expected = model.predict(images)
    runs = watch(model, monkeypatch, most_pixels=9000)
    np.testing.assert_allclose(model.predict(images), expected, atol=1e-5)
    assert len(runs) > 1 and "ran out of memory" in caplog.text


def test_a_device_with_no_room_at_all_is_an_error(monkeypatch):
    watch(model := new_model(zoo.plain()), monkeypatch, most_pixels=0)
    with pytest.raises(unetcl.DeviceError, match="too little memory"):
        model.segment(zoo.noise(100, 100))


def test_threads_share_a_model(device):
    model = zoo.model_of(zoo.plain, device)
    images = [zoo.noise(20 + seed % 5, 30 + seed % 3, seed=seed) for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(model.predict, images))
    for image, output in zip(images, outputs, strict=True):
        np.testing.assert_array_equal(output, model.predict(image))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang(device):
    import signal

    model, image = zoo.model_of(zoo.plain, device), zoo.noise(8, 8)
    model.segment(image)
    if not (child := os.fork()):
        signal.alarm(60)
        refused = 0
        try:
            for pixels in image, zoo.noise(9, 9):
                with pytest.raises(unetcl.DeviceError, match="spawn"):
                    model.segment(pixels)
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_a_model_says_why_it_cannot_be_pickled():
    with pytest.raises(unetcl.InputError, match="in each process"):
        pickle.dumps(zoo.model_of(zoo.plain))


def test_changing_sizes_leave_memory_flat_and_the_bits_the_same(device, monkeypatch):
    """A short form of scripts/checks/soak.py, with caches that fill sooner."""
    opencl = "backends.opencl.engine._PLANS_KEPT", "backends.opencl.planning.planner._FUSIONS_KEPT"
    for name in "segment.segmenter._ROUTES_KEPT", "segment.budget._CHOICES_KEPT", *opencl:
        monkeypatch.setattr(f"unetcl.{name}", 4)
    model, probe = new_model(zoo.passing(zoo.POOL), device), zoo.noise(50, 50)
    first, held = model.predict(probe), []
    for height in 10, 20, 30:
        for width in range(10, 49):
            model.predict(np.zeros((height, width), np.uint8))
        assert model.predict(probe).tobytes() == first.tobytes()
        held.append((live_objects(), sum(buffer.size for buffer in model._engine._pool.buffers)))
    assert held[2][0] < held[0][0] + 39 and held[2][1] == held[0][1]
