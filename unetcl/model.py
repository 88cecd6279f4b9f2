"""The Python API: `load`, and the `Model` that it returns."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unetcl.backends import open_engine
from unetcl.backends.engine import Precision, RunSpec
from unetcl.errors import DeviceMemoryError, InputError
from unetcl.formats.source import ReadOptions, Source
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.segment.budget import Limits
from unetcl.segment.frames import Frames, frames_of, joined
from unetcl.segment.memory import parse_bytes
from unetcl.segment.network import Network
from unetcl.segment.preprocess import fixed_scaling
from unetcl.segment.runner import Request, Runner, assembled, check_request
from unetcl.segment.tiling import crop

log = logging.getLogger("unetcl")
_SHORTCUTS_KEPT = 256
_METHODS = ("zf", "unit", "none", "zscore", "minmax", "percentile", "imagenet")
# The index that makes an array of so many axes N×H×W×C, and the one that takes a result back.
_AXES: dict[int, tuple[Any, Any]] = {2: ((None, ..., None), 0), 3: (None, 0), 4: (..., ...)}


def load(
    weights: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    precision: Precision = "fp32",
    threads: int | None = None,
    max_memory: str | int | None = None,
    preprocess: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    activation: str = "auto",
    architecture: str | os.PathLike[str] | None = None,
    lambdas: Mapping[str, str] | None = None,
    flip_kernels: bool | None = None,
) -> "Model":
    """Open a model file or an extracted folder on a device.

    Each option means what the flag of that name means for `unetcl infer`, and has the same default.
    """
    from unetcl.formats.open import find_model

    if preprocess not in (None, *_METHODS):
        raise InputError(f"The preprocessing is {preprocess!r}, but must be one of {', '.join(_METHODS)}.")
    given: dict[str, Any] = {
        "method": preprocess,
        "mean": _numbers("mean", mean),
        "std": _numbers("std", std),
    }
    path = os.path.abspath(architecture) if architecture else None
    source = find_model(weights, ReadOptions(path, dict(lambdas or {}), flip_kernels))
    scaling = replace(source.preprocessing, **{name: value for name, value in given.items() if value})
    for note in source.notes:
        log.warning("%s", note)
    return Model(
        replace(source, preprocessing=scaling),
        device=device,
        precision=precision,
        threads=threads,
        max_memory=max_memory,
        activation=activation,
    )


def _numbers(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        numbers = np.asarray(value, np.float64).ravel()
        if numbers.size and np.isfinite(numbers).all() and (name != "std" or numbers.min() > 0):
            return tuple(numbers.tolist())
    kind = "positive number" if name == "std" else "number"
    raise InputError(f"The {name} is {value!r}, but must be one {kind}, or one for each channel.")


class Model:
    """A network on a device, made by `unetcl.load`. Several threads may share one."""

    def __init__(
        self,
        source: Source,
        *,
        device: str | None = None,
        precision: Precision = "fp32",
        threads: int | None = None,
        max_memory: str | int | None = None,
        activation: str = "auto",
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise InputError(f"The number of threads is {threads!r}, but must be 1 or more.")
        limit = None if max_memory is None else parse_bytes(max_memory)
        self._network = Network.of(source, activation)
        self._engine = open_engine(self._network.graph, device, precision, threads)
        self._runner = Runner(self._network, self._engine, Limits(self._network, self._engine, limit))
        self._shortcuts: dict[tuple[Any, ...], tuple[RunSpec, Any, Any]] = {}  # calls that are one engine run

    @property
    def name(self) -> str:
        return self._network.source.name

    @property
    def device(self) -> str:
        """The device, in words."""
        return self._engine.description

    @property
    def channels(self) -> int:
        """The channels of an input pixel."""
        return self._network.graph.input_channels

    @property
    def channel_order(self) -> str:
        """The order of colours that the model takes: "rgb" or "bgr"."""
        return self._network.source.preprocessing.channel_order

    @property
    def classes(self) -> int:
        """The channels that `predict` returns."""
        return self._network.classes

    def __repr__(self) -> str:
        return f"<unetcl.Model {self.name} on {self.device}, {self._engine.precision}>"

    def __reduce__(self) -> Any:
        raise InputError("A Model holds a device and cannot be pickled. Call unetcl.load in each process.")

    def predict(
        self, image: ArrayLike, *, tile: int | None = None, tta: bool = False, resize: bool = False
    ) -> Array:
        """Float32 probabilities, channels last, for H×W, H×W×C or N×H×W×C pixels of any size.

        `tile` sets the side of a tile, `tta` averages over four flips, and `resize` runs the image at
        the model's trained size.
        """
        return self._call(image, False, None, tile, tta, resize)

    def segment(
        self,
        image: ArrayLike,
        *,
        threshold: float | None = None,
        tile: int | None = None,
        tta: bool = False,
        resize: bool = False,
    ) -> Array:
        """A uint8 mask of the image's size, H×W or N×H×W, with each pixel's class number.

        With one output channel that is 1 above `threshold`, by default 0.5. See `predict` for the rest.
        """
        return self._call(image, True, threshold, tile, tta, resize)

    def _call(self, image: Any, *options: Any) -> Array:
        try:
            job, to_batch, back = self._shortcuts[type(image), image.shape, image.dtype, options]
        except (KeyError, AttributeError, TypeError):
            return self._first_call(image, options)
        try:
            return self._engine.run(image[to_batch], job)[back]
        except DeviceMemoryError:
            self._shortcuts.clear()
            return self._first_call(image, options)

    def _first_call(self, image: Any, options: tuple[Any, ...]) -> Array:
        request = Request(options[0], not options[0], *options[1:])
        check_request(self._network, request)
        pixels, (to_batch, back) = self._pixels(image)
        result, job = self._runner.retrying(lambda: self._compute(pixels[to_batch], request))
        if job and pixels is image:
            if len(self._shortcuts) >= _SHORTCUTS_KEPT:
                self._shortcuts.clear()
            with suppress(TypeError):  # an option that cannot be hashed
                self._shortcuts[type(image), image.shape, image.dtype, options] = job, to_batch, back
        return result[back]

    def _pixels(self, image: Any) -> tuple[Array, tuple[Any, Any]]:
        """The image as an array of a type that engines take, and its entry in `_AXES`."""
        if isinstance(image, str | os.PathLike) or image is None:
            raise InputError(f"The image is {image!r}, but must be an array of pixels. Read the file first.")
        try:
            pixels = np.asarray(image)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The image cannot be made into one array: {error}") from None
        shape, channels = "×".join(map(str, pixels.shape)) or "no axes", self.channels
        if pixels.ndim not in _AXES or pixels[_AXES[pixels.ndim][0]].shape[-1] != channels:
            first = pixels.ndim in (3, 4) and pixels.shape[-3] == channels
            advice = " Put the channels last: numpy.moveaxis(image, -3, -1)." if first else ""
            raise InputError(
                f"The image's shape is {shape}, but {self.name} takes "
                f"{'H×W, ' if channels == 1 else ''}H×W×{channels} or N×H×W×{channels}.{advice}"
            )
        if not pixels.size:
            raise InputError(f"The image's shape is {shape}, so it has no pixels.")
        if pixels.dtype.kind not in "buif":
            raise InputError(f"The image holds {pixels.dtype} values, but pixels must be real numbers.")
        if pixels.dtype.kind == "b":
            pixels = pixels * np.uint8(255)
        small = pixels.dtype.kind == "u" and pixels.itemsize <= 2
        with np.errstate(over="ignore"):  # what float32 cannot hold counts as missing
            pixels = pixels.astype(f"u{pixels.itemsize}" if small else "f4", copy=False)
        return pixels, _AXES[pixels.ndim]

    def _compute(self, pixels: Array, request: Request) -> tuple[Array, RunSpec | None]:
        """The result, and the job if that one run of the engine gives it for any such pixels."""
        runner, size = self._runner, (pixels.shape[1], pixels.shape[2])
        preprocessing, resize_to = self._network.source.preprocessing, runner.resize_to(request)
        tiling = runner.tiling(resize_to or size, request)
        count = runner.limits.batch(tiling.largest_input(), len(pixels)) if tiling.is_whole else 1
        fixed = fixed_scaling(preprocessing, pixels.dtype, self.channels)
        as_they_are = fixed and pixels.dtype.kind == "u" and resize_to in (None, size)

        def one(image: Array) -> Frames:
            def read(window: Window) -> Array:
                return crop(image[None], window)[0]

            frames = frames_of(read, image.shape, image.dtype, preprocessing, resize_to)
            if frames.warning:
                log.warning("The image: %s", frames.warning)
            return frames

        results = []
        for start in range(0, len(pixels), count):
            batch = pixels[start : start + count]
            frames = one(batch[0]).holding(batch) if as_they_are else joined([one(image) for image in batch])
            pieces = runner.pieces(frames, tiling, request)
            results.append(assembled(pieces, size if request.mask else tiling.output_size))
        if results[1:]:
            return np.concatenate(results), None
        return results[0], runner.job(frames, tiling, request) if as_they_are else None
