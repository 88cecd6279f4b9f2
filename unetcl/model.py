"""The Python API: `load` and `from_torch`, and the `Model` that they return."""

import inspect
import logging
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, get_args

import numpy as np
from numpy.typing import ArrayLike

from unetcl.backends import open_engine
from unetcl.backends.engine import Engine, Precision
from unetcl.errors import InputError
from unetcl.formats.recipe import Method
from unetcl.formats.source import ReadOptions, Source, fold_names
from unetcl.graph.shape import Array
from unetcl.memory import parse_bytes
from unetcl.segment.budget import Budget
from unetcl.segment.network import Network
from unetcl.segment.pixels import Request
from unetcl.segment.pool import selector
from unetcl.segment.segmenter import Segmenter

log = logging.getLogger("unetcl")
_TYPES = frozenset(map(np.dtype, ("u1", "u2", "f4")))  # that engines take
_OF_FILES = {"weights", "architecture", "lambdas", "flip_kernels", "folds"}  # options of `load`
_POSITIVE = "std", "spacing"
# The index that makes a batch of an array with so many axes beyond the spatial ones, and the one that takes
# a result back.
_AXES: dict[int, tuple[Any, Any]] = {0: ((None, ..., None), 0), 1: (None, 0), 2: (..., ...)}


def load(
    weights: str | os.PathLike[str] | Source | None = None,
    *,
    device: str | None = None,
    precision: Precision = "fp32",
    threads: int | None = None,
    max_memory: str | int | None = None,
    preprocess: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    activation: str | None = None,
    head: str | int | Sequence[str | int] | None = None,
    multi_label: bool | None = None,
    architecture: str | os.PathLike[str] | None = None,
    lambdas: Mapping[str, str] | None = None,
    flip_kernels: bool | None = None,
    folds: Sequence[int | str] | None = None,
    patch: Sequence[int] | None = None,
    overlap: float | None = None,
    clip: tuple[float, float] | None = None,
    statistics: str | None = None,
    spacing: float | Sequence[float] | None = None,
) -> "Model":
    """Open a model file or an extracted folder on a device.

    Each option means what the flag of that name means for `unetcl infer`, and has the same default.
    """
    from unetcl.formats.open import find_model

    if preprocess not in (None, *get_args(Method)):
        methods = ", ".join(get_args(Method))
        raise InputError(f"The preprocessing is {preprocess!r}, but must be one of {methods}.")
    _check_type("The model", weights, str | os.PathLike | Source, "the path of a file or a folder")
    _check_type("The architecture", architecture, str | os.PathLike, "the path of a JSON file")
    _check_type("The lambdas", lambdas, Mapping, 'a dictionary such as {"lambda_1": "identity"}')
    path = os.path.abspath(architecture) if architecture else None
    options = ReadOptions(path, dict(lambdas or {}), flip_kernels, fold_names(folds))
    source = weights if isinstance(weights, Source) else find_model(weights, options)
    spacings = _numbers("spacing", spacing)
    recipe = source.recipe.overridden(
        method=preprocess,
        mean=_numbers("mean", mean),
        std=_numbers("std", std),
        patch=_counts(patch),
        overlap=overlap,
        heads=None if head is None else tuple(map(str, np.atleast_1d(np.array(head, object)))),
        multi_label=multi_label,
        clip=_numbers("clip", clip),
        statistics=statistics,
        spacing=spacings * source.graph.rank if spacings and len(spacings) == 1 else spacings,
    )
    for note in source.notes:
        log.warning("%s", note)
    return Model(
        replace(source, recipe=recipe),
        device=device,
        precision=precision,
        threads=threads,
        max_memory=max_memory,
        activation=activation,
    )


def from_torch(module: Any, shape: Sequence[int] | Sequence[Sequence[int]], **options: Any) -> "Model":
    """Convert a live PyTorch module, and check the result against it. The options are those of `load`.

    `shape` is one input that the module takes, with no batch axis: (C, H, W) or (C, D, H, W). For several
    inputs give a list of shapes; the model takes them as consecutive channels of one image.
    """
    from unetcl.formats.pytorch import read_module

    if wrong := options.keys() - (inspect.signature(load).parameters.keys() - _OF_FILES):
        raise TypeError(f"from_torch() got an unexpected keyword argument {min(wrong)!r}")
    return load(read_module(module, shape), **options)


