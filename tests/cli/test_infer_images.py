"""Every kind of image file through `unetcl infer`, with a model whose answer can be worked out by hand."""

import csv
import json

import cv2
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from tests.images.files import GEOTAGS, LOSSLESS, Pillow, as_shown, noise, save_geotiff, save_oriented
from unetcl.cli import main
from unetcl.formats.source import Source
from unetcl.formats.store import write_store
from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph


def weights(channels, classes):
    """Each row sums to 0 or has one entry, so that about half of any picture is foreground."""
    values = np.random.default_rng(1).normal(size=(classes, channels))
    return (values - values.mean(1, keepdims=True) * (channels > 1)).astype(np.float32)


def logits(scaled, classes=1):
    return (scaled - 0.5) @ weights(scaled.shape[-1], classes).T + 0.01


def expected_mask(pixels):
    return np.where(logits(pixels / 255)[..., 0] > 0, 255, 0)


@pytest.fixture
def infer(tmp_path, monkeypatch):
    """Runs a model of stride 4, which pads like a U-Net but whose logits are `logits` of each pixel."""
    monkeypatch.chdir(tmp_path)

    def run(*args, channels=3, classes=1, status=0):
        net, mix = RandomGraph(channels), weights(channels, classes)
        coarse = net.add(
            ops.Resize("nearest", (4.0, 4.0)), net.add(ops.Pool("max", (4, 4), (4, 4)), net.input)
        )
        kernel = np.concatenate([mix, 0 * mix], 1)[..., None, None]
        net.add(ops.Conv(kernel, 0.01 - mix.sum(1) / 2), net.add(ops.Concat(), net.input, coarse))
        if not (folder := tmp_path / f"model-{channels}-{classes}").exists():
            write_store(Source("mix", net.graph(), "a test's"), folder)
        options = ["-w", str(folder), "--device", "numpy", "--no-dump"]
        result = CliRunner().invoke(main, ["infer", *options, *args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr

    return run


def mask(name="a"):
    with Pillow.open(f"results/{name}_mask.png") as image:
        return np.array(image)


def output(name="a"):
    return np.load(f"results/{name}_prob.npy")


RAW = ("--probabilities", "--activation", "none")


@pytest.mark.parametrize("size", [(101, 75), (5, 7), (1, 1)])
@pytest.mark.parametrize("tiles", [(), ("--tile", "32")])
def test_the_mask_has_the_images_size_and_is_not_shifted(infer, size, tiles):
    Pillow.fromarray(rgb := noise(*size, 3)).save("a.png")
    infer("a.png", *tiles)
    assert np.array_equal(mask(), expected_mask(rgb))
    with Pillow.open("results/a_overlay.png") as overlay:
        assert np.array_equal(np.array(overlay)[mask() == 0], rgb[mask() == 0])


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_format_gives_the_same_mask(infer, tmp_path, name):
    LOSSLESS[name](tmp_path / name, rgb := noise(37, 50, 3))
    infer(name)
    assert np.array_equal(mask(name.rpartition(".")[0]), expected_mask(rgb))


def test_files_are_put_in_the_models_order_and_arrays_are_in_it(infer):
    Pillow.fromarray(rgb := noise(9, 11, 3)).save("a.png")
    np.save("b.npy", rgb[..., ::-1])
    infer("a.png", "b.npy", "--channel-order", "bgr")
    assert np.array_equal([mask("a"), mask("b")], [expected_mask(rgb[..., ::-1])] * 2)


@pytest.mark.parametrize("method", ["zf", "unit", "zscore", "minmax", "percentile", "imagenet"])
def test_sixteen_bits_give_what_eight_do(infer, method):
    cv2.imwrite("a.png", pixels := noise(20, 30, 3))
    cv2.imwrite("b.png", pixels * np.uint16(257))
    assert "12-bit" not in infer("a.png", "b.png", "--preprocess", method, *RAW)
    np.testing.assert_allclose(output("a"), output("b"), atol=1e-5)
    assert np.array_equal(mask("a"), mask("b"))


def test_twelve_bits_keep_their_depth_with_a_warning(infer):
    tifffile.imwrite("a.tif", values := noise(20, 30, dtype=np.uint16) >> 4)
    assert "fill little of the range" in infer("a.tif", *RAW, channels=1)
    np.testing.assert_allclose(output(), logits(values[..., None] / 65535), atol=1e-6)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["RGBA", "L", "LA", "P", "CMYK", "white is zero"])
def test_the_model_sees_what_a_viewer_shows(infer, channels, mode):
    name = "a.png" if mode in ("RGBA", "L", "LA", "P") else "a.tif"
    if mode == "white is zero":
        tifffile.imwrite(name, noise(9, 11), photometric="miniswhite")
    else:
        Pillow.fromarray(noise(9, 11, 4)).convert(mode).save(name)
    infer(name, *RAW, channels=channels)
    shown = as_shown(name, "RGB" if channels == 3 else "L")
    np.testing.assert_allclose(output(), logits(shown / 255), atol=np.abs(weights(channels, 1)).sum() / 250)


@pytest.mark.parametrize("bands", [4, 20])
def test_bands(infer, bands):
    tifffile.imwrite("a.tif", pixels := noise(20, 30, bands), photometric="minisblack", planarconfig="contig")
    infer("a.tif", channels=bands)
    assert np.array_equal(mask(), expected_mask(pixels))
    error = infer("a.tif", status=2)
    assert f"a.tif has {bands} channels, but the model takes 3. Choose with --channels" in error
    infer("a.tif", "--channels", "3,1,0")
    assert np.array_equal(mask(), expected_mask(pixels[..., [3, 1, 0]]))


def test_the_mask_lines_up_with_a_rotated_photo(infer):
    rgb = np.full((40, 60, 3), (255, 0, 0), np.uint8)
    rgb[:16, :32] = 0, 255, 255
    save_oriented("a.jpg", rgb, 6, subsampling=0)
    infer("a.jpg")
    assert mask().shape == (60, 40)
    assert np.array_equal(mask(), expected_mask(np.rot90(rgb, -1)))
    assert mask()[0, 0] != mask()[0, -1]


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}])
def test_three_pages_give_a_stack_of_three_masks(infer, options):
    pages = noise(3, 20, 30)
    tifffile.imwrite("a.tif", pages, photometric="minisblack", metadata={"axes": "ZYX"}, **options)
    infer("a.tif", "--objects", "--threshold", "0", *RAW, channels=1)
    with tifffile.TiffFile("results/a_mask.tif") as file:
        assert file.series[0].axes == "ZYX"
        assert np.array_equal(file.asarray(), expected_mask(pages[..., None]))
    np.testing.assert_allclose(output(), logits(pages[..., None] / 255), atol=1e-6)
    with open("results/a_objects.csv", newline="") as table:
        area = sum(int(row["area"]) for row in csv.DictReader(table) if row["frame"] == "2")
    assert area == np.count_nonzero(expected_mask(pages[2, ..., None]))


