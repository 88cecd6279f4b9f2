"""From a file's bands to a model's channels."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import numpy as np

from unetcl.graph.shape import Array
from unetcl.images.raster import Raster, Unreadable

LUMA = (299, 587, 114)  # thousandths of red, green and blue in grey (ITU-R BT.601)
# OpenCV swaps red and blue ten times as fast as NumPy, but loads in the time that NumPy takes for so many.
_WORTH_OPENCV = 1 << 26
_swapped = 0  # values, so far


class Converter:
    """Turns D×H×W×bands, as stored, into D×H×W×`channels` of `dtype`. Refuses at once what cannot fit.

    `scale_dtype` is the type whose range the values have. It differs from `dtype` where NaN must mark
    no-data. With `signed`, 16-bit signed values stay so, which halves the memory of a CT.
    """

    def __init__(
        self,
        raster: Raster,
        name: str,
        channels: int,
        order: str,
        pick: Sequence[int | str] | None,
        signed: bool = False,
    ) -> None:
        self._raster, self._name, self._channels = raster, name, channels
        self._reverse = order == "bgr" and raster.colour != "array" and channels == 3
        self._noted = False
        bands = raster.size("C") if raster.palette is None else raster.palette.shape[1]
        self._pick = None if pick is None else [_band(raster, band) for band in pick]
        if self._pick is not None:
            if not all(0 <= band < bands for band in self._pick):
                raise Unreadable(
                    f"has {_count(bands)}, counted from 0, so --channels {_listed(self._pick)} is wrong."
                )
            if len(self._pick) != channels and (len(self._pick), channels) != (1, 3):
                raise Unreadable(
                    f"cannot be used: --channels names {_count(len(self._pick))}, "
                    f"but the model takes {channels}."
                )
        # Alpha and ink are data to a model that takes exactly that many bands, unless it takes a picture.
        picture = channels in (1, 3) or bands != channels
        self._flatten = pick is None and picture and raster.alpha is not None
        self._ink = pick is None and picture and raster.colour == "cmyk"
        shown = bands - self._flatten - self._ink
        coloured = shown == 3 and (raster.colour in ("rgb", "cmyk") or raster.palette is not None)
        self._grey = pick is None and coloured and channels == 1
        if pick is None and shown != channels and not self._grey and (shown, channels) != (1, 3):
            if bands > channels:
                advice = f"Choose with --channels {_listed(range(channels))}."
            else:
                advice = "Use an image with the bands that the model was trained on."
            if raster.colour == "array" and len(raster.shape) == 3:
                advice += " If it is a stack of images, save it as N×C×H×W."
            raise Unreadable(f"has {_count(bands)}, but the model takes {channels}. {advice}")

        if raster.maybe_slices and (self._grey or self._flatten):
            logging.getLogger("unetcl").warning(
                "%s marks its planes as colours, so they are blended into one picture. If they are slices, "
                'save it with photometric="minisblack"; if they are channels, choose with --channels.',
                name,
            )

        stored = raster.dtype
        self.scale_dtype: np.dtype = np.dtype(np.float32)
        if raster.palette is not None or stored.kind == "b":
            self.scale_dtype = np.dtype(np.uint8)
        elif stored.itemsize <= 2 and (stored.kind == "u" or (signed and stored.kind == "i")):
            self.scale_dtype = stored.newbyteorder("=") if stored.kind == "u" else np.dtype(np.int16)
        self.dtype = np.dtype(np.float32) if raster.metadata.nodata else self.scale_dtype
        self._mixes = self._flatten or self._ink or self._grey or raster.palette is not None
        altered = self._mixes or raster.white_is_zero or (raster.bits or 8) < 8 or raster.metadata.nodata
        self._plain = not altered and pick is None and bands == channels and stored == self.dtype

    def __call__(self, stored: Array, missing: Array | None) -> Array:
        """`missing` marks no-data, for each band or for all."""
        if self._plain and not self._reverse:
            return np.array(stored, order="C") if self._raster.held else np.ascontiguousarray(stored)
        if self._plain and len(stored) == 1 and self.dtype.kind != "i" and worth_opencv(stored.size):
            import cv2

            return cv2.cvtColor(stored[0], cv2.COLOR_RGB2BGR)[None]
        out = np.empty((*stored.shape[:3], self._channels), self.dtype)
        rows = max(1, 2**18 // stored.shape[2])  # mixing colours takes wide temporaries
        for z, top in itertools.product(range(len(out)), range(0, out.shape[1], rows)):
            part = z, slice(top, top + rows)
            pixels = self._convert(stored[part])
            if missing is not None:
                pixels = np.where(self.gone(missing[part]), np.float32("nan"), pixels)
            if self._channels == 3 and (self._reverse or pixels.shape[2] == 1):
                # Plane by plane is several times quicker than along a reversed or repeated axis.
                for channel, band in enumerate((2, 1, 0)):
                    out[part][..., channel] = pixels[..., band % pixels.shape[2]]
            else:
                out[part] = pixels
        return out

    def gone(self, missing: Array) -> Array:
        """Where the channels have no data, from where the bands have none."""
        if self._pick is not None and missing.shape[-1] > 1:
            missing = missing[..., self._pick]
        elif self._flatten and missing.shape[-1] > 1:
            missing = missing[..., :-1]
        # In 8-bit colour, one band at the no-data value is only a deep shadow or a highlight.
        together = self._mixes or self.scale_dtype == np.uint8
        return np.asarray(missing.all(-1))[..., None] if together else missing

    def _convert(self, stored: Array) -> Array:
        pixels = self._values(stored)
        if self._pick is not None:
            return pixels[..., self._pick]
        if self._flatten:
            pixels = pixels[..., :-1] if self._raster.metadata.geotags else self._on_paper(pixels)
        if self._ink:
            white = _white(pixels)
            light = white - _wide(pixels)
            pixels = _divide(light[..., :3] * light[..., 3:], white, pixels)
        if self._grey:
            pixels = _divide((_wide(pixels) @ np.array(LUMA))[..., None], 1000, pixels)
        return pixels

    def _values(self, stored: Array) -> Array:
        raster = self._raster
        if raster.palette is not None:
            return raster.palette.take(stored[..., 0], axis=0, mode="clip")
        with np.errstate(over="ignore", invalid="ignore"):  # what float32 cannot hold counts as missing
            pixels = stored.astype(self.scale_dtype, copy=False)
        bits = 1 if stored.dtype.kind == "b" else raster.bits or 8 * pixels.itemsize
        if raster.white_is_zero:
            pixels = pixels.copy()
            pixels[..., 0] = (1 if pixels.dtype.kind == "f" else 2**bits - 1) - pixels[..., 0]
        if bits < 8:
            pixels = (pixels.astype(np.uint16) * 255 // (2**bits - 1)).astype(np.uint8)
        return pixels

    def _on_paper(self, pixels: Array) -> Array:
        """Lays the pixels over white, so that what a viewer hides stays hidden."""
        white = _white(pixels)
        if (pixels[..., -1] >= white).all():
            return pixels[..., :-1]
        if not self._noted:
            self._noted = True
            logging.getLogger("unetcl").warning(
                "%s has transparent pixels, which are laid over white. If its last band is data and not "
                "alpha, choose the bands with --channels.",
                self._name,
            )
        colour, alpha = _wide(pixels[..., :-1]), _wide(pixels[..., -1:])
        paper = 0 if self._ink else white
        weight = white if self._raster.alpha == "premultiplied" else alpha
        return _divide(colour * weight + paper * (white - alpha), white, pixels)


def load_opencv() -> None:
    """For a process that has time for the import now, and many images to come."""
    with suppress(ImportError):
        import_module("cv2")
        worth_opencv(_WORTH_OPENCV)


def worth_opencv(values: int) -> bool:
    """Whether so many have been copied, with these, that importing it pays."""
    global _swapped
    _swapped += values
    return _swapped >= _WORTH_OPENCV


def settle_alpha(raster: Raster) -> None:
    """GDAL and tifffile mark any fourth band as alpha, near infrared too. Real alpha is mostly on or off."""
    if raster.alpha is None or raster.palette is not None:
        return
    rows, columns = (slice(max(n // 2 - 64, 0), min(n // 2 + 64, n)) for n in map(raster.size, "YX"))
    alpha = raster.gather(0, 1, rows, columns)[..., -1]
    picture = alpha.dtype.kind == "u" and (alpha.itemsize == 1 or not (alpha % 257).any())
    if (picture and not raster.metadata.geotags) or alpha.min() == alpha.max():
        return
    if np.isin(alpha, (0, 255, _white(alpha))).mean() < 0.5:
        raster.alpha, raster.colour = None, "bands"


def _band(raster: Raster, chosen: int | str) -> int:
    """The number of a band that may be given by name. Case counts only where two names differ by it."""
    if isinstance(chosen, int):
        return chosen
    names = raster.metadata.band_names
    if not any(names) and (raster.colour == "rgb" or raster.palette is not None):
        names = ("red", "green", "blue")
    found = [band for band, name in enumerate(names) if name == chosen] or [
        band for band, name in enumerate(names) if name.strip().casefold() == chosen.casefold()
    ]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{band} {name!r}" for band, name in enumerate(names) if name)
    known = (
        f"Its channels are {listed}." if listed else "It names none, so give band numbers, counted from 0."
    )
    raise Unreadable(f"has {len(found) or 'no'} channels called {chosen!r}. {known}")


def _white(pixels: Array) -> int:
    return 1 if pixels.dtype.kind in "bf" else int(np.iinfo(pixels.dtype).max)


def _wide(pixels: Array) -> Array:
    return pixels.astype(np.float64 if pixels.dtype.kind == "f" else np.int64)


def _divide(total: Array, divisor: int, source: Array) -> Array:
    """Rounds to the depth of `source`. A pixel that is an 8-bit one times 257 stays so, and rounds alike."""
    if source.dtype.kind == "f":
        return (total / divisor).astype(np.float32)
    step = np.where((source % 257).any(-1, keepdims=True), 1, 257) if source.itemsize == 2 else 1
    rounded = (2 * total + divisor * step) // (2 * divisor * step) * step
    return np.minimum(rounded, _white(source)).astype(source.dtype)


def _count(bands: int) -> str:
    return "1 channel" if bands == 1 else f"{bands} channels"


def _listed(bands: Sequence[int]) -> str:
    return ",".join(map(str, bands))
