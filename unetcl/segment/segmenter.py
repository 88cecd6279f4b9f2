"""The only code that turns pixels into results."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from unetcl.backends.engine import Engine, RunSpec
from unetcl.errors import DeviceMemoryError, InputError
from unetcl.formats.recipe import Recipe
from unetcl.formats.training_size import patch_notice
from unetcl.graph.shape import Array
from unetcl.segment.budget import Budget
from unetcl.segment.exclusive import are_exclusive, sample_of
from unetcl.segment.network import Network, Runner
from unetcl.segment.pixels import Pixels, Request, assembled
from unetcl.segment.prepare import Prepared
from unetcl.segment.preprocess import mean_warning
from unetcl.segment.resample import Spacing
from unetcl.segment.route import Progress, Route

if TYPE_CHECKING:
    from unetcl.segment.sweep import Sweep

log = logging.getLogger("unetcl")
T = TypeVar("T")
_ROUTES_KEPT = 256
_NOTICES_KEPT = 1024


class _Refused(DeviceMemoryError):
    """The device had no room, and the budget has been lowered."""


class Segmenter:
    """A network on a runner, within a budget. Several threads may share one."""

    def __init__(self, network: Network, runner: Runner, budget: Budget, advises: bool = True) -> None:
        self.network, self.runner, self.budget = network, runner, budget
        self._routes: dict[tuple[Any, ...], Route | Sweep] = {}
        self._said: set[str] = set()
        self._in_doubt = advises and network.takes_sigmoids_for_classes

    def route(
        self, shape: tuple[int, ...], dtype: np.dtype, request: Request, spacing: Spacing | None = None
    ) -> "Route | Sweep":
        """For an array, as `run` takes it."""

        def pixels() -> Pixels:
            return Pixels.of(np.broadcast_to(np.zeros((), dtype), shape), spacing=spacing)

        return self._kept(((shape, dtype, spacing), request), pixels)

    def route_of(self, pixels: Pixels, request: Request) -> "Route | Sweep":
        """It is worked out at the first call for such pixels, and kept."""
        if self._in_doubt and request.mask:
            self._check_classes(pixels)
        affine = None if pixels.affine is None else pixels.affine.tobytes()
        like = pixels._replace(read=None, name=None, affine=affine)  # type: ignore[arg-type]
        return self._kept((like, request), lambda: pixels)

    def _kept(self, key: tuple[Any, Request], pixels: Callable[[], Pixels]) -> "Route | Sweep":
        try:
            return self._routes[key]
        except (KeyError, TypeError):  # an option that cannot be hashed is refused next
            route = self._new_route(pixels(), key[1])
        if len(self._routes) >= _ROUTES_KEPT:
            self._routes = {}
        self._routes[key] = route
        return route

    def _new_route(self, pixels: Pixels, request: Request) -> "Route | Sweep":
        network, recipe = self.network, recipe_for(self.network, request)
        if notice := mean_warning(recipe.preprocessing):
            self._say(notice)
        if network.sweeps or pixels.affine is not None:
            size = (pixels.depth or pixels.shape[0], *pixels.shape[1:3])[-network.graph.rank :]
            described = network.patch or network.recipe.halo is not None  # by a flag or by its package
            if not described and sorted(size) != sorted(network.trained_size or ()):
                self._suggest_patches()
            from unetcl.segment.sweep import Sweep

            return Sweep(network, self.runner, self.budget, recipe, request, pixels, self._say, self._refusal)
        like = pixels.shape, pixels.dtype, pixels.held
        route = Route(network, self.budget, recipe, request, like, self._run, self._say)
        self._explain(route)
        return route

    def run(
        self,
        array: Array,
        request: Request,
        spacing: Spacing | None = None,
        progress: Progress | None = None,
    ) -> Array:
        """The mask of N×H×W×C or N×D×H×W×C pixels, or else their probabilities."""
        if self._in_doubt and request.mask:
            self._check_classes(Pixels.of(array, spacing=spacing))
        while True:
            try:  # `route`, less the microseconds of its calls, which count on a GPU
                route = self._routes[(array.shape, array.dtype, spacing), request]
            except (KeyError, TypeError):
                route = self.route(array.shape, array.dtype, request, spacing)
            try:
                if route.spec and not progress:
                    return self._run(array, route.spec)
                pixels = Pixels.of(array, spacing=spacing)
                shape = pixels.shape[:3] if request.mask else route.output_shape
                result = np.ascontiguousarray(assembled(route.pieces(pixels, progress), shape))
                return result.reshape(len(array), -1, *result.shape[1:]) if array.ndim == 5 else result
            except _Refused:
                continue

    def retrying(self, work: Callable[[], T]) -> T:
        """Do the work again, on a new route, for as long as the device runs out of memory."""
        while True:
            try:
                return work()
            except _Refused:
                continue

    def network_input(self, prepared: Prepared) -> Array:
        """What the network sees of frames that run whole: NCHW float32."""
        spec = RunSpec(prepared.scale, prepared.shift, self.network.geometry.fit(*prepared.size))
        return np.ascontiguousarray(spec.network_input(prepared.whole()))

    def _run(self, pixels: Array, spec: RunSpec, among_others: bool = False) -> Array:
        try:
            if among_others and isinstance(self.runner, Engine):  # its `run` is quickest, but takes turns
                return self.runner.submit(pixels, spec).result()
            return self.runner.run(pixels, spec)
        except DeviceMemoryError as error:
            self.budget.refused(spec.input_shape(pixels.shape))
            raise self._refusal(error) from error

    def _refusal(self, error: DeviceMemoryError) -> _Refused:
        self._routes = {}
        self._say(f"{self.runner.description} ran out of memory. Going on with smaller pieces.")
        return _Refused(str(error))

    def _check_classes(self, pixels: Pixels) -> None:
        """On the first image only, since masks are quickest when no probability leaves the device."""
        self._in_doubt, sample = False, sample_of(pixels, self.network.graph.rank)
        with suppress(InputError, DeviceMemoryError):  # the image's own run will say so
            pieces = self.route_of(sample, Request(False, True, tta=False)).pieces(sample)
            if not all(are_exclusive(piece.values[..., : self.network.mask_channels]) for piece in pieces):
                self._say(
                    "The output's channels are sigmoids that overlap or leave pixels out, but the mask gives "
                    "each pixel the likeliest, and shows channel 0 as background. If they are independent "
                    "labels, add --multi-label."
                )

    def _explain(self, route: Route) -> None:
        geometry, tiling, tile = self.network.geometry, route.tiling, route.request.tile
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
        elif route.size != self.network.trained_size:
            self._suggest_patches()
        asked = tile and geometry.output_size(*(min(side, tile) for side in route.size))
        if asked and tiling.sides < asked and not geometry.fixed_size:
            self._say(f"Tiles of {tile} pixels are too large here, so smaller ones are used.")

    def _suggest_patches(self) -> None:
        network = self.network
        if notice := patch_notice(network.graph, network.trained_size, network.geometry.global_layer):
            self._say(notice)

    def _say(self, notice: str, kind: str | None = None) -> None:
        """Once. Notices of one `kind` differ only in the image that they are about."""
        if notice not in self._said:
            if len(self._said) >= _NOTICES_KEPT:
                self._said.clear()
            self._said.add(notice)
            log.warning("%s", notice, extra={"kind": kind or notice})


def recipe_for(network: Network, request: Request) -> Recipe:
    """The network's recipe as this request overrides it, once it is clear that the two can be met."""
    recipe = network.recipe.overridden(threshold=request.threshold, tta=request.tta, resize=request.resize)
    name, classes, threshold, tile = network.name, network.mask_channels, recipe.threshold, request.tile
    if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
        raise InputError(f"The threshold is {threshold!r}, but must be a number such as 0.5.")
    if threshold is not None and classes > 2 and not (recipe.multi_label or recipe.regions):
        raise InputError(
            f"{name} has {classes} classes and each pixel takes the likeliest, so a threshold has no "
            "meaning. Leave it out, or add --multi-label to threshold each channel alone."
        )
    if request.mask and classes > 256 and not recipe.multi_label:
        raise InputError(f"{name} has {classes} classes, but a mask holds 256. Use model.predict.")
    if tile is not None and not (isinstance(tile, Integral) and tile >= 1):
        raise InputError(f"The tile's side is {tile!r}, but must be a number of pixels, such as 1024.")
    if recipe.overlap is not None and not network.patch:
        raise InputError(f"{name} does not say at what size it was trained, so --overlap needs --patch.")
    if len(recipe.spacing or ()) == 2 < network.graph.rank:
        raise InputError(f"{name} is a 3-D network, so its spacing is one number or three.")
    if recipe.resize and not network.trained_size:
        raise InputError(
            f"{name} does not say at what size it was trained, so there is none to resize to. "
            "It takes any size: run it without resizing."
        )
    return recipe
