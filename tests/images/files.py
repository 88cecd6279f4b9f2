"""Image files written by Pillow, tifffile and NumPy, for the readers' tests."""

import numpy as np
import tifffile
from PIL import Image as Pillow

from unetcl.images.read import open_image

GEOTAGS = [
    (33550, 12, 3, (10.0, 10.0, 0.0)),
    (33922, 12, 6, (0.0, 0.0, 0.0, 500000.0, 4649776.0, 0.0)),
    (34735, 3, 12, (1, 1, 0, 2, 1026, 34737, 9, 0, 3072, 0, 1, 32633)),
    (34737, 2, 10, " UTM 33N|"),
]


def noise(*shape, dtype=np.uint8, seed=0):
    top = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 255
    return np.random.default_rng(seed).integers(0, top, shape, endpoint=True).astype(dtype)


def read(path, channels=3, order="rgb", pick=None):
    """Every frame: frames×H×W×C."""
    with open_image(path, channels, order, pick) as image:
        frames = np.stack([image.read(frame) for frame in range(image.frames)])
        assert frames.shape == (image.frames, image.height, image.width, channels)
        assert frames.dtype == image.dtype
    return frames


def pillow(kind, **options):
    return lambda path, rgb: Pillow.fromarray(rgb).save(path, kind, **options)


def tiff(planar=False, **options):
    def write(path, rgb):
        layout = {"planarconfig": "separate"} if planar else {}
        tifffile.imwrite(
            path, np.moveaxis(rgb, 2, 0) if planar else rgb, photometric="rgb", **layout, **options
        )

    return write


def npy(arrange):
    def write(path, rgb):
        with open(path, "wb") as file:
            np.save(file, arrange(rgb))

    return write


# Ways to store one RGB picture without loss: the file's name, and what writes it.
LOSSLESS = {
    "plain.png": pillow("PNG"),
    "plain.bmp": pillow("BMP"),
    "lossless.webp": pillow("WEBP", lossless=True),
    "plain.ppm": pillow("PPM"),
    "lossless.jp2": pillow("JPEG2000"),
    "plain.tif": tiff(),
    "strips.tif": tiff(rowsperstrip=7),
    "deflate.tif": tiff(compression="zlib", predictor=True, rowsperstrip=7),
    "lzw.tif": tiff(compression="lzw"),
    "libtiff.tif": pillow("TIFF", compression="tiff_adobe_deflate"),
    "planar.tif": tiff(planar=True),
    "planar-tiled.tif": tiff(planar=True, tile=(16, 32), compression="zlib"),
    "tiled.tif": tiff(tile=(32, 16)),
    "big.tif": tiff(bigtiff=True, byteorder=">"),
    "UPPER.PNG": pillow("PNG"),
    "png-named.jpg": pillow("PNG"),
    "tiff-named.png": tiff(),
    "größe 細胞.png": pillow("PNG"),
    "größe 細胞 2.tif": tiff(),
    "hwc.npy": npy(lambda rgb: rgb),
    "fortran.npy": npy(np.asfortranarray),
    "chw.npy": npy(lambda rgb: np.moveaxis(rgb, 2, 0).copy()),
    "nchw.npy": npy(lambda rgb: np.moveaxis(rgb, 2, 0)[None].copy()),
    "npy-named.tif": npy(lambda rgb: rgb[None]),
}


def save_oriented(path, rgb, orientation, **options):
    exif = Pillow.Exif()
    exif[274] = orientation
    Pillow.fromarray(rgb).save(path, exif=exif, **options)


def as_shown(path, mode="RGB"):
    """What Pillow shows: upright, and over white."""
    from PIL import ImageOps

    with Pillow.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGBA")
    return np.atleast_3d(
        Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture).convert(mode)
    )


def save_geotiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, extratags=[(*tag, True) for tag in GEOTAGS], **options)


def save_map(path, bands, valid=None, **profile):
    """H×W or bands×H×W, written by GDAL with pixels of 10 m in UTM zone 33."""
    import rasterio

    bands = bands.reshape(-1, *bands.shape[-2:])
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open(path, "w", dtype=bands.dtype, **shape, **place | profile) as file:
        file.write(bands)
        if valid is not None:
            file.write_mask(valid)
    return path
