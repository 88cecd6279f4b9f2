"""One image on several devices, or with dumps: what shows that the result is right."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.canvas import Decision, decided
from unetcl.backends.engine import Engine, RunSpec
from unetcl.batch.picture import Picture
from unetcl.batch.results import Results
from unetcl.formats.steps import Sigmoid
from unetcl.graph import Shape, Window
from unetcl.graph.shape import Array
from unetcl.images.write import write_mask
from unetcl.npy import write_npy
from unetcl.segment.pixels import Request, assembled
from unetcl.segment.pool import describe_engines
from unetcl.segment.route import Route
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.tiling import middle
from unetcl.validate.dumps import dump_bytes, write_dumps

_DUMPED_WHOLE = 1.25 * 512 * 512  # pixels
_DUMP_SIDES = {2: 256, 3: 32}  # of the window in a larger image, and in a volume
_COMPARED_WHOLE = 4096 * 4096  # in a larger image the devices are compared on the dumps' window
_QUICK = 1.0  # seconds within which a large image's first run is repeated, to time it without the builds


class DeviceRun(NamedTuple):
    mask: Array
    timings: dict[str, float]


def check_of(picture: Picture, name: str, results: Results, engines: Sequence[Engine]) -> "Check":
    route = picture.route()
    return Check(
        picture, name, results, engines, (_Frame if isinstance(route, Route) else _Sample)(picture, route)
    )


class _Sample:
    """A window of a Sweep, which the devices are both dumped and compared on."""

    gives_result = False

    def __init__(self, picture: Picture, sweep: Any) -> None:
        self._network = picture.network
        geometry = self._network.geometry
        # Two strides leave a norm in the deepest layer enough values not to magnify rounding.
        most = (max(_DUMP_SIDES[geometry.rank], 2 * stride) for stride in geometry.stride)
        self.window, self.x = sweep.sample(picture.pixels, tuple(most))
        self.compared_window, self.size = self.window, self.window.size

    def mask(self, engine: Engine) -> Array:
        network, pixels = self._network, np.ascontiguousarray(np.moveaxis(self.x, 1, -1))
        logits = any(isinstance(step, Sigmoid) for step in network.after)
        decision = Decision(network.mask_channels, (1,) * (network.mask_channels == 1), 0 if logits else 0.5)
        return decided(engine.run(pixels, RunSpec())[0], decision)


class _Frame:
    """The first frame of a Route, with none of the options that change the network's own answer."""

    def __init__(self, picture: Picture, route: Any) -> None:
        self._picture, self._network, options = picture, picture.network, picture.options
        frames, fixed = route.preparation(picture.pixels).frames(0, 1), self._network.geometry.fixed_size
        whole = Window(0, 0, *frames.size)
        if fixed:
            window = middle(frames.size, fixed)
        else:
            small = math.prod(frames.size) <= _DUMPED_WHOLE
            window = whole if small else middle(frames.size, (_DUMP_SIDES[2],) * 2)
        self.window = None if window == whole else window
        self.x = picture.segmenter.network_input(frames.part(window))
        self.compared_window = self.window if math.prod(frames.size) > _COMPARED_WHOLE else None
        self._compared = frames.part(self.compared_window or whole)
        self.size = self._compared.size
        self._segmenters: dict[Engine, Segmenter] = {}
        self._request = Request(
            tta=False,
            resize=False,
            tile=None if self._network.geometry.is_global else options.tile,
        )
        recipe = self._network.recipe
        self._plain = (
            recipe if self._network.mask_channels == 1 else replace(recipe, threshold=None, multi_label=False)
        )
        # Whether the first engine's mask is already the one that was asked for.
        self.gives_result = (
            self._request[:3] == options.request[:3]
            and not (recipe.tta or recipe.resize)
            and self._plain == self._network.recipe
            and picture.image.frames == 1
            and not self.compared_window
        )

    def mask(self, engine: Engine) -> Array:
        picture, shape = self._picture, (1, *self.size)
        network = replace(self._network, source=replace(self._network.source, recipe=self._plain))
        fresh = Segmenter(network, engine, picture.segmenter.budget, advises=False)
        segmenter = self._segmenters.setdefault(engine, fresh)

        def attempt() -> Array:
            route = segmenter.route_of(
                picture.pixels._replace(shape=(*shape, picture.channels)), self._request
            )
            assert isinstance(route, Route)
            return assembled(route.pieces_of(self._compared), shape).reshape(self.size)

        return segmenter.retrying(attempt)


class Check:
    """A part of an image on each engine."""

    def __init__(
        self, picture: Picture, name: str, results: Results, engines: Sequence[Engine], part: _Frame | _Sample
    ) -> None:
        self._picture, self._name, self._results, self._engines = picture, name, results, engines
        self._network, self._part, self._shape = picture.network, part, Shape(*part.x.shape)
        self.labels = [device["label"] for device in describe_engines(engines)]
        self.window, self.compared_window, self.gives_result = (
            part.window,
            part.compared_window,
            part.gives_result,
        )
        # Each device's mask, and the layer path's buffers with a tensor on its way to the disk.
        picture.held += len(engines) * math.prod(part.size)
        if picture.options.dump:
            picture.held += 4 * 4 * max(map(math.prod, self._network.graph.shapes(self._shape).values()))

    def check_room(self) -> None:
        self._results.check_dumps(self._name)
        size = len(self._engines) * dump_bytes(self._network.source.graph, self._shape)
        self._results.drafts.check_room(size, "The dumps", "pass --no-dump")

    def run(self, engine: Engine) -> DeviceRun:
        """The mask, the first run's time and, if that was short, a second's."""
        timings = {}
        for key in "first_s", "again_s":
            start = time.perf_counter()
            mask = self._part.mask(engine)
            timings[key] = time.perf_counter() - start
            if self.window and timings[key] > _QUICK:
                break
        return DeviceRun(mask, timings)

    def agreement(self, runs: Sequence[DeviceRun]) -> list[dict[str, Any]]:
        return [
            {
                "devices": [self.labels[0], label],
                "pixels": run.mask.size,
                "different": int(np.count_nonzero(run.mask != runs[0].mask)),
            }
            for label, run in zip(self.labels[1:], runs[1:], strict=True)
        ]

    def dump(self, runs: Sequence[DeviceRun]) -> dict[str, Any]:
        """Replace the image's dump folder. Returns its entry in run.json."""
        x = self._part.x
        (folder := self._results.drafts.path()).mkdir()
        write_npy(folder / "input.npy", x)
        for label, engine, run in zip(self.labels, self._engines, runs, strict=True):
            start = time.perf_counter()
            (folder / label).mkdir()
            write_dumps(engine, x, folder / label)
            write_mask(
                folder / label / ("mask.png" if x.ndim == 4 else "mask.tif"),
                run.mask,
                self._network.mask_channels,
            )
            run.timings["dumps_s"] = time.perf_counter() - start
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        self._results.publish_dumps(self._name, folder)
        return {
            "folder": self._name,
            "image": os.path.abspath(self._picture.path),
            "window": self.window and list(self.window),
            "devices": self.labels,
            "layers": len(self._network.graph.layers),
            "bytes": size,
        }
