"""Reading a mask, ours or anyone's, as class numbers."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from unetcl.errors import InputError
from unetcl.graph.shape import Array
from unetcl.images.palette import class_colours
from unetcl.images.read import Image

MAX_CLASS = 65535


def label_pieces(image: Image, ignore: int | None = None) -> Iterator[Array]:
    """The class numbers of an `open_stored` image, piece by piece. `ignore` is never taken for class 1."""
    decode = _decoder(image, ignore)
    for frame in range(image.frames):
        for window in image.windows():
            yield decode(_codes(image, image.read(frame, window)))


def _codes(image: Image, stored: Array) -> Array:
    """One whole number a pixel: the value, the palette index, or a colour as 0xRRGGBB."""
    raster = image.raster
    if raster.alpha and raster.palette is None:
        stored = np.where(stored[..., -1:] > 0, stored[..., :-1], 0)
    if stored.shape[2] == 3 and raster.colour == "rgb" and stored.dtype.kind == "u":
        return _packed(stored >> 8 if stored.itemsize == 2 and stored.max() > 255 else stored)
    if stored.shape[2] != 1:
        raise InputError(
            f"{image.path} has {stored.shape[2]} channels, but a mask has one class number a pixel."
        )
    values = stored[..., 0]
    if not (values.min() >= 0 and values.max() <= MAX_CLASS) or (
        values.dtype.kind == "f" and (values % 1).any()
    ):
        raise InputError(
            f"{image.path} holds values from {values.min():g} to {values.max():g}, but class numbers are "
            f"whole, from 0 to {MAX_CLASS}. If these are probabilities, threshold them first."
        )
    return values.astype(np.int32)


def _packed(colours: Array) -> Array:
    return colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _decoder(image: Image, ignore: int | None) -> Callable[[Array], Array]:
    """Looks at every value in the file, to tell which convention it follows."""
    found: set[int] = set()
    for frame in range(image.frames):
        for piece in image.pieces(frame):
            codes = _codes(image, piece).ravel()
            found.update(
                (np.unique(codes) if codes.max() > MAX_CLASS else np.flatnonzero(np.bincount(codes))).tolist()
            )
    palette, in_colour = image.raster.palette, image.raster.colour == "rgb"
    if in_colour and any(code % 0x010101 for code in found):
        return _lookup(_colour_classes(image, found))
    grey = {code: code // 0x010101 if in_colour else code for code in found}
    if palette is not None and (palette[:, :3] == palette[:, :1]).all():
        shades = {code: int(palette[min(code, len(palette) - 1), 0]) for code in found}
        if set(shades.values()) <= {0, 255} and len(set(shades.values())) == len(found):
            grey = shades  # the order of a black and white palette is an accident of the encoder
    levels = set(grey.values()) - {ignore}
    if levels <= {0, 255} or levels <= {0, 65535}:
        return _lookup({code: level if level == ignore else int(level > 0) for code, level in grey.items()})
    if palette is None and _is_blurred(image, levels):
        logging.getLogger("unetcl").warning(
            "%s looks like a 0/255 mask with soft edges, so values from 128 up count as class 1.", image.path
        )
        return _lookup({code: int(level >= 128) for code, level in grey.items()})
    return _lookup(grey)


def _is_blurred(image: Image, levels: set[int]) -> bool:
    """Whether JPEG or resizing has smeared a 0/255 mask: many levels, but nearly all pixels at the ends."""
    if image.raster.lossy:
        return max(levels) >= 128
    if len(levels) <= 16 or not 240 <= max(levels) <= 255:
        return False
    counts = np.zeros(256, np.int64)
    for frame in range(image.frames):
        for piece in image.pieces(frame):
            counts += np.bincount((_codes(image, piece) & 255).ravel(), minlength=256)
    # Class numbers with 255 for "unlabelled" leave a wide gap below it.
    return bool(counts[128:240].any() and counts[32:224].sum() < counts[224:].sum() * 4)


def _colour_classes(image: Image, found: set[int]) -> dict[int, int]:
    ours = {code: number for number, code in enumerate(_packed(class_colours()).tolist())}
    if found <= ours.keys():
        return {code: ours[code] for code in found}
    if len(found - {0}) == 1:
        return {code: int(code > 0) for code in found}
    raise InputError(
        f"{image.path} has {len(found):,} colours and no class numbers. Save it as a grey or palette PNG."
    )


def _lookup(classes: dict[int, int]) -> Callable[[Array], Array]:
    codes, numbers = np.array(sorted(classes.items()), np.int32).T
    if codes[-1] > MAX_CLASS:
        return lambda piece: numbers[np.searchsorted(codes, piece)]
    table = np.zeros(codes[-1] + 1, np.int32)
    table[codes] = numbers
    return partial(np.take, table)
