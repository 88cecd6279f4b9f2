"""What holds for every format."""

import struct
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.images.files import LOSSLESS, Pillow, as_shown, noise, pillow, read, save_oriented, tiff
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.images.detect import is_image_name
from unetcl.images.read import open_image

EVERY_KIND = LOSSLESS | {
    "baseline.jpg": pillow("JPEG"),
    "progressive.jpg": pillow("JPEG", progressive=True),
    "plain.gif": pillow("GIF"),
    "stack.tif": lambda path, rgb: tifffile.imwrite(path, np.stack([rgb] * 3), photometric="rgb"),
    "imagej.tif": lambda path, rgb: tifffile.imwrite(path, np.stack([rgb[..., 0]] * 3), imagej=True),
    "ome.tif": lambda path, rgb: tifffile.imwrite(
        path, np.stack([rgb[..., 0]] * 5), ome=True, metadata={"axes": "ZYX"}
    ),
    "pages.tif": lambda path, rgb: Pillow.fromarray(rgb).save(
        path,
        "TIFF",
        save_all=True,
        append_images=[Pillow.fromarray(rgb)] * 2,
        compression="tiff_adobe_deflate",
    ),
}


@pytest.mark.parametrize("name", LOSSLESS)
@pytest.mark.parametrize("size", [(101, 75), (5, 7), (1, 1)])
def test_one_picture_reads_alike_from_every_format(tmp_path, name, size):
    rgb = noise(*size, 3)
    LOSSLESS[name](tmp_path / name, rgb)
    assert np.array_equal(read(tmp_path / name), rgb[None])
    is_array = "npy" in name  # already in the model's order
    assert np.array_equal(read(tmp_path / name, order="bgr")[0], rgb if is_array else rgb[..., ::-1])


@pytest.mark.parametrize("name", [name for name in LOSSLESS if name.endswith(("tif", "npy", "plain.png"))])
@given(height=st.integers(4, 120), width=st.integers(4, 120), data=st.data())
@settings(max_examples=8)
def test_windows_are_slices_of_the_whole(tmp_path_factory, name, height, width, data):
    rgb, path = noise(height, width, 3), tmp_path_factory.mktemp("windows") / name
    LOSSLESS[name](path, rgb)
    with open_image(path, 3) as image:
        for _ in range(4):
            top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
            bottom, right = data.draw(st.integers(top + 1, height)), data.draw(st.integers(left + 1, width))
            assert np.array_equal(
                image.read(0, Window(top, left, bottom, right)), rgb[top:bottom, left:right]
            )


@pytest.mark.parametrize("name", ["deflate.tif", "plain.tif", "tiled.tif", "hwc.npy"])
def test_threads_share_one_image(tmp_path, name):
    rgb = noise(200, 300, 3)
    LOSSLESS[name](tmp_path / name, rgb)
    windows = [Window(y, x, y + 40, x + 30) for y in range(0, 160, 13) for x in range(0, 270, 29)]
    with open_image(tmp_path / name, 3) as image, ThreadPoolExecutor(4) as pool:
        for (top, left, bottom, right), piece in zip(
            windows, pool.map(lambda w: image.read(0, w), windows), strict=True
        ):
            assert np.array_equal(piece, rgb[top:bottom, left:right])


@pytest.mark.parametrize("name", ["plain.tif", "tiled.tif", "planar-tiled.tif", "hwc.npy", "fortran.npy"])
def test_a_window_takes_memory_for_itself_only(tmp_path, name):
    LOSSLESS[name](tmp_path / name, np.zeros((600, 2000, 3), np.uint8))
    with open_image(tmp_path / name, 3) as image:
        tracemalloc.start()
        image.read(0, Window(100, 100, 200, 200))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 600 * 2000 * 3 / 10


