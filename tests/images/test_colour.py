"""Colour, transparency, depth and bands."""

import cv2
import numpy as np
import pytest
import tifffile

from tests.images.files import Pillow, as_shown, noise, read
from unetcl.errors import InputError


def picture(mode):
    if mode in ("P", "1"):
        return Pillow.fromarray(noise(9, 13, 3)).convert(mode)
    return Pillow.frombytes(mode, (13, 9), noise(9, 13, len(mode)).tobytes())


@pytest.mark.parametrize("mode", ["RGBA", "L", "LA", "P", "1", "RGB"])
def test_png_is_what_a_viewer_shows(tmp_path, mode):
    picture(mode).save(path := tmp_path / "a.png")
    np.testing.assert_allclose(read(path)[0], as_shown(path), atol="A" in mode)
    np.testing.assert_allclose(read(path, 1)[0], as_shown(path, "L"), atol=1)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.tif", mode) for mode in ("RGBA", "L", "LA", "P", "1", "CMYK")]
    + [("a.bmp", mode) for mode in ("L", "P", "1")]
    + [("a.webp", "RGBA"), ("a.gif", "P"), ("a.pgm", "L"), ("a.pbm", "1"), ("a.jpg", "L"), ("a.jpg", "CMYK")],
)
def test_other_formats_are_what_a_viewer_shows(tmp_path, name, mode):
    picture(mode).save(path := tmp_path / name, lossless=True)
    tolerance = 2 if name == "a.jpg" else len(mode) > 1
    np.testing.assert_allclose(read(path)[0], as_shown(path), atol=tolerance)
    np.testing.assert_allclose(read(path, 1)[0], as_shown(path, "L"), atol=tolerance + 1)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_matches_pillow(tmp_path, progressive):
    picture("RGB").save(path := tmp_path / "a.jpg", progressive=progressive, comment=b"\xff\xd9")
    path.write_bytes(path.read_bytes() + b"a phone's trailer")
    np.testing.assert_allclose(read(path)[0], as_shown(path), atol=1)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_palettes_of_every_depth_with_transparency(tmp_path, bits):
    image = Pillow.fromarray(noise(9, 13) >> 8 - bits)
    image.putpalette(noise(2**bits, 3).tobytes())
    image.save(path := tmp_path / "a.png", bits=bits, transparency=bytes([0, 128]))
    np.testing.assert_allclose(read(path)[0], as_shown(path), atol=1)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_transparent_colour_shows_white(tmp_path, mode):
    picture(mode).save(path := tmp_path / "a.png", transparency=picture(mode).getpixel((0, 0)))
    assert np.array_equal(read(path)[0], as_shown(path))
    assert read(path)[0, 0, 0].tolist() == [255] * 3


def test_only_real_transparency_gets_a_notice(tmp_path, caplog):
    picture("RGB").convert("RGBA").save(tmp_path / "opaque.png")
    assert np.array_equal(read(tmp_path / "opaque.png")[0], picture("RGB"))
    assert not caplog.text
    picture("RGBA").save(tmp_path / "glass.png")
    read(tmp_path / "glass.png")
    assert "over white" in caplog.text


def test_premultiplied_alpha(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.uint8([[[50, 0, 100, 100]]]), extrasamples=["assocalpha"])
    assert read(path).ravel().tolist() == [205, 155, 255]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero(tmp_path, dtype):
    grey = noise(5, 7, dtype=dtype)
    tifffile.imwrite(tmp_path / "a.tif", np.iinfo(dtype).max - grey, photometric="miniswhite")
    assert np.array_equal(read(tmp_path / "a.tif", 1)[0, ..., 0], grey)


def test_white_is_zero_at_one_bit(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(5, 11) > 127, photometric="miniswhite")
    assert np.array_equal(read(path)[0], as_shown(path))


@pytest.mark.parametrize("bands", [1, 3, 4])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bits_are_exactly_257_times_eight(tmp_path, bands, channels, suffix):
    pixels = noise(30, 40, bands).squeeze()
    for name, values in ("8", pixels), ("16", pixels * np.uint16(257)):
        (cv2.imwrite if suffix == ".png" else tifffile.imwrite)(str(tmp_path / (name + suffix)), values)
    deep = read(tmp_path / f"16{suffix}", channels)
    assert deep.dtype == np.uint16
    assert np.array_equal(deep, read(tmp_path / f"8{suffix}", channels) * np.uint16(257))


def test_twelve_bit_data_keeps_its_depth(tmp_path):
    values = noise(9, 13, dtype=np.uint16) >> 4
    Pillow.fromarray(values).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", values, byteorder=">")
    for name in "a.png", "a.tif":
        assert np.array_equal(read(tmp_path / name, 1)[0, ..., 0], values)


BAND_LAYOUTS = {
    "contiguous": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack", planarconfig="contig"),
    "planar": lambda path, x: tifffile.imwrite(
        path, np.moveaxis(x, 2, 0), photometric="minisblack", planarconfig="separate", tile=(16, 16)
    ),
    "imagej": lambda path, x: tifffile.imwrite(
        path, np.moveaxis(x, 2, 0), imagej=True, metadata={"axes": "CYX"}
    ),
    "bare array": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack"),
}


@pytest.mark.parametrize("layout", BAND_LAYOUTS)
@pytest.mark.parametrize("bands", [4, 20])
def test_bands_are_kept_or_chosen(tmp_path, layout, bands):
    pixels, path = noise(25, 37, bands, dtype=np.uint16), tmp_path / "a.tif"
    BAND_LAYOUTS[layout](path, pixels)
    assert np.array_equal(read(path, bands, "bgr"), pixels[None])
    with pytest.raises(InputError, match=rf"has {bands} channels, but the model takes 3.*--channels 0,1,2"):
        read(path)
    assert np.array_equal(read(path, 3, "rgb", [3, 0, 1])[0], pixels[..., [3, 0, 1]])
    assert np.array_equal(read(path, 3, "bgr", [3, 0, 1])[0], pixels[..., [1, 0, 3]])
    assert np.array_equal(read(path, 3, "rgb", [2])[0], pixels[..., [2, 2, 2]])


def test_alpha_is_a_band_where_the_model_or_the_user_says_so(tmp_path):
    picture("RGBA").save(path := tmp_path / "a.png")
    assert np.array_equal(read(path, 4)[0], picture("RGBA"))
    assert np.array_equal(read(path, 3, pick=[0, 1, 2])[0], np.array(picture("RGBA"))[..., :3])


@pytest.mark.parametrize(
    ("channels", "pick", "words"),
    [
        (3, [0, 1, 3], "counted from 0"),
        (3, [0, 1], "names 2 channels"),
        (20, None, "has 3 channels.*takes 20"),
    ],
)
def test_channels_that_cannot_work(tmp_path, channels, pick, words):
    picture("RGB").save(tmp_path / "a.png")
    with pytest.raises(InputError, match=words):
        read(tmp_path / "a.png", channels, pick=pick)


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp"])
def test_an_animation_says_that_only_one_frame_is_read(tmp_path, caplog, suffix):
    first = Pillow.new("RGB", (8, 8), "red")
    others = [Pillow.new("RGB", (8, 8), "blue")]
    first.save(
        path := tmp_path / f"a{suffix}", save_all=True, append_images=others, duration=50, lossless=True
    )
    assert np.array_equal(read(path)[0], first)
    assert "first frame" in caplog.text
