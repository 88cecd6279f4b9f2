"""From a file's bands to a model's channels."""

import logging
from collections.abc import Sequence

import numpy as np

from unetcl.graph.shape import Array
from unetcl.images.raster import Raster, Unreadable

LUMA = (299, 587, 114)  # thousandths of red, green and blue in grey (ITU-R BT.601)


class Converter:
    """Turns H×W×bands, as stored, into H×W×`channels` of `dtype`. Refuses at once what cannot fit."""

    def __init__(self, raster: Raster, name: str, channels: int, order: str, pick: Sequence[int] | None):
        self._raster, self._name, self._channels = raster, name, channels
        self._reverse = order == "bgr" and raster.colour != "array"
        self._noted = False
        bands = raster.size("C") if raster.palette is None else raster.palette.shape[1]
        self._pick = None if pick is None else list(pick)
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

        stored = raster.dtype
        self.dtype: np.dtype
        if raster.palette is not None or stored.kind == "b":
            self.dtype = np.dtype(np.uint8)
        elif stored.kind == "u" and stored.itemsize <= 2:
            self.dtype = stored.newbyteorder("=")
        else:
            self.dtype = np.dtype(np.float32)

    def __call__(self, stored: Array) -> Array:
        out = np.empty((*stored.shape[:2], self._channels), self.dtype)
        rows = max(1, 2**18 // stored.shape[1])  # mixing colours takes wide temporaries
        for top in range(0, len(out), rows):
            pixels = self._convert(stored[top : top + rows])
            if self._channels == 3 and (self._reverse or pixels.shape[2] == 1):
                # Plane by plane is several times quicker than along a reversed or repeated axis.
                for channel, band in enumerate((2, 1, 0)):
                    out[top : top + rows, :, channel] = pixels[..., band % pixels.shape[2]]
            else:
                out[top : top + rows] = pixels
        return out

    def _convert(self, stored: Array) -> Array:
        pixels = self._values(stored)
        if self._pick is not None:
            return pixels[..., self._pick]
        if self._flatten:
            pixels = self._on_paper(pixels)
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
            pixels = stored.astype(self.dtype, copy=False)
            if self.dtype.kind == "f" and raster.nodata is not None:
                pixels = np.where(pixels == np.float32(raster.nodata), np.float32("nan"), pixels)
        bits = 1 if stored.dtype.kind == "b" else raster.bits or 8 * self.dtype.itemsize
        if raster.white_is_zero:
            pixels = pixels.copy()
            pixels[..., 0] = (1 if self.dtype.kind == "f" else 2**bits - 1) - pixels[..., 0]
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


def _white(pixels: Array) -> int:
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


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
