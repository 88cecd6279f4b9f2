import numpy as np
import pytest
import tifffile

from tests.images.files import Pillow, noise, read
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.images import tiff_pages
from unetcl.images.read import open_image


def by_pillow(path, pages):
    first, *rest = map(Pillow.fromarray, pages)
    first.save(path, save_all=True, append_images=rest)


def page_by_page(path, pages, **options):
    with tifffile.TiffWriter(path) as file:
        for index, page in enumerate(pages):
            file.write(page, compression="zlib" if index % 2 else None, **options)


STACKS = {
    "pillow": by_pillow,
    "at once": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack"),
    "tiled": lambda path, x: tifffile.imwrite(
        path, x, photometric="minisblack", tile=(16, 16), compression="zlib"
    ),
    "volume": lambda path, x: tifffile.imwrite(
        path, x, photometric="minisblack", tile=(2, 16, 16), volumetric=True
    ),
    "page by page": page_by_page,
    "bare pages": lambda path, x: page_by_page(path, x, metadata=None),
    "imagej": lambda path, x: tifffile.imwrite(path, x, imagej=True, metadata={"axes": "ZYX"}),
    "imagej, one page": lambda path, x: tifffile.imwrite(
        path, x, imagej=True, truncate=True, metadata={"axes": "TYX"}
    ),
    "ome": lambda path, x: tifffile.imwrite(path, x, ome=True, metadata={"axes": "ZYX"}),
}


@pytest.mark.parametrize("kind", STACKS)
def test_three_grey_pages_are_three_frames(tmp_path, kind):
    pages = noise(3, 20, 30)
    STACKS[kind](tmp_path / "a.tif", pages)
    assert np.array_equal(read(tmp_path / "a.tif", 1), pages[..., None])
    assert np.array_equal(read(tmp_path / "a.tif", 3), np.repeat(pages[..., None], 3, -1))


@pytest.mark.parametrize(
    ("flavour", "axes"),
    [
        ("imagej", "TZCYX"),
        ("imagej", "CYX"),
        ("imagej", "ZYXS"),
        ("ome", "CZTYX"),
        ("ome", "TCYX"),
        ("shaped", "ZYXC"),
    ],
)
def test_named_axes_are_honoured(tmp_path, flavour, axes):
    sizes = {"T": 2, "Z": 4, "C": 3, "S": 3, "Y": 10, "X": 12}
    data = noise(*(sizes[axis] for axis in axes))
    options = {"photometric": "rgb" if "S" in axes else "minisblack", flavour: True}
    tifffile.imwrite(tmp_path / "a.tif", data, metadata={"axes": axes}, **options)
    expected = np.moveaxis(data, axes.replace("S", "C").index("C"), -1).reshape(-1, 10, 12, 3)
    assert np.array_equal(read(tmp_path / "a.tif"), expected)


def test_measured_channels_are_not_mixed_into_grey(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(3, 10, 12), imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match=r"has 3 channels, but the model takes 1.*--channels 0"):
        read(tmp_path / "a.tif", 1)


def test_unlabelled_pages_are_bands_for_a_model_that_takes_that_many(tmp_path):
    by_pillow(tmp_path / "a.tif", pages := noise(5, 10, 12))
    assert np.array_equal(read(tmp_path / "a.tif", 5)[0], np.moveaxis(pages, 0, 2))


def test_a_pyramid_gives_its_full_resolution(tmp_path, caplog):
    rgb = noise(64, 96, 3)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for step in 1, 2, 4:
            file.write(rgb[::step, ::step], tile=(16, 16), subfiletype=int(step > 1), metadata=None)
    assert np.array_equal(read(tmp_path / "a.tif"), rgb[None])
    assert not caplog.text


def test_pages_of_another_size_are_not_dropped_silently(tmp_path, caplog):
    by_pillow(tmp_path / "a.tif", [noise(5, 6), large := noise(20, 31)])
    assert np.array_equal(read(tmp_path / "a.tif", 1)[0, ..., 0], large)
    assert "only the largest" in caplog.text


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("byteorder", "<>")
def test_other_number_types_become_float32(tmp_path, dtype, byteorder):
    values = (noise(6, 7).astype(int) - 128 * (dtype != "u4")).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, byteorder=byteorder)
    pixels = read(tmp_path / "a.tif", 1)
    assert pixels.dtype == np.float32
    assert np.array_equal(pixels[0, ..., 0], values)


def test_nan_and_nodata_are_missing(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.float32([[np.nan, -9999, 5]]), extratags=[(42113, "s", 0, "-9999")]
    )
    np.testing.assert_array_equal(read(tmp_path / "a.tif", 1).ravel(), [np.nan, np.nan, 5])


@pytest.mark.parametrize("options", [{"tile": (32, 32)}, {"rowsperstrip": 16}])
def test_jpeg_compression_gives_rgb(tmp_path, options):
    pytest.importorskip("imagecodecs")
    tifffile.imwrite(
        tmp_path / "a.tif", np.full((40, 50, 3), (200, 30, 90), np.uint8), compression="jpeg", **options
    )
    np.testing.assert_allclose(
        read(tmp_path / "a.tif")[0, :38, :48], np.full((38, 48, 3), (200, 30, 90)), atol=2
    )


def test_raw_ycbcr_gives_rgb(tmp_path):
    Pillow.new("RGB", (8, 6), (200, 30, 90)).convert("YCbCr").save(tmp_path / "a.tif")
    np.testing.assert_allclose(read(tmp_path / "a.tif")[0], np.full((6, 8, 3), (200, 30, 90)), atol=2)


def test_strips_wider_than_what_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff_pages, "_BAND_BYTES", 1000)
    tifffile.imwrite(tmp_path / "a.tif", grey := noise(40, 200), compression="zlib", rowsperstrip=3)
    with open_image(tmp_path / "a.tif", 1) as image:
        for top, left in np.ndindex(2, 10):
            piece = image.read(0, Window(top * 20, left * 20, top * 20 + 20, left * 20 + 20))
            assert np.array_equal(piece[..., 0], grey[top * 20 :, left * 20 :][:20, :20])


def test_an_unknown_compression_is_named(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(6, 7))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(32809)
    with pytest.raises(InputError, match="compression THUNDERSCAN"):
        read(tmp_path / "a.tif")
