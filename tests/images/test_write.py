import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.images.files import GEOTAGS, Pillow, noise, save_geotiff
from unetcl.images.overlay import write_overlay
from unetcl.images.read import open_image
from unetcl.images.write import (
    mask_suffix,
    mask_writer,
    probability_writer,
    write_mask,
)


def mask_of(source, classes=1):
    """Writes a mask for the image file, and gives its path and what it should hold."""
    with open_image(source, 1, pick=[0]) as image:
        mask = noise(image.frames, image.height, image.width) % max(classes, 2)
        path = source.with_name("mask" + mask_suffix(image))
        write_mask(path, mask, classes, image.metadata)
    return path, mask * 255 if classes == 1 else mask


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_one_class_is_black_and_white(tmp_path, name):
    write_mask(tmp_path / name, mask := noise(300, 7) % 2, 1)
    with Pillow.open(tmp_path / name) as image:
        assert image.mode == "L"
        assert np.array_equal(image, mask * 255)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("classes", [2, 5, 256])
def test_several_classes_have_exact_numbers_and_visible_colours(tmp_path, name, classes):
    write_mask(tmp_path / name, mask := np.arange(classes, dtype=np.uint8)[None], classes)
    with Pillow.open(tmp_path / name) as image:
        assert image.mode == "P"
        assert np.array_equal(image, mask)
        colours = np.array(image.convert("RGB"))[0]
    assert len(np.unique(colours, axis=0)) == classes
    assert colours[1:].max(1).min() > 150


@given(
    size=st.sampled_from([(1, 1), (300, 70), (513, 256), (260, 4100), (4100, 200), (2100, 2000)]),
    tile=st.sampled_from([96, 256, 300]),
    name=st.sampled_from(["a.png", "a.tif"]),
    shuffle=st.booleans(),
)
@settings(max_examples=20)
def test_pieces_in_any_order_make_the_whole(tmp_path_factory, size, tile, name, shuffle):
    folder, mask = tmp_path_factory.mktemp("pieces"), noise(*size) % 3
    values = np.dstack([mask, mask / 4]).astype(np.float32)
    corners = [(top, left) for top in range(0, size[0], tile) for left in range(0, size[1], tile)]
    with (
        mask_writer(folder / name, size, 3) as masks,
        probability_writer(folder / "a.npy", values.shape) as floats,
    ):

        def write(corner):
            masks(mask[corner[0] :, corner[1] :][:tile, :tile], *corner)
            floats(values[corner[0] :, corner[1] :][:tile, :tile], *corner)

        with ThreadPoolExecutor(3) as pool:
            list(
                pool.map(
                    write, np.random.default_rng(0).permutation(corners).tolist() if shuffle else corners
                )
            )
    with Pillow.open(folder / name) as image:
        assert np.array_equal(image, mask)
    assert np.array_equal(np.load(folder / "a.npy"), values)


def test_a_stack_of_probabilities(tmp_path):
    with probability_writer(tmp_path / "a.npy", (3, 4, 5, 2)) as write:
        write(values := noise(3, 4, 5, 2, dtype=np.float32))
    assert np.array_equal(np.load(tmp_path / "a.npy"), values)


def test_a_large_mask_is_never_held_whole(tmp_path):
    write_mask(tmp_path / "first.tif", piece := np.ones((512, 512), np.uint8), 1)  # imports the TIFF writer
    tracemalloc.start()
    with mask_writer(tmp_path / "a.tif", (16384, 8192), 1) as write:
        for row, column in np.ndindex(32, 16):
            write(piece, row * 512, column * 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16384 * 8192 / 20
    assert tifffile.imread(tmp_path / "a.tif").min() == 255


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, ValueError])
def test_an_unfinished_file_never_appears(tmp_path, name, fault):
    (path := tmp_path / name).write_text("older")
    writer = probability_writer(path, (600, 9, 1)) if name == "a.npy" else mask_writer(path, (600, 9), 1)
    with pytest.raises(fault), writer as write:
        write(np.ones((300, 9), np.uint8))
        if fault is KeyboardInterrupt:
            raise fault
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize(
    ("size", "suffix"), [((8192, 8192), ".png"), ((8193, 8192), ".tif"), ((2, 40000), ".tif")]
)
def test_very_large_masks_are_tiff(tmp_path, size, suffix):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, size)
    with open_image(tmp_path / "a.npy", 1) as image:
        assert mask_suffix(image) == suffix


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("size", [(20, 30), (20, 5000)])
def test_georeferencing_is_copied_without_gdal(tmp_path, monkeypatch, byteorder, size):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    save_geotiff(tmp_path / "a.tif", noise(*size, 3), byteorder=byteorder)
    path, expected = mask_of(tmp_path / "a.tif")
    with Pillow.open(path) as image:
        assert [image.tag_v2[code] for code, *_ in GEOTAGS] == [value for *_, value in GEOTAGS]
        assert np.array_equal(image, expected[0])


