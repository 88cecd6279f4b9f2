"""From frames to masks and probabilities, piece by piece."""

import logging
import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, TypeVar

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.errors import DeviceMemoryError, InputError
from unetcl.graph import Window
from unetcl.graph.ops import Pair
from unetcl.graph.shape import Array
from unetcl.segment.budget import Limits
from unetcl.segment.frames import Frames, resized
from unetcl.segment.network import Network, Worker
from unetcl.segment.threads import ordered_map
from unetcl.segment.tiling import Tiling, crop

log = logging.getLogger("unetcl")
T = TypeVar("T")
_FLIPS = (), (0,), (1,), (0, 1)


@dataclass(frozen=True)
class Request:
    """What is wanted of an image, and how it is run."""

    mask: bool = True
    probabilities: bool = False
    threshold: float | None = None
    tile: int | None = None
    tta: bool = False
    resize: bool = False


class Piece(NamedTuple):
    kind: str  # "mask": N×H×W, at the image's scale; "probabilities": N×H×W×C, at the output's
    window: Window
    values: Array


class _Refused(DeviceMemoryError):
    """The device had no room, and the limits have been lowered."""


class Runner:
    """A network on a worker."""

    def __init__(self, network: Network, worker: Worker, limits: Limits) -> None:
        self.network, self.worker, self.limits, self.lanes = network, worker, limits, limits.lanes
        self._said: set[str] = set()

    def on(self, worker: Worker) -> "Runner":
        """The same on another worker, which the limits allow for too."""
        other = copy(self)
        other.worker = worker
        return other

    def resize_to(self, request: Request) -> Pair | None:
        return (
            self.network.source.trained_size or self.network.geometry.fixed_size if request.resize else None
        )

    def tiling(self, size: Pair, request: Request, held: int = 0) -> Tiling:
        """`held` is the memory that the image and its results take meanwhile."""
        tiling = self.limits.tiling(*size, request.tile, held)
        geometry = self.network.geometry
        if geometry.fixed_size and tiling.blended:
            self._say(
                "The model takes only {}×{} pixels, so larger images run as overlapping tiles with Gaussian "
                "blending. --resize scales them instead.".format(*geometry.fixed_size)
            )
        elif tiling.blended:
            self._say(
                f"Layer {geometry.global_layer!r} depends on the whole image, so tiles cannot be exact: they "
                "overlap and get Gaussian blending, and the result differs from a whole-image run."
            )
        asked = request.tile and geometry.output_size(*(min(side, request.tile) for side in size))
        if asked and tiling.sides < asked and not geometry.fixed_size:
            self._say(f"Tiles of {request.tile} pixels are too large here, so smaller ones are used.")
        return tiling

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.warning("%s", notice, extra={"kind": notice})

    def retrying(self, work: Callable[[], T]) -> T:
        """Do the work again, in smaller tiles or batches, for as long as the device runs out of memory."""
        while True:
            try:
                return work()
            except _Refused:
                self._say(f"{self.worker.description} ran out of memory. Going on with smaller pieces.")

    def job(self, frames: Frames, tiling: Tiling, request: Request) -> RunSpec | None:
        """The one engine run that gives the request's one result, if nothing is left for the host to do."""
        threshold = self._device_threshold(frames, tiling, request)
        unscaled = all(axis.step == 1 for axis in self.network.geometry.axes)
        if not tiling.is_whole or request.tta or (request.mask and (threshold is None or not unscaled)):
            return None
        tile = tiling.tile(next(tiling.targets()))
        return RunSpec(frames.scale, frames.shift, tile.pads, tile.window, threshold)

    def _device_threshold(self, frames: Frames, tiling: Tiling, request: Request) -> float | None:
        """None where the host needs the probabilities."""
        if request.probabilities or request.tta or tiling.blended or frames.size != frames.mask_size:
            return None
        if request.threshold is None:
            return 0.5
        return float(request.threshold) if self.network.classes == 1 else None

    def pieces(
        self, frames: Frames, tiling: Tiling, request: Request, tile_done: Callable[[], None] = lambda: None
    ) -> Iterator[Piece]:
        """The results in windows that cover them once, row by row."""
        threshold = self._device_threshold(frames, tiling, request)

        def compute(target: Window) -> Array:
            values = self._run(frames, tiling, target, (), threshold)
            if request.tta:
                for axes in _FLIPS[1:]:
                    values += self._run(frames, tiling, target, axes, None)
                values /= len(_FLIPS)
            tile_done()
            return values

        outputs = ordered_map(compute, tiling.targets(), min(self.limits.tiles_under_way, len(tiling)))
        scaled_back = request.mask and frames.size != frames.mask_size
        kept = []
        for window, values in tiling.blend(outputs):
            if request.probabilities:
                yield Piece("probabilities", window, values)
            if scaled_back:
                kept.append(Piece("probabilities", window, values))
            elif request.mask:
                mask = values if threshold is not None else _classes(values, request.threshold)
                window, mask = tiling.to_image_scale(window, mask)
                if mask.size:
                    yield Piece("mask", window, mask)
        if scaled_back:
            values = resized(assembled(iter(kept), tiling.output_size), frames.mask_size)
            yield Piece("mask", Window(0, 0, *frames.mask_size), _classes(values, request.threshold))

    def _run(
        self, frames: Frames, tiling: Tiling, target: Window, flip: tuple[int, ...], threshold: float | None
    ) -> Array:
        """One window of the output, computed on the image flipped along these axes."""
        tile = tiling.tile(_mirrored(target, tiling.output_size, flip))
        axes = tuple(axis + 1 for axis in flip)
        pixels = np.flip(frames.read(_mirrored(tile.source, frames.size, flip)), axes)
        window = None if tiling.alike else tile.window  # without one, the tiles share a plan
        job = RunSpec(frames.scale, frames.shift, tile.pads, window, threshold, tile.place)
        try:
            values = self.worker.run(pixels, job)
            return np.flip(crop(values, tile.window) if tile.window and not window else values, axes)
        except DeviceMemoryError as error:
            self.limits.refused(job.input_shape(pixels.shape))
            raise _Refused(str(error)) from error


