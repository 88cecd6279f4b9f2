"""Reading a mask, ours or anyone's, as class numbers. Where its convention is in doubt, a notice says so."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from unetcl.errors import InputError
from unetcl.graph.shape import Array
from unetcl.images.palette import class_colours
from unetcl.images.read import Image

log = logging.getLogger("unetcl")
MAX_CLASS = 65535
_GREY = 0x010101
_TINT = 8  # of 255, that a lossy format may give to grey
# Black, the purple that matplotlib draws 0 in, and white
_BACKGROUNDS = (0x000000, 0x440154, 0xFFFFFF)


class Labels:
    """The classes of an `open_stored` image. With `binary`, all but the background is class 1."""

    def __init__(self, image: Image, ignore: int | None = None, binary: bool = False) -> None:
        self._image, self._ignore, self._binary = image, ignore, binary
        self._alpha = "unused"
        # nibabel saves float labels in an integer type with a slope, after which 1 reads as 0.99998.
        slope = image.metadata.header.get_slope_inter()[0] if image.metadata.dialect == "nifti" else None
        self._rounding = max(1e-3, abs(slope) * 0.51 if slope and abs(slope) < 0.9 else 0)
        if image.raster.alpha and image.raster.palette is None:
            self._alpha = self._role_of_alpha()
        found: Counter[int] = Counter()
        gaps = False
        for codes, scored in self._codes():
            gaps = gaps or (image.metadata.nodata and scored is not None and not scored.all())
            found.update(_counted(codes[scored] if scored is not None else codes.ravel()))
        classes = self._classes(found) if found else {}
        self._decode = _lookup({0: 0} | classes)
        only_objects = gaps and classes and 0 not in classes.values()
        if 0 in image.raster.nodata or only_objects:
            log.warning(
                "%s marks %s as no-data, so only its other pixels are scored.",
                *(image.path, "0" if 0 in image.raster.nodata else "all that could be background"),
            )
        elif gaps and {1, 255}.intersection(image.raster.nodata) and not any(classes.values()):
            log.warning(
                "%s holds only background and its no-data value, %g. If that is its class, unset it.",
                *(image.path, image.raster.nodata[0]),
            )

    def pieces(self) -> Iterator[tuple[Array, Array | None]]:
        """Class numbers, and where they count. That is None for everywhere."""
        for codes, scored in self._codes():
            yield self._decode(codes if scored is None else np.where(scored, codes, 0)), scored

    def _stored(self) -> Iterator[tuple[Array, Array | None]]:
        image = self._image
        for frame in range(image.frames):
            for window in image.windows():
                yield image.read(frame, window), image.valid(frame, window) if image.metadata.nodata else None

    def _role_of_alpha(self) -> str:
        clear = painted = coloured = False
        for stored, _ in self._stored():
            shown = _shown(stored)
            clear, painted = clear or not shown.all(), painted or bool(shown.any())
            coloured = coloured or bool(stored[shown][:, :-1].any())
        if not (clear and painted) or self._image.metadata.geotags:
            return "unused"
        return "hides" if coloured else "is the mask"

    def _codes(self) -> Iterator[tuple[Array, Array | None]]:
        """One whole number a pixel: the value, the palette index, or a colour as 0xRRGGBB."""
        raster = self._image.raster
        for stored, scored in self._stored():
            if raster.alpha and raster.palette is None:
                shown, stored = _shown(stored)[..., None], stored[..., :-1]
                if self._alpha != "unused":
                    stored = shown * (stored if self._alpha == "hides" else np.ones_like(stored))
            in_colour = stored.shape[2] == 3 and raster.colour == "rgb" and stored.dtype.kind == "u"
            if in_colour and raster.lossy and np.ptp(stored, axis=2).max() <= _TINT:
                stored = stored[..., [1, 1, 1]]
            if in_colour:
                stored = _packed(stored >> 8 if stored.itemsize == 2 and stored.max() > 255 else stored)[
                    ..., None
                ]
            if stored.shape[2] != 1:
                raise InputError(
                    f"{self._image.path} has {stored.shape[2]} channels, but a mask has one class number a "
                    "pixel. If each is a class, save their argmax."
                )
            values = stored[..., 0]
            if self._ignore is not None:
                wanted = values != np.int64(self._ignore * (_GREY if in_colour else 1))
                scored = wanted if scored is None else scored & wanted
            if not in_colour:
                values = self._whole(values if scored is None else np.where(scored, values, 0))
            yield values, scored

    def _whole(self, values: Array) -> Array:
        if values.dtype.kind == "f" and np.isfinite(values).all():
            whole = np.rint(values)
            values = whole if np.abs(values - whole).max() <= self._rounding else values
        low, high = values.min(), values.max()
        if not (low >= 0 and high < np.inf) or (values.dtype.kind == "f" and (values % 1).any()):
            advice = f"If {low:g} means unlabelled, add --ignore {low:g}." if low < 0 and low % 1 == 0 else ""
            raise InputError(
                f"{self._image.path} holds values from {low:g} to {high:g}, but class numbers are "
                f"whole, from 0 up. {advice or 'If these are probabilities, threshold them first.'}"
            )
        if high > MAX_CLASS and not self._binary:
            raise InputError(
                f"{self._image.path} holds values up to {high:g}, but classes go up to {MAX_CLASS}. If each "
                "object has a number of its own, add --binary."
            )
        return (np.minimum(values, MAX_CLASS) if high > MAX_CLASS else values).astype(np.int32)

    def _classes(self, found: Counter[int]) -> dict[int, int]:
        """The class of each code, by the convention that all the file's codes point to."""
        raster = self._image.raster
        if raster.colour == "rgb" and any(code % _GREY for code in found):
            classes = self._by_colour(found)
        elif raster.palette is not None:
            classes = self._by_palette(found, raster.palette)
        else:
            classes = self._by_level(found, _GREY if raster.colour == "rgb" else 1)
        return {code: min(number, 1) for code, number in classes.items()} if self._binary else classes

    def _by_level(self, found: Counter[int], step: int) -> dict[int, int]:
        levels = {code: code // step for code in found}
        if set(levels.values()) <= {0, 255} or set(levels.values()) <= {0, 65535}:
            return {code: int(code > 0) for code in found}
        if self._has_soft_edges({levels[code]: count for code, count in found.items()}):
            return {code: int(level >= 128) for code, level in levels.items()}
        return levels

    def _has_soft_edges(self, counts: dict[int, int]) -> bool:
        if blurred := _is_blurred(counts, self._image.raster.lossy):
            log.warning(
                "%s looks like a 0/255 mask with soft edges, so values from 128 up count as class 1.",
                self._image.path,
            )
        return blurred

    def _by_palette(self, found: Counter[int], palette: Array) -> dict[int, int]:
        """Indices are classes, but the order of a black and white palette may be an encoder's accident."""
        entries = {code: tuple(palette[min(code, len(palette) - 1)].tolist()) for code in found}
        clear = [code for code, entry in entries.items() if entry[3:] == (0,)]
        if len(clear) == 1 and len(found) <= 2:
            return {code: int(code not in clear) for code in found}
        shades = {code: entry[:3] for code, entry in entries.items()}
        greys = {shade[0]: found[code] for code, shade in shades.items() if len(set(shade)) == 1}
        if len(greys) == len(found) and self._has_soft_edges(greys):
            return {code: int(shade[0] >= 128) for code, shade in shades.items()}
        black_and_white = set(shades.values()) <= {(0, 0, 0), (255, 255, 255)}
        if not (black_and_white and len(set(shades.values())) == len(found)):
            return {code: code for code in found}
        if shades.get(0) == (255, 255, 255):
            return self._against_commonest(found, "a palette with white for index 0")
        return {code: int(shade[0] > 0) for code, shade in shades.items()}

    def _by_colour(self, found: Counter[int]) -> dict[int, int]:
        ours = {code: number for number, code in enumerate(_packed(class_colours()).tolist())}
        if found.keys() <= ours.keys():
            return {code: ours[code] for code in found}
        if len(found) > 2 and (not self._binary or self._image.raster.lossy):
            raise InputError(
                f"{self._image.path} has {len(found):,} colours and no class numbers. Save it as a grey or "
                "palette PNG" + (", or add --binary." if not self._image.raster.lossy else ".")
            )
        background = next((code for code in _BACKGROUNDS if code in found), None)
        if background is None and len(found) > 1:
            return self._against_commonest(found, "colours of which none is black or white")
        return {code: int(code != background) for code in found}

    def _against_commonest(self, found: Counter[int], what: str) -> dict[int, int]:
        log.warning(
            "%s has %s, so the commonest is taken for the background. "
            "If that inverts it, save it as 0 and 255.",
            *(self._image.path, what),
        )
        return {code: int(code != found.most_common(1)[0][0]) for code in found}


def _shown(stored: Array) -> Array:
    """Where alpha is at least half."""
    alpha = stored[..., -1]
    return alpha > (np.iinfo(alpha.dtype).max // 2 if alpha.dtype.kind in "iu" else 0.5)


def _packed(colours: Array) -> Array:
    return colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _counted(codes: Array) -> dict[int, int]:
    if codes.max(initial=0) > MAX_CLASS:
        present, counts = np.unique(codes, return_counts=True)
    else:
        present = np.flatnonzero(counts := np.bincount(codes))
        counts = counts[present]
    return dict(zip(present.tolist(), counts.tolist(), strict=True))


def _is_blurred(counts: dict[int, int], lossy: bool) -> bool:
    """Whether JPEG or resizing has smeared a 0/255 mask: many levels, but nearly all pixels at the ends."""
    if lossy:
        return max(counts) >= 128
    if len(counts) <= 16 or not 240 <= max(counts) <= 255:
        return False

    def share(low: int, high: int) -> int:
        return sum(counts.get(level, 0) for level in range(low, high))

    # Class numbers with 255 for "unlabelled" leave a wide gap below it.
    return share(128, 240) > 0 and share(32, 224) < share(224, 256) * 4


def _lookup(classes: dict[int, int]) -> Callable[[Array], Array]:
    codes, numbers = np.array(sorted(classes.items()), np.int32).T
    if codes[-1] > MAX_CLASS:
        return lambda piece: numbers[np.searchsorted(codes, piece)]
    table = np.zeros(codes[-1] + 1, np.int32)
    table[codes] = numbers
    return partial(np.take, table)