def test_a_geotiff_gets_a_georeferenced_mask(infer):
    save_geotiff("a.tif", rgb := noise(40, 70, 3), tile=(16, 16), compression="zlib")
    infer("a.tif", "--tile", "32")
    with Pillow.open("results/a_mask.tif") as image:
        assert [image.tag_v2[code] for code, *_ in GEOTAGS] == [value for *_, value in GEOTAGS]
        assert np.array_equal(image, expected_mask(rgb))


def test_a_microscope_image_keeps_its_pixel_size(infer):
    tifffile.imwrite("a.tif", noise(20, 30), imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    infer("a.tif", channels=1)
    with tifffile.TiffFile("results/a_mask.tif") as file:
        assert (file.pages[0].resolution, file.imagej_metadata["unit"]) == ((4, 4), "um")


@pytest.mark.parametrize("tiles", [(), ("--tile", "8")])
def test_a_nan_is_left_out_filled_and_reported(infer, tiles):
    values = noise(20, 30, dtype=np.float32)
    values[3, 4] = np.nan
    tifffile.imwrite("a.tif", values)
    assert "NaN or infinity in 1 " in infer("a.tif", "--preprocess", "zscore", *RAW, *tiles, channels=1)
    scaled = np.nan_to_num((values - np.nanmean(values)) / np.nanstd(values))
    np.testing.assert_allclose(output(), logits(scaled[..., None]), atol=1e-5)


def test_a_constant_image_under_z_scoring_is_finite(infer):
    tifffile.imwrite("a.tif", np.full((9, 11), 700, np.uint16))
    infer("a.tif", "--preprocess", "zscore", *RAW, channels=1)
    np.testing.assert_allclose(output(), logits(np.zeros((9, 11, 1))), atol=1e-6)


def test_arrays_are_read_by_shape(infer):
    np.save("a.npy", grey := noise(9, 11))
    infer("a.npy", channels=1)
    assert np.array_equal(mask(), expected_mask(grey[..., None]))
    np.save("b.npy", batch := noise(2, 3, 9, 11))
    infer("b.npy")
    assert np.array_equal(tifffile.imread("results/b_mask.tif"), expected_mask(np.moveaxis(batch, 1, 3)))
    np.save("c.npy", noise(3, 9, 3))
    assert "ambiguous" in infer("c.npy", status=2)
    np.save("d.npy", np.full((9, 11), np.nan))
    assert "no finite pixel" in infer("d.npy", "--preprocess", "none", status=2)


def test_several_classes_give_a_palette_that_evaluate_reads(infer):
    Pillow.fromarray(rgb := noise(20, 30, 3)).save("a.png")
    infer("a.png", "--probabilities", classes=5)
    expected = logits(rgb / 255, 5).argmax(-1)
    with Pillow.open("results/a_mask.png") as image:
        assert image.mode == "P"
        assert np.array_equal(image, expected)
    Pillow.fromarray(expected.astype(np.uint8)).save("a_truth.png")
    scores = json.loads(CliRunner().invoke(main, ["evaluate", "results", ".", "--json"]).stdout)
    dice = {each["class"]: each["pooled"]["dice"] for each in scores["classes"]}
    assert dice == dict.fromkeys(set(expected.ravel().tolist()) - {0}, 1)
    assert scores["unmatched_predictions"] == scores["unmatched_truth"] == []


def test_a_truncated_file_gets_no_mask_and_the_rest_do(infer, tmp_path):
    for name in "a.png", "b.jpg":
        Pillow.fromarray(noise(40, 60, 3)).save(name)
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:-300])
    assert "b.jpg is damaged or cut short" in infer("a.png", "b.jpg", status=1)
    assert [path.name for path in tmp_path.glob("results/*_mask.*")] == ["a_mask.png"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--mean 123.7,116.3,103.5 --std 58,57,57", "none"),
        ("--std 255", "none"),
        ("--preprocess imagenet --mean 0.485,0.456,0.406", "unit"),
        ("--preprocess none --mean 123.7,116.3,103.5 --std 58,57,57", None),
        ("--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225", None),
    ],
)
def test_a_mean_that_would_scale_twice_gets_one_notice(infer, flags, advice):
    for name, side in ("a", 8), ("b", 12):
        Pillow.new("RGB", (side, side), "red").save(f"{name}.png")
    notices = infer("a.png", "b.png", *flags.split())
    assert notices.count("apply after") == bool(advice)
    assert not advice or f"use --preprocess {advice}." in notices