def _check_type(what: str, value: Any, kind: Any, needed: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{what} is given as {type(value).__name__}, but must be {needed}.")


def _numbers(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        numbers = np.asarray(value, np.float64).ravel()
        if numbers.size and np.isfinite(numbers).all() and (name not in _POSITIVE or numbers.min() > 0):
            return tuple(numbers.tolist())
    kind = "positive number" if name in _POSITIVE else "number"
    each = {"spacing": "axis", "clip": "end"}.get(name, "channel")
    raise InputError(f"The {name} is {value!r}, but must be one {kind}, or one for each {each}.")


def _counts(patch: Any) -> tuple[int, ...] | None:
    try:
        return None if patch is None else tuple(map(operator.index, patch))
    except TypeError:
        raise InputError(f"The patch is {patch!r}, but must be a whole number for each axis.") from None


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
        activation: str | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise InputError(f"The number of threads is {threads!r}, but must be 1 or more.")
        _check_type("The device", device, str, 'a name such as "gpu" or "0:1"')
        limit = None if max_memory is None else parse_bytes(max_memory)
        self._network = Network.of(replace(source, recipe=source.recipe.overridden(activation=activation)))

        def segmenter(network: Network, engine: Engine) -> Segmenter:
            return Segmenter(network, engine, Budget(network, engine, limit))

        self._engine = engine = open_engine(self._network.graph, device, precision, threads, limit)
        self._segmenter = self._for_masks = segmenter(self._network, engine)
        if (lean := self._network.for_masks()) is not self._network:
            self._for_masks = segmenter(
                lean, open_engine(lean.graph, selector(engine), engine.precision, threads, limit)
            )
        if notice := self._network.output.notice:
            log.warning("%s", notice)
        self._channels, self._rank = self._network.graph.input_channels, self._network.graph.rank

    @property
    def name(self) -> str:
        return self._network.name

    @property
    def device(self) -> str:
        """The device, in words."""
        return self._engine.description

    @property
    def channels(self) -> int:
        """The channels of an input pixel."""
        return self._channels

    @property
    def channel_order(self) -> str:
        """The order of colours that the model takes: "rgb" or "bgr"."""
        return self._network.recipe.preprocessing.channel_order

    @property
    def classes(self) -> int:
        """The channels that `predict` returns."""
        return self._network.classes

    @property
    def outputs(self) -> dict[str, slice]:
        """By name, the channels that each of the model's outputs has in what `predict` returns."""
        return {head.name: head.channels for head in self._network.output.heads}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model with its options as an extracted folder, for `load` and `unetcl infer -w`."""
        from unetcl.formats.store import write_store

        _check_type("The folder", folder, str | os.PathLike, "a path")
        write_store(self._network.source, Path(folder).expanduser())

    def __repr__(self) -> str:
        return f"<unetcl.Model {self.name} on {self.device}, {self._engine.precision}>"

    def __reduce__(self) -> Any:
        raise InputError("A Model holds a device and cannot be pickled. Call unetcl.load in each process.")

    def predict(
        self,
        image: ArrayLike,
        *,
        tile: int | None = None,
        tta: bool | None = None,
        resize: bool | None = None,
        spacing: Sequence[float] | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> Array:
        """Float32 probabilities, channels last, for H×W, H×W×C or N×H×W×C pixels of any size.

        A 3-D model takes D×H×W, D×H×W×C or N×D×H×W×C. `tile` sets the side of a tile, `tta` averages
        over flips, and `resize` runs the image at the model's trained size. `spacing` is the size of a
        voxel along each axis; with three numbers, a 2-D model takes D×H×W×C as one volume. `progress` is
        called after each window with the share of the work that is done.
        """
        return self._run(image, Request(False, True, tile, None, tta, resize), spacing, progress)

    def segment(
        self,
        image: ArrayLike,
        *,
        threshold: float | None = None,
        tile: int | None = None,
        tta: bool | None = None,
        resize: bool | None = None,
        spacing: Sequence[float] | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> Array:
        """A uint8 mask of the image's size, H×W or N×H×W, with each pixel's class number.

        With one output channel that is 1 above `threshold`, by default 0.5. With `multi_label` the mask
        has a last axis, with such a 0 or 1 for each channel. See `predict` for the rest.
        """
        return self._run(image, Request(True, False, tile, threshold, tta, resize), spacing, progress)

    def _run(
        self, image: Any, request: Request, spacing: Any, progress: Callable[[float], None] | None
    ) -> Array:
        pixels = image if type(image) is np.ndarray and image.dtype in _TYPES else _converted(image)
        if spacing is not None:
            spacing = self._spacing(spacing)
            if len(spacing) == pixels.ndim > self._rank:
                pixels = pixels[..., None]
        to_batch, back = _AXES.get(pixels.ndim - self._rank) or self._refuse(pixels)
        batch = pixels[to_batch]
        if batch.shape[-1] != self._channels or not batch.size:
            self._refuse(pixels)
        segmenter = self._for_masks if request.mask else self._segmenter
        return segmenter.run(batch, request, spacing, progress and _adding_up(progress))[back]

    def _spacing(self, given: Any) -> tuple[float, ...]:
        spacing = _numbers("spacing", given) or ()
        if len(spacing) not in (1, self._rank, 3):
            raise InputError(f"The spacing is {given!r}, but must have a number for each spatial axis.")
        return spacing * self._rank if len(spacing) == 1 else spacing

    def _refuse(self, pixels: Array) -> NoReturn:
        shape, channels, rank = "×".join(map(str, pixels.shape)) or "no axes", self.channels, self._rank
        if (index := _AXES.get(pixels.ndim - rank)) and pixels[index[0]].shape[-1] == channels:
            raise InputError(f"The image's shape is {shape}, so it has no pixels.")
        first = pixels.ndim - rank in (1, 2) and pixels.shape[-1 - rank] == channels
        advice = f" Put the channels last: numpy.moveaxis(image, {-1 - rank}, -1)." if first else ""
        axes = "D×H×W" if rank == 3 else "H×W"
        raise InputError(
            f"The image's shape is {shape}, but {self.name} takes "
            f"{f'{axes}, ' if channels == 1 else ''}{axes}×{channels} or N×{axes}×{channels}.{advice}"
        )


def _adding_up(progress: Callable[[float], None]) -> Callable[[float], None]:
    done = 0.0

    def add(share: float) -> None:
        nonlocal done
        done += share
        progress(min(round(done, 9), 1.0))

    return add


def _converted(image: Any) -> Array:
    """The image as an array of one of the `_TYPES`."""
    if isinstance(image, str | os.PathLike) or image is None:
        raise InputError(f"The image is {image!r}, but must be an array of pixels. Read the file first.")
    try:
        pixels = np.asarray(image)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The image cannot be made into one array: {error}") from None
    if pixels.dtype.kind not in "buif":
        raise InputError(f"The image holds {pixels.dtype} values, but pixels must be real numbers.")
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    small = pixels.dtype.kind == "u" and pixels.itemsize <= 2
    with np.errstate(over="ignore"):  # what float32 cannot hold counts as missing
        return pixels.astype(f"u{pixels.itemsize}" if small else "f4", copy=False)
