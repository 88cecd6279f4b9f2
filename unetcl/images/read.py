"""Opening any image file: by its content, upright, in a model's channels, and a window at a time."""

import math
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.colour import Converter
from unetcl.images.detect import open_raster
from unetcl.images.raster import Box, Raster, Request, Unreadable, damaged, times
from unetcl.images.units import MICROMETRES

_PIECE_VALUES = 1 << 22
_SAME_SPACING = 0.02  # a level this close to the pixel size that is asked for is taken as it is


class Image:
    """An open image file, which may be read from several threads.

    `frames`, `height` and `width` are as a viewer shows them; each run of `depth` frames is a volume.
    `dtype` is what `read` gives. That is float32, with NaN for no-data, where `metadata.nodata` says so, and
    `scale_dtype` is then the type whose range the values have. Whatever is wrong with the file, now or at
    a later read, raises InputError.
    """

    def __init__(self, path: Path, resources: ExitStack, raster: Raster, convert: Converter | None) -> None:
        self.path, self.raster, self._resources, self._convert = path, raster, resources, convert
        self.dtype = convert.dtype if convert else raster.dtype
        self.scale_dtype = convert.scale_dtype if convert else raster.dtype
        self.depth, self.height, self.width = map(raster.size, "ZYX")
        self.frames = raster.size("F") * self.depth
        self.metadata = raster.metadata
        self.held = raster.held  # bytes of pixels that stay in memory
        if raster.orientation > 4:
            self.height, self.width = self.width, self.height
            size, factors = self.metadata.pixel_size, self.metadata.downsample
            self.metadata = replace(self.metadata, pixel_size=size and size[::-1], downsample=factors[::-1])

    @property
    def spacing(self) -> tuple[float, float, float] | None:
        """Along z, y and x, in the file's own unit. A file that gives no step in z has one of 1."""
        metadata, unit = self.metadata, MICROMETRES[self.metadata.unit]
        if not (metadata.calibrated and metadata.pixel_size):
            return None
        return (metadata.z_step or unit) / unit, metadata.pixel_size[1] / unit, metadata.pixel_size[0] / unit

    def keep(self, size: int) -> None:
        """Lets the reader keep so many bytes of decoded tiles, for the margins of the windows to come."""
        if self.raster.keep:
            self.raster.keep(size)

    def load(self) -> None:
        """Takes a small image into memory, so that it can still be read once its file is closed."""
        with _explained(self.path):
            for raster in filter(None, (self.raster, self.raster.valid)):
                stored = raster.read(tuple(slice(0, size) for size in raster.shape))
                raster.read, raster.held = stored.__getitem__, stored.nbytes

    def read(self, frame: int = 0, window: Window | None = None) -> Array:
        """A new H×W×C array. Formats that allow it read only what the window needs."""
        return self._pixels(frame, 1, window)[0]

    def read_volume(self, index: int = 0, box: Box | None = None) -> Array:
        """A new D×H×W×C array, of a volume or of three slices of it."""
        sizes = self.depth, self.height, self.width
        z, y, x = (range(size)[part] for size, part in zip(sizes, box or [slice(None)] * 3, strict=True))
        return self._pixels(index * self.depth + z.start, len(z), Window(y.start, x.start, y.stop, x.stop))

    def bands(self, frame: int, window: Window) -> Array:
        """H×W×bands: all that the file has, unscaled, with NaN for no-data."""
        stored, missing = self._stored(frame, 1, window)
        if (palette := self.raster.palette) is not None:
            stored = palette.take(stored[..., 0], axis=0, mode="clip")
        if missing is None or self.scale_dtype == np.uint8:  # there, only a whole pixel can lack data
            return stored[0]
        return np.where(missing[0], np.nan, stored[0])

    def valid(self, frame: int, window: Window) -> Array:
        """H×W: where any of the bands that are read has data."""
        if not self.metadata.nodata:
            return np.ones((window.height, window.width), bool)
        _, missing = self._stored(frame, 1, window)
        return ~(self._convert.gone(missing) if self._convert else missing)[0].all(-1)

    def windows(self) -> Iterator[Window]:
        """Windows of a few megabytes that cover a frame, row by row."""
        pixels = _PIECE_VALUES // max(4, self.raster.size("C"))  # the same for any mask, grey or in colour
        across = min(self.width, 4096)
        down = 1 << max(1, pixels // across).bit_length() - 1
        for top in range(0, self.height, down):
            for left in range(0, self.width, across):
                yield Window(top, left, min(top + down, self.height), min(left + across, self.width))

    def pieces(self, frame: int = 0) -> Iterator[Array]:
        """Every pixel of a frame once, in bounded memory."""
        return (self.read(frame, window) for window in self.windows())

    def _pixels(self, frame: int, count: int, window: Window | None) -> Array:
        stored, missing = self._stored(frame, count, window)
        return self._convert(stored, missing) if self._convert else stored

    def _stored(self, frame: int, count: int, window: Window | None) -> tuple[Array, Array]:
        """count×H×W×bands, and where they have no data. That is None if the file marks none."""
        top, left, bottom, right = window or (0, 0, self.height, self.width)
        if not (
            0 <= frame < self.frames and 0 <= top < bottom <= self.height and 0 <= left < right <= self.width
        ):
            raise ValueError(f"frame {frame}, {window} is outside {self.frames}×{self.height}×{self.width}")
        orientation = self.raster.orientation
        upside_down, mirrored = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
        rows = slice(self.height - bottom, self.height - top) if upside_down else slice(top, bottom)
        columns = slice(self.width - right, self.width - left) if mirrored else slice(left, right)

        def upright(raster: Raster) -> Array:
            with _explained(self.path):
                if orientation > 4:
                    stored = raster.gather(frame, count, columns, rows).swapaxes(1, 2)
                else:
                    stored = raster.gather(frame, count, rows, columns)
            return stored[:, :: -1 if upside_down else 1, :: -1 if mirrored else 1]

        stored = upright(self.raster)
        if not self.metadata.nodata:
            return stored, None  # type: ignore[return-value]
        missing = _missing(self.raster, stored)
        if self.raster.valid:
            missing |= upright(self.raster.valid)[..., :1] == 0
        return stored, missing

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _missing(raster: Raster, stored: Array) -> Array:
    """For each band, where its own values say that there is no data."""
    missing = ~np.isfinite(stored)
    for band, value in enumerate(raster.nodata * (stored.shape[3] // len(raster.nodata or [0]))):
        if value is not None:
            missing[..., band] |= _is_marked(stored[..., band], value)
    if raster.alpha and raster.metadata.geotags:
        alpha = stored[..., -1:] if raster.palette is None else raster.palette[:, 3].take(stored, mode="clip")
        missing |= alpha == 0
    return missing


def _is_marked(values: Array, mark: float) -> Array:
    """Files state the mark as text, often rounded. So GDAL, too, takes floats that are nearly equal to it."""
    if values.dtype.kind != "f":
        return np.equal(values, mark)
    share = 1e-5 if abs(mark) > 3.4e38 else 4 * 2.0**-23  # ArcGIS writes the lowest float as -3.40282e+38
    with np.errstate(over="ignore"):
        low, high = np.sort(np.array([mark * (1 - share), mark * (1 + share)]).astype(values.dtype))
    return (low <= values) & (values <= high)


def open_image(
    path: Path | str | Sequence[Path],
    channels: int,
    order: str = "rgb",
    pick: Sequence[int | str] | None = None,
    *,
    volume: bool = False,
    layout: str | None = None,
    level: int | None = None,
    spacing: float | None = None,
    sidecars: bool = True,
) -> Image:
    """An image for a model that takes `channels` in `order`, "rgb" or "bgr". Several paths are its bands.

    `pick` chooses among the file's bands, by name or counted from 0; three stand for red, green and blue.
    A .npy is never reordered. `volume` says that the model is 3-D, and `layout` names a .npy's axes.
    `level` or `spacing`, in µm or a map's own unit, chooses the magnification. Without `sidecars`, none are
    looked for.

    Reads uint8, uint16 or float32, and in a volume int16 too.
    """
    paths = [Path(path)] if isinstance(path, str) else [path] if isinstance(path, Path) else list(path)
    if level is not None and spacing:
        raise InputError("--level and --spacing both choose the magnification. Give one of them.")
    wanted = None if pick is not None else channels if len(paths) == 1 else 1
    request = Request(wanted, volume, layout=layout, level=level or 0, sidecars=sidecars)
    with _explained(paths[0]), ExitStack() as resources:
        raster = _joined(paths, [_opened(each, request, spacing, resources) for each in paths])
        convert = Converter(raster, str(paths[0]), channels, order, pick, signed=volume)
        if convert.dtype.kind == "f" and raster.dtype.kind == "f" and not raster.metadata.nodata:
            _check_finite(Image(paths[0], resources, raster, convert))
        return Image(paths[0], resources.pop_all(), raster, convert)


def open_stored(path: Path, like: Image | None = None) -> Image:
    """A mask, whose `read` gives the values as they are stored, such as a palette's indices.

    A NIfTI that has the voxels of `like` in another orientation is turned to that one's.
    """
    with ExitStack() as resources:
        raster = _opened(path, Request(1, labels=True), None, resources)
        if like and not raster.metadata.same_grid(like.metadata):
            from unetcl.images.derived import turned

            raster = turned(raster, like.metadata)
        return Image(path, resources.pop_all(), raster, None)


def _opened(path: Path, request: Request, spacing: float | None, resources: ExitStack) -> Raster:
    with _explained(path):
        raster = open_raster(path, request, resources)
        if spacing:
            raster = _at_spacing(raster, path, request, spacing, resources)
        metadata = raster.metadata
        if metadata.geotags and metadata.downsample != (1, 1):
            from unetcl.images.maps import coarser_geotags

            metadata = replace(metadata, geotags=coarser_geotags(metadata.geotags, *metadata.downsample))
        on_map = metadata.geotags and (raster.alpha or raster.dtype.kind == "f")
        if raster.valid or on_map or any(value is not None for value in raster.nodata):
            metadata = replace(metadata, nodata=True)
        if len(metadata.band_names) not in (0, raster.size("C")):  # OME names three colours as one
            metadata = replace(metadata, band_names=())
        raster.metadata = metadata
    return raster


def _at_spacing(raster: Raster, path: Path, request: Request, spacing: float, resources: ExitStack) -> Raster:
    """The coarsest level that is fine enough, resampled unless it has nearly that pixel size."""
    from unetcl.images.derived import resampled

    size = raster.metadata.pixel_size if raster.metadata.calibrated else None
    if raster.metadata.geotags:
        from unetcl.images.maps import place_of

        size = place_of(raster.metadata.geotags).pixel_size
    if not size:
        advice = "Choose a --level" if len(raster.levels) > 1 else "Leave it out"
        raise Unreadable(f"does not state its pixel size, so --spacing cannot be used. {advice}.")
    wanted = raster.size("Y") * size[1] / spacing, raster.size("X") * size[0] / spacing
    enough = [all(np.divide(sides, wanted) >= 1 - _SAME_SPACING) for sides in raster.levels]
    if sum(enough) > 1:
        raster = open_raster(path, replace(request, level=sum(enough) - 1), resources)
    if all(
        math.isclose(*pair, rel_tol=_SAME_SPACING)
        for pair in zip(map(raster.size, "YX"), wanted, strict=True)
    ):
        return raster
    raster = resampled(raster, max(1, round(wanted[0])), max(1, round(wanted[1])))
    raster.check()
    return raster


def _joined(paths: list[Path], rasters: list[Raster]) -> Raster:
    if len(rasters) == 1:
        return rasters[0]
    from unetcl.images.derived import joined

    for path, raster in zip(paths, rasters, strict=True):
        sizes = [times(tuple(map(each.size, "FZYX"))).removeprefix("1×") for each in (raster, rasters[0])]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"{path} is {sizes[0]}, but {paths[0]} is {sizes[1]}. A case's channels must be equal."
            )
        if not raster.metadata.same_grid(rasters[0].metadata):
            raise InputError(
                f"{path} and {paths[0]} have different affines. Register them to one grid first."
            )
    return joined(rasters)


def _check_finite(image: Image) -> None:
    if np.isfinite(image.read(0, Window(0, 0, 1, 1))).any():
        return
    if not any(np.isfinite(piece).any() for frame in range(image.frames) for piece in image.pieces(frame)):
        raise Unreadable("has no finite pixel: every value is NaN or infinite.")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Unreadable as error:
        raise InputError(f"{path} {error}") from None
    except MemoryError:
        raise InputError(f"{path} is too large for the free memory. Save it as a tiled TIFF.") from None
    except ImportError as error:
        raise InputError(
            f"{path} needs a decoder that does not load ({error}). Install unetcl again."
        ) from error
    except Exception as error:  # the decoders raise every kind of exception on a damaged file
        if isinstance(error, OSError) and (error.filename or error.errno not in (None, 22)):
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        detail = str(error) or type(error).__name__
        if isinstance(error, NotImplementedError) or re.search(
            "unsupported|not supported|cannot handle", detail, re.I
        ):
            raise InputError(
                f"{path} is of a kind that its decoder lacks ({detail}). Save it as PNG or TIFF."
            ) from error
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("unetcl."):  # no decoder complained
            raise InputError(
                f"{path} is laid out in a way that unetcl does not follow ({error!r}). "
                "If other programs open it, save it again from one of them, and report this."
            ) from error
        raise InputError(f"{path} {damaged(detail)}") from error
