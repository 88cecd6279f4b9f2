"""Good files that are rare or odd. Each is built byte by byte, or by a library that does not read it here."""

import io
import struct
import zlib
from contextlib import suppress

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile

from tests.images.files import Pillow, as_shown, noise, read, save_map, save_oriented
from unetcl.errors import InputError
from unetcl.images import colour, raster
from unetcl.images.read import open_image

ADAM7 = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)


def png(path, pixels, bits=None, interlaced=False, **chunks):
    def packed(row):
        if bits:
            return np.packbits(np.unpackbits(row, axis=1)[:, -bits:]).tobytes()
        return row.astype(row.dtype.newbyteorder(">")).tobytes()

    height, width, bands = pixels.shape
    passes = ADAM7 if interlaced else [(0, 0, 1, 1)]
    rows = b"".join(
        b"\0" + packed(row) for y, x, dy, dx in passes for row in pixels[y::dy, x::dx] if row.size
    )
    kind = (0, 4, 2, 6)[bands - 1]
    header = struct.pack(">IIBBBBB", width, height, bits or 8 * pixels.itemsize, kind, 0, 0, interlaced)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows, 1), "IEND": b""}
    named = [name.encode() + body for name, body in parts.items()]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in named)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def bmp(path, header, table, rows):
    start = 14 + len(header + table)
    path.write_bytes(b"BM" + struct.pack("<III", start + len(rows), 0, start) + header + table + rows)
    return path


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize("interlaced", [False, True])
def test_every_kind_of_png_is_exact_and_quiet(tmp_path, capfd, caplog, dtype, bands, interlaced):
    pixels = noise(9, 13, bands, dtype=dtype)
    path = png(
        tmp_path / "a.png", pixels, interlaced=interlaced, iCCP=b"x\0\0" + zlib.compress(bytes(2 << 20))
    )
    assert np.array_equal(read(path, bands)[0], pixels)
    assert (capfd.readouterr().err, caplog.text) == ("", "")


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("clear", [False, True])
def test_grey_of_few_bits_fills_the_range(tmp_path, bits, clear):
    levels = noise(9, 13, 1) >> 8 - bits
    path = png(tmp_path / "a.png", levels, bits, **{"tRNS": bytes([0, bits // 2])} if clear else {})
    expected = np.where((levels == bits // 2) & clear, 255, levels * (255 // (2**bits - 1)))
    assert np.array_equal(read(path, 1)[0], expected)


@pytest.mark.parametrize(("dtype", "width"), [("u2", 4), ("u1", 4), ("u1", 1_000_001)])
def test_a_transparent_colour(tmp_path, dtype, width):
    pixels = np.zeros((2, width, 3), dtype)
    pixels[:, :4] = noise(2, 4, 3, dtype=dtype)
    path = png(tmp_path / "a.png", pixels, tRNS=pixels[0, 0].astype(">u2").tobytes())
    pixels[0, 0] = np.iinfo(dtype).max
    assert np.array_equal(read(path)[0], pixels)


@pytest.mark.parametrize(("bands", "dtype"), [(1, "u1"), (3, "u1"), (1, "u2"), (4, "u1")])
def test_a_png_of_over_a_million_columns(tmp_path, bands, dtype):
    pixels = np.resize(noise(1001, dtype=dtype), (1, 1_000_001, bands))
    assert np.array_equal(read(png(tmp_path / "a.png", pixels), bands)[0], pixels)


@pytest.mark.parametrize("bands", [1, 3])
def test_a_changed_bit_in_a_png_is_noticed(tmp_path, bands):
    data = bytearray(png(path := tmp_path / "a.png", noise(20, 30, bands)).read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        read(path)


def test_bmp_with_an_os2_header_with_sixteen_bits_and_top_down(tmp_path):
    table, indices = noise(256, 3), noise(6, 8)
    header = struct.pack("<IHHHH", 12, 8, 6, 1, 8)
    path = bmp(tmp_path / "a.bmp", header, table[:, ::-1].tobytes(), indices[::-1].tobytes())
    assert np.array_equal(read(path)[0], table[indices])
    header = struct.pack("<IiiHHI20x", 40, 2, -2, 1, 16, 3)
    rows = struct.pack("<4H", 0xF800, 0x07E0, 0x001F, 0xFFFF)
    path = bmp(tmp_path / "b.bmp", header, struct.pack("<3I", 0xF800, 0x07E0, 0x001F), rows)
    assert read(path)[0].tolist() == [[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255] * 3]]


@pytest.mark.parametrize(
    "masks", [(0xFF, 0xFF00, 0xFF0000, 0xFF000000), (0xFF0000, 0xFF00, 0xFF, 0xFF000000)]
)
@pytest.mark.parametrize("alpha", [0, 255])
def test_bmp_with_colour_masks(tmp_path, masks, alpha):
    rgb = noise(3, 4, 3)
    words = rgb @ (np.array(masks[:3]) // 255) + (alpha << 24)
    header = struct.pack("<IiiHHI20x4I52x", 108, 4, -3, 1, 32, 3, *masks)
    assert np.array_equal(read(bmp(tmp_path / "a.bmp", header, b"", words.astype("<u4").tobytes()))[0], rgb)


def test_a_kind_that_the_decoder_lacks_is_not_called_damaged(tmp_path):
    header, masks = (
        struct.pack("<IiiHHI20x", 40, 1, 1, 1, 32, 3),
        struct.pack("<3I", 1023 << 20, 1023 << 10, 1023),
    )
    with pytest.raises(InputError, match="kind that its decoder lacks"):
        read(bmp(tmp_path / "a.bmp", header, masks, bytes(4)))


def test_a_jpeg_needs_all_its_pixels_but_no_end_marker(tmp_path):
    Pillow.fromarray(noise(32, 40, 3)).save(path := tmp_path / "a.jpg")
    shown, data = as_shown(path), path.read_bytes()
    path.write_bytes(data[:-2] + b"maker's notes " * 20)
    assert np.array_equal(read(path)[0], shown)
    path.write_bytes(data[:-200])
    with pytest.raises(InputError, match="cut short"):
        read(path)


def test_a_jpeg_of_twelve_bits(tmp_path):
    values = np.full((16, 16), 3000, "u2")
    (path := tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(values, 100, bitspersample=12))
    np.testing.assert_allclose(read(path, 1)[0, ..., 0], values, atol=1)


def test_a_gif_without_its_trailer(tmp_path, caplog):
    Pillow.fromarray(noise(9, 13, 3)).save(path := tmp_path / "a.gif")
    shown = as_shown(path)
    for ending in b"", b"\0\0notes":
        path.write_bytes(path.read_bytes().removesuffix(b";") + ending)
        assert np.array_equal(read(path)[0], shown)
    assert not caplog.text


@pytest.mark.parametrize("orientation", [1, 6])
def test_avif(tmp_path, orientation):
    save_oriented(path := tmp_path / "a.avif", noise(16, 24, 3), orientation)
    assert np.array_equal(read(path)[0], as_shown(path))


@pytest.mark.parametrize(
    ("bands", "dtype"), [(2, "u2"), (3, "u1"), (3, "u2"), (4, "u2"), (6, "u1"), (1, "i2")]
)
def test_jpeg_2000_of_several_bands(tmp_path, bands, dtype):
    values = noise(bands, 40, 50, dtype=dtype)
    save_map(path := tmp_path / "a.jp2", values, driver="JP2OpenJPEG", reversible="YES", quality=100)
    assert np.array_equal(read(path, bands)[0], np.moveaxis(values, 0, 2))


def test_a_colour_pnm_of_sixteen_bits(tmp_path):
    rgb = noise(4, 5, 3, dtype="u2")
    (path := tmp_path / "a.ppm").write_bytes(b"P6 5 4 65535\n" + rgb.astype(">u2").tobytes())
    assert np.array_equal(read(path)[0], rgb)


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt"])
@pytest.mark.parametrize("tags", [{}, {262: 0}, {266: 2}, {274: 6}])
def test_fax_pages(tmp_path, compression, tags):
    pages = noise(2, 20, 37) > 99
    first, second = map(Pillow.fromarray, pages)
    first.save(
        path := tmp_path / "a.tif",
        compression=compression,
        tiffinfo=tags,
        append_images=[second],
        save_all=True,
    )
    expected = cv2.imdecodemulti(np.fromfile(path, "u1"), cv2.IMREAD_GRAYSCALE)[1]  # libtiff's own rendering
    assert np.array_equal(read(path, 1)[..., 0], expected)


def test_old_style_jpeg_in_a_tiff(tmp_path):
    Pillow.new("RGB", (32, 16), (200, 30, 90)).save(jpeg := io.BytesIO(), "JPEG", quality=100)
    size = len(data := jpeg.getvalue())
    tags = {256: 32, 257: 16, 258: 8, 259: 6, 262: 6, 273: 8, 277: 3, 278: 16, 279: size, 513: 8, 514: size}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    (path := tmp_path / "a.tif").write_bytes(
        b"II*\0" + struct.pack("<I", 8 + size) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    np.testing.assert_allclose(read(path)[0], np.full((16, 32, 3), (200, 30, 90)), atol=2)


def test_lab_in_a_tiff(tmp_path):
    Pillow.new("RGB", (8, 6), (200, 30, 90)).convert("LAB").save(tmp_path / "a.tif")
    np.testing.assert_allclose(read(tmp_path / "a.tif")[0], np.full((6, 8, 3), (200, 30, 90)), atol=3)


def test_planes_that_may_be_slices_are_not_blended_silently(tmp_path, caplog):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(3, 8, 9), photometric="rgb", planarconfig="separate")
    read(path, 3)
    assert not caplog.text
    read(path, 1)
    assert "slices" in caplog.text


def test_swapping_colours_through_opencv(tmp_path, monkeypatch):
    monkeypatch.setattr(colour, "_WORTH_OPENCV", 0)
    save_oriented(path := tmp_path / "a.png", noise(5, 7, 3), 7)
    assert np.array_equal(read(path, order="bgr")[0], as_shown(path)[..., ::-1])


def test_our_own_fault_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "extent", None)
    np.save(tmp_path / "a.npy", noise(4, 5))
    with pytest.raises(InputError, match="report this") as caught:
        open_image(tmp_path / "a.npy", 1).read()
    assert "damaged" not in str(caught.value)


def test_cmyk_jpeg_2000_is_ink_and_not_alpha(tmp_path):
    pixels = noise(12, 16, 3)
    Pillow.fromarray(pixels).convert("CMYK").save(tmp_path / "a.jp2")
    np.testing.assert_array_equal(read(tmp_path / "a.jp2")[0], pixels)


@pytest.mark.parametrize("kind", [b"P2", b"P5"])
def test_a_pgm_of_few_levels_is_stretched(tmp_path, kind):
    levels = noise(12, 16) % 16
    body = levels.tobytes() if kind == b"P5" else b"".join(b"%d " % level for level in levels.flat)
    (path := tmp_path / "a.pgm").write_bytes(kind + b"\n# 7 notes\n16 12\n15\n" + body)
    np.testing.assert_array_equal(read(path, 1).squeeze(), levels * 17)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_png_in_many_chunks_is_read_and_no_flipped_bit_changes_its_pixels(tmp_path, dtype):
    pixels = noise(60, 70, 3, dtype=dtype)
    data = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
    assert data.count(b"IDAT") > 1
    (path := tmp_path / "a.png").write_bytes(data)
    assert np.array_equal(read(path)[0], pixels)
    for at in range(33, len(data), 211):
        path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with suppress(InputError):
            assert np.array_equal(read(path)[0], pixels)


@pytest.mark.parametrize("shape", [(20, 30, 3), (20, 30, 4), (1, 1_000_001, 3)])
def test_a_colour_png_whose_last_chunk_fails_its_checksum_is_refused(tmp_path, shape):
    """Its stream still unpacks, as it often does when a bit near its end has changed."""
    whole = png(path := tmp_path / "a.png", np.zeros(shape, np.uint8)).read_bytes()
    at = whole.rindex(b"IEND") - 5
    path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    with pytest.raises(InputError, match="damaged"):
        read(path)