def test_pieces_cover_a_wide_frame_once(tmp_path):
    grey = noise(300, 5000)
    np.save(tmp_path / "a.npy", grey)
    with open_image(tmp_path / "a.npy", 1) as image:
        pieces = list(image.pieces())
    assert len(pieces) > 2
    assert np.array_equal(sum(np.bincount(piece.ravel()) for piece in pieces), np.bincount(grey.ravel()))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_orientation_is_as_displayed(tmp_path, name, orientation):
    path, rgb = tmp_path / name, noise(40, 60, 3)
    save_oriented(path, rgb, orientation, lossless=True)
    save_oriented(tmp_path / "twin.png", rgb, orientation)
    shown = as_shown(path if name == "a.jpg" else tmp_path / "twin.png")
    assert shown.shape[:2] == ((60, 40) if orientation > 4 else (40, 60))
    np.testing.assert_allclose(read(path)[0], shown, atol=name == "a.jpg")
    with open_image(path, 3) as image:
        assert np.array_equal(image.read(0, Window(3, 5, 20, 31)), image.read()[3:20, 5:31])


@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_file_cut_short_is_refused_or_has_lost_nothing(tmp_path, name, capfd):
    path = tmp_path / name
    EVERY_KIND[name](path, noise(21, 30, 3))
    whole, data = read(path), path.read_bytes()
    for length in {*range(0, len(data), len(data) // 23), *range(len(data) - 40, len(data), 3)}:
        path.write_bytes(data[:length])
        try:
            assert np.array_equal(read(path), whole), length
            assert length > 0.8 * len(data)  # only padding or spare tags can go unnoticed
        except InputError as error:
            assert name in str(error)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", EVERY_KIND)
def test_damage_gives_pixels_or_a_clear_error(tmp_path, name):
    path, random = tmp_path / name, np.random.default_rng(1)
    EVERY_KIND[name](path, noise(21, 30, 3))
    original = np.fromfile(path, np.uint8)
    for _ in range(20):
        data = original.copy()
        data[random.integers(-150, 250, 2)] = random.integers(0, 256, 2)
        data.tofile(path)
        try:
            with open_image(path, 3) as image:
                assert next(image.pieces(image.frames - 1)).shape[2] == 3
        except InputError as error:
            assert name in str(error)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "is empty"), (b"BMW owners' club, minutes", "not an image"), (b"\0\0\0\x18ftypheic", "HEIC")],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, words):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read(tmp_path / "a.png")


def test_a_missing_file_and_a_folder_are_input_errors(tmp_path):
    for path in tmp_path / "none.png", tmp_path:
        with pytest.raises(InputError, match="cannot be read"):
            read(path)


def test_sizes_past_the_limits_are_refused_from_the_header(tmp_path):
    pillow("PNG")(tmp_path / "a.png", noise(4, 4, 3))
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 40000, 40000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (10**6,) * 2}
        )
    tiff(tile=(16, 16), metadata=None)(tmp_path / "a.tif", noise(16, 16, 3))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(2_000_000)
    for name in "a.png", "a.npy", "a.tif":
        with pytest.raises(InputError, match=r"too large.*limit"):
            read(tmp_path / name)


def test_a_whole_slide_is_within_the_limits(tmp_path):
    tile = zlib.compress(bytes([7]) * 2048**2)
    tiles = (tile if index == 98 * 49 - 1 else None for index in range(98 * 49))
    tifffile.imwrite(
        tmp_path / "a.tif",
        (each or b"" for each in tiles),
        shape=(100_000, 200_000),
        dtype="u1",
        tile=(2048, 2048),
        compression="zlib",
    )
    with open_image(tmp_path / "a.tif", 1) as image:
        assert image.read(0, Window(99_990, 199_990, 100_000, 200_000)).tolist() == [[[7]] * 10] * 10
        assert not image.read(0, Window(0, 0, 10, 10)).any()  # a tile that the sparse file leaves out


def test_image_names():
    assert all(map(is_image_name, ["a.PNG", "b.ome.tif", "c.jpeg", "d.npy"]))
    assert not any(map(is_image_name, ["run.json", "png", "a.png.txt"]))


def test_a_png_its_mask_and_its_overlay_load_no_heavy_library(tmp_path):
    pillow("PNG")(tmp_path / "a.png", noise(8, 8, 3))
    script = """
import sys, pathlib
from unetcl.segment import preprocess
from unetcl.images import overlay, read, write
path = pathlib.Path(sys.argv[1])
pixels = read.open_image(path, 3).read()
write.write_mask(path, pixels[..., 0], 1)
overlay.write_overlay(path, pixels, "rgb", pixels[..., 0])
print({"cv2", "tifffile", "nibabel", "rasterio", "zarr"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.png"], text=True) == "set()\n"