@pytest.mark.parametrize("classes", [1, 4])
def test_an_imagej_stack_keeps_its_axes_and_calibration(tmp_path, classes):
    notes = {"axes": "TZCYX", "unit": "nm", "spacing": 2000}
    tifffile.imwrite(
        tmp_path / "a.tif", noise(2, 3, 2, 10, 12), imagej=True, resolution=(1 / 650, 1 / 325), metadata=notes
    )
    path, expected = mask_of(tmp_path / "a.tif", classes)
    with tifffile.TiffFile(path) as file:
        assert file.series[0].axes == "TZYX"
        assert np.array_equal(file.asarray(), expected.reshape(2, 3, 10, 12))
        assert (file.imagej_metadata["unit"], file.imagej_metadata["spacing"]) == ("um", 2)
        assert file.pages[0].resolution == pytest.approx((1 / 0.65, 1 / 0.325))


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize("axes", ["YX", "ZYX"])
def test_ome_keeps_its_axes_and_calibration(tmp_path, classes, axes):
    notes = {"axes": axes, "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "a.tif", noise(*(3, 10, 12)[-len(axes) :]), ome=True, metadata=notes)
    path, expected = mask_of(tmp_path / "a.tif", classes)
    with tifffile.TiffFile(path) as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeY"], file.series[0].axes) == (0.25, 0.5, axes)
        assert np.array_equal(file.asarray(), expected.squeeze())


@pytest.mark.parametrize(
    ("name", "dpi", "suffix"), [("a.tif", 50800, ".tif"), ("a.tif", 300, ".png"), ("a.png", 300, ".png")]
)
def test_resolution_is_kept(tmp_path, name, dpi, suffix):
    Pillow.fromarray(noise(5, 7)).save(tmp_path / name, dpi=(dpi, 2 * dpi))
    path, _ = mask_of(tmp_path / name)
    with Pillow.open(path) as image:
        assert (path.suffix, image.info["dpi"]) == (suffix, pytest.approx((dpi, 2 * dpi), rel=1e-4))


@pytest.mark.parametrize("frames", [3, 4])
def test_a_plain_stack_is_one_grey_page_a_frame(tmp_path, frames):
    np.save(tmp_path / "a.npy", noise(frames, 1, 6, 3))
    path, expected = mask_of(tmp_path / "a.npy")
    with tifffile.TiffFile(path) as file:
        assert np.array_equal([page.asarray() for page in file.pages], expected)


def test_overlay_tints_and_outlines_the_mask_only(tmp_path):
    rgb, mask = noise(300, 20, 3), np.zeros((300, 20), np.uint8)
    mask[250:260, 5:15] = 1
    write_overlay(tmp_path / "a.png", rgb[..., ::-1], "bgr", mask)
    with Pillow.open(tmp_path / "a.png") as image:
        shown = np.array(image)
    assert np.array_equal(shown[mask == 0], rgb[mask == 0])
    assert (shown[250, 5:15] == shown[259, 5]).all()
    np.testing.assert_allclose(shown[251:259, 6:14], 0.6 * rgb[251:259, 6:14] + 0.4 * shown[250, 5], atol=1)


@pytest.mark.parametrize("bands", [1, 2, 3, 20])
def test_overlay_stretches_deep_data(tmp_path, bands):
    pixels = noise(20, 30, bands, dtype=np.float32) * 16
    pixels[0, 0] = np.nan
    write_overlay(tmp_path / "a.png", pixels, "rgb", np.zeros((20, 30), np.uint8))
    with Pillow.open(tmp_path / "a.png") as image:
        np.testing.assert_allclose(np.array(image)[1:, :, 0], pixels[1:, :, 0] / 16, atol=3)


def test_a_pyramid_takes_every_second_pixel_however_the_pieces_fall(tmp_path):
    mask = noise(301, 4200) % 3
    with mask_writer(tmp_path / "a.tif", mask.shape, 3) as write:
        for top, left in product(range(0, 301, 75), range(0, 4200, 333)):
            write(mask[top : top + 75, left : left + 333], top, left)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        levels = [level.asarray() for level in file.series[0].levels]
    assert len(levels) == 5
    for number, level in enumerate(levels):
        assert np.array_equal(level, mask[:: 2**number, :: 2**number])
