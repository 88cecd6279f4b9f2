import cv2
import numpy as np
import pytest
import tifffile

from tests.images.files import Pillow, noise, read, save_geotiff, save_map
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


@pytest.mark.parametrize(
    ("save", "dtype"),
    [(save_geotiff, np.uint8), (tifffile.imwrite, np.uint16), (tifffile.imwrite, np.float32)],
)
def test_a_fourth_band_that_is_only_marked_as_alpha_is_data(tmp_path, save, dtype):
    pixels = noise(20, 30, 4, dtype=dtype)
    save(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    with pytest.raises(InputError, match="has 4 channels, but the model takes 3"):
        read(tmp_path / "a.tif")
    pixels[..., 3] = 1 if dtype == np.float32 else np.iinfo(dtype).max
    pixels[0, :, 3] = 0
    save(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(read(tmp_path / "a.tif")[0, 1:], pixels[1:, :, :3])


@pytest.mark.parametrize(
    "description",
    [
        '{"shape": [50, 60]}',
        '{"shape": [7, 20, 30]}',
        "ImageJ=1.54f\nimages=7\nslices=7\n",
        "ImageJ=1.54f\nunit=?\n",
    ],
)
@pytest.mark.parametrize("compression", [None, "tiff_adobe_deflate"])
def test_a_description_that_an_editor_left_stale_does_no_harm(tmp_path, description, compression):
    Pillow.fromarray(grey := noise(20, 30)).save(
        tmp_path / "a.tif", description=description, compression=compression
    )
    assert np.array_equal(read(tmp_path / "a.tif", 1), grey[None, ..., None])


@pytest.mark.parametrize("lost", [1, 700, 1500])
def test_a_one_page_imagej_stack_that_is_cut_short(tmp_path, lost):
    STACKS["imagej, one page"](path := tmp_path / "a.tif", noise(4, 20, 30))
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(InputError, match="cut short"):
        read(path, 1)


def test_a_broken_vendor_tag_does_no_harm(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", grey := noise(6, 7), extratags=[(65000, "s", 0, "some notes")]
    )
    with tifffile.TiffFile(path) as file:
        entry = file.pages[0].tags[65000].offset
    data = bytearray(path.read_bytes())
    data[entry + 8 : entry + 12] = b"\x7f" * 4
    path.write_bytes(data)
    assert np.array_equal(read(path, 1)[0, ..., 0], grey)


def test_one_file_of_an_ome_set_is_read_alone(tmp_path):
    planes = noise(2, 6, 7)
    parts = "".join(
        f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="{z}.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    for z, plane in enumerate(planes):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels DimensionOrder="XYZCT" '
            f'Type="uint8" SizeX="7" SizeY="6" SizeZ="2" SizeC="1" SizeT="1">{parts}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"{z}.tif", plane, description=xml, metadata=None)
    assert np.array_equal(read(tmp_path / "1.tif", 1), planes[1:, ..., None])


@pytest.mark.parametrize("dtype", ["f4", "u2"])
@pytest.mark.parametrize("compression", ["lzw", "zstd"])
def test_predictors(tmp_path, dtype, compression):
    values = noise(40, 50, dtype=dtype)
    tifffile.imwrite(
        tmp_path / "a.tif", values, compression=compression, tile=(16, 32), byteorder=">", predictor=True
    )
    assert np.array_equal(read(tmp_path / "a.tif", 1)[0, ..., 0], values)


def test_the_alpha_that_opencv_leaves_unmarked(tmp_path):
    pixels = noise(12, 16, 3)
    cv2.imwrite(str(tmp_path / "a.tif"), cv2.cvtColor(pixels, cv2.COLOR_RGB2BGRA))
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[0], pixels)


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_lerc_keeps_the_nan_of_each_band(tmp_path, interleave):
    if interleave == "pixel" and not pytest.importorskip("rasterio.env").GDALVersion.runtime().at_least(
        "3.10"
    ):
        pytest.skip("this GDAL cannot read back what it writes for bands whose gaps differ")
    bands = np.where(noise(3, 40, 50) < 30, np.nan, noise(3, 40, 50, seed=1)).astype("f4")
    bands[:, :5] = np.nan
    for values in bands, np.where(np.isnan(bands[0]), np.nan, np.nan_to_num(bands)):
        tiles = {"tiled": True, "blockxsize": 32, "blockysize": 16}
        save_map(tmp_path / "a.tif", values, compress="LERC", interleave=interleave, **tiles)
        np.testing.assert_array_equal(read(tmp_path / "a.tif")[0], np.moveaxis(values, 0, 2))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("cores", [1, 5, 64])
def test_rows_of_tiles_are_joined_alike_by_opencv(tmp_path, monkeypatch, dtype, planar, cores):
    monkeypatch.setattr("unetcl.images.colour._WORTH_OPENCV", 0)
    monkeypatch.setattr("unetcl.images.chunks._cores", lambda: cores)
    pixels = noise(70, 100, 3, dtype=dtype)
    stored = pixels if planar == "contig" else np.moveaxis(pixels, 2, 0)
    how = {"tile": (16, 16), "compression": "zlib", "photometric": "rgb", "planarconfig": planar}
    tifffile.imwrite(tmp_path / "a.tif", stored, **how)
    with open_image(tmp_path / "a.tif", 3) as image:
        for box in (0, 0, 70, 100), (5, 15, 49, 81), (17, 3, 18, 99), (1, 20, 69, 21), (15, 15, 17, 49):
            assert np.array_equal(image.read(0, Window(*box)), pixels[box[0] : box[2], box[1] : box[3]])