def check_request(network: Network, request: Request) -> None:
    name, threshold, tile = network.source.name, request.threshold, request.tile
    if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
        raise InputError(f"The threshold is {threshold!r}, but must be a number such as 0.5.")
    if threshold is not None and network.classes > 2:
        raise InputError(
            f"{name} has {network.classes} classes and each pixel takes the likeliest, so a threshold has no "
            "meaning. Leave it out, or threshold the probabilities yourself."
        )
    if request.mask and network.classes > 256:
        raise InputError(f"{name} has {network.classes} classes, but a mask holds 256. Use model.predict.")
    if tile is not None and not (isinstance(tile, Integral) and tile >= 1):
        raise InputError(f"The tile's side is {tile!r}, but must be a number of pixels, such as 1024.")
    if request.resize and not (network.source.trained_size or network.geometry.fixed_size):
        raise InputError(
            f"{name} does not say at what size it was trained, so there is none to resize to. "
            "It takes any size: run it without resizing."
        )


def assembled(pieces: Iterator[Piece], size: Pair) -> Array:
    """Pieces of one kind as one array."""
    whole = None
    for _, (top, left, bottom, right), values in pieces:
        if values.shape[1:3] == size:
            whole = values
            continue
        if whole is None:
            whole = np.empty((len(values), *size, *values.shape[3:]), values.dtype)
        whole[:, top:bottom, left:right] = values
    assert whole is not None
    return whole


def _classes(values: Array, threshold: float | None) -> Array:
    """The likeliest class; or, for one channel or with a threshold, whether the last is above it."""
    if threshold is None and values.shape[-1] > 1:
        return values.argmax(-1).astype(np.uint8)
    return (values[..., -1] > np.float32(0.5 if threshold is None else threshold)).view(np.uint8)


def _mirrored(window: Window, size: Pair, axes: tuple[int, ...]) -> Window:
    top, left, bottom, right = window
    if 0 in axes:
        top, bottom = size[0] - bottom, size[0] - top
    if 1 in axes:
        left, right = size[1] - right, size[1] - left
    return Window(top, left, bottom, right)
